"""Reading a file under a shift gives the rows of a file in which the shift was made beforehand."""

import awkward as ak
import numpy as np
import pytest
from toy import TAUS, toy_config, toy_events

import bdgcnn
from bdgcnn.data.shifts import Shifted
from bdgcnn.data.streams import EventStream
from bdgcnn.io.sources import Source

EVENTS = toy_events(200, 3)
EVENTS["hit_e"] = ak.values_astype(EVENTS["hit_e"], float)
HITS = ["hit_e", "hit_eta", "hit_phi"]
GAIN = {"sigma": 0.25, "keep": "hit_e * (1 + strength) > 15", "set": {"hit_e": "hit_e * (1 + strength)"}}
WHOLE_LISTS = {
    "data__cut": "hit_e[0] > 18 && Sum$(hit_e) > 90",
    "data__observers": ["hit_e[1]", "Max$(hit_e * hit_eta)", "@hit_phi.size()", "Sum$(flag)", "Sum$(mu)"],
    "event_features": ["Min$(hit_e)"],
}


def read(events, shift=None, **changes):
    shifts = {"systematics": {"s": shift}} if shift else {}
    config = bdgcnn.load_config(toy_config("unused", "unused", **changes, **shifts))
    stream = EventStream([Source.in_memory(ak.Array(events))], config, False, shifts=config.systematics)
    (chunk,) = stream.read("")
    return chunk.under([Shifted("s", config.systematics["s"], -0.25)] if shift else [])


def assert_reaches(events, shifted, shift, **changes):
    found, expected, nominal = (
        read(events, shift, **changes),
        read(shifted, **changes),
        read(events, **changes),
    )
    for field in ("status", "size", "observers", "event_features"):
        np.testing.assert_array_equal(found.rows[field], expected.rows[field], field)
    np.testing.assert_array_equal(found.points, expected.points)
    assert len(found.points) and not np.array_equal(found.points, nominal.points)


def dimmed(events, names, energy="hit_e"):
    stays = events[energy] * 0.75 > 15
    return events | {name: (events[name] * (0.75 if name == energy else 1))[stays] for name in names}


def test_it_reaches_elements_sums_and_sizes_and_leaves_other_collections_alone():
    events = EVENTS | {"flag": EVENTS["hit_e"] % 3, "mu": EVENTS["hit_e"][:, ::2]}
    assert_reaches(events, dimmed(events, [*HITS, "flag"]), GAIN, **WHOLE_LISTS)


def test_one_event_with_as_many_muons_as_hits_keeps_its_muons():
    events = toy_events(1, 3, sizes=[3]) | {
        "hit_e": ak.Array([[90.0, 16, 50]]),
        "mu_pt": ak.Array([[1.0, 2, 3]]),
    }
    assert_reaches(events, dimmed(events, HITS), GAIN, data__observers=["Sum$(mu_pt)"])


def test_it_can_change_a_collection_that_is_not_the_points():
    events = EVENTS | {"mu_pt": EVENTS["hit_e"][:, ::2]}
    shift = {"sigma": 0.25, "keep": "mu_pt * (1 + strength) > 15", "set": {"mu_pt": "mu_pt * (1 + strength)"}}
    assert_reaches(events, dimmed(events, ["mu_pt"], "mu_pt"), shift, data__cut="Alt$(mu_pt[0], 0) > 20")


@pytest.mark.parametrize("shifted", ["the common name", "one collection"])
def test_it_reaches_through_collections_either_way(shifted):
    is_track = EVENTS["hit_e"] % 2 == 0
    events = {name: column for name, column in EVENTS.items() if name not in HITS}
    collections = {}
    for kind, mask in (("trk", is_track), ("clu", ~is_track)):
        collections[kind] = {name: name.replace("hit", kind) for name in HITS}
        events |= {part: EVENTS[name][mask] for name, part in collections[kind].items()}
    expected, shift = dimmed(events, collections["trk"].values(), "trk_e"), GAIN
    if shifted == "the common name":
        expected = dimmed(expected, collections["clu"].values(), "clu_e")
    else:
        shift = {
            "sigma": 0.25,
            "keep": "trk_e * (1 + strength) > 15",
            "set": {"trk_e": "trk_e * (1 + strength)"},
        }
    observers = ["trk_e[0]", "Sum$(clu_e)", "Length$(trk_eta)", "sum(trk)"]
    assert_reaches(events, expected, shift, points__collections=collections, data__observers=observers)


def test_it_reaches_a_vectors_components_from_what_is_stored():
    def with_vector(events):
        return events | {
            "p4": ak.zip({"pt": events["hit_e"], "eta": events["hit_eta"], "phi": events["hit_phi"]})
        }

    shift = {"sigma": 0.25, "set": {"p4.pt": "p4.pt * (1 + strength)"}}
    shifted = with_vector(EVENTS | {"hit_e": EVENTS["hit_e"] * 0.75}) | {"hit_e": EVENTS["hit_e"]}
    assert_reaches(with_vector(EVENTS), shifted, shift, points__features=["p4.pz", "p4.p"])


def test_it_reaches_through_an_index_and_the_links_to_a_dropped_element_go():
    order = ak.argsort(EVENTS["hit_eta"])
    linked = {name: column for name, column in EVENTS.items() if name not in HITS}
    linked |= {name.replace("hit", "cand"): EVENTS[name][order] for name in HITS} | {
        "link": ak.argsort(order)
    }
    define = {name: f"{name.replace('hit', 'cand')}[link]" for name in HITS}
    define |= toy_config("", "")["points"]["define"]
    shift = {
        "sigma": 0.25,
        "keep": "cand_e * (1 + strength) > 15",
        "set": {"cand_e": "cand_e * (1 + strength)"},
    }
    found = read(linked, shift, points__define=define, data__observers=["Sum$(cand_e)", "cand_e[link[0]]"])
    expected = read(dimmed(EVENTS, HITS), data__observers=["Sum$(hit_e)", "hit_e[0]"])
    np.testing.assert_array_equal(found.rows["observers"], expected.rows["observers"])
    np.testing.assert_array_equal(found.points, expected.points)


def several_taus():
    taus = {name: ak.unflatten(column[:80], TAUS) for name, column in EVENTS.items()}
    owner = ak.broadcast_arrays(ak.local_index(taus["label"]), taus["hit_e"])[0]
    lists = {
        name: ak.flatten(column, axis=2)
        for name, column in (taus | {"hit_tau": owner}).items()
        if "hit" in name
    }
    return lists | {"tau_energy": taus["energy"]}, {"data__objects": "tau_*", "points__index": "hit_tau"}


def test_with_several_taus_it_reaches_the_entrys_lists():
    events, layout = several_taus()
    changes = layout | {"data__observers": ["Sum$(hit_e)", "hit_e[0]", "sum(hit_e)"]}
    assert_reaches(events, dimmed(events, [*HITS, "hit_tau"]), GAIN, **changes)


def test_a_shift_that_needs_each_points_tau_works_or_says_what_it_would_miss():
    events, layout = several_taus()
    shifted = events | {"hit_e": events["hit_e"] - 0.25 * (events["tau_energy"][events["hit_tau"]] > 25)}
    by_tau = {"sigma": 0.25, "set": {"hit_e": "hit_e + strength * (tau_energy > 25)"}}
    assert_reaches(events, shifted, by_tau, **layout, data__observers=["sum(hit_e)"])
    with pytest.raises(bdgcnn.InputError, match=r"Sum\$\(hit_e\), which reads the entry's whole list"):
        read(events, by_tau, **layout, data__observers=["Sum$(hit_e)"])
    by_index = {"sigma": 0.25, "set": {"hit_e": "hit_e + strength * (tau_energy[hit_tau] > 25)"}}
    assert_reaches(events, shifted, by_index, **layout, data__observers=["Sum$(hit_e)"])
