"""`train` and `predict` cut into jobs: one for each member or fold, or for each share of the files."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bdgcnn.analysis.ntuples import PredictionPlan
from bdgcnn.batch.work import JOB, TASK, WORDS, Step, Work, frozen_words, shell_lines, without
from bdgcnn.config import Config, dump_config
from bdgcnn.errors import InputError
from bdgcnn.model import load
from bdgcnn.model.folder import CHECKPOINT
from bdgcnn.outputs import check_free, local_path
from bdgcnn.training.checkpoint import Checkpoint, changed_settings, inputs_of, settings_of
from bdgcnn.training.dataset import with_found_files
from bdgcnn.training.finishing import OWNED, checked_run_folder
from bdgcnn.training.plan import TrainingPlan
from bdgcnn.training.sizing import sized
from bdgcnn.training.start import with_sizes_of


@dataclass(frozen=True)
class TrainingJobs:
    """Works out which jobs a training still needs.

    Attributes:
        plan: the training, checked.
        words: its command as typed, from `train` on.
        only_listing: whether nothing will be submitted. A finished run then counts as done even with
            --overwrite.
    """

    plan: TrainingPlan
    words: Sequence[str]
    only_listing: bool

    @property
    def config(self) -> Config:
        """The training's config, with its settings applied."""
        return self.plan.config

    @property
    def output(self) -> Path:
        """The run's folder, as an absolute path."""
        return local_path(self.config.output).absolute()

    def as_one_job(self) -> Work:
        """One job that trains all members, or none if the run is finished."""
        step = Step("train", self._command(), run=shlex.quote(str(self.output)), resumes=True)
        if self._is_done(self.output, self.config):
            return Work([], outputs=1, missing=[], frozen=self._frozen())
        return Work([step], outputs=1, missing=[str(self.output)], frozen=self._frozen())

    def as_member_jobs(self) -> Work:
        """A job for each member that is not finished, and then one that joins them into the run."""
        spec = self.config.posterior
        if spec.member or spec.members == 1 or self.config.training.fold is not None:
            raise InputError(
                "--members needs posterior.members of 2 or more, and no posterior.member or training.fold."
            )
        parts = {
            at: self.config.replace(posterior=spec.replace(member=at)) for at in range(1, spec.members + 1)
        }
        return self._in_parts("member", "posterior.member", parts)

    def as_fold_jobs(self) -> Work:
        """A job for each fold that is not finished, and then one that joins them into the run."""
        spec = self.config.training
        if spec.fold is not None or spec.folds == 1:
            raise InputError("--folds needs training.folds of 2 or more, and no training.fold.")
        parts = {at: self.config.replace(training=spec.replace(fold=at)) for at in range(spec.folds)}
        return self._in_parts("fold", "training.fold", parts)

    def _in_parts(self, kind: str, key: str, parts: dict[int, Config]) -> Work:
        """The jobs for `parts`, each a `kind` of part whose config has its number under `key`."""
        if (self.output / CHECKPOINT).exists():
            raise InputError(
                f"{self.output} holds an unfinished training of all {kind}s. Continue it without --{kind}s, "
                "or choose another output."
            )
        # Beside the run, so that they and `join` share one cache.
        stem = f"{self.output}_{kind}_"
        folders = {number: Path(f"{stem}{number}") for number in parts}
        # `join` may have been stopped before its report.
        if self._is_done(self.output, self.config) and (self.output / "metrics.json").exists():
            return Work([], outputs=len(folders) + 1, missing=[])
        numbers = [number for number, folder in folders.items() if not self._is_done(folder, parts[number])]
        # --set reads YAML, so the path has quotes of its own inside the shell's.
        output = shlex.quote("output=" + _yaml(stem).removesuffix('"')) + TASK + shlex.quote('"')
        command = [*self._command(), f"--set {key}={TASK}", f"--set {output}"]
        train = Step("train", command, numbers, run=shlex.quote(stem) + TASK, resumes=True)
        join = Step("join", self._join_command(list(folders.values())), run=shlex.quote(str(self.output)))
        return Work(
            steps=[train, join] if numbers else [join],
            outputs=len(folders) + 1,
            missing=[*(str(folders[number]) for number in numbers), str(self.output)],
            # A run does not record the secrets of its URLs, so `join` is given the files again.
            frozen=self._frozen() | frozen_words(["--set", f"data.files={_yaml(self._files())}"]),
        )

    def _command(self) -> list[str]:
        others = without(self.words[1:], options=["--config", "--set"])
        return [f"train --config {JOB}/config.yaml", *shell_lines(others)]

    def _join_command(self, members: Sequence[Path]) -> list[str]:
        options = ["--output", str(self.output), "--device", self.config.training.device]
        if self.plan.overwrite:
            options.append("--overwrite")
        folders = [shlex.quote(str(member)) for member in members]
        return [f"task {WORDS} -- join", *folders, *shell_lines(options)]

    def _files(self) -> list[dict[str, Any]]:
        return [
            source.as_group(self.plan.stream.shared_friends) | {"files": source.location}
            for source in self.plan.stream.sources
        ]

    def _frozen(self) -> dict[str, str]:
        """The config as it is now, so that a later edit, or a new match of a glob, does not reach the job."""
        return {
            "config.yaml": dump_config(
                self.config.with_data(files=self._files(), friends=self.plan.stream.shared_friends)
            )
        }

    def _is_done(self, folder: Path, config: Config) -> bool:
        """Whether the folder holds the run of `config`. Another run there is an error without --overwrite."""
        checked_run_folder(folder, overwrite=True, reads=self.plan.inputs)
        if (folder / CHECKPOINT).exists():
            if not self.plan.overwrite:
                inputs = inputs_of(self.plan.stream, self.plan.warm_start)
                Checkpoint(folder, config, overwrite=False).check_inputs(inputs)  # refuses any change
            return False
        if not (folder / "run.json").exists():
            check_free([folder / name for name in OWNED], self.plan.overwrite)
            return False
        if self.plan.overwrite:
            return (self.only_listing or self._is_of_this_round(folder)) and not self._changes(folder, config)
        if changes := self._changes(folder, config):
            advice = "Choose another output, or pass --overwrite."
            raise InputError(f"{folder} exists, but {changes[0]}. {advice}")
        return True

    def _is_of_this_round(self, folder: Path) -> bool:
        """Whether the run in `folder` was trained after the last `join`, and so is not to be replaced.

        As in one job, --overwrite starts a finished run anew, but continues an unfinished one.
        """
        joined = self.output / "run.json"
        return not joined.exists() or (folder / "run.json").stat().st_mtime_ns > joined.stat().st_mtime_ns

    def _changes(self, folder: Path, config: Config) -> list[str]:
        """In words, how the run in `folder` differs from the one that `config` would give."""
        run = load(folder, "cpu")
        changes = changed_settings(
            settings_of(run.config),
            settings_of(
                sized(
                    with_sizes_of(self.plan.warm_start, with_found_files(config)),
                    run.provenance.splits["train"],
                )
            ),
        )
        theirs = [(file.version, file.channel) for file in run.provenance.files]
        if theirs != [(file.known_as.version, file.source.channel) for file in self.plan.stream.files]:
            changes.append("it was trained on other files")
        if run.provenance.warm_start != self.plan.started_from:
            changes.append("it had another warm start")
        return changes


def _yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def prediction_work(plan: PredictionPlan, words: Sequence[str], shards: int) -> Work:
    """The jobs for the ntuples that a prediction still lacks.

    Args:
        plan: the prediction of all the files, checked.
        words: its command as typed, without the files.
        shards: the most jobs to spread the files over.
    """
    shards = min(shards, len(plan.targets))
    missing = [index for index, target in enumerate(plan.targets) if target not in plan.finished]
    command = [f"task {WORDS} --", f"predict --shard {TASK}/{shards}", *shell_lines(words[1:])]
    step = Step("predict", command, sorted({index % shards + 1 for index in missing}), resumes=True)
    return Work(
        steps=[step] if missing else [],
        outputs=len(plan.targets),
        missing=[str(plan.targets[index]) for index in missing],
        frozen=frozen_words([source.location for source, _ in plan.pairs]),
    )
