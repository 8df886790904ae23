"""The run folder. docs/output.md describes it; every later release must open what this one writes."""

import hashlib
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from bdgcnn.config import dump_config, validate
from bdgcnn.config.schema import SplitSection
from bdgcnn.data.provenance import Provenance
from bdgcnn.data.ranges import Distributions
from bdgcnn.data.scaling import Scaling
from bdgcnn.data.seen import SeenSample
from bdgcnn.data.target_scale import TargetScale
from bdgcnn.errors import InputError
from bdgcnn.model.devices import pick_device
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member, layer_priors
from bdgcnn.model.migrations import migrated
from bdgcnn.model.model import Model
from bdgcnn.model.reference import Reference
from bdgcnn.model.run import RUN_FILES, Run
from bdgcnn.outputs import local_path, to_json
from bdgcnn.progress import log
from bdgcnn.stats.conformal import CalibrationEvents, Conformal
from bdgcnn.stats.unusual import Usual
from bdgcnn.version import __version__

RUN_FORMAT = 4
CHECKPOINT = "checkpoint.pt"
_MEMBER_KEYS = ("seed", "model", "posterior")
# The stored arrays, by group. These names are part of the format.
_ARRAYS = {
    "calibration": (
        "probabilities",
        "channels",
        "weights",
        "observers",
        "content_hashes",
        "distances",
        "targets",
        "target_means",
        "target_widths",
    ),
    "usual": ("mean", "std"),
    "distributions": ("edges", "shares"),
}
_SCALINGS = {
    "points": "point_scaling",
    "events": "event_scaling",
    "pairs": "pair_scaling",
}
_SEEN_FACTS = ("event_id", "trains_on_test", "has_dropped_rows")
_SEEN_ARRAYS = (
    "content_hashes",
    "splits",
    "folds",
    "split_hashes",
    "id_numbers",
    "outlines",
    "channels",
    "identities",
)

GivenRun = Run | str | Path


def save(run: Run, folder: Path) -> str:
    """Write the files of `run` into `folder`, and return its model hash."""
    weights = safetensors.torch.save(_stored_weights(run.model))
    events = safetensors.numpy.save(_stored_events(run))
    description = _describe_run(run)
    model_hash = _hash(json.loads(to_json(description)), weights, events)
    (folder / "run.json").write_text(to_json({**description, "model_hash": model_hash}))
    (folder / "model.safetensors").write_bytes(weights)
    (folder / "events.safetensors").write_bytes(events)
    (folder / "history.json").write_text(to_json(run.history))
    (folder / "resolved_config.yaml").write_text(dump_config(run.config), encoding="utf-8")
    return model_hash


def _stored_weights(model: Model) -> dict[str, Tensor]:
    return {
        f"member{number}.{name}": tensor.cpu().clone()
        for number, member in enumerate(model.members, 1)
        for name, tensor in member.posterior.state_dict().items()
    }


def _stored_events(run: Run) -> dict[str, np.ndarray]:
    assert run.model.reference
    arrays = {f"reference.{index}": known for index, known in run.model.reference.embeddings.items()}
    parts = (run.model.calibration, run.model.usual, run.model.distributions)
    for (group, names), part in zip(_ARRAYS.items(), parts, strict=True):
        if part:
            arrays |= {f"{group}.{name}": getattr(part, name) for name in names}
    for at, sample in enumerate(run.provenance.seen):
        arrays |= {f"seen.{at}.{name}": getattr(sample, name) for name in _SEEN_ARRAYS}
    return {key: np.ascontiguousarray(array) for key, array in arrays.items() if array is not None}


def _describe_run(run: Run) -> dict[str, Any]:
    """What run.json holds, but for the hash."""
    config = run.config
    inputs = run.model.inputs
    observer = config.binning_observer(run.model.calibration.observers, config.conformal)
    conformal = Conformal(
        run.model.calibration, config.conformal, config.posterior.draws, observer, names=run.channels.names
    )
    thresholds = conformal.probability_thresholds(config.conformal.alpha)
    return {
        "format_version": RUN_FORMAT,
        "package_version": __version__,
        "temperature": run.temperature,
        "width_factors": run.model.width_factors,
        "class_priors": run.class_priors,
        "thresholds": dict(zip(run.channels.names, thresholds, strict=True)),
        "members": [_describe_member(member) for member in run.model.members],
        "sample": run.provenance.as_json(),
        "seen": [
            {"split": sample.split.model_dump(), **{key: getattr(sample, key) for key in _SEEN_FACTS}}
            for sample in run.provenance.seen
        ],
        "target_scales": [asdict(scale) for scale in inputs.target_scales],
        "scaling": {name: asdict(getattr(inputs, field)) for name, field in _SCALINGS.items()},
        "config": config.model_dump(mode="json"),
    }


def _describe_member(member: Member) -> dict[str, Any]:
    return {
        **member.config.model_dump(mode="json", include=set(_MEMBER_KEYS)),
        "fold": member.fold,
        "share": member.share,
        "temperature": member.temperature,
        "diagnostics": member.diagnostics,
        "trained_on": member.trained_on,
        "layer_priors": layer_priors(member.network),
    }


def _hash(description: dict[str, Any], weights: bytes, events: bytes) -> str:
    # From the stored JSON and not from a Config, so that keys added in later releases leave it alone.
    config = description["config"]
    deciding = [config[key] for key in ("channels", "points", "event_features")]
    for member in description["members"]:
        deciding.append([member[key] for key in (*_MEMBER_KEYS, "share", "temperature")])
    if description["format_version"] >= 3:
        deciding += [description["class_priors"], [member["fold"] for member in description["members"]]]
        deciding += [config["posterior"]["draws"], config["conformal"], config["ood"]]
        deciding += [config["targets"], description["width_factors"]]
        deciding += [config["data"][key] for key in ("cut", "objects", "observers", "event_id", "split")]
    if description["format_version"] >= 4:
        deciding += [description["seen"], description["target_scales"], config["data"]["as_in_format_3"]]
        deciding += [config["data"]["arithmetic"]]
    text = json.dumps([deciding, description["temperature"], description["scaling"]])
    return hashlib.sha256(text.encode() + weights + events).hexdigest()


def _group(arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The arrays whose keys start with `prefix`, under the rest of each key."""
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def as_run(run: GivenRun, device: str | None) -> Run:
    """The `run` itself, or the one in that folder, on `device`.

    With no device, a run stays where it is, and a folder gets "auto".
    """
    if not isinstance(run, Run):
        return load(run, device or "auto")
    if device is None or pick_device(device) == run.model.device:
        return run
    return load(run.folder, device)


def _read_checked(folder: Path) -> tuple[dict[str, Any], bytes, bytes, list[dict[str, Any]]]:
    """The folder's description, stored weights, stored events and history, once they match its hash."""
    try:
        description = json.loads((folder / "run.json").read_bytes())
        if description["format_version"] > RUN_FORMAT:
            raise InputError(
                f"{folder} was written by a later bdgcnn than this {__version__}. Upgrade bdgcnn."
            )
        weights, events, history = ((folder / name).read_bytes() for name in RUN_FILES[1:4])
        if _hash(description, weights, events) != description["model_hash"]:
            raise ValueError("its files do not match its model hash")
        return description, weights, events, json.loads(history)
    except InputError:
        raise
    except OSError as error:
        mend = "Give the folder that `train` wrote."
        if os.path.lexists(folder / CHECKPOINT):
            mend = "Its `train` command, run again, will finish it."
        raise InputError(
            f"{folder} is not a finished run: cannot read {error.filename} ({error.strerror}). {mend}"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The run {folder} is damaged or was edited ({error}). Copy it again.") from None


def _load_members(
    description: dict[str, Any], weights: bytes, history: list[dict[str, Any]], origin: str, on: torch.device
) -> list[Member]:
    state = safetensors.torch.load(weights)
    members = []
    for number, stored in enumerate(description["members"], 1):
        config = validate(description["config"] | {key: stored[key] for key in _MEMBER_KEYS}, origin)
        member = Member.untrained(config, on, stored.get("fold"))
        member.posterior.load_state_dict(_group(state, f"member{number}."))
        records = [dict(record) for record in history if record["member"] == number]
        for record in records:
            del record["member"]
        facts = {key: stored[key] for key in ("share", "temperature", "diagnostics")}
        members.append(replace(member, history=records, trained_on=stored.get("trained_on", {}), **facts))
    return members


def _load_scaling(stored: dict[str, list[float]]) -> Scaling:
    return Scaling(**{key: np.array(values, np.float32) for key, values in stored.items()})


def _load_seen(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> SeenSample:
    event_id = None if facts["event_id"] is None else tuple(facts["event_id"])
    split = SplitSection.model_validate(facts["split"])
    return SeenSample(event_id, split, facts["trains_on_test"], facts["has_dropped_rows"], **arrays)


def load(run: str | Path, device: str = "auto") -> Run:
    """Open a run folder, of this release or an earlier one.

    Args:
        run: the folder that `train` wrote.
        device: where to put its networks: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        InputError: if the run is unfinished, damaged or from a later release, or the device cannot be used.
    """
    folder = local_path(run)
    target = pick_device(device)
    description, weights, events, history = _read_checked(folder)
    if os.path.lexists(folder / CHECKPOINT):
        log.warning(
            "A training into %s is unfinished. This is the model that was last saved whole there.", folder
        )
    description, arrays = migrated(description, safetensors.numpy.load(events))
    origin = str(folder / "run.json")
    config = validate(description["config"], origin)
    members = _load_members(description, weights, history, origin, target)
    scalings = {_SCALINGS[name]: _load_scaling(own) for name, own in description["scaling"].items()}
    target_scales = tuple(TargetScale.from_json(scale) for scale in description["target_scales"])
    distributions = _group(arrays, "distributions.")
    seen = tuple(
        _load_seen(facts, _group(arrays, f"seen.{at}.")) for at, facts in enumerate(description["seen"])
    )
    embeddings = {int(index): known for index, known in _group(arrays, "reference.").items()}
    model = Model(
        inputs=Inputs(config, **scalings, target_scales=target_scales),
        members=tuple(members),
        temperature=description["temperature"],
        class_priors=description["class_priors"],
        calibration=CalibrationEvents(**_group(arrays, "calibration.")),
        reference=Reference(embeddings, members) if embeddings else None,
        usual=Usual(**_group(arrays, "usual.")) if embeddings else None,
        distributions=Distributions(**distributions) if distributions else None,
        hash=description["model_hash"],
        width_factors=tuple(description.get("width_factors", ())),
    )
    return Run(folder, model, Provenance.from_json(description["sample"], seen))
