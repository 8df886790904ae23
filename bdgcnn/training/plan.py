"""The whole of `train`: check, preprocess, fit each member, and finish the run."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from bdgcnn.config import Config
from bdgcnn.cores import granted_cores
from bdgcnn.data.cache import prune
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import Diverged, InputError, JobError
from bdgcnn.io.sources import Source
from bdgcnn.model import Run, load
from bdgcnn.model.devices import describe_device
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import set_priors
from bdgcnn.outputs import OutputFolder, local_path
from bdgcnn.progress import log
from bdgcnn.training.checkpoint import (
    Checkpoint,
    changed_inputs,
    changed_settings,
    events_of,
    inputs_of,
    settings_of,
)
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.fine_tuning import check_ids_find_its_events, prior_scales, scaled_as
from bdgcnn.training.finishing import checked_run_folder, finish_run, holding
from bdgcnn.training.joining import check_same_sample
from bdgcnn.training.journal import clear_tensorboard
from bdgcnn.training.loop import TrainingLoop
from bdgcnn.training.sizing import sized_aloud
from bdgcnn.training.splitting import Origin
from bdgcnn.training.start import (
    check_can_start,
    check_systematics,
    default_gain,
    starting_members,
    with_sizes_of,
)
from bdgcnn.training.team import Team, find_launch, join_team


@dataclass(frozen=True)
class TrainingPlan:
    """A training, to be checked and then run.

    Attributes:
        config: what to train, on which files, and into which `output`.
        overwrite: whether a finished run there, or an unfinished one that does not match, may be replaced.
        reads: the files, other than data, that the config came from.
        in_memory: an array that takes the place of the files.
    """

    config: Config
    overwrite: bool
    reads: Sequence[str | Path] = ()
    in_memory: Sequence[Source] = ()

    @cached_property
    def stream(self) -> EventStream:
        """The checked training files."""
        check_systematics(self.config, self.in_memory)
        return EventStream.of_config(self.config, self.in_memory)

    @cached_property
    def warm_start(self) -> Run | None:
        """The run `posterior.warm_start` or `training.start_from`, once the config is found fit to train."""
        return check_can_start(self.config)

    @property
    def started_from(self) -> str | None:
        """The model hash of the warm start."""
        return self.warm_start.model_hash if self.warm_start else None

    @property
    def inputs(self) -> list[str | Path]:
        """Every file that it reads."""
        return [*self.reads, *(self.warm_start.reads if self.warm_start else ()), *self.stream.locations]

    def _folder(self) -> OutputFolder:
        return checked_run_folder(self.config.output, self.overwrite, self.inputs, resumes=True)

    def check(self) -> "TrainingPlan":
        """Raise InputError for any fault that shows without reading an event. Returns the plan."""
        # A rank that failed before the others had met it would leave them waiting, so ranks check later.
        if not find_launch():
            self._folder()
        return self

    def run(self) -> Run:
        """Train, calibrate and report. Under torchrun or srun, all ranks train the one run together."""
        config = self.config
        with join_team(config.training.device) as (team, device):
            _check_ranks_agree(team, {"output": config.output} | settings_of(config), changed_settings)
            if not team.is_leader:
                self._fit(team, device, None)
                team.from_leader(None)
                return load(config.output, str(device))
            folder = self._folder()
            with holding(folder):
                run = self._lead(team, device, folder)
            # The run is whole by now, whatever has become of the ranks that wait for it.
            with suppress(JobError):
                team.from_leader(None)
            return run

    def _lead(self, team: Team, device: torch.device, folder: OutputFolder) -> Run:
        checkpoint = Checkpoint(folder.path, self.config, self.overwrite)
        try:
            training, inputs, dataset = self._fit(team, device, checkpoint)
            members = training.finish()
        except Diverged as error:
            if not checkpoint.states:
                raise
            checkpoint.mark_diverged()
            raise Diverged(
                f"{error} The last good state is kept in {checkpoint.path}; a lower rate can use it."
            ) from None
        return finish_run(members, inputs, dataset, folder.overwrite, started_from=self.started_from)

    def _fit(
        self, team: Team, device: torch.device, checkpoint: Checkpoint | None
    ) -> tuple[TrainingLoop, Inputs, Dataset]:
        earlier = self.warm_start
        tuned = earlier if self.config.training.start_from else None
        if tuned:
            check_ids_find_its_events(tuned, self.stream)
        origin = Origin(tuned.provenance_with_ids.seen if tuned else ())
        dataset = team.in_turn(partial(Dataset.for_training, self.stream, origin))
        config = sized_aloud(with_sizes_of(earlier, self.config), len(dataset.train))
        members = starting_members(config, device, earlier)
        identity = inputs_of(self.stream, earlier) | {"events": events_of(dataset)}
        _check_ranks_agree(team, identity, changed_inputs)
        inputs = dataset.inputs(dataset.recorded_in(config))
        if tuned:
            inputs = scaled_as(tuned, inputs)
        elif earlier:
            check_same_sample(earlier, inputs, dataset.digests(), "posterior.warm_start")
        if checkpoint:
            prune(config)
            checkpoint.check_inputs(identity)
            if checkpoint.states:
                log.info("Going on with the unfinished run in %s", config.output)
            else:
                clear_tensorboard(local_path(config.output))

        gain = team.from_leader(default_gain(inputs, dataset) if team.is_leader and not tuned else 0.0)
        for member in members.values():
            if not tuned:
                set_priors(member.network, config, gain)
                continue
            scales = team.from_leader(prior_scales(tuned, member, inputs, dataset) if team.is_leader else [])
            for layer, scale in zip(member.network.named_layers.values(), scales, strict=True):
                layer.prior_log_scale.data.fill_(math.log(scale))
        log.info(
            "Training a %s posterior on %s with %d core(s)%s, in %s, beta = %g",
            config.posterior.method,
            describe_device(device),
            granted_cores(),
            f", as one of {team.size} ranks" if team.size > 1 else "",
            member.training_precision,
            config.posterior.beta,
        )
        training = TrainingLoop(members, inputs, dataset, team, checkpoint)
        training.fit()
        return training, inputs, dataset


def _check_ranks_agree(team: Team, own: Any, changes: Callable[[Any, Any], list[str]]) -> None:
    first, *others = team.everyones(own)
    for rank, theirs in enumerate(others, 1):
        if found := changes(first, theirs):
            raise InputError(
                f"The ranks of a job train one run, but from rank 0 to rank {rank}, {found[0]}. Give all the "
                "same config and files; start independent trainings as separate jobs."
            )
