"""Matching a friend tree's entries with the main tree's."""

from functools import cached_property

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.hashing import hash_ids
from bdgcnn.io.jagged import flat
from bdgcnn.io.trees import Tree, reading


class MatchedFriend:
    """A `tree` that adds branches to `main`. Nothing is matched until one of them is wanted.

    Args:
        alias: what names its branches where the main tree has the same.
        is_declared: whether the config names it, and not just the file.
        by_position: whether entries may be paired in their order, if there are no event ids to go by.
    """

    def __init__(self, main: Tree, tree: Tree, alias: str, is_declared: bool, by_position: bool) -> None:
        self.main, self.tree, self.alias, self.is_declared = main, tree, alias, is_declared
        self._by_position = by_position
        self.is_used = False

    def refusal(self, problem: str) -> InputError:
        """The error for a `problem` of this friend's."""
        return InputError(
            f"{self.main.source}: its friend {self.tree.name!r} in {self.tree.source} {problem}"
        )

    def _ids(self, tree: Tree) -> np.ndarray:
        names = self.main.source.event_id
        parts = [hash_ids([flat(tree.read(name, *block)) for name in names]) for block in tree.blocks(names)]
        ids = np.concatenate([np.zeros(0, np.uint64), *parts])
        if len(ids) != tree.entries:
            raise self.refusal("cannot be matched, since data.event_id needs one value for each entry.")
        return ids

    @cached_property
    def entries(self) -> np.ndarray | None:
        """[main entries]: the friend's entry for each; None if they are in one order."""
        names = self.main.source.event_id
        if not names or not all(name in self.tree and self.main.has_own(name) for name in names):
            if not self._by_position:
                raise self.refusal(
                    "may be in another order, as a job with several threads leaves it. Set data.event_id to "
                    "branches that both trees have or, if you know their order to be one, give the friend "
                    "by_position: true."
                )
            if self.tree.entries != self.main.entries:
                raise self.refusal(f"has {self.tree.entries:,} entries, and not {self.main.entries:,}.")
            return None
        own, theirs = self._ids(self.main), self._ids(self.tree)
        if np.array_equal(own, theirs):
            return None
        order = np.argsort(theirs)
        first, after = (np.searchsorted(theirs[order], own, side) for side in ("left", "right"))
        if (after - first != 1).any():
            entry = np.argmax(after - first != 1)
            raise self.refusal(
                f"has {(after - first)[entry]} entries with the id of entry {entry}, and must have one. "
                "Check data.event_id."
            )
        if len(np.unique(own)) < len(own):
            raise self.refusal(
                "cannot be matched, since entries of the main tree share an id. Check data.event_id."
            )
        return order[first]

    def read(self, name: str, start: int, stop: int) -> ak.Array:
        """Its branch `name` for the main tree's entries from `start` to `stop`."""
        entries, self.is_used = self.entries, True
        if start == stop:
            return self.tree.raw(name, 0, 0)
        with reading(self.tree.source, f"the branch {name!r}"):
            if entries is None:
                return self.tree.raw(name, start, stop)
            order = np.argsort(entries[start:stop])
            wanted, parts = entries[start:stop][order], []
            for first, last in self.tree.blocks([name]):
                if len(inside := wanted[slice(*np.searchsorted(wanted, [first, last]))]):
                    parts.append(ak.to_packed(self.tree.raw(name, first, last)[inside - first]))
            return ak.to_packed(ak.concatenate(parts)[np.argsort(order)])


class Claims:
    """Notices two inputs that are matched with the same entries of one friend, as when ids start anew."""

    def __init__(self) -> None:
        self._taken: dict[tuple[str, str], np.ndarray] = {}

    def add(self, tree: Tree) -> None:
        """Take in the declared friends that `tree` has read from. Raises InputError for a second claim."""
        for friend in tree.friends:
            if isinstance(friend, MatchedFriend) and friend.is_declared and friend.is_used:
                taken = self._taken.setdefault(
                    (friend.tree.source.location, friend.tree.name), np.zeros(friend.tree.entries, bool)
                )
                own = slice(None) if friend.entries is None else friend.entries
                if taken[own].any():
                    raise friend.refusal(
                        "has entries that an earlier input was matched with too. Give each input its own, "
                        "with {stem} in the friend's files or a * for the folder of its tree."
                    )
                taken[own] = True
