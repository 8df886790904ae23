"""`export`: a run as one ONNX file, written only once it has agreed with `predict`."""

import importlib.util
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bdgcnn.config import Config, with_settings
from bdgcnn.errors import InputError
from bdgcnn.io.finding import find_sources, given_sources
from bdgcnn.io.sources import Files, Source
from bdgcnn.model import GivenRun, Run, as_run
from bdgcnn.model.scoring import Scorer, checked_draws
from bdgcnn.onnx.events import Event, hard_events, real_events
from bdgcnn.onnx.size import check_size
from bdgcnn.outputs import atomic_file, check_outputs, output_path, to_json
from bdgcnn.progress import log


@dataclass(frozen=True)
class ExportPlan:
    """The model of `scorer` as the file `target`, to be checked on the `real` events.

    `cmssw` and `overwrite` are as for `prepare`.
    """

    scorer: Scorer
    real: list[Event]
    cmssw: bool
    target: Path
    overwrite: bool

    def run(self) -> Path:
        """Build the model, check it, and write it. Returns `target`."""
        # Only here, since these need the extra `onnx`.
        import onnx

        from bdgcnn.onnx.check import check_model
        from bdgcnn.onnx.model import build_model, describe

        model = build_model(self.scorer, self.cmssw)
        events = [*self.real, *hard_events(self.real, self.scorer.model, self.cmssw)]
        agreement = check_model(model.SerializeToString(), self.scorer, events, self.cmssw)
        metadata = describe(self.scorer) | {"cmssw": self.cmssw, "check": asdict(agreement)}
        onnx.helper.set_model_props(model, {"bdgcnn_metadata": to_json(metadata)})
        with atomic_file(self.target, self.overwrite) as file:
            file.write(model.SerializeToString())
        log.info(
            "%s: %d draws. On %d real events and %d made from them, its probabilities are within %.1g of "
            "predict's; %d draw(s) took another of two near-tied neighbours.",
            self.target,
            self.scorer.draws,
            len(self.real),
            agreement.events - len(self.real),
            agreement.largest_difference,
            agreement.swapped_draws,
        )
        return self.target


def prepare(
    run: GivenRun,
    files: Files | None = None,
    *,
    output: str | Path,
    draws: int | None = None,
    alpha: float | None = None,
    cmssw: bool = False,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> ExportPlan:
    """Write one ONNX file, once it has agreed with `predict`, and return its path.

    Args:
        run: a trained run, or its folder.
        files: the events that the model is checked on; by default the run's own.
        output: the file to write.
        draws: how many networks the file holds; by default the run's number.
        alpha: the share of each channel that the sets miss; by default the run's. It is fixed in the file.
        cmssw: write the form that CMSSW's wrapper can call, with float inputs [1, points] and [1, 1], and
            float outputs [1, ...]. Otherwise the inputs are doubles [points] and [1].
        settings: changes to the run's config, each "key=VALUE" as for `--set`.
            Those of `data` change only how `files` are read.
        overwrite: replace `output` if it exists.
    """
    for module in ("onnx", "onnxruntime"):
        if not importlib.util.find_spec(module):
            raise InputError(
                f"export needs bdgcnn's extra 'onnx', for {module}. In its folder: pip install '.[onnx]'."
            )
    target = output_path(output, ".onnx")
    run = as_run(run, "cpu")  # the check counts on the CPU kernels' rounding of the first graph's distances
    config = with_settings(run.config, settings)
    sources = _sources(files, run, config)
    check_outputs(
        [target], overwrite, [*run.reads, *(name for source in sources for name in source.locations)]
    )
    # Before the scorer draws the weights, which could fill the memory.
    check_size(run.model, checked_draws(run.model, draws))
    # The model is for taus that pass the run's own cut, so another cut must not move its thresholds.
    scorer = run.scorer(config.model_copy(update={"data": run.config.data}), draws, alpha)
    return ExportPlan(scorer, real_events(sources, config.without_sets), cmssw, target, overwrite)


def _sources(files: Files | None, run: Run, config: Config) -> list[Source]:
    if config.data.files != run.config.data.files:
        if files is not None:
            raise InputError("Name the files either as arguments or with --set data.files, not both.")
        return find_sources(config.data.files, config.data)
    if files is not None:
        return given_sources(files, config.data)
    try:
        return find_sources(config.data.files, config.data)
    except InputError as error:
        raise InputError(
            f"The model is checked on real events, and the files that {run.folder} was trained on cannot be "
            f"found. {error} Name a file with the same branches: bdgcnn export RUN FILE --output M.onnx."
        ) from None
