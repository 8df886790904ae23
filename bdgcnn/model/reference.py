"""Known events in each member's embedding, and how far a new event is from them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from bdgcnn.cores import run_on_all_cores
from bdgcnn.model.devices import torch_settings
from bdgcnn.model.members import Member, fold_rows
from bdgcnn.nn.kernels.ranked import PANEL, ranked_distances

EVENTS_PER_CHANNEL = 256
# The distance is to the nearest quarter of a channel: a few strays in the reference cannot hide a new class.
NEAREST_SHARE = 0.25
EVENTS_AT_ONCE, EVENTS_PER_TASK = 4096, 96


def _panels(known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre of the `known` events, around which float32 is precise enough, and the kernel's panels."""
    centre = known.mean(axis=0)
    table = np.column_stack([-2 * (known - centre), np.square(known - centre).sum(axis=1)])
    padded = np.pad(table, [(0, -len(table) % PANEL), (0, 0)]).reshape(-1, PANEL, table.shape[1])
    return centre, np.ascontiguousarray(padded.transpose(0, 2, 1), np.float32)


class Reference:
    """Events of the known channels, against which a new event's distance is measured.

    Args:
        embeddings: [events, width] by the member's position, for the members that have a draw.
        members: all of the model's, in order.
    """

    def __init__(self, embeddings: Mapping[int, np.ndarray], members: Sequence[Member]) -> None:
        self.embeddings = embeddings
        self._members = members
        self._factors: dict[int, Tensor] = {}
        self._known: dict[int, Tensor] = {}
        self._panels: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for index, known in embeddings.items():
            std = known.std(axis=0, dtype=np.float64)
            factor = 1 / (np.where(std > 0, std, 1.0) * np.sqrt(len(std)))
            self._factors[index] = torch.tensor(factor).to(members[index].device)
            self._known[index] = torch.tensor(known * factor).to(members[index].device)
            self._panels[index] = _panels(known * factor)

    def scaled(self, index: int, embedding: Tensor) -> Tensor:
        """An `embedding[events, width]` of the member at `index`, in the units that distances have.

        In those, the reference has a total variance of 1, shared equally among the directions.
        """
        return embedding * self._factors[index]

    @property
    def spacing(self) -> float:
        """The median distance from a reference event to the next, as an RMS over the first fold's members."""
        from sklearn.neighbors import NearestNeighbors  # it takes half a second to import

        first = self._members[0].fold
        tables = [known.cpu().numpy() for at, known in self._known.items() if self._members[at].fold == first]
        places = np.unique(np.concatenate(tables, axis=1), axis=0) / np.sqrt(len(tables))
        return float(np.median(NearestNeighbors(n_neighbors=1).fit(places).kneighbors()[0]))

    def distances(self, embeddings: Mapping[int, Tensor], folds: np.ndarray) -> np.ndarray:
        """Each event's distance to its r-th nearest reference event, as [the given members, events].

        `embeddings` holds [events, width] by the member's place within its fold, and `folds` is [events]. The
        rank r is `NEAREST_SHARE` of the reference's events per channel.
        """
        found = np.empty((len(embeddings), len(folds)), np.float32)
        for members, rows in fold_rows(self._members, folds):
            for at, (place, embedding) in enumerate(embeddings.items()):
                found[at, rows] = self._distance(
                    members[place], embedding if len(rows) == len(folds) else embedding[rows]
                )
        return found

    def _distance(self, index: int, embedding: Tensor) -> np.ndarray:
        member = self._members[index]
        known = self._known[index]
        rank = max(1, round(NEAREST_SHARE * len(known) / len(member.config.channels)))
        if embedding.is_cpu:
            centre, panels = self._panels[index]
            centred = (
                (embedding.numpy() * self._factors[index].numpy() - centre)
                .clip(-1e15, 1e15)
                .astype(np.float32)
            )
            found = np.empty(len(centred), np.float32)
            shares = [slice(at, at + EVENTS_PER_TASK) for at in range(0, len(found), EVENTS_PER_TASK)]
            run_on_all_cores(
                lambda own: ranked_distances(centred[own], panels, len(known), rank, found[own]), shares
            )
            return found
        parts = []
        with torch_settings(member.network, member.device):
            for events in self.scaled(index, embedding).split(EVENTS_AT_ONCE):
                distances = torch.cdist(events, known, compute_mode="use_mm_for_euclid_dist")
                parts.append(distances.topk(rank, largest=False, sorted=False).values.amax(dim=1))
        return torch.cat(parts).float().cpu().numpy()
