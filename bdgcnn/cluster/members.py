"""`train` as one job, or as an array of members and then `join`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bdgcnn.cluster.checks import checked_uuids
from bdgcnn.cluster.work import JOB, TASK, WORDS, Step, Work, frozen_words, shell_lines, without
from bdgcnn.config import Config, dump_config
from bdgcnn.data.sources import Source, find_sources
from bdgcnn.errors import InputError
from bdgcnn.outputs import local_path
from bdgcnn.run import load
from bdgcnn.training.calibration import check_run_folder

_NOT_DECIDING: dict[str, Any] = {
    "output": True,
    "data": {"files", "cache"},
    "training": {"device"},
    "posterior": {"member"},
}


@dataclass(frozen=True)
class Training:
    """A checked `train` command. `words` are as typed."""

    config: Config
    sources: Sequence[Source]
    uuids: Sequence[str]
    words: Sequence[str]
    overwrite: bool
    only_listing: bool

    @classmethod
    def checked(cls, config: Config, words: Sequence[str], overwrite: bool, only_listing: bool) -> "Training":
        sources = find_sources(config.data.files)
        if config.posterior.warm_start:
            load(config.posterior.warm_start, "cpu")
        return cls(
            config, sources, checked_uuids(sources, config, labelled=True), words, overwrite, only_listing
        )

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
        if (self.output / "checkpoint.pt").exists():
            raise InputError(
                f"{self.output} holds an unfinished training of all members. Continue it without --members, "
                "or choose another output."
            )
        # Beside the run, so that they and `join` share one cache.
        stem = f"{self.output}_member_"
        folders = {number: Path(f"{stem}{number}") for number in range(1, spec.members + 1)}
        if self._is_done(self.output, None):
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
        if (folder / "checkpoint.pt").exists():
            return False
        if (folder / "run.json").exists():
            if self.overwrite:
                is_kept = self.only_listing or self._is_member_of_this_round(folder)
                return is_kept and not self._differences(folder, member)
            if changed := self._differences(folder, member):
                raise InputError(
                    f"{folder} exists, but was made with other {', '.join(changed)}. Choose another output, "
                    "or pass --overwrite to replace it."
                )
            return True
        check_run_folder(folder, self.overwrite)
        return False

    def _is_member_of_this_round(self, folder: Path) -> bool:
        """As in one job, --overwrite starts a finished run anew, but continues an unfinished one."""
        joined = self.output / "run.json"
        return not joined.exists() or (folder / "run.json").stat().st_mtime_ns > joined.stat().st_mtime_ns

    def _differences(self, folder: Path, member: int | None) -> list[str]:
        run = load(folder, "cpu")
        theirs, ours = (config.model_dump(exclude=_NOT_DECIDING) for config in (run.config, self.config))
        theirs["posterior.member"], ours["posterior.member"] = run.config.posterior.member, member
        theirs["files"] = [(file["uuid"], file["channel"]) for file in run.sample["files"]]
        ours["files"] = [
            (uuid, source.channel) for uuid, source in zip(self.uuids, self.sources, strict=True)
        ]
        # As text, because the order of the channels counts.
        return [f"`{key}`" for key in ours if json.dumps(ours[key]) != json.dumps(theirs[key])]


def _yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
