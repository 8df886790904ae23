"""Finding the files that hold a run's own events under another name."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from bdgcnn.config import Config
from bdgcnn.data.sources import Source
from bdgcnn.data.splits import CHANCE_OVERLAP
from bdgcnn.data.streams import read_chunks
from bdgcnn.errors import InputError
from bdgcnn.run.trained import Run


def knowing_copies(
    run: Run, sources: Sequence[Source], config: Config, counts_lost_rows: bool = False
) -> Run:
    """The run, ready to hold out a fair sample of these labelled files.

    It knows only the events that passed its cut. Where others count too, leaving out just those would skew a
    merged or copied file, so such a file is searched for first, and then treated as one of the run's own.
    """
    if config.data.cut == run.config.data.cut and not counts_lost_rows:
        return run
    scored, fitted, inherited, copies = Counter[str](), Counter[str](), Counter[str](), set()
    names = dict[str, Source]()
    for chunk in read_chunks(sources, config, "searching", labelled=True):
        rows, uuid = chunk.sample.rows[chunk.sample.is_scored], chunk.file_uuid
        if len(rows):
            names[uuid] = sources[rows["source"][0]]
        scored[uuid] += len(rows)
        fitted[uuid] += int(run.fitted_events.contains(rows, *run.recognises(uuid, config, True)).sum())
        inherited[uuid] += int(run.fitted_events.inherits(rows).sum())
    for uuid in (uuid for uuid in names if fitted[uuid] > CHANCE_OVERLAP * scored[uuid]):
        if (
            inherited[uuid] > CHANCE_OVERLAP * scored[uuid]
            or config.data.event_id != run.config.data.event_id
        ):
            raise InputError(
                f"{names[uuid]} holds events that {run.folder} was fitted on, before a recalibration or "
                "under another data.event_id, and the rest would be no fair sample. Give other files."
            )
        copies.add(uuid)
    return dataclasses.replace(run, copies=frozenset(copies))
