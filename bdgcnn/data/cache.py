"""The training sample on disk: preprocessed once, then memory-mapped."""

import hashlib
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from bdgcnn.config import Config
from bdgcnn.cores import granted_cores
from bdgcnn.data.fingerprints import FINGERPRINT, fingerprints_of
from bdgcnn.data.sample import Sample, Tally, row_type
from bdgcnn.data.shifts import drawn_from_priors
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.hashing import source_digest
from bdgcnn.io.jagged import starts_of
from bdgcnn.outputs import check_writable, local_path, shared_folder, to_json
from bdgcnn.progress import log, progress_bar

INDEX = "tally.json"
KEY_LENGTH = 32
UNUSED_DAYS = 30
# How many times each event is stored under the systematics, each time at other values of them.
VERSIONS = 4
ROWS_AT_ONCE = 65_536


class Cached(NamedTuple):
    """The preprocessed rows of some files.

    Attributes:
        sample: the usable rows, mapped from disk.
        tally: what became of all the rows.
        dropped: the `FINGERPRINT` of each of the rows that are not usable.
        varied: the same rows under the stream's shifts, `VERSIONS` times; none if it has no shift.
    """

    sample: Sample
    tally: Tally
    dropped: np.ndarray
    varied: list[Sample]


def cached_sample(stream: EventStream) -> Cached:
    """The usable rows of a labelled `stream`, in their order, preprocessed now if no cache has them."""
    config = stream.config
    root = _root(config)
    folder = root / _key(stream)
    if folder.exists():
        log.info("Using the preprocessed sample in %s", folder)
        with suppress(OSError):  # another user's
            (folder / INDEX).touch()
    else:
        try:
            check_writable(root)
        except InputError as error:
            raise InputError(f"data.cache: {error}") from None
        log.info("Preprocessing %d file(s) into %s", len(stream.sources), folder)
        with shared_folder(folder) as stage:
            _build(stream, stage)
    return _open(config, folder, _versions(stream))


def _root(config: Config) -> Path:
    return local_path(config.data.cache or local_path(config.output).absolute().parent / ".bdgcnn-cache")


def prune(config: Config) -> None:
    """Delete the samples in the cache of `config` that no run has used for long, and log its size."""
    sizes: dict[bool, list[int]] = {True: [], False: []}
    for index in _root(config).glob(f"{'[0-9a-f]' * KEY_LENGTH}/{INDEX}"):
        # Another job may prune too, and what is not ours to read or delete stays.
        with suppress(OSError, ValueError, KeyError, TypeError):
            files = json.loads(index.read_text())["bytes"]
            is_old = (
                time.time() - index.stat().st_mtime > UNUSED_DAYS * 86_400 and not index.parent.is_symlink()
            )
            if is_old:
                # Renamed first, so that no job finds half of it.
                shutil.rmtree(index.parent.rename(index.parent.with_suffix(".old")))
            sizes[is_old].append(sum(files.values()))
    if sizes[True]:
        log.info(
            "Deleted %d sample(s) that were unused for %d days: %s MB",
            len(sizes[True]),
            UNUSED_DAYS,
            f"{sum(sizes[True]) / 1e6:,.0f}",
        )
    log.info(
        "The cache %s holds %d sample(s), %s MB",
        _root(config),
        len(sizes[False]),
        f"{sum(sizes[False]) / 1e6:,.0f}",
    )


def _versions(stream: EventStream) -> range:
    """Version 0 is the rows as they are stored."""
    return range(1 + VERSIONS if stream.shifts else 1)


def _key(stream: EventStream) -> str:
    """A hash of everything that the content depends on, including the code that makes it."""
    definition = stream.config.model_dump(include={"data", "channels", "points", "event_features", "targets"})
    for key in ("files", "split", "cache"):
        del definition["data"][key]
    definition["folds"] = stream.config.training.folds
    definition["shifts"] = [
        shift.model_dump(exclude={"strengths"}) for shift in (stream.shifts or {}).values()
    ]
    files = [
        (str(file.source), file.source.as_group(), file.identity, file.last_touched) for file in stream.files
    ]
    # The whole package, so that moving a function to another file cannot take it out of the key.
    code = source_digest(Path(__file__).parents[1])
    return hashlib.sha256(json.dumps([definition, files, code]).encode()).hexdigest()[:KEY_LENGTH]


def _preprocess(stream: EventStream, stage: Path, abandoned: threading.Event, index: int) -> Tally:
    """Write the rows, points and dropped rows of one file into a folder in `stage`, to be joined."""
    tally = Tally()
    folder = stage / str(index)
    folder.mkdir()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _names(_versions(stream))}
        for chunk in stream.read_file(index):
            if abandoned.is_set():
                break
            for version in _versions(stream):
                sample = chunk.sample
                if version:
                    shifts = drawn_from_priors(stream.shifts or {}, sample.rows["split_hash"], version)
                    sample = chunk.under(shifts).otherwise(sample)
                usable = sample.take(chunk.chosen)
                files[f"rows_{version}"].write(usable.rows.tobytes())
                files[f"points_{version}"].write(usable.points.tobytes())
            files["dropped"].write(fingerprints_of(chunk.sample.rows[~chunk.sample.is_usable]).tobytes())
            tally.add(chunk.tally)
    return tally


def _names(versions: range) -> list[str]:
    return ["dropped", *(f"{kind}_{version}" for version in versions for kind in ("rows", "points"))]


def _build(stream: EventStream, stage: Path) -> None:
    """Preprocess the files side by side, and join their parts in the files' order."""
    abandoned = threading.Event()
    preprocess = partial(_preprocess, stream, stage, abandoned)
    total = Tally()
    names = _names(_versions(stream))
    points_so_far = dict.fromkeys(names, 0)
    with (
        ThreadPoolExecutor(granted_cores()) as threads,
        progress_bar(len(stream.sources), "preprocessing", "file") as bar,
    ):
        try:
            for index, tally in enumerate(threads.map(preprocess, range(len(stream.sources)))):
                for name in names:
                    with (stage / str(index) / name).open("rb") as part, (stage / name).open("ab") as whole:
                        if not name.startswith("rows"):
                            shutil.copyfileobj(part, whole)
                            continue
                        while (rows := np.fromfile(part, row_type(stream.config), ROWS_AT_ONCE)).size:
                            rows["start"] = points_so_far[name] + starts_of(rows["size"])
                            points_so_far[name] += int(rows["size"].sum())
                            whole.write(rows.tobytes())
                shutil.rmtree(stage / str(index))
                total.add(tally)
                bar.update()
        finally:
            abandoned.set()
            threads.shutdown(cancel_futures=True)
    if not points_so_far["rows_0"]:
        raise InputError(f"No event is left to train on: {total}. Check data.cut and channels.")
    sizes = {name: (stage / name).stat().st_size for name in names}
    (stage / INDEX).write_text(to_json({"tally": total.as_dict(), "bytes": sizes}))


def _open(config: Config, folder: Path, versions: range) -> Cached:
    def mapped(name: str, dtype: DTypeLike) -> np.ndarray:
        if (folder / name).stat().st_size != stored["bytes"][name]:
            raise ValueError("a file has the wrong size")
        # An empty file cannot be mapped.
        return (
            np.asarray(np.memmap(folder / name, dtype, mode="r"))
            if stored["bytes"][name]
            else np.zeros(0, dtype)
        )

    columns = len(config.points.columns)
    try:
        stored = json.loads((folder / INDEX).read_text())
        sample, *varied = (
            Sample(
                mapped(f"rows_{at}", row_type(config)),
                mapped(f"points_{at}", np.float32).reshape(-1, columns),
            )
            for at in versions
        )
        return Cached(sample, Tally.from_dict(stored["tally"]), mapped("dropped", FINGERPRINT), varied)
    except (OSError, ValueError) as error:
        raise InputError(
            f"The cache {folder} is damaged ({error}). Delete it, and it is made again."
        ) from None
