"""The networks that bdgcnn is compared with. Each takes `inputs(clouds)` and returns logits."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import EdgeConv, global_add_pool
from torch_geometric.utils import to_dense_batch
from weaver.nn.model.ParticleNet import ParticleNet
from weaver.nn.model.ParticleTransformer import ParticleTransformer

from bdgcnn.config import Config
from bdgcnn.data.sample import Sample
from bdgcnn.model.inputs import Inputs
from bdgcnn.nn import Clouds
from bdgcnn.nn.clouds import cloud_of_point

PADDED_TO = 128


class Peer(nn.Module):
    def inputs(self, clouds: Clouds) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def kl(self) -> Tensor | float:
        kl = get_kl_loss(self)
        return 0.0 if kl is None else kl

    def made_bayesian(self) -> "Peer":
        for module in self.modules():
            if isinstance(module, nn.Conv1d):
                vars(module)["kernel_size"] = module.kernel_size[0]  # dnn_to_bnn cannot take a tuple
        settings = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0, "posterior_rho_init": -3.0}
        dnn_to_bnn(self, settings | {"type": "Reparameterization", "moped_enable": False})
        return self


class ParticleNetLite(Peer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.network = ParticleNet(
            len(config.points.features),
            len(config.channels),
            conv_params=[(7, (32, 32, 32)), (7, (64, 64, 64))],
            fc_params=[(128, 0.1)],
        )

    def inputs(self, clouds: Clouds) -> tuple[Tensor, ...]:
        cloud = cloud_of_point(clouds.ptr, len(clouds.x))
        pos, mask = to_dense_batch(clouds.pos, cloud, max_num_nodes=PADDED_TO)
        x, _ = to_dense_batch(clouds.x, cloud, max_num_nodes=PADDED_TO)
        return pos.mT.contiguous(), x.mT.contiguous(), mask.unsqueeze(1)

    def forward(self, pos: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        return self.network(pos, x, mask)


class ObviousDGCNN(Peer):
    """bdgcnn's default architecture, with PyG's EdgeConv and a padded `topk`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.spec, shapes = config.model, list(pairwise([len(config.points.features), *config.model.widths]))
        self.convs = nn.ModuleList(EdgeConv(nn.Linear(2 * inputs, width)) for inputs, width in shapes)
        self.mixes = nn.ModuleList(nn.Linear(width, width) for _, width in shapes)
        self.fuse = nn.Linear(sum(self.spec.widths), self.spec.fused_width)
        widths = [
            self.spec.fused_width + 1 + len(config.event_features),
            *self.spec.head,
            len(config.channels),
        ]
        layers = [part for shape in pairwise(widths) for part in (nn.Linear(*shape), nn.ReLU())]
        self.head = nn.Sequential(*layers[:-1])

    def inputs(self, clouds: Clouds) -> tuple[Tensor, ...]:
        return clouds.x, clouds.pos, clouds.ptr, cloud_of_point(clouds.ptr, len(clouds.x)), clouds.event_x

    @torch.no_grad()
    def edges(self, x: Tensor, ptr: Tensor, cloud: Tensor) -> Tensor:
        dense, mask = to_dense_batch(x, cloud)
        distances = torch.cdist(dense, dense).masked_fill(~mask.unsqueeze(1), torch.inf)
        nearest = distances.topk(min(self.spec.k, dense.shape[1]), largest=False)
        real = nearest.values[mask].isfinite()
        return torch.stack([(nearest.indices + ptr[:-1, None, None])[mask][real], real.nonzero()[:, 0]])

    def forward(self, x: Tensor, pos: Tensor, ptr: Tensor, cloud: Tensor, event_x: Tensor) -> Tensor:
        edges, outputs = self.edges(pos, ptr, cloud), list[Tensor]()
        for conv, mix in zip(self.convs, self.mixes, strict=True):
            if outputs and self.spec.graph_features:
                edges = self.edges(x[:, : self.spec.graph_features], ptr, cloud)
            messages = conv(x, edges)
            update = mix(functional.layer_norm(messages, messages.shape[1:]).relu())
            x = update + functional.pad(x, (0, update.shape[1] - x.shape[1]))
            outputs.append(x)
        sizes = ptr.diff().unsqueeze(1)
        pooled = global_add_pool(self.fuse(torch.cat(outputs, dim=1)).relu(), cloud) / sizes.sqrt()
        return self.head(
            torch.cat([functional.layer_norm(pooled, pooled.shape[1:]), sizes.log(), event_x], 1)
        )


class PaddedPeer(nn.Module):
    """One of weaver-core's `network`s, on batches padded to `least` points or their largest cloud."""

    def __init__(self, network: nn.Module, least: int) -> None:
        super().__init__()
        self.network = network
        self.least = least

    def padded(self, inputs: Inputs, batch: Sample) -> list[Tensor]:
        """Its arguments for a `batch` whose config has the energy and the direction of its pairs."""
        spec, sizes = inputs.config.points, batch.rows["size"]
        features = inputs.point_scaling[spec.feature_columns].apply(batch.points[:, spec.feature_columns])
        of_events = np.repeat(inputs.event_scaling.apply(batch.rows["event_features"]), sizes, axis=0)
        energy, eta, phi = batch.points[:, spec.feature_columns.stop :].T
        momenta = energy[:, None] * np.stack([np.cos(phi), np.sin(phi), np.sinh(eta), np.cosh(eta)], axis=1)
        is_point = np.arange(max(self.least, sizes.max())) < sizes[:, None]

        def pad(values: np.ndarray, filler: Any = 0) -> Tensor:
            table = np.full((*is_point.shape, values.shape[1]), filler, np.float32)
            table[is_point] = values
            return torch.from_numpy(table).mT.contiguous()

        x, mask = pad(np.hstack([features, of_events])), torch.from_numpy(is_point).unsqueeze(1)
        if isinstance(self.network, ParticleNet):
            return [pad(batch.points[:, : len(spec.coordinates)]), x, mask]
        return [x, pad(momenta, [1, 0, 0, 1]), mask]

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.network(*arguments)


def full_size_peer(name: str, config: Config, points: float) -> PaddedPeer:
    """As published, or for "ParT-small" cut down. Clouds of few `points` get ParticleNet-Lite's k."""
    sizes = len(config.points.features) + len(config.event_features), len(config.channels)
    if name == "ParticleNet":
        k = 16 if points > 16 else 7
        blocks = [(k, (width,) * 3) for width in (64, 128, 256)]
        return PaddedPeer(ParticleNet(*sizes, conv_params=blocks, fc_params=[(256, 0.1)], trim=False), k + 1)
    small = {
        "embed_dims": (32, 128, 32),
        "pair_embed_dims": (16, 16),
        "num_heads": 4,
        "num_layers": 3,
        "num_cls_layers": 1,
    }
    return PaddedPeer(ParticleTransformer(*sizes, trim=False, **(small if name == "ParT-small" else {})), 1)
