"""One input: where it is, and how to speak of it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import awkward as ak

from bdgcnn.config.fields import FileGroup, FriendSection
from bdgcnn.io.arrays import EventArray

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
#: The location of an array, and so the `data.files` of a run that was trained on one.
IN_MEMORY = "the array in memory"

#: Paths, globs or URLs; or, in their place, one array of events.
Files = str | Path | Iterable[str | Path] | ak.Array


@dataclass(frozen=True)
class Source:
    """One input: a local file, a remote one, or an array in memory.

    Attributes:
        location: an absolute path or a URL. It can hold a secret, so messages show `str(source)`.
        channel: the channel of all its events, if they share one.
        events: the array, if the input is not a file.
        content_id: a hash of the columns of that array that are read, if a run is to know it again.
        tree: the one to read, if it is one of several of the file's that are inputs.
        friends, event_id: the trees that add branches, and the branches by which they are matched.
        cross_section, sum_of_weights: of the sample that it is a part of, if that has them.
    """

    location: str
    channel: str | None = None
    events: EventArray | None = field(default=None, compare=False, repr=False)
    tree: str | None = None
    friends: tuple[FriendSection, ...] = ()
    event_id: tuple[str, ...] = ()
    content_id: str = ""
    cross_section: float | None = None
    sum_of_weights: float | None = None

    @classmethod
    def in_memory(cls, events: Any) -> "Source":
        """The source for `events`, an awkward array whose fields are branches."""
        return cls(IN_MEMORY, events=events if isinstance(events, EventArray) else EventArray(events))

    @property
    def norm(self) -> float:
        """The factor on its events' weights: the cross-section over the sum of weights, or else 1."""
        return self.cross_section / self.sum_of_weights if self.cross_section and self.sum_of_weights else 1.0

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

    @property
    def is_parquet(self) -> bool:
        """Whether its name is that of a Parquet file."""
        return self.path.suffix.lower() in PARQUET_SUFFIXES

    @property
    def public_location(self) -> str:
        """The location without a URL's password and query, which can hold an access token."""
        if not self.is_remote:
            return self.location
        url = urlsplit(self.location)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"

    def __str__(self) -> str:
        return f"{self.public_location}:{self.tree}" if self.tree else self.public_location

    def location_of(self, friend: FriendSection) -> str:
        """Where the file of one `friend` of this input is."""
        folder = self.public_location.rpartition("/")[0]
        return (
            friend.files.replace("{folder}", folder).replace("{stem}", self.path.stem)
            if friend.files
            else self.location
        )

    @property
    def locations(self) -> list[str]:
        """Its own file, and its friends'."""
        return [self.location, *map(self.location_of, self.friends)]

    def as_group(self, shared: Sequence[FriendSection] = ()) -> dict[str, Any]:
        """The item of `data.files` that names just this input, with its friends but for the `shared` ones."""
        friends = [own.model_dump() for own in self.friends if own not in shared]
        group = {
            "files": self.public_location,
            "channel": self.channel,
            "tree": self.tree,
            "friends": friends,
        }
        return group | {"cross_section": self.cross_section, "sum_of_weights": self.sum_of_weights}

    def as_listed_in(self, group: FileGroup) -> "Source":
        """This input with the channel and the normalisation that a run recorded for it, in a `group`."""
        assert not isinstance(group.sum_of_weights, str)
        return replace(
            self,
            channel=group.channel,
            cross_section=group.cross_section,
            sum_of_weights=group.sum_of_weights,
        )

    def describe(self, error: BaseException) -> str:
        """The text of `error` on one line, without the secrets of this file's URL."""
        text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
        if self.is_remote:
            url = urlsplit(self.location)
            for secret in filter(None, (url.query, url.password)):
                text = text.replace(secret, "...").replace(unquote(secret), "...")
        return text[:300].rstrip(".")
