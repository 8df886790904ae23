"""A ROOT file's TTrees and RNTuples. Only names reach uproot, which would `eval` an expression."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

import awkward as ak
import fsspec
import uproot

from bdgcnn.errors import InputError
from bdgcnn.io.sources import Source
from bdgcnn.io.trees import Tree, reading

TREE_CLASSES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")
BYTES_PER_BLOCK = 2 * 2**20


class RootFile:
    """The ROOT file of a `source`, open for reading. Use it in a `with` block.

    Attributes:
        tree_names: its TTrees and RNTuples.
        size: in bytes, or None if a server does not tell.
        uuid: ROOT's own id of the file, which survives copying.
        identity: changes with the content, unless the file's times are forged.
        last_touched: a local file's ctime in nanoseconds; 0 for a remote one.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.last_touched = 0
        self._resources = ExitStack()
        try:
            self._open()
        except Exception as error:
            self._resources.close()
            reason = source.describe(error)
            raise InputError(f"Cannot open {source}: {reason}. Is it a whole, readable ROOT file?") from None

    def _open(self) -> None:
        location = self.source.location
        # uproot takes ":" in a name for the start of an object's path, but not in a file object or a dict.
        if self.source.is_remote:
            handle: Any = {location: None}
            size, stamp = _remote_size_and_stamp(location)
        else:
            handle = self._resources.enter_context(Path(location).open("rb"))  # noqa: SIM115
            status = Path(location).stat()
            size, stamp = status.st_size, [status.st_mtime_ns]
            self.last_touched = status.st_ctime_ns
        self._file = self._resources.enter_context(
            uproot.open(handle, array_cache=None, minimal_ttree_metadata=False)
        )
        if size is not None and size < self._file.file.fEND:
            raise OSError(f"it is truncated, with {size:,} of its {self._file.file.fEND:,} bytes")
        self.size = size
        self.uuid = str(self._file.file.uuid)
        self.identity = f"{self.uuid} {size} {stamp}"
        classes = self._file.classnames(cycle=False)
        self.tree_names = [name for name, kind in classes.items() if kind in TREE_CLASSES]

    def __enter__(self) -> "RootFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def tree(self, name: str | None) -> "RootTree":
        """The tree called `name` or, with None, the only one. Of several cycles, the last."""
        names = self.tree_names
        if not names:
            raise InputError(f"{self.source} holds no tree. The job that wrote it may have died.")
        advice = f"set data.tree to one of {', '.join(names[:20])}, or to a pattern with * for several."
        if name is None and len(names) > 1:
            raise InputError(f"{self.source} holds several trees: {advice}")
        name = (name or names[0]).lstrip("/")
        if name.partition(";")[0] not in names or (";" in name and name not in self._file.keys(cycle=True)):
            raise InputError(f"{self.source} has no tree {name!r}: {advice}")
        with reading(self.source, f"the tree {name!r}"):
            return RootTree(self, name, self._file[name])


def _remote_size_and_stamp(url: str) -> tuple[int | None, list[Any]]:
    """A remote file's size, if its server tells, and whatever the server says about its last change."""
    system, path = fsspec.core.url_to_fs(url)
    system.invalidate_cache()
    info = system.info(path)
    if url.startswith("http") and len(system.cat_file(path, 0, 4)) > 4:
        raise OSError("its server does not serve byte ranges, so download it first")
    return info["size"], [info.get(key) for key in ("mtime", "ETag", "Last-Modified")]


class RootTree(Tree):
    """The TTree or RNTuple `name` of a `file`, which must stay open. `tree` is uproot's object for it."""

    def __init__(self, file: RootFile, name: str, tree: Any) -> None:
        self._tree = tree
        self._is_ttree = isinstance(tree, uproot.TTree)
        self.kind = "TTree" if self._is_ttree else "RNTuple"
        own = f"/{quote(file.source.tree)}" if file.source.tree else ""
        branches = list(tree.iteritems(recursive=True))
        super().__init__(file.source, name, int(tree.num_entries), branches, file.uuid + own, file.size)
        self.identity, self.last_touched = (
            self.uuid + file.identity.removeprefix(file.uuid),
            file.last_touched,
        )

    @property
    def stored_friends(self) -> list[tuple[str, str, str]]:
        """The alias, the file and the tree of each friend that it records. The file is empty for its own."""
        friends = self._tree.member("fFriends", none_if_missing=True) if self._is_ttree else None
        return [
            (str(own.member("fName")), str(own.member("fTitle")), str(own.member("fTreeName")))
            for own in friends or ()
        ]

    @property
    def has_index(self) -> bool:
        """Whether ROOT would match its entries, as a friend's, by an index and not by position."""
        return self._is_ttree and self._tree.member("fTreeIndex", none_if_missing=True) is not None

    def _array(self, branch: Any, start: int, stop: int) -> ak.Array:
        return branch.array(entry_start=start, entry_stop=stop, array_cache=None)

    def _block_ends(self, branches: Sequence[Any]) -> Iterator[int]:
        """Where an RNTuple's clusters or the largest branch's baskets end, so that none is unpacked twice."""
        if not self._is_ttree:
            yield from (part.num_first_entry for part in self._tree.cluster_summaries)
            return
        largest = max(branches, key=lambda branch: branch.uncompressed_bytes)
        with reading(self.source, f"the branch {largest.name!r}"):
            ends = largest.entry_offsets
        least, start = BYTES_PER_BLOCK * self.entries / max(1, largest.uncompressed_bytes), 0
        for end in ends:
            if end >= start + least:
                yield (start := int(end))
