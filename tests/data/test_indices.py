"""x[index], for tables of links and for truth matching."""

import awkward as ak
import numpy as np
import pytest
import uproot
from hypothesis import given
from hypothesis import strategies as st
from toy import TAUS, predicted, read_clouds, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.data.streams import EventStream
from bdgcnn.io.jagged import gathered

TAU_EVENTS = {name: ak.unflatten(column, TAUS) for name, column in toy_events(80, 2).items()}
HITS = {name: ak.flatten(column, axis=2) for name, column in TAU_EVENTS.items() if "hit_" in name}
OWNER = ak.flatten(ak.broadcast_arrays(ak.local_index(TAU_EVENTS["label"]), TAU_EVENTS["hit_e"])[0], axis=2)
ORDER = ak.argsort(HITS["hit_e"])
IN_ORDER = HITS | {"Link_tau": OWNER, "Tau_label": TAU_EVENTS["label"]}
LINKED = IN_ORDER | {name: column[ORDER] for name, column in HITS.items()} | {"Link_cand": ak.argsort(ORDER)}
LAYOUT = {
    "data__objects": "Tau_*",
    "data__label": "Tau_label",
    "data__event_id": [],
    "data__observers": [],
    "points__index": "Link_tau",
}


def through(index, names=HITS):
    return {name: f"{name}[{index}]" for name in names} | toy_config("", "")["points"]["define"]


def check(file, **changes):
    return EventStream.of_config(bdgcnn.load_config(toy_config(file, "unused", **LAYOUT | changes)))


@given(st.lists(st.tuples(st.lists(st.integers(0, 99)), st.lists(st.integers(-2, 5))), min_size=1))
def test_it_is_pythons_indexing_with_nan_outside_the_list(entries):
    source, index = (
        ak.values_astype(list(part), int, including_unknown=True) for part in zip(*entries, strict=True)
    )
    expected = [[values[at] if 0 <= at < len(values) else -1 for at in places] for values, places in entries]
    assert ak.nan_to_num(gathered(source, index), nan=-1).tolist() == expected


@pytest.mark.parametrize("index", ["Link_cand", "Link_plus_one - 1", "Link_same[Link_cand]"])
def test_a_table_of_links_gives_the_clouds_of_lists_in_order(tmp_path, index):
    more = {"Link_plus_one": LINKED["Link_cand"] + 1, "Link_same": ak.local_index(ORDER)}
    file = write_tree(tmp_path / "a.root", LINKED | more)
    rows, clouds = read_clouds(file, True, **LAYOUT, points__define=through(index))
    expected_rows, expected = read_clouds(write_tree(tmp_path / "b.root", IN_ORDER), True, **LAYOUT)
    assert np.array_equal(rows["channel"], expected_rows["channel"])
    assert all(map(np.array_equal, clouds, expected)) and len(clouds) == 80


@pytest.mark.parametrize("names", [[], ["hit_e"]], ids=["none", "some"])
def test_lists_that_are_only_equally_long_are_refused(tmp_path, names):
    with pytest.raises(bdgcnn.InputError, match=r"x\[index\], as in hit_\w+\[Link_cand\]"):
        check(write_tree(tmp_path / "a.root", LINKED), points__define=through("Link_cand", names))


def test_lists_that_line_up_go_on_working(tmp_path):
    others = {
        "Link_cand": ak.local_index(ORDER),
        "Link_rank": ORDER,
        "hit_place": ORDER,
        "Link_kind": ORDER % 2,
    }
    assert check(write_tree(tmp_path / "a.root", IN_ORDER | others)).files[0].entries == len(TAUS)


def test_the_candidates_of_nanoaods_fat_jets(public_files):
    file = public_files / "nano_tt_v15.root"
    points = {"index": "FatJetPFCand_jetIdx", "coordinates": ["eta"], "features": ["eta - FatJet_eta"]}
    changes = {"data__objects": "FatJet_*", "data__label": "FatJet_pt > 300", "data__tree": "Events"}
    with pytest.raises(bdgcnn.InputError, match=r"PFCand_eta\[FatJetPFCand_pfCandIdx\]"):
        check(
            file, **changes, points=points | {"define": {"eta": "PFCand_eta"}}, points__index=points["index"]
        )
    points["define"] = {"eta": "PFCand_eta[FatJetPFCand_pfCandIdx]"}
    _, clouds = read_clouds(file, **{**LAYOUT, **changes, "points": points})
    with uproot.open(file) as stored:
        assert len(np.concatenate(clouds)) == ak.sum(stored["Events/nFatJetPFCand"].array())
    assert np.abs(np.concatenate(clouds)[:, 1]).max() < 1.3


def test_a_label_through_an_index_is_absent_where_nothing_matches(run, tmp_path):
    places = ak.num(TAU_EVENTS["label"]) - 1 - ak.local_index(TAU_EVENTS["label"])
    match = np.where(np.arange(80) % 5 == 0, -1, np.where(np.arange(80) % 5 == 1, 7, ak.flatten(places)))
    events = IN_ORDER | {"Tau_gen": ak.unflatten(match, TAUS), "Gen_mode": TAU_EVENTS["label"][:, ::-1]}
    layout = LAYOUT | {"data__label": "Gen_mode[Tau_gen]"}
    rows, _ = read_clouds(write_tree(tmp_path / "a.root", events), True, **layout)
    assert (
        rows["channel"].tolist()
        == np.where(np.arange(80) % 5 < 2, -1, ak.flatten(TAU_EVENTS["label"])).tolist()
    )
    one_tau = toy_events(4, 1) | {"gen": ak.Array([[2, 0]] * 4), "at": np.array([1, -1, 0, 2])}
    copied = predicted(run, one_tau, tmp_path, settings="data.label=gen[at]")["gen_at"]
    np.testing.assert_array_equal(copied, [0, np.nan, 2, np.nan])


@pytest.mark.parametrize(
    ("feature", "says"),
    [
        ("u[Link_cand]", "'u' is a definition"),
        ("hit_e[hit_eta]", "must be a whole number"),
        ("hit_e[-1]", "counts from 0"),
        ("hit_e[Link_cnad]", "Did you mean 'Link_cand'"),
    ],
)
def test_refusals(tmp_path, feature, says):
    with pytest.raises(bdgcnn.InputError, match=says):
        read_clouds(write_tree(tmp_path / "a.root", LINKED), **LAYOUT, points__features=[feature])
