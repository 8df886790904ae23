"""From the paths, globs and URLs that users give to a list of files."""

import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import awkward as ak
import fsspec

from bdgcnn.config.fields import FileGroup
from bdgcnn.errors import InputError
from bdgcnn.outputs import local_path

URL_SCHEMES = ("root", "https", "http")

Files = str | Path | Iterable[str | Path]


@dataclass(frozen=True)
class Source:
    """One input: a local file, a remote one, or an array in memory.

    Attributes:
        location: an absolute path or a URL. It can hold a secret, so messages show `str(source)`.
        channel: the channel of all its events, if they share one.
        events: the array, if the input is not a file.
    """

    location: str
    channel: str | None = None
    events: ak.Array | None = field(default=None, compare=False, repr=False)

    @classmethod
    def in_memory(cls, events: ak.Array) -> "Source":
        """The source for `events`, an awkward array whose fields are branches."""
        if isinstance(events, ak.Array) and isinstance(events.type.content, ak.types.RecordType):
            return cls("the array", events=events)
        raise InputError("The events must be an awkward array with one record of branches for each entry.")

    @property
    def is_remote(self) -> bool:
        """Whether the location is a URL."""
        return "://" in self.location

    @property
    def path(self) -> PurePosixPath:
        """The file's place in a tree of folders; for a URL, below its host."""
        if not self.is_remote:
            return PurePosixPath(self.location)
        url = urlsplit(self.location)
        return PurePosixPath(os.path.normpath(f"/{url.hostname}/{unquote(url.path)}"))

    def __str__(self) -> str:
        """The location without a URL's password and query, which can hold an access token."""
        if not self.is_remote:
            return self.location
        url = urlsplit(self.location)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"

    def describe(self, error: BaseException) -> str:
        """The text of `error` on one line, without the secrets of this file's URL."""
        text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
        if self.is_remote:
            url = urlsplit(self.location)
            for secret in filter(None, (url.query, url.password)):
                text = text.replace(secret, "...").replace(unquote(secret), "...")
        return text[:300].rstrip(".")


def find_sources(groups: Iterable[FileGroup]) -> list[Source]:
    """The files that the `groups` of `data.files` name, in their order.

    A glob's matches are sorted, and a file that is named twice counts once.
    """
    found: dict[str, Source] = {}
    for group in groups:
        for location in chain.from_iterable(map(_expand, group.files)):
            source = Source(location, group.channel)
            first = found.setdefault(location if source.is_remote else os.path.realpath(location), source)
            if first.channel != source.channel:
                raise InputError(
                    f"{source} is listed both as {first.channel or 'labelled by data.label'} and as "
                    f"{source.channel or 'labelled by data.label'}. List it once."
                )
    return list(found.values())


def given_sources(files: Files) -> list[Source]:
    """The sources for `files`: paths, globs or URLs from a command line or a call."""
    names = [files] if isinstance(files, str | Path) else list(files)
    if not names or not all(names):
        raise InputError("An input file's name is empty, or there is none.")
    return find_sources([FileGroup.model_construct(files=tuple(map(os.fspath, names)))])


def _expand(pattern: str) -> list[str]:
    if "://" in pattern:
        matches = _expand_url(pattern)
    else:
        path = local_path(pattern)
        # A name like "run[1].root" means itself if it exists.
        names = [str(path)] if os.path.lexists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = sorted(_absolute(Path(name)) for name in names)
    if not matches:
        shown = Source(pattern)  # without a URL's secrets
        raise InputError(f"There is no file {shown}. Relative paths start at the working directory.")
    return matches


def _absolute(path: Path) -> str:
    # Links keep their own names, except that ".." after a linked folder can only be followed.
    return str(path.parent.resolve() / path.name if ".." in path.parts else path.absolute())


def _expand_url(pattern: str) -> list[str]:
    try:
        url = urlsplit(pattern)
    except ValueError as error:
        raise InputError(f"An input is not a valid URL: {error}.") from None
    source = Source(pattern)
    if url.scheme not in URL_SCHEMES or "::" in url.path:
        raise InputError(f"Cannot read {source}: a URL must be a plain root://, https:// or http:// one.")
    try:
        system, path = fsspec.core.url_to_fs(pattern)
    except (ImportError, ValueError) as error:
        reason = source.describe(error)
        raise InputError(f"Reading {source} needs bdgcnn's extra 'remote': {reason}.") from None
    if "*" not in url.path:
        return [pattern]
    try:
        names = sorted(system.glob(path))
    except OSError as error:
        raise InputError(f"Cannot list {source}: {source.describe(error)}.") from None
    if url.scheme != "root":
        return names
    return [url._replace(path="//" + name.lstrip("/")).geturl() for name in names]
