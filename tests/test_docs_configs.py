"""Every YAML example of the manual trains, as a change to one config, on files that have its branches."""

import json
import re
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from toy import toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.config.loading import parse_yaml

REPOSITORY = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.stem} {number}": text
    for page in (REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md")))
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL), 1)
}
CHANNELS = ["pi", "pi_pi0", "pi_2pi0", "three_pi", "three_pi_pi0", "qq"]


def write_sample(path, seed):
    events = toy_events(700, seed) | {"event": np.arange(700)}
    energy, eta, phi = (events[name] for name in ("hit_e", "hit_eta", "hit_phi"))
    events["label"] = 2 * events["label"] + (ak.num(energy) > 12)
    events["hit_e"] = energy = energy + 10
    lists = {
        **dict.fromkeys(["hit_s", "hit_c", "trk_pt", "clu_et", "PFCand_pt"], energy),
        **dict.fromkeys(
            ["hit_theta", "hit_time", "charge", "trk_eta", "trk_d0", "clu_eta", "PFCand_eta"], eta
        ),
        **dict.fromkeys(["trk_phi", "clu_phi", "PFCand_phi"], phi),
        "FatJetPFCand_pfCandIdx": ak.argsort(energy),
        "FatJetPFCand_jetIdx": ak.zeros_like(energy, dtype=np.int32),
        "FatJet_eta": ak.singletons(ak.mean(eta, axis=1)),
        "FatJet_phi": ak.singletons(phi[:, 0]),
        "FatJet_genJetAK8Idx": ak.singletons(np.zeros(700, np.int32)),
        "GenJetAK8_partonFlavour": ak.singletons(events["label"]),
    }
    numbers = dict.fromkeys(["true_energy", "true_cos_theta", "true_phi", "jet_pt"], events["energy"] / 10)
    weights = {
        "genWeight": np.ones(700),
        "w_up": 1 + events["energy"] / 100,
        "w_down": 1 - events["energy"] / 100,
    }
    write_tree(path, events | lists | numbers | weights)
    ids = {name: events[name] for name in ("run", "event")}
    with uproot.update(path) as file:
        for name, columns in {"Runs": {"genEventSumw": np.full(1, 900.0)}, "extra": ids}.items():
            file.mktree(name, {key: column.dtype for key, column in columns.items()}).extend(columns)
    return ids


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    ids = write_sample(folder / "main.root", 1)
    write_tree(folder / "main_labels.root", ids)
    write_tree(folder / "weights.root", ids, "weights")
    for seed, name in enumerate(["other_model/a.root", "ztautau/a.root", "qcd/a.root", "data.root"], 2):
        write_sample(folder / name, seed)
    return folder


def with_changes(config, changes):
    return config | {
        key: with_changes(config[key], value) if isinstance(value, dict) and key in config else value
        for key, value in changes.items()
    }


@pytest.mark.parametrize("text", EXAMPLES.values(), ids=EXAMPLES)
def test_the_example_runs(text, folder, tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(folder)
    plain = toy_config("main.root", tmp_path / "run", data__tree="events", training__epochs=2)
    plain |= {"channels": {name: value for value, name in enumerate(CHANNELS)}, "posterior": {"members": 1}}
    plain["points"]["features"] += ["log(hit_s)", "log(hit_c)", "hit_time"]
    example = parse_yaml(text, "the example")
    if "coordinates" in example.get("points", ()):
        del plain["points"]
    run = bdgcnn.train(with_changes(plain, example))
    assert json.loads((run.folder / "metrics.json").read_text())["events"] > 30
    if "stress" in example:
        shifts = bdgcnn.stress(run, "data.root", only="shifts", output=tmp_path)["runs"]["run"]["shifts"]
        assert shifts.keys() == example["stress"]["shifts"].keys()
    if "systematics" in example:
        fit = bdgcnn.fractions(run, "data.root", simulation="qcd/a.root", output=tmp_path)
        assert fit["nuisances"].keys() == example["systematics"].keys()
