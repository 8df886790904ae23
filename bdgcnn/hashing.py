"""Hashes of arrays, the same on every machine. Stored runs depend on these never changing."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def source_digest(folder: Path) -> str:
    """A hash of all the Python files in and below `folder`, for caches of what that code makes."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def scramble(words: np.ndarray) -> np.ndarray:
    """Mix each of the uint64 `words`, so that each bit of the result depends on every bit of the input.

    This is one step of SplitMix64 (Steele, Lea and Flood, 2014).
    """
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def hash_columns(columns: Iterable[np.ndarray], length: int) -> np.ndarray:
    """One uint64 hash for each row of a table, whose `columns` are 64-bit arrays of shape `[length]`."""
    hashes = np.zeros(length, np.uint64)
    for column in columns:
        hashes = scramble(hashes ^ column.view(np.uint64))
    return hashes


def uniform(hashes: np.ndarray, seed: int = 0) -> np.ndarray:
    """A number in (0, 1) for each of the uint64 `hashes`, unrelated from one `seed` to another.

    It is (n + ½) / 2⁵³, where n is the top 53 bits of the scrambled hash.
    """
    return ((scramble(scramble(hashes) ^ np.uint64(seed)) >> np.uint64(11)) + 0.5) / 2.0**53


def text_code(text: str) -> float:
    """A whole number below 2⁵³ that stands for `text`."""
    return float(int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8]) >> 11)


def text_codes(texts: np.ndarray) -> np.ndarray:
    """The `text_code` of each of the `texts`."""
    distinct, places = np.unique(texts, return_inverse=True)
    return np.array([*map(text_code, distinct.tolist())])[places]


def id_integers(column: np.ndarray) -> np.ndarray:
    """One `column` of an event id as integers. Equal ids give the same ones, whatever type stores them."""
    if column.dtype.kind == "U":
        column = text_codes(column)
    if column.dtype.kind != "f":
        return column.astype(np.int64)
    whole = (column == np.floor(column)) & (np.abs(column) < 2.0**63)
    as_integer = np.where(whole, column, 0).astype(np.int64)
    return np.where(whole, as_integer, column.astype(float).view(np.int64))


def hash_ids(columns: list[np.ndarray]) -> np.ndarray:
    """[entries]: a hash of the event id in `columns`."""
    return hash_columns(map(id_integers, columns), len(columns[0]))
