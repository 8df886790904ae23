"""What a job tells its user while it runs."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger("bdgcnn")


def progress_bar(total: int, description: str, unit: str) -> tqdm:
    """A bar on a terminal, and nothing in a batch log."""
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        leave=False,
        disable=log.disabled or None,
        dynamic_ncols=True,
    )


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(("warning: " if warning else "") + record.getMessage(), file=stream)
        stream.flush()


def log_to_console() -> None:
    log.handlers = [_AboveTheBar()]
    log.setLevel(logging.INFO)
