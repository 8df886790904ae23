"""Calling a scheduler's programs."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from bdgcnn.errors import InputError


def call(words: Sequence[str], mend: str, folder: Path | None = None) -> str:
    """What the program prints. `mend` ends the message if it refuses."""
    try:
        done = subprocess.run(
            words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise InputError(
            f"Cannot run {words[0]}: {error.strerror}. Submit from a login node of the cluster, or pass "
            "--dry-run to write the script only."
        ) from None
    if done.returncode:
        reason = " ".join((done.stderr or done.stdout).split()).rstrip(".") or f"status {done.returncode}"
        raise InputError(f"{words[0]} refused: {reason}. {mend}")
    return done.stdout
