"""Amounts as people type them. A bare number is refused: Slurm and HTCondor would read it differently."""

import math
import re
from argparse import ArgumentTypeError

_SECONDS_IN = (86_400, 3600, 60, 1)
_MEGABYTES_IN = {"M": 1, "G": 2**10, "T": 2**20}


def seconds(text: str) -> int:
    clock, units = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?"
    match = re.fullmatch(clock, text) or re.fullmatch(units, text)
    parts = match.groups("0") if match else "0000"
    if not (total := sum(int(part) * unit for part, unit in zip(parts, _SECONDS_IN, strict=True))):
        raise ArgumentTypeError(f"expected a time such as 90m, 1d12h or 04:00:00, not {text!r}")
    return total


def megabytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(?:I?B)?", text.upper())
    if not match or not float(match[1]):
        raise ArgumentTypeError(f"expected a size such as 500M or 8G, not {text!r}")
    return math.ceil(float(match[1]) * _MEGABYTES_IN[match[2]])


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive_count(text: str) -> int:
    if not count(text):
        raise ArgumentTypeError("expected 1 or more, not 0")
    return int(text)
