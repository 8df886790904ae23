"""`predict`: one probability ntuple for each input file."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from bdgcnn.config import with_settings
from bdgcnn.config.priors import GivenPriors
from bdgcnn.cores import one_ahead
from bdgcnn.data.ntuple import NTUPLE_FORMAT, Columns, NtupleWriter, read_metadata
from bdgcnn.data.reader import Chunk, Reader
from bdgcnn.data.sample import Tally
from bdgcnn.data.sources import Files, Source, given_sources
from bdgcnn.data.trees import Tree, open_tree
from bdgcnn.errors import InputError, JobError
from bdgcnn.outputs import atomic_file, check_free, check_writable, local_path, to_json
from bdgcnn.progress import log, progress_bar
from bdgcnn.run import Run, load
from bdgcnn.run.scoring import Scored, Scorer
from bdgcnn.stats.ranks import in_set
from bdgcnn.version import __version__


def predict(
    run: Run | str | Path,
    files: Files,
    output: str | Path,
    *,
    draws: int | None = None,
    save_draws: bool = False,
    alpha: float | None = None,
    priors: GivenPriors | None = None,
    settings: Sequence[str] = (),
    shard: tuple[int, int] = (1, 1),
    overwrite: bool = False,
) -> list[Path]:
    """Write `output/<stem>.bdgcnn.root` for each file, and return those paths.

    An ntuple that was made from the same file, model and settings is kept, so a killed job can start again.
    `shard=(k, n)` does every n-th file from the k-th on, under the names that one job would give them.
    """
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"--shard K/N needs 1 <= K <= N, unlike {shard[0]}/{shard[1]}.")
    job = Prediction(run, draws=draws, save_draws=save_draws, alpha=alpha, priors=priors, settings=settings)
    pairs = plan(files, output)[shard[0] - 1 :: shard[1]]
    for source, target in [pair for pair in pairs if job.is_needed(*pair, overwrite)]:
        job.write(source, target, overwrite)
    return [target for _, target in pairs]


def plan(files: Files, output: str | Path) -> list[tuple[Source, Path]]:
    """Each input with the path of its ntuple."""
    sources = _without_own_outputs(given_sources(files), local_path(output))
    return list(zip(sources, output_paths(sources, local_path(output)), strict=True))


def _without_own_outputs(sources: list[Source], folder: Path) -> list[Source]:
    """When a job that writes beside its inputs starts again, *.root matches what it has finished."""
    inputs = [source for source in sources if not source.location.endswith(".bdgcnn.root")]
    own = {os.path.realpath(path) for path in output_paths(inputs, folder)} if inputs else set()
    return [source for source in sources if os.path.realpath(source.location) not in own]


def output_paths(sources: Sequence[Source], folder: Path) -> list[Path]:
    """Inputs keep their folders below their common parent, so that equal names do not collide."""
    parent = os.path.commonpath([source.path.parent for source in sources])
    relative = [str(source.path.relative_to(parent)).removesuffix(".root") for source in sources]
    for name in (name for name, count in Counter(relative).items() if count > 1):
        raise InputError(f"Two inputs would both be written to {name}.bdgcnn.root. Predict them apart.")
    return [folder / f"{name}.bdgcnn.root" for name in relative]


class Prediction:
    """A run with the options of `predict`."""

    def __init__(
        self,
        run: Run | str | Path,
        *,
        draws: int | None,
        save_draws: bool,
        alpha: float | None,
        priors: GivenPriors | None,
        settings: Sequence[str],
    ) -> None:
        run = run if isinstance(run, Run) else load(run)
        self.config, self.save_draws = with_settings(run.config, settings), save_draws
        self.scorer = Scorer(run, draws, alpha, self.config, priors)
        if not run.reference:
            log.warning("This run stored too little for bdgcnn_ood_pvalue. %s", run.upgrade_step)

    def recipe(self, tree: Tree) -> dict[str, Any]:
        """All that decides an ntuple's content."""
        run, data = self.scorer.run, self.config.data
        recipe = {
            "format_version": NTUPLE_FORMAT,
            "package_version": __version__,
            "model_hash": run.model_hash,
            "channels": run.channels.names,
            "class_priors": self.scorer.priors.shares,
            "training_priors": run.class_priors,
            "conformal": self.config.conformal.model_dump(exclude={"alpha"}),
            "ood": self.config.ood.model_dump(),
            "alpha": self.scorer.alpha,
            "draws": self.scorer.draws,
            "seed": run.config.seed,
            "save_draws": self.save_draws,
            "source_file": str(tree.source),
            "source_tree": tree.name,
            "source_identity": tree.identity,
            "data": data.model_dump(include={"cut", "objects", "event_id", "label", "observers"}),
        }
        return json.loads(to_json(recipe))

    def is_needed(self, source: Source, target: Path, overwrite: bool) -> bool:
        with open_tree(source, self.config.data.tree) as tree:
            Reader(tree, self.config, labelled=False)
            recipe = self.recipe(tree)
        if not overwrite and (stored := read_metadata(target)):
            if changed := [key for key, value in recipe.items() if stored.get(key) != value]:
                raise InputError(
                    f"{target} exists, but was made with another {', '.join(changed)}. Choose another "
                    "output, or pass --overwrite to replace it."
                )
            log.info("%s is already finished", target)
            for warning in stored["warnings"]:
                log.warning("%s", warning)
            return False
        check_writable(target.parent)
        check_free([target], overwrite)
        return True

    def write(self, source: Source, target: Path, overwrite: bool) -> None:
        tally, ranges = Tally(), self.scorer.run.inputs.range_check([source])
        with (
            open_tree(source, self.config.data.tree) as tree,
            atomic_file(target, overwrite) as file,
            progress_bar(tree.entries, source.path.name, "entry") as bar,
        ):
            reader = Reader(tree, self.config, labelled=False)
            writer = NtupleWriter(file, self.columns(reader.empty_chunk))
            for chunk in one_ahead(iter(reader)):
                writer.add(self.columns(chunk))
                tally.add(chunk.tally)
                ranges.add(chunk.sample)
                bar.update(len(chunk.rows_per_entry))
            outcome = {
                "priors_source": self.scorer.priors.source,
                "entries": tree.entries,
                "counts": tally.as_dict(),
                "warnings": self.scorer.warnings + ranges.warnings(),
            }
            if writer.finish(self.recipe(tree) | outcome) != tree.entries:
                raise JobError(
                    f"{source} did not yield all its {tree.entries:,} entries; nothing was written."
                )
        tally.log(target)
        for warning in ranges.warnings():
            log.warning("%s", warning)

    def columns(self, chunk: Chunk) -> Columns:
        sample = chunk.sample
        columns = {"bdgcnn_status": np.ascontiguousarray(sample.rows["status"])}
        for name, example, unscored in self.results(self.scorer.nothing(sample)):
            columns[name] = np.full((len(sample), *example.shape[1:]), unscored, example.dtype)
        chosen, at = np.flatnonzero(sample.is_scored), 0
        for scored in self.scorer.score(sample, chosen):
            for name, values, _ in self.results(scored):
                columns[name][chosen[at : at + len(values)]] = values
            at += len(scored.batch)
        if self.config.data.objects:
            columns = {name: ak.unflatten(column, chunk.rows_per_entry) for name, column in columns.items()}
        entries = chunk.first_entry + np.arange(len(chunk.rows_per_entry), dtype=np.int64)
        return {"bdgcnn_entry": entries, **columns, **chunk.copies}

    def results(self, scored: Scored) -> Iterator[tuple[str, np.ndarray, float]]:
        """Each branch's name, its values, and what it holds for a row that is not scored."""
        predictions, pvalues = scored.predictions, scored.pvalues
        sets = in_set(pvalues, self.scorer.alpha)
        yield "bdgcnn_pred", predictions.mean.argmax(axis=1).astype(np.int32), -1
        yield "bdgcnn_entropy", predictions.entropy, np.nan
        yield "bdgcnn_mutual_info", predictions.mutual_information, np.nan
        yield "bdgcnn_set_size", sets.sum(axis=1, dtype=np.int32), 0
        if self.scorer.run.reference:
            yield "bdgcnn_ood_score", scored.ood_scores, np.nan
            yield "bdgcnn_ood_pvalue", scored.ood_pvalues, np.nan
        by_channel = [
            ("prob", predictions.mean.T, np.nan),
            ("std", predictions.std.T, np.nan),
            ("pvalue", pvalues.T, np.nan),
            ("inset", sets.T, False),
            *[("draws", predictions.draws.T, np.nan)] * self.save_draws,
        ]
        for kind, table, unscored in by_channel:
            for name, values in zip(self.scorer.run.channels.names, table, strict=True):
                yield f"bdgcnn_{kind}_{name}", values, unscored
