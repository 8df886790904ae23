"""A tree, whatever stores it: its own branches, its friends', and those that are derived from them."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError, JobError, suggestion
from bdgcnn.io.derived import Recipe, recipe_for
from bdgcnn.io.jagged import values_per_entry
from bdgcnn.io.sources import Source

MAX_VALUES_PER_ENTRY = 1_000_000
_LIST_TYPES = (ak.types.ListType, ak.types.RegularType)


@dataclass(frozen=True)
class BranchType:
    """Numbers or text of `dtype`, inside `depth` levels of lists."""

    dtype: np.dtype
    depth: int


class Friend(Protocol):
    """Another `tree`, whose branches go by their own names and by `alias`.name.

    `is_declared` says whether the config names it. `bdgcnn.io.friends` has the one kind there is.
    """

    tree: "Tree"
    alias: str
    is_declared: bool

    def read(self, name: str, start: int, stop: int) -> ak.Array:
        """Its branch `name` for the main tree's entries from `start` to `stop`."""


class Tree(ABC):
    """Branches that are read by name.

    Args:
        source, name, entries: where it is, what it is called, and its length.
        branches: each one's path, and whatever `_array` takes for it.
        uuid, size: of its file.

    Attributes:
        uuid: survives copying.
        identity, last_touched: change with the content, its friends' included.
        version: unlike `identity`, it stays when the file is copied. Unlike `uuid`, it changes with an
            update.
        friends, absent_friends: those that add branches, and why any others do not.
        merged: the columns of `points.collections`, which hide branches of the same names.
        as_in_format_3: whether branches are derived as they were for a run of that format or an earlier one.
    """

    kind: str

    def __init__(
        self,
        source: Source,
        name: str,
        entries: int,
        branches: list[tuple[str, Any]],
        uuid: str,
        size: int | None,
    ) -> None:
        self.source, self.name, self.entries = source, name, entries
        self.uuid = self.identity = uuid
        self.last_touched = 0
        self.version = f"{uuid} {size} {entries}"
        self.friends: list[Friend] = []
        self.absent_friends: list[str] = []
        self.merged: dict[str, Recipe] = {}
        self.as_in_format_3 = False
        self._by_path = dict(branches)
        self._times_stored = Counter(path for path, _ in branches)
        self._paths_by_name: dict[str, list[str]] = defaultdict(list)
        for path, branch in self._by_path.items() if self.kind == "TTree" else ():
            self._paths_by_name[branch.name].append(path)
        self._types: dict[str, BranchType] = {}
        self._recipes: dict[str, Recipe | None] = {}
        self._latest: dict[str, tuple[tuple[int, int], ak.Array]] = {}

    @abstractmethod
    def _array(self, branch: Any, start: int, stop: int) -> ak.Array: ...

    @abstractmethod
    def _block_ends(self, branches: Sequence[Any]) -> Iterable[int]: ...

    @cached_property
    def names(self) -> list[str]:
        """Each of its own branches' shortest name that means nothing else."""
        short = {paths[0]: name for name, paths in self._paths_by_name.items() if len(paths) == 1}
        return [short.get(path, path) for path in self._by_path]

    @cached_property
    def leaves(self) -> list[str]:
        """The names of the branches that are not merely the parents of others, and then its friends'."""
        parents = {path.rpartition("/" if self.kind == "TTree" else ".")[0] for path in self._by_path}
        own = [name for name, path in zip(self.names, self._by_path, strict=True) if path not in parents]
        return list(dict.fromkeys([*own, *(name for friend in self.friends for name in friend.tree.leaves)]))

    @property
    def is_blank(self) -> bool:
        """Whether it has neither entries nor branches, as when a job kept no event."""
        return not (self.entries or self._by_path)

    @cached_property
    def _dotted(self) -> dict[str, str]:
        """Paths by names such as p4.fP.fX. Only some of ROOT's members repeat their parent's name."""
        found = {}
        for path in self._by_path:
            parts = path.split("/")
            dotted = parts[0].rstrip(".")
            for parent, part in pairwise(parts):
                dotted = (
                    part if part.startswith(f"{dotted}.") else f"{dotted}.{part.removeprefix(f'{parent}.')}"
                )
            found[dotted] = path
        return found

    def _paths(self, name: str) -> list[str]:
        if name in self._by_path:
            return [name]
        return self._paths_by_name.get(name) or ([self._dotted[name]] if name in self._dotted else [])

    def _holders(self, name: str) -> list[tuple[Friend | None, str]]:
        """Who stores `name`, and under which name: None for this tree, and then its friends."""
        holders: list[tuple[Friend | None, str]] = []
        for friend in (None, *self.friends):
            tree, alias = (friend.tree, friend.alias) if friend else (self, self.name.rpartition("/")[2])
            spellings = (name, name.removeprefix(f"{alias}.")) if self.friends else (name,)
            holders += [(friend, own) for own in spellings if tree._paths(own)][:1]
        return holders

    def _recipe(self, name: str) -> Recipe | None:
        if name not in self._recipes:
            self._recipes[name] = recipe_for(name, self)
        return self._recipes[name]

    def is_stored(self, name: str) -> bool:
        """Whether the tree or a friend stores a branch of that `name`."""
        return bool(self._holders(name))

    def has_own(self, name: str) -> bool:
        """Whether `name` is, or is a member of, a branch of this very tree."""
        return bool(self._paths(name) or self._paths(name.partition(".")[0]))

    def has_unmerged(self, name: str) -> bool:
        """Whether `name` is stored, or derived from what is."""
        if self.is_stored(name):
            return True
        recipe = self._recipe(name)
        return recipe is not None and all(map(self.has_unmerged, recipe.parts))

    def __contains__(self, name: str) -> bool:
        return name in self.merged or self.has_unmerged(name)

    def _branch(self, name: str) -> Any:
        paths = self._paths(name)
        if len(paths) > 1:
            choices = ", ".join(paths)
            raise InputError(f"{self.source}: {name!r} could be any of {choices}. Give the whole path.")
        if (times := self._times_stored[paths[0]]) > 1:
            raise InputError(
                f"{self.source}: the tree {self.name!r} has {times} branches called {name!r}, as when a "
                "later job appends one. ROOT would read the first and uproot the last. Write the file again "
                "with the one that you mean."
            )
        return self._by_path[paths[0]]

    def raw(self, name: str, start: int, stop: int) -> ak.Array:
        """The stored or derived branch `name` from entry `start` to `stop`, of whatever type it is."""
        if holders := self._holders(name):
            (friend, own), *others = holders
            rivals = [other.alias for other, _ in others if other and other.is_declared]
            if rivals and name not in self.source.event_id:
                first = friend.alias if friend else self.name.rpartition("/")[2]
                raise InputError(
                    f"{self.source}: a friend has {name!r} too. Write {first}.{name} or {rivals[0]}.{name}."
                )
            return friend.read(own, start, stop) if friend else self._stored(own, start, stop)
        if recipe := self._recipe(name):
            return self._made(name, recipe, start, stop)
        hint = (
            " ".join(self.absent_friends)
            or suggestion(name, self.leaves)
            or "`bdgcnn inspect` lists the branches."
        )
        raise InputError(f"{self.source}: the tree {self.name!r} has no branch {name!r}. {hint.strip()}")

    def _stored(self, name: str, start: int, stop: int) -> ak.Array:
        if self._latest.get(name, (None,))[0] == (start, stop):
            return self._latest[name][1]
        array = self._array(self._branch(name), start, stop)
        if len(array) != stop - start:
            raise ValueError(f"it has {len(array)} entries where the tree has {stop - start}")
        if array.fields or start == stop:  # several of its fields, or its type, are usually wanted again
            self._latest[name] = (start, stop), array
        return array

    def _made(self, name: str, recipe: Recipe, start: int, stop: int) -> ak.Array:
        parts = [self.raw(part, start, stop) for part in recipe.parts]
        try:
            return recipe.make(*parts)
        except InputError as error:
            raise InputError(f"{self.source}: {name}: {error}") from None

    def _values(self, name: str, start: int, stop: int) -> ak.Array:
        return (
            self._made(name, self.merged[name], start, stop)
            if name in self.merged
            else self.raw(name, start, stop)
        )

    def type_of(self, name: str) -> BranchType:
        """What the branch `name` holds. Raises InputError unless it is numbers, text or lists of them."""
        if name not in self._types:
            try:
                held = kind = self._values(name, 0, 0).type.content
            except InputError:
                raise
            except Exception:  # uproot has many ways to say that it cannot interpret a class
                held, kind = "objects", None
            depth = 0
            # A string is a list of characters, marked by the parameter `__array__`.
            while isinstance(kind, _LIST_TYPES) and not kind.parameter("__array__"):
                kind = kind.content
                depth += 1
            is_text = kind is not None and kind.parameter("__array__") == "string"
            if not (is_text or isinstance(kind, ak.types.NumpyType)) or depth > 2:
                raise InputError(
                    f"{self.source}: the branch {name!r} holds {str(held)[:100]}, but only numbers and "
                    "text, lists of them and lists of such lists can be read. Name a member, as in "
                    f"{name}.pt; `bdgcnn "
                    "inspect` shows the usable branches."
                )
            self._types[name] = BranchType(np.dtype(str if is_text else kind.primitive), depth)
        return self._types[name]

    def read(self, name: str, start: int, stop: int) -> ak.Array:
        """The branch `name` from entry `start` up to, but not including, `stop`: `[entries, ...]`."""
        self.type_of(name)
        return self._within_limit(self._values, name, start, stop)

    def read_unmerged(self, name: str, start: int, stop: int) -> ak.Array:
        """As `read`, for a `name` that a column of `points.collections` may hide, from `start` to `stop`."""
        return self._within_limit(self.raw, name, start, stop)

    def _within_limit(
        self, read: Callable[[str, int, int], ak.Array], name: str, start: int, stop: int
    ) -> ak.Array:
        with reading(self.source, f"the branch {name!r} from entry {start}"):
            array = read(name, start, stop)
        sizes = values_per_entry(array)
        if (sizes > MAX_VALUES_PER_ENTRY).any():
            entry = np.argmax(sizes > MAX_VALUES_PER_ENTRY)
            raise InputError(
                f"{self.source}: entry {start + entry} has {sizes[entry]:,} values in {name!r}; the limit is "
                f"{MAX_VALUES_PER_ENTRY:,}. Skim the file first."
            )
        return array

    def may_have_nulls(self, name: str) -> bool:
        """Whether the file says that the branch `name` can hold a null. No ROOT file does."""
        return False

    def recipe_of(self, name: str) -> Recipe | None:
        """How the branch `name` is made of others; None if it is stored."""
        return self.merged.get(name) or (None if self.is_stored(name) else self._recipe(name))

    def stored_under(self, name: str) -> list[str]:
        """The stored branches that `name` is made of."""
        recipe = None if self.is_stored(name) else self._recipe(name)
        return [own for part in recipe.parts for own in self.stored_under(part)] if recipe else [name]

    def blocks(self, names: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Ranges (start, stop) of entries in which to read the branches `names`, covering the tree."""
        parts = [
            part for name in names for part in (self.merged[name].parts if name in self.merged else [name])
        ]
        holders = [self._holders(own)[0] for part in parts for own in self.stored_under(part)]
        own = [self._branch(name) for friend, name in holders if not friend]
        ends = self._block_ends(own) if own and self.entries else range(0, self.entries, 16_384)
        return pairwise(sorted({0, *(int(end) for end in ends if end < self.entries), self.entries}))


@contextmanager
def reading(source: Source, what: str) -> Iterator[None]:
    """Turn any failure in the block into a message that names the `source`, and `what` was being read."""
    try:
        yield
    except (MemoryError, InputError, JobError):
        raise
    except Exception as error:  # each codec and protocol has its own errors
        problem = f"{source}: cannot read {what}: {source.describe(error)}."
        if source.is_remote:
            raise JobError(f"{problem} The connection dropped, or the file is damaged.") from None
        raise InputError(f"{problem} The file is damaged: fetch or make it again.") from None
