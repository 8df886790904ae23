"""Saving an unfinished run, and checking that a job may go on with it. Only the same release reads it."""

import copy
import hashlib
import io
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from bdgcnn.config import Config
from bdgcnn.data.splits import rounded_weights
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.model import Run
from bdgcnn.model.folder import CHECKPOINT
from bdgcnn.outputs import atomic_file
from bdgcnn.progress import log
from bdgcnn.training.dataset import Dataset
from bdgcnn.version import __version__

# These say where things are, and may change from one machine to the next. Files are compared by content.
MAY_CHANGE = ("output", "data.files", "data.cache", "training.device", "training.tensorboard")
RATES = ("training.learning_rate", "posterior.swag.learning_rate")

State = dict[str, Any]


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict) or not value:
        yield key, value
    else:
        for name, part in value.items():
            yield from _flat(part, f"{key}.{name}".lstrip("."))


def settings_of(config: Config) -> dict[str, str]:
    """The keys of `config` that must not change while a run is unfinished, each with its value as JSON."""
    settings = {key: value for key, value in _flat(config.as_typed()) if key not in MAY_CHANGE}
    # Each of these means something else in another order.
    settings["the order of channels"] = list(config.channels)
    settings["the order of points.define"] = list(config.points.define)
    settings["the order of targets"] = list(config.targets)
    settings["the order of systematics"] = list(config.systematics)
    settings["the order of model.priors"] = list(config.model.priors)
    return {key: json.dumps(value) for key, value in {"bdgcnn's version": __version__, **settings}.items()}


def inputs_of(stream: EventStream, warm_start: Run | None) -> dict[str, Any]:
    """What identifies the files of `stream` and the run `warm_start`, without reading an event."""
    files = [[f"{file.known_as.version} {file.source.channel}", str(file.source)] for file in stream.files]
    return {"files": files, "warm_start": warm_start.model_hash if warm_start else None}


def events_of(dataset: Dataset) -> str:
    """A hash of the rows of `dataset` in their order, which decides every batch."""
    digest = hashlib.sha256()
    for part in np.array_split(dataset.sample.rows, 1 + len(dataset.sample) // 65_536):
        for column in (part["content_hash"], part["event_hash"], part["channel"], rounded_weights(part)):
            digest.update(column.tobytes())
    return digest.hexdigest()


def changed_settings(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """A phrase for each key that differs between `before` and `now`, two results of `settings_of`."""
    return [
        f"{key} was {before.get(key, 'not set')[:200]} and is {now.get(key, 'not set')[:200]}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def changed_inputs(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A phrase for each way in which `now` differs from `before`, two results of `inputs_of`.

    The events are compared only if they have been read, so that `now` has their hash.
    """
    old, new = ([key for key, _ in inputs["files"]] for inputs in (before, now))
    only_old, only_new = set(old) - set(new), set(new) - set(old)
    gone = [path for key, path in before["files"] if key in only_old]
    come = [path for key, path in now["files"] if key in only_new]
    changes = [f"{path} has been {'changed' if path in gone else 'added'}" for path in come]
    changes += [f"{path} is no longer among the files" for path in gone if path not in come]
    if changes:
        return changes
    if old != new:
        return ["the files are in another order"]
    if "events" in now and before["events"] != now["events"]:
        return ["the events, or their order, have changed"]
    return ["the run posterior.warm_start has changed"] if before["warm_start"] != now["warm_start"] else []


class Checkpoint:
    """The latest state of each member, in one file in the run's `folder`.

    A file that is there already is read. If it was made with another `config` or other inputs, it is refused
    with an InputError or, with `overwrite`, set aside so that the training starts afresh.
    """

    def __init__(self, folder: Path, config: Config, overwrite: bool) -> None:
        self.path = folder / CHECKPOINT
        self._overwrite = overwrite
        self._lock = threading.Lock()
        self.states: dict[int, State] = {}
        self._identity: dict[str, Any] = {"settings": settings_of(config)}
        self._earlier: dict[str, Any] = {}
        if self.path.exists():
            try:
                stored = torch.load(self.path, "cpu", weights_only=True)
                self._earlier = stored["identity"]
                self.states = stored["states"]
                now = self._identity["settings"]
                # The same rates would only diverge again.
                excused = {key: now[key] for key in RATES} if self._earlier.get("diverged") else {}
                changes = changed_settings(self._earlier["settings"] | excused, now)
            except Exception:  # a damaged file can fail in any way
                changes = [f"its {CHECKPOINT} cannot be read"]
            self._check(changes)

    def check_inputs(self, inputs: dict[str, Any]) -> None:
        """Note the `inputs` (`inputs_of`, with the hash of the events), and compare with the saved ones."""
        self._identity["inputs"] = inputs
        if self.states:
            self._check(changed_inputs(self._earlier["inputs"], inputs))

    def _check(self, changes: list[str]) -> None:
        if not changes:
            return
        text = "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if len(changes) > 5 else "")
        if not self._overwrite:
            raise InputError(
                f"{self.path.parent} holds an unfinished run, but {text}. Undo that to go on with it, choose "
                "another output, or pass --overwrite to start afresh."
            )
        log.warning("Starting afresh in %s, since %s.", self.path.parent, text)
        self.states = {}

    def save(self, number: int, state: State) -> None:
        """Write the file, with `state` as the latest of the member with that `number`."""
        with self._lock:
            # A copy, since this member trains on while another one writes the file.
            self.states[number] = tree_map_only(torch.Tensor, torch.Tensor.cpu, copy.deepcopy(state))
            self._write()

    def mark_diverged(self) -> None:
        """Record that the loss stopped being finite, so that the next job may lower the learning rates."""
        self._identity["diverged"] = True
        self._write()

    def _write(self) -> None:
        # Through memory, since torch would hide the reason for a failed write.
        content = io.BytesIO()
        torch.save({"identity": self._identity, "states": self.states}, content)
        with atomic_file(self.path, overwrite=True) as file:
            file.write(content.getbuffer())
