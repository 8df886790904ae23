"""The settings that are chosen from the size of the sample. docs/config.md has the rule as a table."""

from typing import Any

import numpy as np

from bdgcnn.config import Config
from bdgcnn.progress import log

#: At that many training events: the epochs, and the width. Between them both follow a power law.
EVENTS = (2_000, 15_000, 150_000, 5_000_000)
EPOCHS = (40, 24, 12, 4)
WIDTHS = (32, 32, 48, 96)
STEPS_PER_EPOCH = 1000


def choices(events: int) -> dict[str, dict[str, Any]]:
    """By section, the value of each key that can be "auto", for that many training `events`."""

    def between(values: tuple[int, ...]) -> float:
        return float(np.exp(np.interp(np.log(events), np.log(EVENTS), np.log(values))))

    epochs = round(between(EPOCHS))
    width = 16 * round(between(WIDTHS) / 16)  # the fast back ends need multiples of 16
    batch_size = int(np.clip(2 ** np.floor(np.log2(events / STEPS_PER_EPOCH)), 128, 1024))
    return {
        "model": {"widths": (width,) * 4, "fused_width": 2 * width, "head": (2 * width,)},
        "training": {"epochs": epochs, "batch_size": batch_size, "patience": max(3, epochs // 2)},
    }


def sized(config: Config, events: int) -> Config:
    """`config` with every key that is "auto" chosen for that many training `events`."""
    sections = {"model": config.model, "training": config.training}
    chosen = choices(events)
    # A long schedule's validation NLL can stand still until the rate falls, so given epochs are all run.
    if "epochs" not in config.training.undecided:
        chosen["training"]["patience"] = None
    return config.replace(
        **{
            name: own.replace(**{key: chosen[name][key] for key in own.undecided})
            for name, own in sections.items()
        }
    )


def sized_aloud(given: Config, events: int) -> Config:
    """`sized` for the config `given` and that many `events`, saying in the log what was chosen."""
    config = sized(given, events)
    typed, chosen = given.as_typed(), config.as_typed()
    said = [
        f"{name}.{key} {value}"
        for name in ("model", "training")
        for key, value in chosen[name].items()
        if typed[name][key] != value and value is not None
    ]
    if said:
        log.info("Chosen for %s training events: %s", f"{events:,}", ", ".join(said))
    return config
