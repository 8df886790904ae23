import json

import awkward as ak
import numpy as np
import pytest
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score
from toy import predicted, table, take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.data.reweighting import Reweighting
from bdgcnn.data.sample import row_type


def test_balancing_leaves_the_probabilities_those_of_the_samples_mix(tmp_path, no_figures):
    def uneven(count, seed):
        events = toy_events(count, seed)
        return take(events, (events["label"] == 0) | (np.arange(count) % 6 == 0))

    run = bdgcnn.train(
        toy_config(write_tree(tmp_path / "a.root", uneven(9000, 1)), tmp_path / "run", training__balance=True)
    )
    assert run.class_priors["narrow"] == pytest.approx(0.75, abs=0.03)
    events = uneven(6000, 2)
    np.testing.assert_allclose(
        table(predicted(run, events, tmp_path), "prob").mean(axis=0),
        np.bincount(events["label"]) / len(events["label"]),
        atol=0.025,
    )


def test_a_flattened_spectrum_cannot_be_learned(tmp_path):
    def told_apart_by_energy_alone(count, seed):
        random = np.random.default_rng(seed + 100)
        label = random.integers(0, 2, count)
        return toy_events(count, seed) | {"label": label, "energy": random.normal(20 + 4 * label, 4)}

    file, events = (
        write_tree(tmp_path / "a.root", told_apart_by_energy_alone(6000, 1)),
        told_apart_by_energy_alone(3000, 2),
    )
    areas = {}
    for name, flatten in (("plain", []), ("flat", ["energy"])):
        options = {
            "channels": {"soft": 0, "hard": 1},
            "event_features": "energy",
            "training__flatten": flatten,
            "training__epochs": 3,
        }
        ntuple = predicted(
            bdgcnn.train(toy_config(file, tmp_path / name, **options)), events, tmp_path / name
        )
        hard = np.asarray(ntuple["bdgcnn_prob_hard"])
        areas[name] = roc_auc_score(events["label"], hard), np.abs(hard - 0.5).mean()
        assert np.mean(
            ak.where(events["label"], ntuple["bdgcnn_inset_hard"], ntuple["bdgcnn_inset_soft"])
        ) == pytest.approx(0.95, abs=0.02)
    assert areas["plain"][0] > 0.72 and areas["plain"][1] > 0.15 and areas["flat"][1] < 0.04
    spectra = json.loads((tmp_path / "flat" / "run.json").read_text())["sample"]["spectra"]["energy"]
    before, after = (
        np.abs(np.subtract(*np.cumsum(spectra[when], axis=1))).max() for when in ("before", "after")
    )
    assert before == pytest.approx(
        ks_2samp(*(events["energy"][events["label"] == at] for at in (0, 1))).statistic, abs=0.05
    )
    assert after < 0.04 and (tmp_path / "flat" / "figures" / "spectra.png").exists()


def test_channels_that_do_not_overlap_cannot_be_flattened(training_file, tmp_path):
    with pytest.raises(bdgcnn.InputError, match="hardly overlap"):
        bdgcnn.train(
            toy_config(training_file, tmp_path / "run", data__observers="label", training__flatten="label")
        )


def test_an_observer_with_few_values_is_flattened_too():
    config = bdgcnn.load_config(toy_config("a", "b", training__flatten="energy"))
    rows = np.zeros(300, row_type(config))
    rows["channel"], rows["weight"] = np.arange(300) % 3, 1
    rows["observers"][:, 0] = np.where(np.arange(300) < 9 + 60 * rows["channel"], 3, 1)
    weights = Reweighting.fit(config, rows).weights(rows)
    of_threes = np.bincount(rows["channel"], weights * (rows["observers"][:, 0] == 3))
    np.testing.assert_allclose(of_threes, of_threes[0])
    np.testing.assert_allclose(np.bincount(rows["channel"], weights), 100)


def test_bins_that_a_channel_lacks_are_trained_on_too():
    config = bdgcnn.load_config(toy_config("a", "b", training__flatten="energy"))
    rows = np.zeros(9000, row_type(config))
    rows["channel"], rows["weight"] = np.arange(9000) % 3, 1
    energies = np.random.default_rng(0).uniform(0, 1 + rows["channel"])
    rows["observers"][:, 0] = energies
    weights = Reweighting.fit(config, rows).weights(rows)
    assert weights.min() > 0.3 and weights.sum() == pytest.approx(9000)
    for low, present in ((0.1, 3), (1.1, 2)):
        sums = np.bincount(rows["channel"], weights * (low < energies) * (energies < low + 0.7))[-present:]
        assert sums == pytest.approx(np.full(present, sums.mean()), rel=0.05)
