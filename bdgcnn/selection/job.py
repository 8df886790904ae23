"""`select`: rank unlabelled events by the information that their labels would give."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config import with_settings
from bdgcnn.data.ntuple import NtupleWriter
from bdgcnn.data.sources import Files, given_sources
from bdgcnn.errors import InputError
from bdgcnn.outputs import atomic_file, check_free, check_writable, local_path
from bdgcnn.plots.selection import information_by_region
from bdgcnn.progress import log
from bdgcnn.report.page import save_png
from bdgcnn.run import Run, load
from bdgcnn.run.scoring import Scorer
from bdgcnn.selection.pool import Pool
from bdgcnn.stats.acquisition import Region, choose, regions
from bdgcnn.version import __version__

TREE = "selected"
MAX_COUNT = 20_000
# Near-duplicates are passed over for others, so more candidates are kept than will be chosen.
CANDIDATES_PER_CHOICE, FEWEST_CANDIDATES = 10, 20_000


def select(
    run: Run | str | Path,
    files: Files,
    *,
    count: int,
    output: str | Path,
    draws: int | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> Path:
    """Write the `count` most informative events to the ROOT file `output`, and a figure beside it."""
    run, target, sources = (
        run if isinstance(run, Run) else load(run),
        local_path(output),
        given_sources(files),
    )
    if count not in range(1, MAX_COUNT + 1):
        raise InputError(f"--count must be a whole number from 1 to {MAX_COUNT:,}, not {count!r}.")
    if target.suffix != ".root" or any(target.resolve() == Path(one.location).resolve() for one in sources):
        raise InputError(
            f"--output must name a file that ends in .root and is not an input, unlike {target}."
        )
    figure_path = target.with_suffix(".png")
    check_writable(target.parent)
    check_free([target, figure_path], overwrite)
    if not run.reference:
        raise InputError(f"select needs more than this run stored. {run.upgrade_step}")
    config = with_settings(run.config, settings).replace(conformal={})
    scorer = Scorer(run, draws, config=config, sets=False)
    if not scorer.networks.vary:
        raise InputError(
            "select ranks by the disagreement of posterior draws, and here all are one network. Use a run "
            "with several members or another method than point, and two or more --draws."
        )
    pool = Pool(scorer, sources, max(FEWEST_CANDIDATES, CANDIDATES_PER_CHOICE * count))
    pool.tally.log("Events")
    columns, notes = dict(pool.candidates), pool.warnings
    embeddings, places, _ = (columns.pop(f"bdgcnn_{key}") for key in ("embedding", "place", "content"))
    chosen, gains = choose(columns["bdgcnn_mutual_info"], embeddings, int(count), run.reference.spacing)
    if pool.left_out:
        notes.append(f"{pool.left_out:,} events that the run was fitted on are left out.")
    if len(chosen) < count:
        notes.append(f"Only {len(chosen):,} distinct events could be chosen.")
    columns = {
        "bdgcnn_rank": np.arange(1, len(chosen) + 1, dtype=np.int32),
        "bdgcnn_gain": gains.astype(np.float32),
        **{name: column[chosen] for name, column in columns.items()},
    }
    divide = partial(regions, information=pool.everything["information"], chosen=places[chosen])
    by_channel = divide(pool.everything["predicted"], discrete=True)
    observers = zip(config.data.observers, pool.everything["observers"].T, strict=True)
    by_observer = {name: found for name, values in observers if (found := divide(values))}
    metadata = {
        "files": [*map(str, sources)],
        "channels": run.channels.names,
        "events": len(pool.everything["information"]),
        "predicted": {run.channels.names[int(part.low)]: _as_dict(part) for part in by_channel},
        "observers": {name: [*map(_as_dict, found)] for name, found in by_observer.items()},
        "warnings": scorer.warnings + notes,
        "draws": scorer.draws,
        "model_hash": run.model_hash,
        "package_version": __version__,
    }
    with atomic_file(target, overwrite) as file, atomic_file(figure_path, overwrite) as picture:
        writer = NtupleWriter(file, columns, TREE)
        writer.add(columns)
        writer.finish(metadata)
        save_png(
            picture,
            partial(information_by_region, by_channel, by_observer, config.titles),
            config.report.heading,
        )
    for name, found in by_observer.items():
        best = max(found, key=lambda part: part.information.value)
        log.info(
            "In %s, an event teaches most from %.4g to %.4g: %.3g nats, against %.3g overall.",
            *(name, best.low, best.high, best.information.value, pool.everything["information"].mean()),
        )
    for note in notes:
        log.warning("%s", note)
    log.info("%s of %s events: %s, %s", f"{len(chosen):,}", f"{metadata['events']:,}", target, figure_path)
    return target


def _as_dict(region: Region) -> dict[str, Any]:
    return vars(region) | {
        "information": region.information.value,
        "information_error": region.information.error,
    }
