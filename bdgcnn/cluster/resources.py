"""What a job asks of the cluster."""

import sys
from dataclasses import dataclass, replace

from bdgcnn.errors import InputError

LONGEST_DEFAULT_MARGIN = 300


@dataclass(frozen=True)
class Resources:
    """`gpus`, `processes` and `megabytes` are for each node, and `cpus` for each process."""

    nodes: int = 1
    gpus: int = 0
    processes: int = 1
    cpus: int = 1
    megabytes: int | None = None
    seconds: int | None = None
    margin: int | None = None
    requeues: int = 20
    at_once: int | None = None
    partition: str | None = None
    requirements: str | None = None
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    python: str = sys.executable

    def __post_init__(self) -> None:
        if self.gpus not in (0, self.processes):
            raise InputError("Each GPU gets one process. Leave out --processes, or make it equal to --gpus.")
        if self.seconds and self.margin and self.margin >= self.seconds:
            raise InputError("--margin leaves no time to work. Make it shorter than --time.")
        for text in (*self.directives, self.partition or "", self.requirements or ""):
            if not text.isprintable():
                raise InputError(f"A scheduler's directive must be one line of text, unlike {text!r}.")

    @property
    def is_distributed(self) -> bool:
        return self.nodes * self.processes > 1

    @property
    def seconds_to_save(self) -> int:
        """How long before the time limit the command is told to stop."""
        quarter = max(1, self.seconds // 4) if self.seconds else LONGEST_DEFAULT_MARGIN
        return self.margin or min(quarter, LONGEST_DEFAULT_MARGIN)

    def for_one_process(self) -> "Resources":
        return replace(self, nodes=1, processes=1, gpus=min(self.gpus, 1))
