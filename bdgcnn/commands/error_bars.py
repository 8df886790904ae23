"""`error-bars`: train on disjoint parts of a sample, and hold the posterior's spread against theirs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config.loading import GivenConfig, files_named, load_config
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.hashing import uniform
from bdgcnn.model.devices import describe_device, pick_device
from bdgcnn.model.members import set_priors
from bdgcnn.model.model import Draws
from bdgcnn.outputs import OutputFolder, plain_json
from bdgcnn.progress import log
from bdgcnn.reporting.page import figure_files, publish
from bdgcnn.reporting.plots.style import with_error
from bdgcnn.reporting.plots.training import posterior_widths
from bdgcnn.stats.predictions import probabilities
from bdgcnn.stats.reliability import fit_temperature, negative_log
from bdgcnn.stats.widths import FEWEST_TRAININGS, Widths, widths
from bdgcnn.training.dataset import Dataset, at_most
from bdgcnn.training.finishing import validation_logits
from bdgcnn.training.loop import TrainingLoop
from bdgcnn.training.sizing import sized
from bdgcnn.training.start import check_can_start, default_gain, starting_members

FILES = ("error_bars.json", *figure_files("widths"))
MOST_PARTS = 32
# Every draw of every training is kept for this many events.
MOST_SCORED_EVENTS = 4000
# Any number but 0, so that the parts are unrelated to the splits.
SEED_OF_PARTS = 7


@dataclass(frozen=True)
class ErrorBars:
    """What trainings on disjoint events say of the same other events.

    Attributes:
        draws: [trainings, draws, events, channels], their probabilities.
        rows: [events], those events.
        training_events: how many each training had.
        widths: the ratios of the two spreads.
    """

    draws: np.ndarray
    rows: np.ndarray
    training_events: list[int]
    widths: Widths

    def as_json(self) -> dict[str, Any]:
        """The content of error_bars.json."""
        found = self.widths
        true = self.draws.mean(axis=1)[:, np.arange(len(self.rows)), self.rows["channel"]]
        content = {
            "events": found.events._asdict(),
            "yields": found.yields._asdict(),
            "efficiencies": found.efficiencies._asdict(),
            "by_spread": [ratio._asdict() for ratio in found.by_spread],
            "correlation": found.correlation._asdict(),
            "nll": np.average(negative_log(true), axis=1, weights=self.rows["weight"]),
            "training_events": self.training_events,
            "scored_events": len(self.rows),
        }
        return plain_json(content)


@dataclass(frozen=True)
class ErrorBarsPlan:
    """A training on each of that many `parts` of `stream`, with at most that many `events`, for `folder`."""

    stream: EventStream
    parts: int
    events: int | None
    folder: OutputFolder

    def run(self) -> ErrorBars:
        """Train, score, and write the results."""
        config, whole = self.stream.config, Dataset.for_training(self.stream)
        parts = [self._part(whole, index) for index in range(self.parts)]
        scored = at_most(np.union1d(whole.calibration, whole.test), MOST_SCORED_EVENTS)
        events = len(parts[0].train)
        draws = np.array(
            [self._train_and_score(part, index, events, scored) for index, part in enumerate(parts)]
        )
        rows = whole.sample.rows[scored]
        found = widths(draws, rows["channel"], rows["weight"])
        result = ErrorBars(draws, rows, [len(part.train) for part in parts], found)
        figure = partial(posterior_widths, found, config.titles)
        publish(self.folder, result.as_json(), {"widths": figure}, config.report.heading)
        log.info("The posterior's spread over the spread between trainings, which is 1 if it is right:")
        log.info("  an event's probabilities  %s", with_error(*found.events))
        log.info("  channel yields            %s", with_error(*found.yields))
        log.info("  efficiencies              %s", with_error(*found.efficiencies))
        log.info("Results: %s", self.folder.path / FILES[0])
        return result

    def _part(self, whole: Dataset, index: int) -> Dataset:
        """It has validation events of its own too, since they choose the epoch and the temperature."""
        config, hashes = self.stream.config, whole.sample.rows["split_hash"]
        is_own = (uniform(hashes, SEED_OF_PARTS) * self.parts).astype(int) == index
        train, validation = whole.train[is_own[whole.train]], whole.validation[is_own[whole.validation]]
        if self.events and self.events < len(train):
            validation = at_most(validation, round(len(validation) * self.events / len(train)))
            train = at_most(train, self.events)
        part = dataclasses.replace(whole, train=train, validation=validation)
        if len(np.unique(whole.sample.rows["channel"][train])) < len(config.channels) or not len(validation):
            raise InputError(
                f"A part has {len(train):,} training and {len(validation):,} validation events, and needs "
                "some of every channel. Give more files, fewer --parts or more --events."
            )
        return part

    def _train_and_score(self, part: Dataset, index: int, events: int, scored: np.ndarray) -> np.ndarray:
        """[draws, scored events, channels]. All the parts have the settings for one number of `events`."""
        # A bootstrap from the seed of the parts would give all of a part's events like weights.
        candidates = [(self.stream.config.seed + step) % 2**32 for step in range(self.parts + 1)]
        seeds = [seed for seed in candidates if seed != SEED_OF_PARTS]
        config = sized(self.stream.config, events).replace(seed=seeds[index])
        device = pick_device(config.training.device)
        where = describe_device(device)
        log.info(
            "Training %d of %d, on %s, with %s events", index + 1, self.parts, where, f"{len(part.train):,}"
        )
        inputs = part.inputs(config)
        members = starting_members(config, device, None)
        gain = default_gain(inputs, part)
        for member in members.values():
            set_priors(member.network, config, gain)
        loop = TrainingLoop(members, inputs, part)
        loop.fit()
        networks = Draws(loop.finish(), config.posterior.draws)
        temperature = fit_temperature(*validation_logits(networks, inputs, part))
        logits = [outputs.logits for outputs in networks.over(inputs, part.sample, scored)]
        return probabilities(np.concatenate(logits, axis=1), temperature).draws


def prepare(
    config: GivenConfig,
    output: str | Path,
    *,
    parts: int = FEWEST_TRAININGS,
    events: int | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> ErrorBarsPlan:
    """Test the width of a config's posterior on its own sample, and return the content of error_bars.json.

    Args:
        config: a YAML file, a mapping or a `Config`.
        output: the folder to write to.
        parts: how many disjoint parts to train on. Together they cost about as much as one training.
        events: at most this many training events in each part.
        settings: changes to the config, each "key=VALUE" as for `--set`.
        overwrite: replace the results in `output`.
    """
    if parts not in range(FEWEST_TRAININGS, MOST_PARTS + 1):
        raise InputError(f"--parts must be from {FEWEST_TRAININGS} to {MOST_PARTS}, not {parts!r}.")
    if events is not None and events < 1:
        raise InputError(f"--events must be 1 or more, not {events!r}.")
    loaded = load_config(config, settings)
    loaded.check_classifies("error-bars")
    if loaded.posterior.warm_start or loaded.training.start_from:
        raise InputError(
            "training.start_from or posterior.warm_start would tie the trainings together. Set it to null."
        )
    # The parts take the place of folds.
    loaded = loaded.replace(training=loaded.training.replace(folds=1, fold=None))
    check_can_start(loaded)
    stream = EventStream.of_config(loaded)
    folder = OutputFolder.checked(output, FILES, overwrite, [*files_named(config), *stream.locations])
    return ErrorBarsPlan(stream, int(parts), events, folder)
