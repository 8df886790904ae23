"""Samples with their own cross-sections, and the weight of the events that a run has used up."""

import awkward as ak
import numpy as np
import pytest
import uproot
from toy import read_ntuple, take, toy_config, toy_events, write_tree

import bdgcnn

pytestmark = pytest.mark.usefixtures("no_figures")

# The events, the cross-section, and the sum of weights before the skim.
SAMPLES = {"a": (900, 1.0, 4000.0), "b": (600, 30.0, 5000.0)}


def write_sample(path, events, generated):
    write_tree(path, events)
    with uproot.update(path) as file:
        file.mktree("Runs", {"sumw": float}).extend({"sumw": np.full(2, generated / 2)})
    return str(path)


def config_for(groups, folder, **changes):
    return toy_config(groups, folder / "run", data__tree="events", data__weight="w", **changes)


@pytest.fixture(scope="module")
def normalised(tmp_path_factory):
    """A run on two samples, one of them in two files, and each channel's true share."""
    folder, groups, yields = tmp_path_factory.mktemp("norms"), [], np.zeros(3)
    for seed, (name, (count, section, generated)) in enumerate(SAMPLES.items()):
        events = toy_events(2 * count, seed)
        events = take(events, (events["label"] != seed) | (np.arange(2 * count) % 4 == 0))
        yields += np.bincount(events["label"], events["w"]) * section / generated
        write_sample(folder / f"{name}_1.root", take(events, slice(400)), 0.3 * generated)
        write_sample(folder / f"{name}_2.root", take(events, slice(400, None)), 0.7 * generated)
        total = "Runs/sumw" if seed else generated
        groups.append(
            {"files": str(folder / f"{name}_*.root"), "cross_section": section, "sum_of_weights": total}
        )
    return bdgcnn.train(config_for(groups, folder)), folder, yields / yields.sum()


def test_each_group_counts_by_its_cross_section_over_its_sum_of_weights(normalised):
    run, _, shares = normalised
    assert [*run.class_priors.values()] == pytest.approx(shares, abs=0.04)
    assert [group.sum_of_weights for group in run.config.data.files] == [4000, 4000, 5000, 5000]


def test_its_files_keep_their_normalisation_when_they_are_named_and_in_their_ntuples(
    normalised, new_file, tmp_path
):
    run, folder, _ = normalised
    own, named = (
        bdgcnn.evaluate(run, files, output=tmp_path, overwrite=True) for files in (None, f"{folder}/*.root")
    )
    assert (
        named["accuracy"] == pytest.approx(own["accuracy"]) and own["effective_events"] < 0.6 * own["events"]
    )
    ntuples = bdgcnn.predict(run, f"{folder}/*.root", tmp_path / "ntuples")
    direct, stored = (
        bdgcnn.fractions(run, new_file, simulation=files, output=tmp_path, overwrite=True)["channels"]
        for files in (None, ntuples)
    )
    for name, channel in direct.items():
        assert stored[name]["fraction"] == pytest.approx(channel["fraction"], rel=1e-5)
    with pytest.raises(bdgcnn.InputError, match="does not know that of"):
        bdgcnn.evaluate(run, new_file, output=tmp_path / "merged")
    plain = bdgcnn.evaluate(run, settings=f"data.files={new_file}", output=tmp_path / "plain")
    assert plain["events"] == 900


def test_the_weight_factor_restores_a_trained_and_an_untrained_file_each_and_merged(run, tmp_path):
    own, new = toy_events(1500, seed=1), toy_events(1500, seed=2)
    merged = {name: ak.concatenate([own[name], new[name]]) for name in own}
    (path,) = bdgcnn.predict(run, write_tree(tmp_path / "merged.root", merged), tmp_path)
    ntuple = read_ntuple(path)
    factors = np.asarray(ntuple["bdgcnn_weight_factor"])
    assert np.array_equal(factors == 0, ntuple["bdgcnn_pred"] < 0)
    assert factors[:1500] @ own["w"] == pytest.approx(own["w"].sum(), rel=0.08)
    assert (factors[1500:] == 1).all()
    assert (run.predict(ak.Array(own), score_fitted=True)["bdgcnn_weight_factor"].to_numpy() == 1).all()


def test_a_trained_file_keeps_its_share_of_a_weighted_report(run, training_file, tmp_path):
    """The new file's labels are all wrong, so the accuracy tells how much it counts."""
    wrong = toy_events(1500, 2)
    file = write_tree(tmp_path / "wrong.root", wrong | {"label": (wrong["label"] + 1) % 3})
    own, other, both = (
        bdgcnn.evaluate(run, files, output=tmp_path, settings="data.weight=1", overwrite=True)["accuracy"]
        for files in (training_file, file, [training_file, file])
    )
    assert both == pytest.approx((own + other) / 2, abs=0.04)


@pytest.mark.parametrize(
    ("group", "says"),
    [
        ({"cross_section": 1}, "go together"),
        ({"cross_section": 1, "sum_of_weights": "sumw"}, "a tree and its branch"),
        ({"cross_section": 1, "sum_of_weights": "Run/sumw"}, "no tree 'Run'"),
        ({"cross_section": 1, "sum_of_weights": "Runs/sum"}, "Did you mean 'sumw'"),
        ({"cross_section": 1, "sum_of_weights": "Runs/sumw"}, "adds up to -4"),
        ({"cross_section": 1, "sum_of_weights": 0}, "sum_of_weights"),
        ({}, "Give every group one"),
    ],
)
def test_refusals(tmp_path, training_file, group, says):
    file = write_sample(tmp_path / "a.root", toy_events(10, 1), -4)
    groups = [{"files": file} | group, {"files": str(training_file), "cross_section": 1, "sum_of_weights": 1}]
    with pytest.raises(bdgcnn.InputError, match=says):
        bdgcnn.train(config_for(groups, tmp_path))
