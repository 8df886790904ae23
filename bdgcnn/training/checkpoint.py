"""An unfinished run on disk. Only the release that wrote it reads it."""

import copy
import io
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bdgcnn.config import Config
from bdgcnn.errors import InputError
from bdgcnn.outputs import atomic_file, to_json
from bdgcnn.progress import log
from bdgcnn.run.folder import CHECKPOINT
from bdgcnn.training.dataset import Dataset
from bdgcnn.version import __version__

# These say where things are, and may change from one machine to the next. Files are compared by content.
MAY_CHANGE: dict[str, Any] = {
    "output": True,
    "data": {"files", "cache"},
    "training": {"device", "tensorboard"},
}

State = dict[str, Any]


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict) or not value:
        yield key, value
    else:
        for name, part in value.items():
            yield from _flat(part, f"{key}.{name}".lstrip("."))


def settings_of(config: Config) -> dict[str, str]:
    settings = dict(_flat(config.model_dump(mode="json", exclude=MAY_CHANGE)))
    # Each of these means something else in another order.
    for key, mapping in (
        ("channels", config.channels),
        ("points.define", config.points.define),
        ("model.priors", config.model.priors),
    ):
        settings[f"the order of {key}"] = list(mapping)
    return {key: json.dumps(value) for key, value in {"bdgcnn's version": __version__, **settings}.items()}


def inputs_of(dataset: Dataset, warm_start: str | None) -> dict[str, Any]:
    summary = json.loads(to_json(dataset.summary()))
    files = {
        f"{file['uuid']} {file['channel']}": str(source)
        for file, source in zip(summary["files"], dataset.sources, strict=True)
    }
    return {"files": files, "events": [summary["splits"], summary["digests"]], "warm_start": warm_start}


def changed_settings(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [
        f"{key} was {before.get(key, 'not set')[:200]} and is {now.get(key, 'not set')[:200]}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def changed_inputs(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    old, new = before["files"], now["files"]
    gone, come = (
        [path for key, path in ours.items() if key not in theirs] for ours, theirs in ((old, new), (new, old))
    )
    changes = [f"{path} has been {'changed' if path in gone else 'added'}" for path in come]
    changes += [f"{path} is no longer among the files" for path in gone if path not in come]
    for differs, change in (
        (list(old) != list(new), "the files are in another order"),
        (before["events"] != now["events"], "the events in the files have changed"),
        (before["warm_start"] != now["warm_start"], "the run posterior.warm_start has changed"),
    ):
        changes += [change] * (differs and not changes)
    return changes


class Checkpoint:
    """Each member's latest state. A changed job is refused or, with `overwrite`, starts afresh."""

    def __init__(self, folder: Path, config: Config, overwrite: bool) -> None:
        self.path, self._overwrite, self._lock = folder / CHECKPOINT, overwrite, threading.Lock()
        self.members: dict[int, State] = {}
        self._job: dict[str, Any] = {"settings": settings_of(config)}
        self._earlier: dict[str, Any] = {}
        if self.path.exists():
            try:
                stored = torch.load(self.path, "cpu", weights_only=True)
                self._earlier, self.members = stored["job"], stored["members"]
                changes = changed_settings(self._earlier["settings"], self._job["settings"])
            except Exception:  # a damaged file can fail in any way
                changes = [f"its {CHECKPOINT} cannot be read"]
            self._check(changes)

    def check_inputs(self, inputs: dict[str, Any]) -> None:
        self._job["inputs"] = inputs
        if self.members:
            self._check(changed_inputs(self._earlier["inputs"], inputs))
        if self.members:
            log.info("Going on with the unfinished run in %s", self.path.parent)

    def _check(self, changes: list[str]) -> None:
        if not changes:
            return
        text = "; ".join(changes[:5]) + f"; and {len(changes) - 5} more" * (len(changes) > 5)
        if not self._overwrite:
            raise InputError(
                f"{self.path.parent} holds an unfinished run, but {text}. Undo that to go on with it, choose "
                "another output, or pass --overwrite to start afresh."
            )
        log.warning("Starting afresh in %s, since %s.", self.path.parent, text)
        self.members = {}

    def save(self, number: int, state: State) -> None:
        """Members train side by side, so each hands in a copy that stands still."""
        with self._lock:
            self.members[number] = copy.deepcopy(state)
            with atomic_file(self.path, overwrite=True) as file:
                # Through memory, since torch would hide the reason for a failed write.
                torch.save({"job": self._job, "members": self.members}, content := io.BytesIO())
                file.write(content.getbuffer())
