"""`recalibrate`: a finished run's networks, calibrated anew."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bdgcnn.config import Config, with_settings
from bdgcnn.config.schema import SplitSection
from bdgcnn.data.splits import TEST
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Files, Source
from bdgcnn.model import GivenRun, Run, as_run
from bdgcnn.outputs import OutputFolder, output_path
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.finishing import checked_run_folder, finish_run, holding
from bdgcnn.training.joining import own_dataset, own_events
from bdgcnn.training.splitting import Origin

SPLIT = SplitSection(validation=0.2, calibration=0.6, test=0.2)
# A channel that a cut removes keeps this share, since `--priors` divides by it.
LEAST_SHARE_KEPT = 1e-6
# A few of the run's own events in a file are left out. More are taken for a mistake.
LARGEST_SHARE_OF_COPIES = 0.01


@dataclass(frozen=True)
class RecalibrationPlan:
    """The networks of `earlier`, calibrated on the events of `stream`.

    Attributes:
        origin: what the networks met before those events; None if `stream` is what they were trained on.
        folder: where the new run goes.
    """

    earlier: Run
    stream: EventStream
    origin: Origin | None
    folder: OutputFolder

    def run(self) -> Run:
        """Calibrate, and write the new run."""
        with holding(self.folder):
            if self.origin:
                dataset = Dataset.for_recalibration(self.stream, self.origin)
                model = dataclasses.replace(self.earlier.model, class_priors=self._mix_after_cut())
                earlier = dataclasses.replace(self.earlier, model=model)
            else:
                dataset = own_dataset(self.earlier, self.stream, "recalibrate")
                earlier = None
            config = dataset.recorded_in(self.stream.config)
            inputs = dataclasses.replace(self.earlier.model.inputs, config=config)
            members = self.earlier.model.members
            warm_start = self.earlier.provenance.warm_start
            return finish_run(members, inputs, dataset, self.folder.overwrite, earlier, warm_start)

    def _mix_after_cut(self) -> dict[str, float]:
        """Another cut leaves each event's probabilities alone, and changes the mix that they add up to."""
        mix = self.earlier.class_priors
        try:
            kept = self.stream.shares_kept_by_cut(self.earlier.config.data.cut)[:-1]
        except InputError:  # the new files lack the branches of the old cut
            return mix
        if (kept == 1).all():
            return mix
        shares = np.nan_to_num(kept, nan=1.0).clip(min=LEAST_SHARE_KEPT) * [*mix.values()]
        return dict(zip(mix, (shares / shares.sum()).tolist(), strict=True))


def prepare(
    run: GivenRun,
    files: Files | None = None,
    *,
    output: str | Path,
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> RecalibrationPlan:
    """Write and return a run whose temperature, sets and unusual-event p-values come from other events.

    Args:
        run: a trained run, or its folder.
        files: labelled files that are new to the run. Without any, its own splits are used again.
        output: the folder of the new run.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to the run's config, each "key=VALUE" as for `--set`.
        overwrite: replace a finished run in `output`.
    """
    run = as_run(run, device)
    if run.folder.resolve() == output_path(output).resolve():
        raise InputError(f"Recalibration makes a new run. Give an output other than {output}.")
    config = with_settings(run.config, settings).replace(output=output)
    sources = run.labelled_sources(files, config)
    folder = checked_run_folder(
        output, overwrite, [*run.reads, *(name for source in sources for name in source.locations)]
    )
    own = _as_own_files(run, sources, config)
    if own and run.provenance.has_training_events:
        return RecalibrationPlan(run, own_events([run], config, "recalibrate", own), None, folder)
    if own:
        origin = Origin.as_recorded(run.provenance)
    else:
        origin = Origin(run.provenance_with_ids.seen, trains=False)
        _check_are_new(run, sources, config)
    stream = EventStream.of_config(config.with_data(split=SPLIT), own or sources)
    return RecalibrationPlan(run, stream, origin, folder)


def _as_own_files(run: Run, sources: Sequence[Source], config: Config) -> list[Source]:
    """The sources in the run's order if they are its own files, wherever those now are; otherwise none."""
    ours = run.provenance.uuids
    given = [file.known_as.uuid for file in EventStream(sources, config, labelled=True).files]
    if sorted(given) != sorted(ours):
        return []
    for key in ("tree", "event_id", "objects", "label", "cut", "weight"):
        if getattr(config.data, key) != getattr(run.config.data, key):
            raise InputError(
                f"A run's own files can be calibrated on only as they were read, and data.{key} has changed. "
                "Give new labelled files."
            )
    return list(sources) if given == ours else [sources[given.index(uuid)] for uuid in ours]


def _check_are_new(run: Run, sources: Sequence[Source], config: Config) -> None:
    for source in sources:
        stream = run.stream(
            [source], config, labelled=True, first_split=TEST, needs_dropped_rows=False, out_of_fold=False
        )
        usable = copies = 0
        for events in stream.read("checking"):
            is_usable = events.sample.is_usable
            usable += is_usable.sum()
            copies += (is_usable & events.recognised.is_copy & ~events.held_out).sum()
        if copies > LARGEST_SHARE_OF_COPIES * usable:
            raise InputError(
                f"{source} holds events that {run.folder} was fitted on. Give only new files; or none, to "
                "use the run's own splits again."
            )
