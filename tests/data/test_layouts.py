"""Each way of storing clouds gives the same clouds, or a refusal that says why."""

import awkward as ak
import numpy as np
import pytest
import uproot
from toy import read_clouds, take, toy_events, with_value, write_tree

from bdgcnn import InputError
from bdgcnn.data import reader

EVENTS = toy_events(60, seed=3)
HITS = ("hit_eta", "hit_phi", "hit_e")


def assert_same_clouds(actual, expected):
    assert np.array_equal(actual[0]["status"], expected[0]["status"])
    for one, other in zip(actual[1], expected[1], strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return read_clouds(write_tree(tmp_path_factory.mktemp("plain") / "a.root", EVENTS), labelled=True)


def test_clouds_are_the_largest_points_with_features_from_all_of_them(plain):
    for energies, eta, cloud, row in zip(EVENTS["hit_e"], EVENTS["hit_eta"], plain[1], plain[0], strict=True):
        energies, u = np.array(energies, float), np.array(eta, float) - np.array(eta, float).mean()
        order = np.lexsort([u, -energies])[:20]
        np.testing.assert_allclose(cloud[:, [0, 4]], np.c_[u, np.log(energies)][order], atol=1e-6)
        assert row["status"] == (8 if len(energies) > 20 else 0)


@pytest.mark.parametrize("rntuple", [False, True])
@pytest.mark.parametrize("codec", [uproot.ZLIB(1), uproot.LZMA(1), uproot.LZ4(1), uproot.ZSTD(1), None])
def test_formats_codecs_and_chunking_change_nothing(tmp_path, plain, codec, rntuple, monkeypatch):
    monkeypatch.setattr("bdgcnn.io.root_files.BYTES_PER_BLOCK", 1)
    monkeypatch.setattr(reader, "POINTS_PER_CHUNK", 50)
    path = write_tree(tmp_path / "a.root", EVENTS, "in/side", rntuple, per_basket=17, compression=codec)
    rows, _ = clouds = read_clouds(path, labelled=True)
    assert_same_clouds(clouds, plain)
    for column in ("entry", "event_hash", "content_hash", "channel"):
        assert np.array_equal(rows[column], plain[0][column])


def test_storage_order_changes_nothing(tmp_path, plain):
    reversed_hits = EVENTS | {name: EVENTS[name][:, ::-1] for name in HITS}
    rows, clouds = read_clouds(write_tree(tmp_path / "a.root", reversed_hits), labelled=True)
    np.testing.assert_allclose(np.concatenate(clouds), np.concatenate(plain[1]), atol=1e-12)
    assert np.array_equal(rows["content_hash"], plain[0]["content_hash"])


def test_the_last_cycle_is_read_and_several_trees_need_a_choice(tmp_path):
    path = write_tree(tmp_path / "a.root", take(EVENTS, slice(5)))
    with uproot.update(path) as file:
        file.mktree("events", EVENTS)
    assert len(read_clouds(path)[0]) == 60
    assert len(read_clouds(path, data__tree="events;1")[0]) == 5
    with uproot.update(path) as file:
        file.mktree("runs", {"n": np.arange(3)})
    with pytest.raises(InputError, match=r"several trees.*events, runs"):
        read_clouds(path)


@pytest.mark.parametrize("padding", [0.0, np.nan])
def test_a_point_cut_drops_padding_before_any_reduction(tmp_path, plain, padding):
    padded = {
        name: ak.to_numpy(ak.fill_none(ak.pad_none(EVENTS[name], 30, clip=True), padding)) for name in HITS
    }
    assert_same_clouds(
        read_clouds(
            write_tree(tmp_path / "a.root", EVENTS | padded), points__cut="isfinite(hit_e) && hit_e > 0"
        ),
        plain,
    )


@pytest.mark.parametrize("name", ["Hits.energy", "Hits#0", "HitsAuxDyn:e"])
def test_odd_branch_names(tmp_path, plain, name):
    columns = {name if key == "hit_e" else key: column for key, column in EVENTS.items()}
    path = write_tree(tmp_path / "a.root", columns, rntuple="." not in name)
    changes = {"points__features": ["u", "v", f"log(`{name}`)"], "points__sort_by": f"`{name}`"}
    assert_same_clouds(read_clouds(path, **changes), plain)


def test_ids_and_weights_in_lists_of_one(tmp_path, plain):
    lists = {name: ak.unflatten(EVENTS[name], np.ones(60, int)) for name in ("event", "w")}
    rows, _ = read_clouds(write_tree(tmp_path / "a.root", EVENTS | lists), labelled=True, data__weight="w[0]")
    assert np.array_equal(rows["event_hash"], plain[0]["event_hash"])
    assert np.array_equal(rows["weight"], EVENTS["w"])


TAUS = np.array([2, 0, 1, 3] * 10)


def per_tau_columns():
    nested = {name: ak.unflatten(EVENTS[name], TAUS) for name in HITS}
    common = {"run": np.ones(40, np.int32), "event": np.arange(40)}
    common |= {f"tau_{name}": ak.unflatten(EVENTS[name], TAUS) for name in ("label", "energy")}
    index = ak.broadcast_arrays(ak.local_index(nested["hit_e"], axis=1), nested["hit_e"])[0]
    # Backwards, and with a point that belongs to no tau.
    listed = {
        name: ak.concatenate([ak.flatten(column, axis=2)[:, ::-1], np.full((40, 1), -1, np.int8)], axis=1)
        for name, column in (nested | {"hit_tau": index}).items()
    }
    return common | nested, common | listed


PER_TAU = {"data__objects": "tau_*", "data__label": "tau_label", "data__observers": "tau_energy"}


@pytest.mark.parametrize(
    "grouping", [{}, {"points__index": "hit_tau"}, {"points__cut": "hit_tau == tau_slot"}]
)
def test_several_taus_per_entry(tmp_path, plain, grouping):
    columns = per_tau_columns()[bool(grouping)]
    columns["tau_slot"] = ak.local_index(columns["tau_label"])
    path = write_tree(tmp_path / "a.root", columns, rntuple=not grouping)
    rows, clouds = read_clouds(
        path, labelled=True, event_features="tau_energy + event", **PER_TAU, **grouping
    )
    assert rows["size"].tolist() == plain[0]["size"].tolist()
    np.testing.assert_allclose(np.concatenate(clouds), np.concatenate(plain[1]), atol=1e-12)
    assert rows["entry"].tolist() == np.repeat(np.arange(40), TAUS).tolist()
    assert rows["channel"].tolist() == EVENTS["label"].tolist()
    np.testing.assert_allclose(rows["event_features"][:, 0], EVENTS["energy"] + rows["entry"], rtol=1e-6)
    for ids in (["run", "event"], []):
        rows, _ = read_clouds(path, labelled=True, data__event_id=ids, **PER_TAU, **grouping)
        assert (
            len(set(rows["event_hash"]))
            == len(set(zip(rows["entry"], rows["event_hash"], strict=True)))
            == 30
        )


def test_an_index_past_the_taus_is_refused(tmp_path):
    columns = per_tau_columns()[1]
    path = write_tree(tmp_path / "a.root", columns | {"hit_tau": columns["hit_tau"] + 1})
    with pytest.raises(InputError, match="in entry 0, 'hit_tau' holds 2, but 'tau_label' has 2"):
        read_clouds(path, points__index="hit_tau", **PER_TAU)


def test_an_unsigned_index_marks_no_tau_with_its_largest_value(tmp_path, plain):
    columns = per_tau_columns()[1]
    path = write_tree(
        tmp_path / "a.root", columns | {"hit_tau": ak.values_astype(columns["hit_tau"], np.uint8)}
    )
    assert (
        read_clouds(path, points__index="hit_tau", **PER_TAU)[0]["size"].tolist() == plain[0]["size"].tolist()
    )


def test_taus_may_not_all_get_the_same_cloud(tmp_path):
    with pytest.raises(InputError, match="would get the same cloud"):
        read_clouds(write_tree(tmp_path / "a.root", per_tau_columns()[1]), **PER_TAU)


@pytest.mark.parametrize(
    "changes",
    [{"points__cut": "other > 0"}, {"data__cut": "max(other) > 0"}, {"event_features": "sum(other) > 3"}],
)
def test_a_nan_that_meets_a_comparison_is_flagged(tmp_path, plain, changes):
    path = write_tree(tmp_path / "a.root", EVENTS | {"other": with_value(EVENTS["hit_e"], 7, np.nan)})
    expected = np.where(np.arange(60) == 7, 4, plain[0]["status"])
    assert read_clouds(path, **changes)[0]["status"].tolist() == expected.tolist()


def test_a_branch_named_like_a_constant_needs_backticks(tmp_path):
    path = write_tree(tmp_path / "a.root", EVENTS | {"pi": EVENTS["label"] == 2})
    with pytest.raises(InputError, match="a constant but also a branch"):
        read_clouds(path, data__cut="pi")
    assert np.array_equal(read_clouds(path, data__cut="`pi`")[0]["status"] == 1, EVENTS["label"] != 2)


def test_nested_lists_need_objects(tmp_path):
    with pytest.raises(InputError, match=r"several clouds for each entry.*data\.objects"):
        read_clouds(write_tree(tmp_path / "a.root", per_tau_columns()[0], rntuple=True))


def test_lengths_that_differ_name_the_branches_and_the_first_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "ENTRIES_PER_CHUNK", 16)
    sizes = np.array(ak.num(EVENTS["hit_e"]))
    sizes[40:42] += [1, -1]  # the total is unchanged
    path = write_tree(
        tmp_path / "a.root", EVENTS | {"hit_e": ak.unflatten(ak.flatten(EVENTS["hit_e"]), sizes)}
    )
    with pytest.raises(InputError, match=r"a\.root.*in entry 40 ") as caught:
        read_clouds(path)
    assert "'hit_e'" in str(caught.value)
    assert "'hit_eta'" in str(caught.value) or "'hit_phi'" in str(caught.value)


@pytest.mark.parametrize("rntuple", [False, True])
@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"points__features": "hit_ee"}, "no branch 'hit_ee'. Did you mean 'hit_e'"),
        ({"data__cut": "enrgy > 1"}, "no branch 'enrgy'"),
        ({"data__cut": "hit_e > 1"}, "data.cut: 'hit_e > 1' has a value for each point"),
        ({"data__event_id": "hit_e"}, "one value for each entry"),
        ({"data__weight": "w[0]"}, "needs a branch with a list"),
        ({"data__tree": "event"}, "no tree 'event'"),
        ({"data__tree": "events;7"}, "no tree 'events;7'"),
        ({"data__objects": "tau_*"}, "no list branch matches"),
        ({"points__define": {"u": "v", "v": "hit_phi"}}, "'v' is used above"),
        ({"points__features": "name"}, "is text"),
    ],
)
def test_a_config_that_does_not_fit_the_file_is_refused(tmp_path, changes, says, rntuple):
    path = write_tree(tmp_path / "a.root", EVENTS | {"name": ak.Array(["a"] * 60)}, rntuple=rntuple)
    with pytest.raises(InputError, match=says):
        read_clouds(path, labelled=True, **changes)


@pytest.mark.parametrize(("size", "says"), [(20_001, "limit is 20,000"), (1_000_001, "limit is 1,000,000")])
def test_a_cloud_past_a_limit_is_refused(tmp_path, size, says):
    columns = take(EVENTS, slice(2)) | dict.fromkeys(HITS, ak.unflatten(np.ones(size + 1, "f4"), [1, size]))
    with pytest.raises(InputError, match=f"entry 1 .*{says}"):
        read_clouds(write_tree(tmp_path / "a.root", columns), points__max=None)
