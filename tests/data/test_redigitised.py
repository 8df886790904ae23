"""The test of whether rows with known ids are the recorded events, on samples of plain numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bdgcnn.data.fingerprints import FINGERPRINT
from bdgcnn.data.redigitised import RecordedIds
from bdgcnn.hashing import hash_ids


def sample(seed, count=3000, per_id=1):
    random = np.random.default_rng(seed)
    rows = np.zeros(count, FINGERPRINT)
    rows["id_number"] = np.arange(count) // per_id
    rows["split_hash"] = hash_ids([rows["id_number"]])
    rows["outline"], rows["channel"] = random.normal(size=count), random.integers(0, 8, count)
    return rows


def again(rows, smearing=0.002, offset=0.0):
    rows = rows.copy()
    rows["outline"] += np.random.default_rng(0).normal(offset, smearing, len(rows))
    return rows


def verdict(recorded, rows, has_labels=True):
    ids = recorded["split_hash"]
    record = RecordedIds(ids, recorded["id_number"], recorded["outline"], recorded["channel"])
    return tuple(record.judge(rows[np.isin(rows["split_hash"], ids)], has_labels))


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("per_id", [1, 2, 20])
def test_they_are_found_in_any_order_and_any_skim_however_many_rows_an_id_has(per_id, has_labels):
    recorded = sample(1, 1000 * per_id, per_id)
    rows = again(recorded)
    shuffled = np.random.default_rng(1).permutation(rows)
    for chosen in (rows, shuffled, shuffled[:100], rows[rows["channel"] == 3], rows[rows["outline"] > 1]):
        assert verdict(recorded, chosen, has_labels) == (True, True)


def test_they_are_found_in_another_unit_and_under_much_noise():
    recorded = sample(1)
    assert verdict(recorded, again(recorded, offset=14), has_labels=False) == (True, True)
    assert verdict(recorded, again(recorded, smearing=0.5)[:300]) == (True, True)


@pytest.mark.parametrize("has_labels", [True, False])
def test_merged_with_new_rows_of_the_same_ids_they_are_found_wherever_they_are(has_labels):
    recorded = sample(1)
    old, new = again(recorded), sample(2)
    for parts in ((old, new), (new, old), (new[:2750], old[2750:])):
        assert verdict(recorded, np.concatenate(parts), has_labels) == (True, False)


def gun(seed, energies, channels, in_a_row):
    rows = sample(seed)
    steps = np.arange(len(rows)) // in_a_row
    rows["outline"] += 20 * (steps % energies)
    rows["channel"] = steps % channels if channels else rows["channel"]
    return rows


@pytest.mark.parametrize("kept", [1, 0.95, 0.4])
@pytest.mark.parametrize(
    ("energies", "channels", "in_a_row"),
    [(5, 0, 1), (1, 3, 1), (5, 3, 1), (5, 0, 13), (3, 2, 500), (1, 2, 2)],
)
def test_a_particle_gun_whose_settings_follow_the_id_is_no_evidence(energies, channels, in_a_row, kept):
    recorded, new = (gun(seed, energies, channels, in_a_row) for seed in (1, 2))
    recorded = recorded[np.random.default_rng(3).random(len(recorded)) < kept]
    assert verdict(recorded, new) == (False, False)
    assert verdict(recorded, again(recorded, smearing=0.05))[0]


def in_run(rows, run):
    rows["id_number"] += 1_000_003 * run
    rows["split_hash"] = hash_ids([rows["id_number"]])
    return rows


@pytest.mark.parametrize("layout", ["in order", "shuffled", "text ids"])
def test_several_guns_and_files_of_one_class_in_one_run_are_no_evidence(layout):
    def files(seed):
        guns = [sample(seed, 5000), gun(seed + 1, 1, 3, 1), gun(seed + 2, 7, 2, 1)]
        classes = [sample(seed + 3 + channel, 700) for channel in range(4)]
        for channel, rows in enumerate(classes):
            rows["channel"], rows["outline"] = channel, rows["outline"] + 5 * channel
        return [in_run(rows, run) for run, rows in enumerate(guns + classes)]

    recorded = np.concatenate(files(10))
    if layout == "shuffled":
        recorded = np.random.default_rng(0).permutation(recorded)
    if layout == "text ids":
        recorded["id_number"] = recorded["split_hash"]
    for own, new in zip(files(10), files(20), strict=True):
        assert verdict(recorded, new) == (False, False)
        assert verdict(recorded, again(own)) == (True, True)


@given(
    st.integers(0, 10_000), st.integers(1, 3000), st.sampled_from([1, 2, 50]), st.sampled_from([1, 3, 10**6])
)
def test_independent_samples_are_never_taken_for_each_other(seed, count, per_id, values):
    recorded, new = sample(seed, count, per_id), sample(seed + 1, count, per_id)
    for rows in (recorded, new):
        rows["outline"] = np.round(rows["outline"] * values) + np.arange(count) // 200 * values
    assert verdict(recorded, new) == (False, False)
    recorded, new = sample(seed, count), sample(seed + 1, count)
    for rows in (recorded, new):
        rows["outline"], rows["channel"] = np.sort(rows["outline"]), np.sort(rows["channel"])
    assert verdict(recorded, new) == (False, False)
