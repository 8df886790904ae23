"""Runs and ntuples that a release wrote, and the names that this one writes.

The fixtures are never made again.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from toy import CHANNELS, read_metadata, read_ntuple, table

import bdgcnn
from bdgcnn.data.splits import CALIBRATION, TRAIN, assign_splits
from bdgcnn.io.finding import given_sources
from bdgcnn.onnx.check import NEAR_TIE, TOLERANCE, narrowest_choice

FORMATS = sorted((Path(__file__).parents[1] / "fixtures").glob("format_*"))
FITTED = 16
RANKS = ("bdgcnn_pvalue_", "bdgcnn_inset_", "bdgcnn_set_size", "bdgcnn_ood_pvalue")


class Stored:
    """A fixture's run and events, with the ntuple that it wrote then and the one that it writes now."""

    def __init__(self, folder, output):
        self.folder = folder
        self.run = bdgcnn.load(folder / "run", "cpu")
        self.scorer = self.run.scorer()
        file = folder / "events.root"
        (events,) = self.run.to_predict(
            given_sources(file), self.scorer, score_fitted=True, systematics=False
        ).read("reading")
        self.sample = events.sample
        self.splits = assign_splits(self.sample.rows["event_hash"], self.run.config.data.split)
        (path,) = bdgcnn.predict(self.run, file, output, save_draws=True, score_fitted=True)
        self.then = columns_of(folder / "events.bdgcnn.root")
        self.now = columns_of(path)

    def has_near_tie(self, row, draw):
        cloud = self.run.model.inputs.clouds(self.sample.take(np.array([row])))
        return narrowest_choice(self.scorer.networks, draw, cloud) <= NEAR_TIE

    def wrong_rows(self, now):
        """By column, the rows of `now` that differ by more than another processor's rounding explains."""
        then, count = self.then, len(self.sample)
        if self.folder.name in ("format_1", "format_2"):  # which had no such bit
            now = now | {"bdgcnn_status": now["bdgcnn_status"] & ~np.uint32(FITTED)}

        # Rounding can swap two neighbours, but only where that draw's network has them all but tied.
        moved = np.abs(table(now, "draws") - table(then, "draws")).max(axis=2) > TOLERANCE
        swapped = np.zeros(count, bool)
        for row in np.flatnonzero(moved.any(axis=1)):
            swapped[row] = all(self.has_near_tie(row, draw) for draw in np.flatnonzero(moved[row]))

        # A calibration event is tied with its own stored score, so there the last bit decides a rank.
        rounded = (table(now, "prob") != table(then, "prob")).any(axis=1)
        if "bdgcnn_ood_score" in then:
            rounded |= now["bdgcnn_ood_score"] != then["bdgcnn_ood_score"]
        reranked = rounded & self.sample.is_scored & (self.splits == CALIBRATION)

        wrong = {}
        for name in then:
            is_result = name.startswith("bdgcnn_") and name not in ("bdgcnn_entry", "bdgcnn_status")
            tolerance = TOLERANCE if is_result else 0
            close = np.isclose(now[name], then[name], rtol=0, atol=tolerance, equal_nan=True)
            is_right = close.reshape(count, -1).all(axis=1)
            if is_result:
                is_right |= swapped
            if name.startswith(RANKS):
                is_right |= reranked
            if not is_right.all():
                wrong[name] = np.flatnonzero(~is_right).tolist()
        return wrong


def columns_of(path):
    return {name: np.asarray(column) for name, column in read_ntuple(path).items()}


@pytest.fixture(scope="module", params=FORMATS, ids=lambda folder: folder.name)
def stored(request, tmp_path_factory):
    return Stored(request.param, tmp_path_factory.mktemp("stored"))


def test_a_stored_run_predicts_what_it_did_in_every_row(stored):
    assert read_metadata(stored.folder / "events.bdgcnn.root")["model_hash"] == stored.run.model_hash
    for name, column in stored.then.items():
        assert (stored.now[name].dtype, stored.now[name].shape) == (column.dtype, column.shape), name
    assert stored.wrong_rows(stored.now) == {}


def test_one_wrong_draw_without_a_tie_is_not_excused(stored):
    large = np.flatnonzero(stored.sample.rows["size"] > 10)
    row = next(row for row in large if not stored.has_near_tie(row, 2))
    draws = stored.now["bdgcnn_draws_hot"].copy()
    draws[row, 2] += 0.001
    assert stored.wrong_rows(stored.now | {"bdgcnn_draws_hot": draws}) == {"bdgcnn_draws_hot": [row]}


def test_a_stored_run_knows_its_events(stored, tmp_path, no_figures):
    counts = json.loads((stored.folder / "run" / "run.json").read_text())["sample"]["splits"]
    flagged = stored.now["bdgcnn_status"] & FITTED > 0
    assert flagged.sum() == counts["train"]
    assert np.array_equal(flagged, stored.sample.is_scored & (stored.splits == TRAIN))
    result = bdgcnn.evaluate(stored.run, stored.folder / "events.root", output=tmp_path)
    assert result["events"] == counts["test"]


def test_a_stored_run_gives_its_test_split_a_weight_factor_too(stored, tmp_path):
    (path,) = bdgcnn.predict(stored.run, stored.folder / "events.root", tmp_path)
    factors = columns_of(path)["bdgcnn_weight_factor"][stored.sample.is_usable & (stored.splits != TRAIN)]
    split = stored.run.config.data.split
    assert factors == pytest.approx(1 / (split.validation + split.calibration + split.test))


def test_the_arrays_of_format_4_keep_their_names_and_types(run):
    """A change here is a new format: raise its number, and go on reading this one."""
    events = safetensors.numpy.load_file(run.folder / "events.safetensors")
    assert {name: array.dtype.name for name, array in events.items()} == {
        "calibration.channels": "int32",
        "calibration.content_hashes": "uint64",
        "calibration.distances": "float32",
        "calibration.observers": "float32",
        "calibration.probabilities": "float32",
        "calibration.weights": "float64",
        "distributions.edges": "float64",
        "distributions.shares": "float64",
        "reference.0": "float32",
        "reference.1": "float32",
        "seen.0.content_hashes": "uint64",
        "seen.0.split_hashes": "uint64",
        "seen.0.id_numbers": "uint32",
        "seen.0.outlines": "float32",
        "seen.0.channels": "int16",
        "seen.0.splits": "int8",
        "seen.0.folds": "int8",
        "usual.mean": "float64",
        "usual.std": "float64",
    }
    layers = [
        "blocks.0.conv.mlp.0",
        "blocks.0.mix",
        "blocks.1.conv.mlp.0",
        "blocks.1.mix",
        "fuse",
        "head.0",
        "head.1",
    ]
    assert set(safetensors.numpy.load_file(run.folder / "model.safetensors")) == {
        f"{member}.network.{layer}.{part}"
        for member in ("member1", "member2")
        for layer in layers
        for part in ("mean", "log_sigma", "prior_mean", "prior_log_scale")
    } | {"member1.offsets", "member2.offsets"}


def test_run_json_of_format_4_keeps_its_keys(run):
    """The keys within `config` are the user's own, which the fixtures and the docs hold in place."""
    content = json.loads((run.folder / "run.json").read_text())
    assert content["format_version"] == 4
    assert set(content) == {
        "format_version",
        "package_version",
        "temperature",
        "width_factors",
        "class_priors",
        "thresholds",
        "members",
        "sample",
        "seen",
        "target_scales",
        "scaling",
        "config",
        "model_hash",
    }
    assert tuple(content["class_priors"]) == tuple(content["thresholds"]) == CHANNELS

    member = content["members"][0]
    assert set(member) == {
        "seed",
        "model",
        "posterior",
        "fold",
        "share",
        "temperature",
        "diagnostics",
        "trained_on",
        "layer_priors",
    }
    assert set(member["trained_on"]) == {"device", "precision"}
    assert set(member["layer_priors"]["edge1"]) == {"mean", "scale"}

    sample = content["sample"]
    assert set(sample) == {
        "splits",
        "effective_training_events",
        "digests",
        "read",
        "failed_cut",
        "no_points",
        "non_finite",
        "capped",
        "unclaimed_labels",
        "files",
        "by_channel",
        "weights_by_channel",
        "warm_start",
        "recalibrated_from",
        "spectra",
    }
    assert set(sample["splits"]) == set(sample["digests"]) == {"train", "validation", "calibration", "test"}
    assert set(sample["files"][0]) == {"uuid", "channel", "version"}

    assert set(content["seen"][0]) == {"event_id", "split", "trains_on_test", "has_dropped_rows"}
    assert set(content["scaling"]) == {"points", "events", "pairs"}
    for scaling in content["scaling"].values():
        assert set(scaling) == {"centre", "spread", "low", "high"}
