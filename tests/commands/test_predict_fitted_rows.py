"""`predict` and the events that the network was trained on."""

import shutil

import awkward as ak
import numpy as np
import pytest
import uproot
from toy import predicted, read_ntuple, table, take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.data.splits import TRAIN, assign_splits
from bdgcnn.hashing import hash_ids

pytestmark = pytest.mark.usefixtures("no_figures")

TRAINING = toy_events(1500, seed=1)


def in_training_split(run, events):
    return assign_splits(hash_ids([events["run"], events["event"]]), run.config.data.split) == TRAIN


def flagged(ntuple):
    return np.asarray(ntuple["bdgcnn_status"] & 16 > 0)


def test_training_rows_are_flagged_and_scored_only_on_request(run, training_file, tmp_path, cli):
    status, text = cli("predict", run.folder, training_file, "--output", tmp_path / "plain")
    assert status == 0
    assert cli("predict", run.folder, training_file, "--output", tmp_path / "all", "--score-fitted")[0] == 0
    plain, scored = (read_ntuple(tmp_path / name / "train.bdgcnn.root") for name in ("plain", "all"))
    trained_on = in_training_split(run, TRAINING)
    assert np.array_equal(flagged(plain), trained_on) and np.array_equal(flagged(scored), trained_on)
    assert np.array_equal(plain["bdgcnn_pred"] == -1, trained_on)
    assert np.isnan(table(plain, "prob")[trained_on]).all() and np.isfinite(table(scored, "prob")).all()
    assert np.array_equal(table(plain, "prob")[~trained_on], table(scored, "prob")[~trained_on])
    assert f"{trained_on.sum():,} rows, with {trained_on.mean():.2%} of the weight" in text


def test_the_share_of_the_weight_normalises_the_rest(training_file, tmp_path):
    run = bdgcnn.train(toy_config(training_file, tmp_path / "run", data__weight="w", training__epochs=1))
    (path,) = bdgcnn.predict(run, training_file, tmp_path)
    fitted, is_scored = (
        bdgcnn.read_metadata(path)["fitted"],
        np.asarray(read_ntuple(path)["bdgcnn_pred"] >= 0),
    )
    assert fitted["rows"] == (~is_scored).sum() == run.provenance.splits["train"]
    assert TRAINING["w"][is_scored].sum() / (1 - fitted["weight_share"]) == pytest.approx(TRAINING["w"].sum())
    with uproot.open(path) as file:
        totals = dict(zip(file["bdgcnn_totals"].axis().labels(), file["bdgcnn_totals"].values(), strict=True))
    assert totals["fitted_weight"] / totals["total_weight"] == pytest.approx(fitted["weight_share"])


def test_they_are_found_in_a_renamed_file(run, training_file, tmp_path):
    (path,) = bdgcnn.predict(run, shutil.copy(training_file, tmp_path / "renamed.root"), tmp_path)
    assert np.array_equal(flagged(read_ntuple(path)), in_training_split(run, TRAINING))


@pytest.mark.parametrize("keeps_ids", [True, False])
def test_they_are_found_in_a_skim_that_was_merged_with_new_events(run, tmp_path, keeps_ids):
    skim, new = take(TRAINING, np.arange(0, 1500, 50)), toy_events(3000, 5)
    merged = {name: ak.concatenate([new[name], skim[name]]) for name in skim if keeps_ids or "hit_" in name}
    expected = np.concatenate([np.zeros(3000, bool), in_training_split(run, skim)])
    assert np.array_equal(flagged(predicted(run, merged, tmp_path)), expected)


@pytest.mark.parametrize("settings", [[], ["data.cut=energy > 9"]])
def test_other_events_with_the_same_ids_are_not_mistaken_for_them(run, tmp_path, settings):
    others = toy_events(1500, 6) | {"run": TRAINING["run"], "event": TRAINING["event"]}
    assert not flagged(predicted(run, others, tmp_path, settings=settings)).any()


def test_a_recalibrated_run_still_knows_them(run, new_file, tmp_path):
    again = bdgcnn.recalibrate(run, new_file, output=tmp_path / "run")
    assert np.array_equal(flagged(predicted(again, TRAINING, tmp_path)), in_training_split(run, TRAINING))
    assert not flagged(predicted(again, toy_events(900, 2), tmp_path, "calibrated_on")).any()


def test_without_ids_a_cloud_is_flagged_if_any_of_its_copies_was_trained_on(tmp_path):
    clouds = toy_events(200, 7, sizes=np.full(200, 8))
    twice = take(clouds, np.tile(np.arange(200), 2)) | {"event": np.arange(400)}
    file = write_tree(tmp_path / "twice.root", twice)
    run = bdgcnn.train(toy_config(file, tmp_path / "run", training__epochs=1, posterior__members=1))
    first, second = in_training_split(run, twice).reshape(2, 200)
    hits = {name: column for name, column in clouds.items() if "hit_" in name}
    assert (first != second).any()
    assert np.array_equal(flagged(predicted(run, hits, tmp_path)), first | second)
