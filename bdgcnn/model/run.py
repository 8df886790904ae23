"""A finished run: a model, the folder that it is stored in, and the events that it has seen."""

import json
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from bdgcnn.config import Config, with_settings
from bdgcnn.config.channels import Channels
from bdgcnn.config.mix import GivenMix, read_mix
from bdgcnn.data.fingerprints import fingerprints_of
from bdgcnn.data.provenance import Provenance
from bdgcnn.data.ranges import InputCheck
from bdgcnn.data.seen import SeenSample
from bdgcnn.data.splits import CALIBRATION, TEST, TRAIN, VALIDATION, among
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError, JobError
from bdgcnn.io.arrays import is_lazy
from bdgcnn.io.finding import find_sources, given_sources
from bdgcnn.io.opening import open_tree
from bdgcnn.io.sources import Files, Source
from bdgcnn.model.chunks import ScoredChunk
from bdgcnn.model.columns import ntuple_columns
from bdgcnn.model.lazy import predict_lazily
from bdgcnn.model.model import Model
from bdgcnn.model.scoring import Scorer
from bdgcnn.progress import log

RUN_FILES = ("run.json", "model.safetensors", "events.safetensors", "history.json", "resolved_config.yaml")


@dataclass(frozen=True, repr=False)
class Run:
    """A trained model with its folder: what `bdgcnn.train` and `bdgcnn.load` return.

    Attributes:
        folder: where it is stored.
        model: the posterior and its calibration, in memory.
        provenance: the files and the events that it has seen.
    """

    folder: Path
    model: Model
    provenance: Provenance

    def __repr__(self) -> str:
        predicts = [*(self.channels.names if self.config.classifies else ()), *self.config.targets]
        return f"<Run {self.folder}: {self.model.description}; {', '.join(predicts)}; {self.model_hash[:12]}>"

    @property
    def config(self) -> Config:
        """Its config, with every default filled in, and the very files that it was trained on."""
        return self.model.config

    @property
    def channels(self) -> Channels:
        """The decay channels. `channels.names` is their order in every output."""
        return self.model.channels

    @property
    def temperature(self) -> float:
        """The number that divides the logits, so that the probabilities are reliable."""
        return self.model.temperature

    @property
    def class_priors(self) -> dict[str, float]:
        """The mix of channels that the probabilities assume."""
        return self.model.class_priors

    @property
    def model_hash(self) -> str:
        """A SHA-256 of everything that decides a prediction."""
        return self.model.hash

    @property
    def history(self) -> list[dict[str, Any]]:
        """The training's progress: one record for each epoch of each member."""
        members = enumerate(self.model.members, 1)
        return [{"member": number, **record} for number, member in members for record in member.history]

    def predict(
        self,
        events: ak.Array,
        *,
        draws: int | None = None,
        save_draws: bool = False,
        score_fitted: bool = False,
        systematics: bool = False,
        alpha: float | None = None,
        priors: GivenMix | None = None,
        settings: Sequence[str] = (),
    ) -> ak.Array:
        """Score events in memory. Returns the columns that `bdgcnn.predict` would write, entry by entry.

        Args:
            events: its fields are the branches, as from uproot's `tree.arrays()`; or coffea's NanoEvents. An
                array of dask-awkward gives a lazy result.
            draws: how many networks to draw from the posterior; by default the run's number.
            save_draws: also give each draw's probabilities.
            score_fitted: also score the rows that the network was trained on.
            systematics: also give the probabilities at ±1σ of each declared systematic.
            alpha: the share of each channel that the sets miss; by default the run's.
            priors: the mix of channels to assume: "pdg", a mapping, or a file.
            settings: changes to the run's config, each "key=VALUE" as for `--set`.
        """
        scorer = self.scorer(with_settings(self.config, settings), draws, alpha, priors)
        predict = partial(self._predict, scorer, save_draws, score_fitted, systematics)
        return predict_lazily(events, predict) if is_lazy(events) else predict(events)

    def _predict(
        self, scorer: Scorer, save_draws: bool, score_fitted: bool, systematics: bool, events: Any
    ) -> ak.Array:
        stream = self.to_predict([Source.in_memory(events)], scorer, score_fitted, systematics)
        findings = stream.new_findings(uses_weights=False)
        chunks = chain([stream.files[0].example], stream.read("scoring", findings))
        parts = [ntuple_columns(ScoredChunk(scorer, chunk), save_draws, systematics) for chunk in chunks]
        columns = ak.concatenate([ak.Array(part) for part in parts])
        if len(columns):
            findings.log("Events")
        return columns

    def scorer(
        self,
        config: Config | None = None,
        draws: int | None = None,
        alpha: float | None = None,
        priors: GivenMix | None = None,
        sets: bool = True,
        of_one_fold: bool = False,
    ) -> Scorer:
        """Its model with a command's options, ready to score events.

        Args:
            config: its own after `--set`. Under another cut, sets are calibrated on what passes it.
            draws: how many networks to draw from the posterior; by default the run's number.
            alpha: the share of each channel that the sets miss; by default the config's.
            priors: the mix of channels to assume; by default the training's.
            sets: false if the command makes no conformal sets.
            of_one_fold: whether the caller has only events of `training.fold`, should the run have just that.
        """
        if self.config.training.fold is not None and not of_one_fold:
            raise InputError(
                f"{self.folder} holds only fold {self.config.training.fold} of {self.config.training.folds}. "
                "`bdgcnn join` makes a run of all the folds."
            )
        config = config or self.config
        if not sets:
            config = config.without_sets
        self._check_can_calibrate(config)
        assumed = None
        if priors is not None:
            assumed = read_mix(priors, self.channels.names, self.config.data, config.data)
        warnings = []
        try:
            passing = self._calibration_passing(config) if sets else None
        except InputError as reason:
            setting = shlex.quote(f"data.cut={json.dumps(config.data.cut)}")
            passing = None
            warnings = [
                f"No conformal sets are given, since they cannot be calibrated for this cut. {reason} To get "
                f"them: bdgcnn recalibrate {shlex.quote(str(self.folder))} NEW_LABELLED_FILES "
                f"--set {setting} --output NEW"
            ]
        return Scorer(self.model, str(self.folder), config, draws, alpha, assumed, passing, warnings)

    def _check_can_calibrate(self, config: Config) -> None:
        spec = config.conformal
        is_plain = spec.cuts_on_probability and spec.coverage == "channel"
        if not (is_plain or self.model.reference):
            raise InputError(f"These conformal settings need more than this run stored. {self.upgrade_step}")
        if spec.observer and spec.observer not in self.config.data.observers:
            raise InputError(
                f"conformal.observer: {self.folder} was calibrated without the observer {spec.observer!r}. "
                "`bdgcnn recalibrate` with these settings adds it."
            )

    def _calibration_passing(self, config: Config) -> np.ndarray:
        """Whether each calibration event passes the config's cut. For another cut, its files are read again.

        Raises:
            InputError: if the events that pass cannot stand for all that do. It gives the reason.
        """
        own = self.config.without_sets
        hashes = self.model.calibration.content_hashes
        if config.data.has_cut(own.data.cut):
            return np.ones(len(hashes), bool)
        # As an observer, the run's own cut is worked out in the same pass.
        own_cut = f"0 != ({own.data.cut or 'true'})"
        changes = {"cut": config.data.cut, "arithmetic": config.data.arithmetic, "observers": [own_cut]}
        stream = EventStream.of_config(own.with_data(**changes))
        if not stream.is_of(self.provenance):
            raise InputError("The files that the run was calibrated on have changed, or it is of format 1.")
        passing = [np.zeros(0, np.uint64)]
        for events in stream.read("calibrating"):
            rows = events.sample.rows[events.chosen]
            if (rows["observers"][:, 0] != 1).any():
                raise InputError(f"It keeps events that the run's own cut, {own.data.cut!r}, drops.")
            splits = self.provenance.own_splits(rows)
            passing.append(rows["content_hash"][splits == CALIBRATION])
        flags = among(np.sort(np.concatenate(passing)), hashes)
        if not flags.any():
            raise InputError("No calibration event passes it.")
        return flags

    @property
    def upgrade_step(self) -> str:
        """The sentence that tells a user how to add what a run of an older format did not store."""
        return f"`bdgcnn recalibrate {shlex.quote(str(self.folder))} --output NEW` makes a run that has it."

    @property
    def reads(self) -> list[str | Path]:
        """Its own files and those that it was trained on, which no output may replace."""
        trained_on = [name for group in self.config.data.files for name in group.files]
        return [*(self.folder / name for name in RUN_FILES), *trained_on]

    def input_check(self, sources: Sequence[Source]) -> InputCheck:
        """A check that compares the inputs in the files `sources` with the training's."""
        scalings = (self.model.inputs.point_scaling, self.model.inputs.event_scaling)
        return InputCheck(self.config.input_names, scalings, self.model.distributions, sources)

    @cached_property
    def provenance_with_ids(self) -> Provenance:
        """Its provenance, with the ids that formats 1 to 3 did not record, if its files are still there."""
        *earlier, last = self.provenance.seen
        if last.split_hashes is not None or not last.event_id:
            return self.provenance
        config = self.config.without_sets.with_data(observers=()).replace(systematics={})
        with suppress(InputError, JobError):
            if (stream := EventStream.of_config(config)).is_of(self.provenance):
                parts = [
                    fingerprints_of(events.sample.rows) for events in stream.read("reading the run's ids")
                ]
                rows = np.concatenate(parts)
                seen = SeenSample.of(
                    rows, self.provenance.own_splits(rows), config, last.trains_on_test, True
                )
                return replace(self.provenance, seen=(*earlier, seen))
        log.warning(
            "%s did not record its events' ids, and its files are gone or changed. It cannot notice if these "
            "are its own events, digitised again.",
            self.folder,
        )
        return self.provenance

    def stream(self, sources: Sequence[Source], config: Config, **options: Any) -> EventStream:
        """The checked stream of some files, which knows this run's events and inputs.

        Args:
            sources: the files to read, in order.
            config: the run's, after `--set`.
            **options: the other attributes of `EventStream`.
        """
        options.setdefault("needs_dropped_rows", not config.data.has_cut(self.config.data.cut))
        is_new_simulation = options["labelled"] and not options.get("only_test_split")
        provenance = self.provenance_with_ids if is_new_simulation else self.provenance
        options.update(provenance=provenance, input_check=self.input_check)
        return EventStream(sources, config, **options).check()

    def to_predict(
        self, sources: Sequence[Source], scorer: Scorer, score_fitted: bool, systematics: bool
    ) -> EventStream:
        """The stream of `sources` from which `scorer` makes an ntuple.

        It chooses the rows that the network was trained on only with `score_fitted`, and can be shifted
        only with `systematics`.
        """
        if systematics and not scorer.config.systematics:
            raise InputError(
                "--systematics: the run declares none. Declare them with --set systematics.NAME=..."
            )
        # A row is flagged only if it is known, never for its id alone.
        return self.stream(
            sources,
            scorer.reading,
            labelled=False,
            weighted=True,
            shifts=scorer.config.systematics if systematics else None,
            first_split=TRAIN if score_fitted else VALIDATION,
            needs_dropped_rows=False,
        )

    def held_out(self, files: Files | None, config: Config, **options: Any) -> EventStream:
        """The stream of the labelled events that the run was not fitted on.

        Args:
            files: paths, globs or URLs; None means the config's, and so by default the run's test split.
            config: the run's, after `--set`.
            **options: the other attributes of `EventStream`.
        """
        is_test_split = files is None and config.data == self.config.data
        sources = self.labelled_sources(files, config)
        return self.stream(
            sources, config, labelled=True, first_split=TEST, only_test_split=is_test_split, **options
        )

    def labelled_sources(self, files: Files | None, config: Config) -> list[Source]:
        """The labelled `files`, or else those of `config`.

        A file of the run keeps its channel and its normalisation, wherever it now is.
        """
        if files is None:
            return find_sources(config.data.files, config.data)
        if config.data.files != self.config.data.files:
            raise InputError("Name the files either as arguments or with --set data.files, not both.")
        sources = given_sources(files, config.data)
        if not any(group.channel or group.cross_section for group in self.config.data.files):
            return sources
        known = []
        for source in sources:
            with open_tree(source, config.data.tree) as tree:
                known.append(self.as_known(source, tree.uuid))
        return known

    def as_known(self, source: Source, uuid: str) -> Source:
        """A labelled `source` with the channel and normalisation that the run gave the file of that `uuid`.

        If the run gave its files those and does not know this one, it raises InputError. Even one file may
        have been merged from several samples. An array in memory is taken with the weights that it has.
        """
        groups = self.config.data.files
        listed = [group for group, own in zip(groups, self.provenance.uuids, strict=True) if own == uuid]
        if len({source.as_listed_in(group) for group in listed}) == 1:
            return source.as_listed_in(listed[0])
        if any(group.channel for group in groups):
            raise InputError(
                f"{self.folder} was trained on files of one class each, and does not know {source}. In place "
                "of FILE, give --set 'data.files=[{files: FILE, channel: NAME}]', or --set data.files=FILE "
                "if data.label holds its labels."
            )
        if groups[0].cross_section and source.events is None:
            raise InputError(
                f"{self.folder} has samples with cross-sections, and does not know that of {source}. "
                "In place of the files, give --set 'data.files=[{files: FILE, cross_section: X, "
                "sum_of_weights: S}, ...]', or --set 'data.files=[FILE, ...]' if they need none."
            )
        return source


def by_name(runs: Sequence[Run]) -> dict[str, Run]:
    """Each of `runs` under its path below the folder that they share."""
    paths = [run.folder.resolve() for run in runs]
    if len(set(paths)) < len(paths):
        raise InputError("Each run must be given once.")
    parent = os.path.commonpath([path.parent for path in paths])
    return {os.path.relpath(path, parent): run for path, run in zip(paths, runs, strict=True)}
