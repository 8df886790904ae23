"""What runs of earlier formats stored, brought into today's shape as they are opened."""

from typing import Any

import numpy as np

from bdgcnn.data.splits import TRAIN, among

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]


def migrated(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """The `description` from run.json and the `arrays` from events.safetensors, in today's format."""
    if description["format_version"] == 1:
        arrays = _from_format_1(arrays, description["config"])
    if description["format_version"] <= 2:
        arrays = _from_format_2(arrays)
    if description["format_version"] <= 3:
        description, arrays = _from_format_3(description, arrays)
    return description, arrays


def _from_format_1(arrays: Arrays, config: Description) -> Arrays:
    """It kept only the true channel's probability of a calibration event."""
    true = arrays.pop("calibration.true_probabilities")
    channels = arrays["calibration.channels"]
    probabilities = np.full((*true.shape, len(config["channels"])), np.nan, np.float32)
    probabilities[:, np.arange(len(channels)), channels] = true
    observers = np.full((len(channels), len(config["data"]["observers"])), np.nan, np.float32)
    return arrays | {
        "calibration.probabilities": probabilities,
        "calibration.observers": observers,
        "calibration.content_hashes": np.zeros(len(channels), np.uint64),
        "calibration.distances": np.zeros((0, len(channels)), np.float32),
        "fitted.inherited": np.zeros(0, np.uint64),
    }


def _from_format_2(arrays: Arrays) -> Arrays:
    """It did not keep each event's split. One found by content alone is taken for a training event."""
    contents = np.union1d(arrays["fitted.by_content"], arrays["fitted.inherited"])
    return arrays | {
        "seen.identities": arrays["fitted.by_content_and_id"],
        "seen.contents": contents,
        "seen.splits": np.full(len(contents), TRAIN, np.int8),
        "seen.folds": np.zeros(len(contents), np.int8),
        "seen.inherited": arrays["fitted.inherited"],
    }


def _from_format_3(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """It had one record for all its samples, and its networks go on reading files by its rules."""
    config, sample = description["config"], description["sample"]
    is_inherited = among(arrays["seen.inherited"], arrays["seen.contents"])
    facts = {
        "event_id": config["data"]["event_id"],
        "split": config["data"]["split"],
        "trains_on_test": sample.get("trains_on_test", False),
        "has_dropped_rows": sample.get("knows_dropped_rows", False),
    }
    seen = [(facts, ~is_inherited)]
    if is_inherited.any():
        # Its ids and the shares of its splits were not kept. The default shares stand in for those.
        seen.insert(0, (facts | {"event_id": None, "split": {}, "trains_on_test": False}, is_inherited))
    names = {"content_hashes": "seen.contents", "splits": "seen.splits", "folds": "seen.folds"}
    moved = {
        f"seen.{at}.{new}": arrays[old][rows]
        for at, (_, rows) in enumerate(seen)
        for new, old in names.items()
    }
    moved[f"seen.{len(seen) - 1}.identities"] = arrays["seen.identities"]
    scaling = dict(description["scaling"])
    of_targets = scaling.pop("targets", {"centre": [], "spread": []})
    return description | {
        "config": config | {"data": config["data"] | {"as_in_format_3": True, "arithmetic": "numpy"}},
        "seen": [facts for facts, _ in seen],
        "scaling": scaling,
        "target_scales": [
            {"centre": centre, "spread": spread}
            for centre, spread in zip(of_targets["centre"], of_targets["spread"], strict=True)
        ],
    }, arrays | moved
