"""Pointing a finished run at new files."""

import os
from collections.abc import Sequence
from pathlib import Path

from bdgcnn.config import Config, with_settings
from bdgcnn.config.schema import FileGroup
from bdgcnn.data.sources import Source, find_sources
from bdgcnn.errors import InputError

Files = str | Path | Sequence[str | Path]


def reading_config(config: Config, settings: Sequence[str]) -> Config:
    """Only how files are read can change once a model is trained."""
    for key in (setting.partition("=")[0].strip() for setting in settings):
        if not key.startswith("data.") or key.startswith("data.split"):
            raise InputError(f"--set {key}: this is fixed by the training. Keys such as data.cut can be set.")
    return with_settings(config, settings)


def given_sources(files: Files) -> list[Source]:
    names = [files] if isinstance(files, str | Path) else files
    if not names or not all(names):
        raise InputError("An input file's name is empty, or there is none.")
    return find_sources([FileGroup(files=tuple(map(os.fspath, names)))])
