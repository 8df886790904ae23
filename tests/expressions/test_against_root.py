"""A cut that is pasted from `TTree::Draw` gives ROOT's answer, or is refused."""

import json

import awkward as ak
import numpy as np
import pytest
from toy import read_clouds, toy_config, toy_events, write_tree

import bdgcnn

COUNT = 40
RANDOM = np.random.default_rng(0)


def lists(most, values):
    sizes = RANDOM.integers(0, most + 1, COUNT)
    return ak.unflatten(RANDOM.choice(values, sizes.sum()), sizes)


EVENTS = toy_events(COUNT, 1) | {
    "a": RANDOM.choice([-11.5, -4, -1, 0, 0, 0.5, 1, 2.5, 7, 800], COUNT),
    "b": RANDOM.choice([-2, -0.25, 0, 0, 1, 3.5], COUNT).astype(np.float32),
    "i": RANDOM.choice([-13, -11, -3, 0, 2, 5, 211], COUNT).astype(np.int32),
    "j": lists(4, [-3.0, 0, 1, 5.5, 9]),
    "mu": lists(2, [-1.0, 0, 2, 6]),
}
FUNCTIONS = ["sqrt", "log", "log10", "sign", "abs", "exp", "acos", "asin", "acosh", "atanh", "round", "floor"]
FUNCTIONS += ["TMath::Sqrt", "TMath::Log", "TMath::Abs", "TMath::ACos", "TMath::Exp"]


def generated(random, depth, leaves=("a", "b", "i", "2", "0.5", "0", "mu[0]", "j[1]", "Length$(j)")):
    def inner(leaves=leaves):
        return generated(random, depth - 1, leaves)

    def chain():
        # The right side of % is a constant above 1, since ROOT crashes on a remainder by zero.
        text = inner()
        for symbol in random.choice(["+", "-", "*", "/", "**"], random.integers(1, 4)):
            text += symbol + (random.choice(["2", "3"]) if symbol == "**" else inner())
        return text + random.choice(["", "", "%3", "%4*2", "%9/2", "%8%5", "%2.5-1"])

    kinds = [
        lambda: f"({chain()})",
        lambda: f"({chain()})",
        lambda: f"{random.choice(FUNCTIONS)}({inner()})",
        lambda: f"{random.choice(['min', 'max', 'TMath::Min', 'TMath::Max', 'pow'])}({inner()},{inner()})",
        lambda: f"({inner()}{random.choice(['<', '>=', '==', '!='])}{inner()})",
        lambda: f"({inner()}{random.choice(['&&', '||'])}{inner()}{random.choice(['&&', '||'])}{inner()})",
        # The remainder of a NaN is undefined in C++, so its sign must not matter.
        lambda: f"({random.choice(['-', '!'])}{chain().partition('%')[0] if depth == 1 else inner()})",
        # If the side that ROOT skips has a branch, it goes on to use that branch's value of an earlier entry.
        lambda: f"({inner()}?2:0.5)",
        lambda: f"Alt$({random.choice(['mu[0]', 'j[2]*a'])},{inner(('a', '2'))})",
        lambda: (
            f"{random.choice(['Sum$', 'Max$', 'Min$'])}(j{random.choice(list('>*/'))}"
            f"{inner(('j', 'b', 'mu[0]'))})"
        ),
    ]
    if not depth:
        return str(random.choice(leaves))
    return kinds[random.integers(len(kinds) - 2 * (len(leaves) < 4))]()


PASSING = """
file = ROOT.TFile.Open("a.root")
tree, passing = file.Get("events"), []
for cut in json.load(open("cuts.json")):
    count = tree.Draw("Entry$", cut, "goff")
    passing.append([int(tree.GetV1()[at]) for at in range(count)] if count >= 0 else None)
print(json.dumps(passing))
"""


def passing(file, cut, **changes):
    return np.flatnonzero(read_clouds(file, data__cut=cut, **changes)[0]["status"] & 5 == 0).tolist()


def test_generated_cuts_pass_the_events_that_they_pass_in_root(in_root, tmp_path):
    random = np.random.default_rng(1)
    cuts = [f"{generated(random, 1 + at % 3)}{random.choice(['>0.3', '<0.3'])}" for at in range(400)]
    file = write_tree(tmp_path / "a.root", EVENTS)
    (tmp_path / "cuts.json").write_text(json.dumps(cuts))
    wrong, refused = [], 0
    for cut, expected in zip(cuts, in_root(PASSING), strict=True):
        found = [passing(file, cut, data__arithmetic="root")]
        try:
            found.append(passing(file, cut))
        except bdgcnn.InputError as error:
            assert "data.arithmetic" in str(error)
            refused += 1
        wrong += [cut] * any(entries != expected for entries in found)
    assert not wrong, sorted(wrong, key=len)[:10]
    assert 40 < refused < 300


# Each is true in ROOT 6.40 for this event, and not with NumPy's arithmetic.
ONE = toy_events(1, 2) | {
    **{name: np.array([value]) for name, value in {"zero": 0.0, "pdg": -11, "four": 4.0}.items()},
    "j": ak.Array([[1.0, 5, 9]]),
    "mu": ak.Array([[1.0]])[:, :0],
}
TRUE_IN_ROOT = [
    "four / zero == 0",
    "pdg % 2 == -1",
    "four % 2.5 == 0",
    "7 % four / 2 == 1",
    "log(zero) == 0",
    "sign(zero) == 1",
    "sqrt(-four) == 2",
    "acos(four) == 0",
    "round(2.5 + zero) == 3",
    "2 ** 3 ** (four / 2) == 64",
]


@pytest.mark.parametrize("cut", TRUE_IN_ROOT)
def test_where_the_answers_differ_the_config_must_choose(tmp_path, cut):
    file = write_tree(tmp_path / "a.root", ONE)
    with pytest.raises(bdgcnn.InputError, match=r"data.cut: in entry 0.*data.arithmetic"):
        passing(file, cut)
    assert passing(file, cut, data__arithmetic="root") == [0]
    assert passing(file, cut, data__arithmetic="numpy") == passing(file, f"{cut} and true") == []


def test_a_missing_element_drops_the_event_in_root_even_behind_an_or(tmp_path):
    file = write_tree(tmp_path / "a.root", ONE)
    with pytest.raises(bdgcnn.InputError, match="no value in ROOT"):
        passing(file, "four > 0 || mu[0] > 1")
    assert passing(file, "four > 0 || mu[0] > 1", data__arithmetic="root") == []
    assert passing(file, "four > 0 or mu[0] > 1") == passing(file, "four > 0 || Alt$(mu[0], 0) > 1") == [0]
    assert passing(file, "zero > 0 && mu[0] > 1") == []


def test_roots_own_spellings_give_roots_answer(tmp_path):
    file = write_tree(tmp_path / "a.root", ONE | {"vv": ak.Array([[[1.0, 2, 3], [4]]])}, rntuple=True)
    for cut in ("Sum$(j > mu[0]) == 0", "Sum$(j / zero) == 0", "@vv.size() == 2", "Length$(vv) == 4"):
        assert passing(file, cut) == [0], cut
    assert passing(file, "@vv.size() == 4", data__as_in_format_3=True) == [0]


def test_cuts_on_points_weights_and_labels_are_held_to_root_too(tmp_path):
    file = write_tree(tmp_path / "a.root", ONE)
    for key, text in {
        "points.cut": "hit_e / zero < 1",
        "data.weight": "pdg % 3",
        "data.label": "-(pdg % 2)",
    }.items():
        with pytest.raises(bdgcnn.InputError, match=f"{key}: in entry 0"):
            read_clouds(file, labelled=True, **{key.replace(".", "__"): text})
    (row,), _ = read_clouds(
        file, True, data__weight="pdg % 3", data__label="-(pdg % 2)", data__arithmetic="root"
    )
    assert (row["weight"], row["channel"]) == (-2, 1)


def test_a_stored_nan_still_gets_status_4(tmp_path):
    file = write_tree(tmp_path / "a.root", ONE | {"four": np.array([np.nan])})
    assert read_clouds(file, data__cut="!(four > 5)")[0]["status"].tolist() == [4]


def test_a_choice_of_numpy_holds_only_for_the_runs_own_cut(tmp_path):
    config = bdgcnn.load_config(toy_config("a.root", "run", data__cut="a / b > 1", data__arithmetic="numpy"))
    with_settings = bdgcnn.config.with_settings
    assert with_settings(config, ["data.weight=w"]).data.arithmetic == "numpy"
    assert with_settings(config, ["data.cut=a / b > 2"]).data.arithmetic is None
    assert with_settings(config, ["data.cut=a / b > 2", "data.arithmetic=numpy"]).data.arithmetic == "numpy"
    with pytest.raises(bdgcnn.InputError, match="fixed for the run's own cut"):
        with_settings(config, ["data.arithmetic=root"])
