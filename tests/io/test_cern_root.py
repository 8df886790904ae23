"""The ntuples as friends in CERN ROOT, with the recipes of docs/output.md."""

import re
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from toy import CHANNELS, PER_TAU, TAUS, per_tau_events, read_ntuple, take, toy_events, write_tree

import bdgcnn
from bdgcnn.io.ntuple import read_friends

EVENTS = toy_events(80, seed=4)
DOCS = Path(__file__).parents[2] / "docs"


def recipe(containing):
    blocks = re.findall(r"```cpp\n(.*?)```", (DOCS / "output.md").read_text(), re.DOTALL)
    (code,) = [block for block in blocks if containing in block]
    return code


FRIEND = """
file = ROOT.TFile.Open("a.root")
tree = file.Get("events")
tree.AddFriend("bdgcnn", "a.bdgcnn.root")
rows = tree.Draw("bdgcnn_prob_hot:energy:bdgcnn_draws_hot[2]", "bdgcnn_pvalue_hot > 0.05", "goff")
drawn = [[column[i] for i in range(rows)] for column in (tree.GetV1(), tree.GetV2(), tree.GetV3())]
frame = ROOT.RDataFrame(tree).Filter("bdgcnn_inset_hot && bdgcnn_entry == rdfentry_")
friend = ROOT.TFile.Open("a.bdgcnn.root")
metadata = json.loads(str(friend.Get("bdgcnn_metadata").GetString()))
print(json.dumps([drawn, list(frame.Take["float"]("bdgcnn_prob_hot").GetValue()), metadata["channels"]]))
"""


def test_root_takes_it_as_a_friend(run, tmp_path, in_root):
    (path,) = bdgcnn.predict(run, write_tree(tmp_path / "a.root", EVENTS), tmp_path, save_draws=True)
    ntuple = read_ntuple(path)
    drawn, taken, channels = in_root(FRIEND)
    inside = take(ntuple, np.asarray(ntuple["bdgcnn_inset_hot"]))
    expected = (inside["bdgcnn_prob_hot"], inside["energy"], inside["bdgcnn_draws_hot"][:, 2])
    assert drawn == [column.tolist() for column in expected]
    assert taken == drawn[0] and channels == list(CHANNELS)


SEVERAL_TAUS = """
frame = ROOT.RDataFrame("bdgcnn", "a.bdgcnn.root").Filter("bdgcnn_n > 1 && bdgcnn_pred[1] >= 0")
frame = frame.Define("draw", "bdgcnn_draws_hot[1 * 8 + 5]").Define("mean", "bdgcnn_prob_hot[1]")
print(json.dumps([list(frame.Take["float"](name).GetValue()) for name in ("draw", "mean")]))
"""


def test_rdataframe_reads_the_draws_of_several_taus(run, tmp_path, in_root):
    nested = write_tree(tmp_path / "a.root", per_tau_events(EVENTS), rntuple=True)
    bdgcnn.predict(run, nested, tmp_path, settings=PER_TAU, save_draws=True)
    flat = read_ntuple(
        bdgcnn.predict(run, write_tree(tmp_path / "b.root", EVENTS), tmp_path, save_draws=True)[0]
    )
    seconds = (np.cumsum(TAUS) - TAUS + 1)[TAUS > 1]
    seconds = seconds[EVENTS["label"][seconds] != 1]
    assert in_root(SEVERAL_TAUS) == [
        flat["bdgcnn_draws_hot"][seconds, 5].tolist(),
        flat["bdgcnn_prob_hot"][seconds].tolist(),
    ]


@pytest.fixture
def parts(run, tmp_path):
    """Inputs that sort in another order than their ntuples, with those ntuples."""
    sizes = {"a.root": 30, "a.part2.root": 50}
    inputs = [write_tree(tmp_path / name, toy_events(size, size), "taus") for name, size in sizes.items()]
    ntuples = bdgcnn.predict(run, tmp_path / "a*.root", tmp_path / "predictions")
    assert [path.name for path in sorted(inputs)] == ["a.part2.root", "a.root"] and sorted(ntuples) != ntuples
    return sorted(inputs), ntuples


def test_the_list_pairs_each_input_with_its_ntuple_and_grows_with_later_jobs(run, parts, tmp_path):
    expected = {ntuple.name: str(source) for source, ntuple in zip(*parts, strict=True)}
    assert list(read_friends(tmp_path / "predictions").items()) == list(expected.items())
    bdgcnn.predict(run, write_tree(tmp_path / "b.root", EVENTS), tmp_path / "predictions")
    assert list(read_friends(tmp_path / "predictions")) == [*expected, "b.bdgcnn.root"]


CHAIN = """
ROOT.gInterpreter.Declare(sys.argv[1])
try:
    chain = ROOT.with_probabilities("taus", "predictions")
except Exception as error:
    print(json.dumps(str(error)))
else:
    frame = ROOT.RDataFrame(chain)
    print(json.dumps([list(frame.Take["float"](name).GetValue()) for name in ("energy", "bdgcnn_prob_hot")]))
"""


def test_the_chain_recipe_lines_the_rows_up_and_notices_when_they_do_not(parts, in_root):
    inputs, ntuples = parts
    energies, probabilities = in_root(CHAIN, recipe("friends.tsv"))
    for name, found in (("energy", energies), ("bdgcnn_prob_hot", probabilities)):
        assert found == ak.concatenate([read_ntuple(path)[name] for path in ntuples]).tolist()
    write_tree(inputs[0], toy_events(30, 1), "taus")
    write_tree(inputs[1], toy_events(50, 1), "taus")
    assert "do not line up" in in_root(CHAIN, recipe("friends.tsv"))


MERGE = """
merger = ROOT.TFileMerger(False)
merger.OutputFile("merged.root")
for name in sys.argv[1:]:
    merger.AddFile(name)
print(json.dumps(bool(merger.Merge())))
"""


def test_after_hadd_the_totals_add_up_and_the_metadata_is_refused(parts, tmp_path, in_root):
    assert bdgcnn.read_metadata(parts[1][0])["entries"] == 50
    assert in_root(MERGE, *parts[1])
    with pytest.raises(bdgcnn.InputError, match="was merged"):
        bdgcnn.read_metadata(tmp_path / "merged.root")
    with uproot.open(tmp_path / "merged.root") as file:
        totals = dict(zip(file["bdgcnn_totals"].axis().labels(), file["bdgcnn_totals"].values(), strict=True))
    assert (totals["files"], totals["entries"], totals["total_weight"]) == (2, 80, 80)
