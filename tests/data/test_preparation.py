"""Finding files, the cache, splits, scaling and augmentation."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from toy import read_clouds, snapshot, toy_config, toy_events, write_tree

from bdgcnn import InputError, load_config
from bdgcnn.config.fields import FileGroup
from bdgcnn.config.schema import SplitSection
from bdgcnn.data import cache
from bdgcnn.data.scaling import Scaling
from bdgcnn.data.splits import assign_splits, scramble
from bdgcnn.data.streams import EventStream
from bdgcnn.hashing import hash_ids
from bdgcnn.io.finding import find_sources, given_sources
from bdgcnn.outputs import shared_folder
from bdgcnn.training.augment import Augmenter


def test_globs_are_sorted_and_a_file_counts_once(tmp_path):
    for name in ("b.root", "a.root", "c[1].root"):
        (tmp_path / name).touch()
    (tmp_path / "link.root").symlink_to(tmp_path / "a.root")
    found = given_sources([tmp_path / "c[1].root", tmp_path / "*.root"])
    assert [source.path.name for source in found] == ["c[1].root", "a.root", "b.root"]
    with pytest.raises(InputError, match=r"no file .*x\*"):
        given_sources([tmp_path / "a.root", tmp_path / "x*"])
    with pytest.raises(InputError, match="listed both as e and as mu"):
        find_sources([FileGroup(files=tmp_path / "a.root", channel=name) for name in ("e", "mu")])


def cached(folder, **changes):
    config = load_config(toy_config(folder / "*.root", folder / "run", **changes))
    return cache.cached_sample(EventStream.of_config(config)).sample


def test_the_cache_holds_every_file_in_order_and_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "ROWS_AT_ONCE", 7)
    paths = [
        write_tree(tmp_path / f"{n}.root", toy_events(count, n)) for n, count in enumerate([90, 0, 1, 30])
    ]
    sample = cached(tmp_path)
    assert not sample.points.flags.owndata and not sample.points.flags.writeable
    expected = [cloud for path in paths for cloud in read_clouds(path)[1]]
    order = np.random.default_rng(0).permutation(121)
    np.testing.assert_array_equal(sample.take(order).points, np.concatenate([expected[at] for at in order]))


def test_the_cache_is_reused_but_never_stale(tmp_path):
    events = toy_events(50, 1)
    path = write_tree(tmp_path / "a.root", events, compression=None)
    first = cached(tmp_path)
    cached(tmp_path, seed=5, training__epochs=2)
    assert len(list((tmp_path / ".bdgcnn-cache").iterdir())) == 1
    changed = cached(tmp_path, points__define__u="2 * (hit_eta - mean(hit_eta))")
    np.testing.assert_array_equal(changed.points[:, 0], 2 * first.points[:, 0])
    assert cached(tmp_path, channels={"hot": 2, "cold": [0, 1]}).rows["channel"].max() == 1

    # The same name, size, UUID and modification time, with one value changed.
    before, old = path.stat(), events["energy"][:1].astype(">f4").tobytes()
    path.write_bytes(path.read_bytes().replace(old, np.array(99, ">f4").tobytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(tmp_path).rows["observers"][0] == 99


def test_the_cache_is_made_again_when_the_preprocessing_code_changes(tmp_path, monkeypatch):
    def entries_after_reading():
        cached(tmp_path)
        return len(list((tmp_path / ".bdgcnn-cache").iterdir()))

    write_tree(tmp_path / "a.root", toy_events(20, 1))
    assert entries_after_reading() == 1
    # The cache takes a copy of the package for its own, so that the copy can be edited.
    package, copy = Path(cache.__file__).parents[1], tmp_path / "elsewhere" / "bdgcnn"
    shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "__file__", str(copy / "data" / "cache.py"))
    assert entries_after_reading() == 1

    edited = ["data/reader.py", "data/ordering.py", "expressions/functions.py", "io/trees.py", "hashing.py"]
    for expected, name in enumerate(edited, 2):
        (copy / name).write_bytes((copy / name).read_bytes() + b"EDITED = True\n")
        assert entries_after_reading() == expected, name


def test_a_job_that_loses_the_race_for_the_cache_leaves_the_winners_alone(tmp_path):
    with shared_folder(tmp_path / "cache") as slow:
        (slow / "rows").write_text("slow")
        with shared_folder(tmp_path / "cache") as quick:
            (quick / "rows").write_text("quick")
    assert snapshot(tmp_path) == {tmp_path / "cache" / "rows": b"quick"}


def test_a_truncated_cache_is_noticed(tmp_path):
    write_tree(tmp_path / "a.root", toy_events(50, 1))
    cached(tmp_path)
    os.truncate(next(tmp_path.rglob("points_0")), 40)
    with pytest.raises(InputError, match="is damaged"):
        cached(tmp_path)


def test_splits_have_their_shares_and_follow_the_id_in_any_type():
    ids = np.arange(40_000)
    splits = assign_splits(
        hash_ids([ids // 1000, ids]), SplitSection(validation=0.05, calibration=0.2, test=0.15)
    )
    np.testing.assert_allclose(np.bincount(splits) / 40_000, [0.6, 0.05, 0.2, 0.15], atol=0.007)
    assert np.array_equal(hash_ids([ids.astype(np.uint32)]), hash_ids([ids.astype(np.float64)]))
    assert len(set(hash_ids([np.array([5, 2**32 + 5, 2**53, 2**53 + 1, 2**64 - 1], np.uint64)]))) == 5


def test_the_hash_is_splitmix64():
    assert scramble(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF


def test_scaling_ignores_outliers_and_survives_constants_and_rare_flags():
    values = np.random.default_rng(0).normal(18, 2, (20_000, 3)).astype(np.float32)
    values[:20, 0], values[:, 1], values[:, 2] = 1e9, 7, np.arange(20_000) < 30
    scaled = Scaling.fit(values).apply(values)
    assert (scaled[20:, 0].mean(), scaled[20:, 0].std()) == pytest.approx((0, 1), abs=0.03)
    assert 5 < scaled[0, 0] < 30
    assert (set(scaled[:, 1]), set(scaled[:, 2])) == ({0}, {0, 1})


@given(*[arrays(np.float32, (9, 2), elements=st.floats(allow_nan=False, allow_infinity=False, width=32))] * 2)
def test_scaling_is_bounded_and_keeps_the_order(training, new):
    scaled = Scaling.fit(training).apply(np.sort(new, axis=0))
    assert (np.abs(scaled) < 80).all()
    assert (np.diff(scaled, axis=0) >= 0).all()


def augmented(folder, augment):
    write_tree(folder / "a.root", toy_events(400, 1))
    changes = {"points__features": ["u * v", "abs(v)", "v"], "event_features": "sum(v * hit_e)"}
    sample, config = cached(folder, **changes), toy_config("a", "b", training__augment=augment, **changes)
    return (
        sample,
        Augmenter(load_config(config)).take(sample, np.arange(400), np.random.default_rng(0)),
        changes,
    )


def test_a_flip_gives_each_cloud_itself_or_its_mirror_image(tmp_path):
    before, after, _ = augmented(tmp_path, {"flip": "v"})
    flipped = after.rows["event_features"][:, 0] != before.rows["event_features"][:, 0]
    assert 0.4 < flipped.mean() < 0.6
    signs = np.where(np.repeat(flipped, before.rows["size"])[:, None], [1, -1, -1, 1, -1], 1)
    telling = np.repeat(before.rows["event_features"][:, 0] != 0, before.rows["size"])
    np.testing.assert_array_equal(after.points[telling], (before.points * signs)[telling])


def test_noise_and_dropped_points(tmp_path):
    before, after, _ = augmented(tmp_path, {"noise": {"v": 0.5}})
    assert (after.points - before.points).std(axis=0) == pytest.approx([0, 0.5, 0, 0, 0.5], abs=0.02)
    before, after, _ = augmented(tmp_path, {"drop_points": 0.5})
    assert after.rows["size"].min() == 1
    assert (
        len(after.points)
        == after.rows["size"].sum()
        == pytest.approx((len(before.points) + 400) / 2, rel=0.05)
    )
    np.testing.assert_array_equal(after.points[after.rows["start"]], before.points[before.rows["start"]])
