"""Output files that appear only when complete and never replace an earlier result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    if path.exists():
        raise FileExistsError(f"{path} already exists")
    partial = path.with_name(path.name + ".partial")
    partial.touch(exist_ok=False)  # also keeps out a second job with the same output
    try:
        yield partial
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
