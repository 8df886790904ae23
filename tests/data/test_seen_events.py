"""Which events a run has seen: a new one is never taken for its own, nor its own for new ones."""

import awkward as ak
import numpy as np
import pytest
from toy import in_split, read_ntuple, take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.data.splits import CALIBRATION, TRAIN, VALIDATION

pytestmark = pytest.mark.usefixtures("no_figures")

TRAINING = toy_events(1500, seed=1)
QUICK = {"training__epochs": 1, "posterior": {"members": 1, "draws": 2}}


def coarse_events(count, seed, energies=300):
    """As NanoAOD has them: most of the first channel is one point at (0, 0), with one of a few energies.

    A tenth of the second has no points, and the ids start anew in each sample.
    """
    random = np.random.default_rng(seed)
    events = toy_events(count, seed)
    is_single = (events["label"] == 0) & (random.random(count) < 0.8)
    is_empty = (events["label"] == 1) & (random.random(count) < 0.1)
    sizes = np.where(is_single, 1, np.where(is_empty, 0, random.integers(2, 9, count)))
    events = toy_events(count, seed, sizes) | {"run": np.ones(count, np.uint32), "event": np.arange(count)}
    for name, values in (("hit_eta", 0), ("hit_phi", 0), ("hit_e", random.integers(1, energies + 1, count))):
        events[name] = ak.where(is_single, ak.zeros_like(events[name]) + values, events[name])
    return events


def joined(*samples):
    return {name: ak.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def without_ids(events):
    return {name: column for name, column in events.items() if name not in ("run", "event")}


def flags(run, events, batch=None):
    events = ak.Array(events)
    parts = [events[at : at + (batch or len(events))] for at in range(0, len(events), batch or len(events))]
    return np.concatenate([np.asarray(run.predict(part)["bdgcnn_status"]) & 16 > 0 for part in parts])


def digitised_again(events, smearing=0.0):
    random = np.random.default_rng(0)
    factors = 1.001 + smearing * random.normal(size=ak.count(events["hit_e"]))
    return events | {"hit_e": events["hit_e"] * ak.unflatten(np.abs(factors), ak.num(events["hit_e"]))}


@pytest.fixture(scope="module", params=[(1, True), (300, True), (1, False), (300, False)], ids=str)
def coarse(request, tmp_path_factory):
    """A run on coarse events, a function that makes more, and which of its own it was trained on."""
    energies, has_ids = request.param
    folder = tmp_path_factory.mktemp("coarse")

    def events(count, seed):
        return coarse_events(count, seed, energies)

    file = write_tree(folder / "own.root", events(3000, 1))
    changes = QUICK if has_ids else QUICK | {"data__event_id": []}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bdgcnn.reporting.page.save_figures", lambda _, makers, __: dict.fromkeys(makers, ""))
        run = bdgcnn.train(toy_config(file, folder / "run", **changes))
    return (
        run,
        events,
        (run.provenance.seen[0].splits == TRAIN) & (np.asarray(ak.num(events(3000, 1)["hit_e"])) > 0),
    )


def test_no_independent_event_is_flagged_in_any_batch(coarse):
    run, events, _ = coarse
    new = events(3000, 2)
    singles = take(new, np.asarray(ak.num(new["hit_e"])) == 1)
    for sample, batch in ((new, None), (new, 500), (take(new, slice(24)), 2), (singles, None)):
        assert not flags(run, sample, batch).any()
    assert not flags(run, without_ids(new)).any()


def test_its_own_events_are_flagged_tiny_clouds_and_all(coarse):
    run, events, trained_on = coarse
    own = events(3000, 1)
    assert np.array_equal(flags(run, own), trained_on)
    sizes = np.asarray(ak.num(own["hit_e"]))
    # Without ids, one copy of a recurring cloud is as good as another.
    for found in (flags(run, own, 500), flags(run, without_ids(own))):
        assert np.array_equal(found[sizes > 3], trained_on[sizes > 3])
        assert found[sizes == 1].mean() == pytest.approx(0.55, abs=0.06)


def test_merged_with_new_events_of_the_same_ids_only_its_own_are_flagged(coarse):
    run, events, trained_on = coarse
    found = flags(run, joined(events(1000, 3), events(3000, 1), events(1000, 4)))
    assert not found[:1000].any() and not found[-1000:].any()
    assert found[1000:-1000].mean() == pytest.approx(trained_on.mean(), abs=0.02)


def test_recurring_and_empty_clouds_are_spread_over_the_splits(coarse):
    run, events, _ = coarse
    sizes, splits = np.asarray(ak.num(events(3000, 1)["hit_e"])), run.provenance.seen[0].splits
    for size in (0, 1):
        shares = np.bincount(splits[sizes == size], minlength=4) / (sizes == size).sum()
        assert shares == pytest.approx([0.55, 0.1, 0.25, 0.1], abs=0.12 if size == 0 else 0.05)


def test_every_command_keeps_all_of_an_independent_sample(coarse, tmp_path):
    run, events, _ = coarse
    new = events(2000, 5)
    file, scored = write_tree(tmp_path / "new.root", new), (ak.num(new["hit_e"]) > 0).to_numpy().sum()
    assert bdgcnn.evaluate(run, file, output=tmp_path / "report")["events"] == scored
    config = toy_config(file, tmp_path / "tuned", **QUICK, training__start_from=str(run.folder))
    config["data"]["event_id"] = list(run.config.data.event_id)
    for later in (bdgcnn.train(config), bdgcnn.recalibrate(run, file, output=tmp_path / "again")):
        assert sum(later.provenance.splits.values()) == scored


def test_a_shuffle_with_new_events_needs_ids_to_sort_out_tiny_clouds(coarse):
    run, events, trained_on = coarse
    order = np.random.default_rng(0).permutation(6000)
    mixed = take(joined(events(3000, 1), events(3000, 2) | {"run": np.full(3000, 2, np.uint32)}), order)
    with pytest.raises(bdgcnn.InputError, match="tiny clouds that could be either"):
        flags(run, without_ids(mixed))
    if run.config.data.event_id:
        assert np.array_equal(flags(run, mixed), np.append(trained_on, np.zeros(3000, bool))[order])


def test_without_ids_a_change_to_some_of_its_events_does_not_skew_a_report(run, tmp_path):
    changed = without_ids(TRAINING) | {"hit_e": TRAINING["hit_e"] * np.where(TRAINING["label"] == 2, 1.01, 1)}
    channels = bdgcnn.evaluate(run, ak.Array(changed), output=tmp_path, settings="data.event_id=[]")[
        "channels"
    ]
    assert [channel["events"] for channel in channels.values()] == pytest.approx([50] * 3, abs=22)


def test_large_clouds_of_a_few_small_integers_are_no_evidence(tmp_path):
    def pixels(seed):
        events = toy_events(1500, seed, sizes=np.full(1500, 5))
        return without_ids(events) | {
            name: (events[name] * 1e4) // 1 % 2 + 1 for name in events if "hit_" in name
        }

    file = write_tree(tmp_path / "a.root", pixels(1))
    run = bdgcnn.train(toy_config(file, tmp_path / "run", **QUICK, data__event_id=[]))
    assert not flags(run, pixels(2)).any()
    assert flags(run, pixels(1)).sum() == run.provenance.splits["train"]


@pytest.mark.parametrize("smearing", [0, 0.3])
@pytest.mark.parametrize("per_basket", [None, 7])
def test_events_that_are_digitised_again_are_its_own(run, tmp_path, smearing, per_basket, monkeypatch):
    monkeypatch.setattr("bdgcnn.data.reader.ENTRIES_PER_CHUNK", 150 if per_basket else 4096)
    file = write_tree(tmp_path / "again.root", digitised_again(TRAINING, smearing))
    (path,) = bdgcnn.predict(run, file, tmp_path)
    assert np.array_equal(read_ntuple(path)["bdgcnn_status"] & 16 > 0, in_split(run, TRAINING, "train"))
    assert bdgcnn.evaluate(run, file, output=tmp_path / "report")["events"] == run.provenance.splits["test"]


def test_they_are_found_with_no_labels_with_one_label_and_among_new_events(run):
    again, trained_on = digitised_again(TRAINING), in_split(run, TRAINING, "train")
    assert np.array_equal(flags(run, {name: again[name] for name in again if name != "label"}), trained_on)
    is_hot = TRAINING["label"] == 2
    assert np.array_equal(flags(run, take(again, is_hot)), trained_on[is_hot])
    order = np.random.default_rng(0).permutation(10_500)
    mixed = take(joined(again, toy_events(9000, 2)), order)
    assert np.array_equal(flags(run, mixed), np.append(trained_on, np.zeros(9000, bool))[order])


def test_labels_that_agree_are_enough(run, tmp_path):
    others = toy_events(1500, 6) | {name: TRAINING[name] for name in ("run", "event", "label")}
    assert bdgcnn.evaluate(run, ak.Array(others), output=tmp_path)["events"] == run.provenance.splits["test"]


@pytest.mark.parametrize("in_a_row", [1, 13, 500])
def test_labels_that_follow_from_the_id_are_no_evidence(tmp_path, in_a_row):
    labels = np.arange(1500) // in_a_row % 3

    def gun(seed):
        events = toy_events(1500, seed) | {"run": np.ones(1500), "event": np.arange(1500), "label": labels}
        return events | {"hit_e": events["hit_e"] * 10.0**labels}

    run = bdgcnn.train(toy_config(write_tree(tmp_path / "a.root", gun(1)), tmp_path / "run", **QUICK))
    assert not flags(run, gun(2)).any()
    assert flags(run, digitised_again(gun(1))).sum() == run.provenance.splits["train"]


def test_a_mix_of_them_with_others_of_the_same_ids_is_refused_or_thinned_fairly(run, tmp_path):
    others = toy_events(1500, 6) | {"run": TRAINING["run"], "event": TRAINING["event"]}
    mixed = joined(take(digitised_again(TRAINING), slice(800)), take(others, slice(800, None)))
    with pytest.raises(bdgcnn.InputError, match="digitised again, and others may be new"):
        flags(run, mixed)
    assert bdgcnn.evaluate(run, ak.Array(mixed), output=tmp_path)["events"] == run.provenance.splits["test"]


def test_each_keeps_its_split_in_a_recalibration_a_fine_tuning_and_a_fit(run, new_file, tmp_path):
    file = write_tree(tmp_path / "again.root", digitised_again(TRAINING))
    again = bdgcnn.recalibrate(run, file, output=tmp_path / "again")
    assert again.provenance.splits == run.provenance.splits | {"train": 0}
    config = toy_config(file, tmp_path / "tuned", training__start_from=str(run.folder), training__epochs=1)
    config["data"]["split"]["seed"] = 5
    tuned = bdgcnn.train(config)
    for later in (again, tuned):
        splits = later.provenance.seen[-1].splits
        assert np.array_equal(splits == VALIDATION, in_split(run, TRAINING, "validation"))
        assert np.array_equal(splits == CALIBRATION, in_split(run, TRAINING, "calibration"))
        report = bdgcnn.evaluate(later.folder, output=tmp_path / "report", overwrite=True)
        assert report["events"] == run.provenance.splits["test"]
    twice = bdgcnn.recalibrate(tuned, output=tmp_path / "twice")
    assert twice.provenance.splits == tuned.provenance.splits == run.provenance.splits
    fits = [
        bdgcnn.fractions(run, new_file, simulation=simulation, output=tmp_path / "fit", overwrite=True)
        for simulation in (file, None)
    ]
    for name, channel in fits[0]["channels"].items():
        assert channel["error"] == pytest.approx(fits[1]["channels"][name]["error"], rel=0.1)


def test_a_later_run_with_another_split_leaves_the_earlier_test_events_alone(run, new_file, tmp_path):
    files = [str(write_tree(tmp_path / "copy.root", TRAINING)), str(new_file)]
    config = toy_config(files, tmp_path / "tuned", training__start_from=str(run.folder), training__epochs=1)
    config["data"]["split"]["seed"] = 5
    later = bdgcnn.train(config)
    assert np.array_equal(flags(later, TRAINING), in_split(run, TRAINING, "train"))
    assert np.mean(later.predict(ak.Array(TRAINING))["bdgcnn_weight_factor"]) == pytest.approx(1, abs=0.06)
    report = bdgcnn.evaluate(later, files[0], output=tmp_path / "report", overwrite=True)
    assert report["events"] == run.provenance.splits["test"]


def test_a_fine_tuning_under_other_ids_stops_only_if_they_would_hide_its_events(run, new_file, tmp_path):
    again = write_tree(tmp_path / "again.root", digitised_again(TRAINING))
    changes = {
        "training__start_from": str(run.folder),
        "training__epochs": 1,
        "data__event_id": ["event", "run"],
    }
    with pytest.raises(bdgcnn.InputError, match=r"use that run's data.event_id: \[run, event\]"):
        bdgcnn.train(toy_config(again, tmp_path / "leaky", **changes))
    assert (
        sum(bdgcnn.train(toy_config(new_file, tmp_path / "tuned", **changes)).provenance.splits.values())
        == 900
    )


def test_a_run_with_folds_is_recalibrated_on_its_events_digitised_again(training_file, tmp_path):
    run = bdgcnn.train(toy_config(training_file, tmp_path / "run", **QUICK, training__folds=2))
    file = write_tree(tmp_path / "again.root", digitised_again(TRAINING))
    again = bdgcnn.recalibrate(run, file, output=tmp_path / "again")
    assert again.provenance.splits == run.provenance.splits | {"train": 0}
    before, after = (bdgcnn.evaluate(one, output=tmp_path / "report", overwrite=True) for one in (run, again))
    assert after["accuracy"] == pytest.approx(before["accuracy"], abs=0.005)
    folds = [one.predict(ak.Array(digitised_again(TRAINING)))["bdgcnn_fold"] for one in (run, again)]
    assert ak.array_equal(*folds)
    with pytest.raises(bdgcnn.InputError, match="kept none of these events for a test"):
        bdgcnn.train(toy_config(file, tmp_path / "tuned", **QUICK, training__start_from=str(run.folder)))
