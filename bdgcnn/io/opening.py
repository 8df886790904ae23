"""Opening an input's tree, with its friends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from bdgcnn.config.fields import FriendSection
from bdgcnn.errors import InputError
from bdgcnn.io.columnar import ArrayTree, open_parquet
from bdgcnn.io.friends import MatchedFriend
from bdgcnn.io.root_files import RootFile, RootTree
from bdgcnn.io.sources import Source
from bdgcnn.io.trees import Tree


@contextmanager
def _alone(source: Source, name: str | None) -> Iterator[Tree]:
    if source.events is not None:
        yield ArrayTree(source, source.events)
    elif source.is_parquet:
        with open_parquet(source) as tree:
            yield tree
    else:
        with RootFile(source) as file:
            yield file.tree(source.tree or name)


def _stored_location(main: Source, recorded: str) -> str:
    """Where a friend's file is, from the name that ROOT `recorded`. It never leads to another host."""
    name = PurePosixPath(recorded)
    if not recorded:
        return main.location
    if main.is_remote:
        return main.location_of(FriendSection(files=f"{{folder}}/{name.name}"))
    folder = Path(main.location).parent
    # Files are often moved together, and ROOT recorded the path that was given to it.
    return str(
        next((own for own in (folder / name, folder / name.name) if own.is_file()), folder / name.name)
    )


def _tree_beside(main: str, friend: FriendSection) -> str | None:
    """The friend's tree. A * in its folder stands for the folder of the `main` tree."""
    folder, _, name = (friend.tree or "").rpartition("/")
    return f"{main.rpartition('/')[0]}/{name}" if "*" in folder else friend.tree


@contextmanager
def open_tree(source: Source, name: str | None) -> Iterator[Tree]:
    """Open the tree of a `source`: its own if it names one, or the one called `name`, or the only one.

    A friend that is absent is an error only once a branch is missing: data have no friend of labels.
    """
    with ExitStack() as stack:
        tree = stack.enter_context(_alone(source, name))
        wanted: list[tuple[str, str | None, str, FriendSection | None]] = [
            (source.location_of(own), _tree_beside(tree.name, own), "", own) for own in source.friends
        ]
        for alias, recorded, stored_name in tree.stored_friends if isinstance(tree, RootTree) else ():
            wanted.append((_stored_location(source, recorded), stored_name, alias, None))
        for location, tree_name, alias, declared in wanted:
            try:
                other = stack.enter_context(_alone(Source(location), tree_name))
            except InputError as error:
                if declared and declared.files and Path(location).exists():
                    raise
                tree.absent_friends.append(f"A friend may have it. {error}")
                continue
            # ROOT pairs a stored friend's entries in their order, unless it has an index.
            by_position = (
                declared.by_position if declared else not (isinstance(other, RootTree) and other.has_index)
            )
            alias = alias or other.name.rpartition("/")[2]
            alias = "friend" if alias == tree.name.rpartition("/")[2] else alias
            tree.friends.append(MatchedFriend(tree, other, alias, bool(declared), by_position))
            tree.identity += f" {other.identity}"
            tree.version += f" {other.version}" if declared else ""
            tree.last_touched = max(tree.last_touched, other.last_touched)
        yield tree
