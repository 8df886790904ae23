"""Files written by the experiments' own software."""

from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from toy import assert_same, read_clouds, read_ntuple, table, toy_events, write_tree

import bdgcnn

pytestmark = pytest.mark.usefixtures("no_figures")
CONFIGS = Path(__file__).parents[2] / "configs"


def plain_points(*names, tree=None):
    points = {"coordinates": f"`{names[0]}`", "features": [f"`{name}`" for name in names]}
    return {"points": points, "data__tree": tree, "data__label": None, "data__observers": None}


@pytest.mark.parametrize(
    ("name", "tree", "branches", "ids"),
    [
        ("nano_dy", "Events", ["Tau_eta", "Tau_charge"], "event"),
        ("nano_dy_rntuple", None, ["Tau_eta", "Tau_charge"], "event"),
        ("nano_dy_empty", None, ["Tau_eta"], "event"),
        ("nano_dy_empty_rntuple", None, ["Tau_eta"], "event"),
        (
            "p8_ee_WW_ecm240_edm4hep",
            "events",
            ["ReconstructedParticles.momentum.x"],
            "EventHeader.eventNumber",
        ),
        ("p8_ee_WW_ecm240_edm4hep", "events", ["_Particle_parents/_Particle_parents.index"], None),
        (
            "uproot-physlite-rntuple_v1-0-0-0",
            "EventData",
            ["AnalysisTauJetsAuxDyn:pt"],
            "EventInfoAuxDyn:eventNumber",
        ),
        ("uproot-issue-172", None, ["rec_part_px", "rec_part_px_VecOps"], None),
        ("uproot-issue64", "events/events", ["xp", "ed"], "eventid"),
        ("uproot-small-flat-tree", None, ["SliceFloat32", "SliceFloat64"], "UInt64"),
        ("uproot-small-flat-tree", None, ["ArrayFloat32", "ArrayInt64"], None),
        ("uproot-double32-float16", None, ["array_30", "array_10"], None),
        ("uproot-nesteddirs", "three/tree", ["evt/StlVecF32"], None),
        ("uproot-HZZ-lz4", None, ["Jet_Px", "Jet_E"], None),
        ("uproot-HZZ-zstd", None, ["Jet_Px", "Jet_E"], None),
    ],
)
def test_clouds_hold_the_files_values(public_files, name, tree, branches, ids):
    path = public_files / f"{name}.root"
    rows, clouds = read_clouds(path, data__event_id=ids, **plain_points(*branches, tree=tree))
    with uproot.open(path) as file:
        stored = file[tree or file.keys()[0]]
        for column, branch in enumerate(branches, 1):
            expected = ak.sort(ak.values_astype(stored[branch].array(), np.float32)).tolist()
            assert [sorted(cloud[:, column].tolist()) for cloud in clouds] == expected
    assert rows["status"].tolist() == [0 if len(cloud) else 2 for cloud in clouds]


@pytest.mark.parametrize(
    ("name", "tree", "branches", "says"),
    [
        ("bad_delphes", None, ["x"], "holds no tree"),
        ("uproot-issue-643", None, ["pf"], "only numbers"),
        ("uproot-issue513", None, ["Jet.Constituents"], "only numbers"),
        ("uproot-issue-172", None, ["rec_part_px", "rec_part_track_Z0"], "'rec_part_track_Z0'.* in entry 0 "),
        ("uproot-issue-250", "B4", ["Eabs"], "branches with a list"),
        ("uproot-nesteddirs", None, ["x"], "one/two/tree"),
        ("uproot-vectorVectorDouble", None, ["x"], r"data\.objects"),
    ],
)
def test_what_cannot_be_read_is_refused(public_files, name, tree, branches, says):
    with pytest.raises(bdgcnn.InputError, match=says):
        read_clouds(public_files / f"{name}.root", **plain_points(*branches, tree=tree))


def test_a_vector_of_vectors_can_count_its_own_taus(public_files):
    path = public_files / "uproot-vectorVectorDouble.root"
    _, clouds = read_clouds(path, data__objects="x", **plain_points("x"))
    with uproot.open(path) as file:
        assert [cloud[:, 1].tolist() for cloud in clouds] == ak.sort(ak.flatten(file["t/x"].array())).tolist()


def train_shipped(name, tmp_path, *settings):
    settings = [
        f"output={tmp_path / 'run'}",
        "training.epochs=20",
        "posterior.members=1",
        "training.batch_size=16",
        *settings,
    ]
    return bdgcnn.train(bdgcnn.load_config(CONFIGS / f"{name}.yaml", settings))


def test_the_nanoaod_config(public_files, tmp_path):
    source = public_files / "nano_tt_v15.root"
    run = train_shipped("nanoaod", tmp_path, f"data.files={source}")
    ntuple = read_ntuple(bdgcnn.predict(run, source, tmp_path)[0])
    with uproot.open(source) as file:
        modes, pt, eta = (file[f"Events/Tau_{name}"].array() for name in ("decayMode", "pt", "eta"))
    assert ntuple["Tau_decayMode"].tolist() == modes.tolist()
    assert ak.num(ntuple["bdgcnn_pred"]).tolist() == ak.num(modes).tolist()
    passes = np.asarray(ak.flatten((pt > 20) & (abs(eta) < 2.5)))
    failed_cut = np.asarray(ak.flatten(ntuple["bdgcnn_status"])) & 1 == 1
    assert failed_cut.tolist() == (~passes).tolist()
    assert (failed_cut.sum(), len(failed_cut)) == (23, 176)
    # The reconstructed mode follows from the constituents, so only the right grouping can learn it.
    pred = np.asarray(ak.flatten(ntuple["bdgcnn_pred"]))
    is_right = run.channels.positions(np.asarray(ak.flatten(modes))) == pred
    assert is_right[pred >= 0].mean() > 0.8


def test_a_cut_gives_the_same_on_nanoaod_and_its_rntuple_twin(public_files, run, tmp_path):
    changes = plain_points("Tau_eta", "Tau_pt", tree="Events") | {"data__cut": "MET_pt > 30 && nTau < 3"}
    (rows, clouds), (twin_rows, twin_clouds) = (
        read_clouds(public_files / f"nano_dy{suffix}.root", **changes) for suffix in ("", "_rntuple")
    )
    assert {0, 1, 2} <= set(rows["status"])
    assert_same(
        {"s": rows["status"], "x": np.concatenate(clouds)},
        {"s": twin_rows["status"], "x": np.concatenate(twin_clouds)},
    )


def test_the_delphes_config(public_files, tmp_path):
    source = public_files / "uproot-issue513.root"
    run = train_shipped(
        "delphes", tmp_path, f"data.files={source}", "data.split={validation: 0.2, test: 0.35}"
    )
    ntuple = read_ntuple(bdgcnn.predict(run, source, tmp_path, score_fitted=True)[0])
    with uproot.open(source) as file:
        assert ntuple["Jet_PT"].tolist() == file["Delphes/Jet.PT"].array().tolist()
        assert ntuple["Event_Number"].tolist() == ak.flatten(file["Delphes/Event.Number"].array()).tolist()
    assert ak.sum(np.isfinite(ntuple["bdgcnn_prob_gluon"])) == ak.sum(ntuple["bdgcnn_status"] & 7 == 0) > 50


def test_the_edm4hep_config(public_files, tmp_path, monkeypatch):
    # The real file has one event, so the training files are made here with the same branch names.
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("tau", "jet")):
        toy = toy_events(60, seed)
        hits = {"position.x": 2200 * np.cos(toy["hit_phi"]), "position.y": 2200 * np.sin(toy["hit_phi"])}
        hits |= {
            "position.z": 2200 * toy["hit_eta"],
            "energy": toy["hit_e"] / 1000,
            "time": toy["hit_eta"] + 7,
        }
        columns = {f"ECALBarrel.{key}": column for key, column in hits.items()}
        columns |= {"EventHeader.runNumber": toy["run"], "EventHeader.eventNumber": toy["event"]}
        write_tree(tmp_path / "edm4hep" / name / "a.root", columns)
    run = train_shipped("edm4hep", tmp_path)
    ntuple = read_ntuple(bdgcnn.predict(run, public_files / "output_jettags.root", tmp_path)[0])
    assert ntuple["bdgcnn_status"].tolist() == [8] and ntuple["EventHeader_eventNumber"].ndim == 1
    assert table(ntuple, "prob", ["tau", "jet"]).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "label", "confirmed"),
    [
        ("nano_tt_v15", "Tau_decayMode", []),
        # Of ten events' jets, those without a flavour have no tracks either.
        (
            "uproot-issue513",
            "Jet.Flavor",
            ["data.label=Jet.Flavor", "channels={quark: [1, 2, 3, 4, 5], gluon: 21}"],
        ),
    ],
)
def test_starter_configs_train(public_files, tmp_path, cli, name, label, confirmed):
    assert cli("inspect", public_files / f"{name}.root", "--starter-config", tmp_path / "c.yaml")[0] == 0
    settings = [f"output={tmp_path / 'run'}", "training.epochs=1", "data.split={validation: 0.2, test: 0.35}"]
    run = bdgcnn.train(bdgcnn.load_config(tmp_path / "c.yaml", settings + confirmed))
    assert run.config.data.label == label and np.isfinite(run.history[0]["loss"])
