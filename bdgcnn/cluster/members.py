"""`train` as one job, or as an array of members and then `join`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bdgcnn.cluster.checks import checked_versions
from bdgcnn.cluster.work import JOB, TASK, WORDS, Step, Work, frozen_words, shell_lines, without
from bdgcnn.config import Config, dump_config
from bdgcnn.data.sources import Source, find_sources
from bdgcnn.errors import InputError
from bdgcnn.outputs import check_free, check_writable, local_path
from bdgcnn.run import load
from bdgcnn.run.folder import CHECKPOINT
from bdgcnn.training.calibration import OWNED
from bdgcnn.training.checkpoint import Checkpoint, changed_settings, inputs_of, settings_of
from bdgcnn.training.start import starting_members


@dataclass(frozen=True)
class Training:
    """A checked `train` command. `words` are as typed."""

    config: Config
    sources: Sequence[Source]
    inputs: dict[str, Any]
    words: Sequence[str]
    overwrite: bool
    only_listing: bool

    @classmethod
    def checked(cls, config: Config, words: Sequence[str], overwrite: bool, only_listing: bool) -> "Training":
        sources, (_, warm_start) = (
            find_sources(config.data.files),
            starting_members(config, torch.device("cpu")),
        )
        inputs = inputs_of(sources, checked_versions(sources, config, labelled=True), warm_start)
        return cls(config, sources, inputs, words, overwrite, only_listing)

    @property
    def output(self) -> Path:
        return local_path(self.config.output).absolute()

    def as_one_job(self) -> Work:
        step = Step("train", self._command(), run=shlex.quote(str(self.output)), resumes=True)
        is_done = self._is_done(self.output, self.config.posterior.member)
        return Work([step] * (not is_done), 1, [str(self.output)] * (not is_done), self._frozen())

    def as_member_jobs(self) -> Work:
        spec = self.config.posterior
        if spec.member or spec.members == 1:
            raise InputError("--members needs posterior.members of 2 or more, and no posterior.member.")
        if (self.output / CHECKPOINT).exists():
            raise InputError(
                f"{self.output} holds an unfinished training of all members. Continue it without --members, "
                "or choose another output."
            )
        # Beside the run, so that they and `join` share one cache.
        stem = f"{self.output}_member_"
        folders = {number: Path(f"{stem}{number}") for number in range(1, spec.members + 1)}
        # `join` may have been stopped before its report.
        if self._is_done(self.output, None) and (self.output / "metrics.json").exists():
            return Work([], len(folders) + 1, [])
        numbers = [number for number, folder in folders.items() if not self._is_done(folder, number)]
        # --set reads YAML, so the path has quotes of its own inside the shell's.
        output = shlex.quote("output=" + _yaml(stem).removesuffix('"')) + TASK + shlex.quote('"')
        command = [*self._command(), f"--set posterior.member={TASK}", f"--set {output}"]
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
        return [
            f"task {WORDS} -- join",
            *(shlex.quote(str(member)) for member in members),
            *shell_lines(options + ["--overwrite"] * self.overwrite),
        ]

    def _files(self) -> list[dict[str, str | None]]:
        return [{"files": source.location, "channel": source.channel} for source in self.sources]

    def _frozen(self) -> dict[str, str]:
        """So that editing the config, or a new match of a glob, does not reach a waiting job."""
        config = self.config.replace(data=self.config.data.replace(files=self._files()))
        return {"config.yaml": dump_config(config)}

    def _is_done(self, folder: Path, member: int | None) -> bool:
        """Whether the folder holds this very run. Another run there is an error without --overwrite."""
        config = self.config.replace(posterior=self.config.posterior.replace(member=member))
        if (folder / CHECKPOINT).exists():
            if not self.overwrite:
                Checkpoint(folder, config, overwrite=False).check_inputs(self.inputs)  # refuses any change
        elif not (folder / "run.json").exists():
            check_free([folder / name for name in OWNED], self.overwrite)
        elif not self.overwrite:
            for change in self._changes(folder, config):
                raise InputError(
                    f"{folder} exists, but {change}. Choose another output, or pass --overwrite."
                )
            return True
        elif (self.only_listing or self._is_of_this_round(folder)) and not self._changes(folder, config):
            return True
        check_writable(folder)
        return False

    def _is_of_this_round(self, folder: Path) -> bool:
        """As in one job, --overwrite starts a finished run anew, but continues an unfinished one."""
        joined = self.output / "run.json"
        return not joined.exists() or (folder / "run.json").stat().st_mtime_ns > joined.stat().st_mtime_ns

    def _changes(self, folder: Path, config: Config) -> list[str]:
        run = load(folder, "cpu")
        theirs = [f"{file.get('version')} {file['channel']}" for file in run.sample["files"]]
        changes = changed_settings(settings_of(run.config), settings_of(config))
        changes += ["it was trained on other files"] * (theirs != [key for key, _ in self.inputs["files"]])
        return changes + ["it had another warm start"] * (
            run.sample.get("warm_start") != self.inputs["warm_start"]
        )


def _yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
