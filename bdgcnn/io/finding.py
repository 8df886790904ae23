"""From the paths, globs, URLs and lists that users give to their inputs."""

import glob
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from urllib.parse import urlsplit

import fsspec

from bdgcnn.config.fields import FileGroup, FriendSection
from bdgcnn.config.schema import DataSection
from bdgcnn.errors import InputError
from bdgcnn.io.arrays import is_array
from bdgcnn.io.jagged import flat
from bdgcnn.io.ntuple import PARQUET_SUFFIX
from bdgcnn.io.root_files import RootFile
from bdgcnn.io.sources import IN_MEMORY, PARQUET_SUFFIXES, Files, Source
from bdgcnn.outputs import local_path

URL_SCHEMES = ("root", "https", "http")
LIST_SUFFIXES = (".txt", ".list", ".lst")
MAX_LIST_BYTES = 2**26


def find_sources(groups: Iterable[FileGroup], data: DataSection | None = None) -> list[Source]:
    """The inputs that `groups` name, in their order, with the tree and the friends that `data` gives them.

    A glob's matches are sorted, and an input that is named twice counts once.
    """
    shared, event_id, usual_tree = (data.friends, data.event_id, data.tree) if data else ((), (), None)
    found: dict[tuple[str, str | None], Source] = {}
    for group in groups:
        friends = tuple(dict.fromkeys(map(anchored, (*group.friends, *shared))))
        wanted = group.tree or (usual_tree if "*" in (usual_tree or "") else None)
        files = [
            Source(location, group.channel, friends=friends, event_id=event_id)
            for location in chain.from_iterable(map(_expand, group.files))
        ]
        total = _sum_of_weights(group.sum_of_weights, {_real(file): file for file in files}.values())
        for file in files:
            for source in _each_tree(
                replace(file, cross_section=group.cross_section, sum_of_weights=total), wanted
            ):
                first = found.setdefault((_real(source), source.tree or usual_tree), source)
                if first.norm != source.norm:
                    raise InputError(
                        f"{source} is in two groups with different normalisations. List it once."
                    )
                if first.channel != source.channel:
                    raise InputError(
                        f"{source} is listed both as {first.channel or 'labelled by data.label'} and as "
                        f"{source.channel or 'labelled by data.label'}. List it once."
                    )
    return list(found.values())


def _sum_of_weights(given: float | str | None, files: Iterable[Source]) -> float | None:
    """The number that a group's `sum_of_weights` stands for: a branch is added up over all its `files`."""
    if not isinstance(given, str):
        return given
    tree_name, _, branch = given.rpartition("/")
    total = 0.0
    for source in files:
        if source.is_parquet:
            raise InputError(
                f"{source} has no tree {tree_name!r}. For Parquet, give sum_of_weights as a number."
            )
        with RootFile(source) as file:
            if tree_name not in file.tree_names:
                raise InputError(
                    f"sum_of_weights: {source} has no tree {tree_name!r}. It has "
                    f"{', '.join(file.tree_names[:20])}."
                )
            tree = file.tree(tree_name)
            held = tree.type_of(branch)
            if held.depth or held.dtype.kind not in "iuf":
                raise InputError(f"sum_of_weights: in {source}, {given} must have one number for each entry.")
            total += sum(flat(tree.read(branch, *block)).sum(dtype=float) for block in tree.blocks([branch]))
    if not 0 < total < math.inf:
        raise InputError(
            f"sum_of_weights: {given} adds up to {total:g} in {source} and its group. It must be above 0."
        )
    return float(total)


def given_sources(files: Files, data: DataSection | None = None) -> list[Source]:
    """The inputs for `files` from a command line or a call, which are to be read like those of `data`.

    They take its trees if they have them. One of its own files keeps its friends.
    """
    if is_array(files):
        return [Source.in_memory(files)]
    names = list(files) if isinstance(files, Iterable) and not isinstance(files, str | Mapping) else [files]
    # A DataFrame would give the names of its columns.
    if hasattr(files, "columns") or not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError("Give the names of files, or one awkward array whose fields are the branches.")
    if not names or not all(names):
        raise InputError("An input file's name is empty, or there is none.")
    sources = find_sources([FileGroup.model_construct(files=tuple(map(os.fspath, names)))], data)
    groups = data.files if data else ()
    trees = list(dict.fromkeys(group.tree for group in groups if group.tree))
    if trees and not (data and data.tree):
        sources = [own for source in sources for own in _those_present(source, trees)]
    friends = {
        (_real(Source(name)), group.tree): group.friends
        for group in groups
        if group.friends
        for name in group.files
    }
    return [replace(own, friends=(*own.friends, *friends.get((_real(own), own.tree), ()))) for own in sources]


def _real(source: Source) -> str:
    return source.location if source.is_remote else os.path.realpath(source.location)


def anchored(friend: FriendSection) -> FriendSection:
    """The `friend` with a path that means the same from any working directory."""
    if not friend.files or "://" in friend.files or friend.files.startswith("{folder}"):
        return friend
    return friend.replace(files=str(local_path(friend.files).absolute()))


def _each_tree(source: Source, wanted: str | None) -> list[Source]:
    if source.is_parquet or "*" not in (wanted or ""):
        return [replace(source, tree=None if source.is_parquet else wanted)]
    with RootFile(source) as file:
        names = [name for name in file.tree_names if fnmatchcase(name, str(wanted).lstrip("/"))]
        if not names:
            raise InputError(
                f"{source} has no tree like {wanted!r}. It has {', '.join(file.tree_names[:20]) or 'none'}."
            )
    return [replace(source, tree=name) for name in names]


def _those_present(source: Source, trees: list[str]) -> list[Source]:
    if source.is_parquet:
        return [source]
    with RootFile(source) as file:
        return [replace(source, tree=name) for name in trees if name in file.tree_names] or [source]


def _expand(pattern: str) -> Iterator[str]:
    if pattern == IN_MEMORY:
        raise InputError("This run was trained on an array in memory, so it has no files. Name some.")
    matches = _matches(pattern)
    if not matches:
        shown = Source(pattern)  # without a URL's secrets
        raise InputError(f"There is no file {shown}. Relative paths start at the working directory.")
    for name in matches:
        is_list = name.endswith(LIST_SUFFIXES) and "://" not in name
        for location in _listed(Path(name)) if is_list else [name]:
            is_folder = "://" not in location and Path(location).is_dir()
            yield from _parts(Path(location)) if is_folder else [location]


def _parts(folder: Path) -> list[str]:
    """The files of a Parquet data set. Its writer's notes, such as _metadata, start with _ or a dot."""
    found = sorted(
        str(path)
        for path in folder.rglob("*")
        if path.suffix.lower() in PARQUET_SUFFIXES
        and not path.name.endswith(PARQUET_SUFFIX)
        and not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )
    if not found:
        raise InputError(
            f"{folder} is a folder with no Parquet file. For ROOT files, give a pattern: {folder}/*.root."
        )
    return found


def _listed(path: Path) -> Iterator[str]:
    """A relative path in a list may start at the list or at the working directory, if only one has it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LIST_BYTES + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as a list of files in UTF-8: {error}.") from None
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if not lines or len(text) > MAX_LIST_BYTES:
        raise InputError(f"{path} lists no file, or is larger than 64 MB.")
    for line in lines:
        here = _matches(line)
        beside = here if "://" in line else _matches(line, path.parent)
        if here and beside and list(map(os.path.realpath, here)) != list(map(os.path.realpath, beside)):
            raise InputError(f"In {path}, {line} could be {here[0]} or {beside[0]}. Write the whole path.")
        if not (here or beside):
            raise InputError(
                f"{path} lists {Source(line)}, which is neither beside it nor in the working directory."
            )
        yield from here or beside


def _matches(pattern: str, folder: Path = Path()) -> list[str]:
    if "://" in pattern:
        return _expand_url(pattern)
    path = local_path(pattern)
    # A name like "run[1].root" means itself if it exists.
    if os.path.lexists(folder / path):
        return [_absolute(folder / path)]
    names = glob.glob(str(path), root_dir=folder, recursive=True)  # noqa: PTH207
    return sorted(_absolute(folder / name) for name in names)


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
