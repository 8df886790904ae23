import json

import awkward as ak
import numpy as np
import pytest
from toy import CHANNELS, assert_same, predicted, read_ntuple, table, take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.commands import fractions as fractions_command
from bdgcnn.data.streams import EventStream
from bdgcnn.training.dataset import Dataset

pytestmark = pytest.mark.usefixtures("no_figures")
GAIN = {"sigma": 0.15, "keep": "hit_e * (1 + strength) >= 4", "set": {"hit_e": "hit_e * (1 + strength)"}}
CUT = "sum(hit_e) > 100"


def with_gain(events, factor):
    energy = ak.values_astype(events["hit_e"], float) * factor
    return events | {
        name: (energy if name == "hit_e" else events[name])[energy >= 4] for name in events if "hit_" in name
    }


def column(result, key):
    return np.array([channel[key] for channel in result["channels"].values()])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("systematics")
    simulated = with_gain(toy_events(5000, 50), 1)
    events = toy_events(9000, 51)
    events = take(events, np.random.default_rng(0).random(9000) < np.array([1, 0.5, 0.3])[events["label"]])
    data = with_gain(events, 0.7)
    return {
        "simulation": write_tree(folder / "simulation.root", simulated),
        "data": write_tree(folder / "data.root", {name: data[name] for name in data if "hit_" in name}),
        "events": data,
        "truth": np.bincount(events["label"]) / len(events["label"]),
    }


@pytest.fixture(scope="module")
def across(tmp_path_factory, training_file):
    output = tmp_path_factory.mktemp("runs") / "across"
    return bdgcnn.train(toy_config(training_file, output, systematics={"gain": GAIN}, data__cut=CUT))


@pytest.fixture(scope="module")
def fitted(across, files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    return bdgcnn.fractions(
        across, files["data"], output=folder, simulation=files["simulation"], constrain="mean(hit_e)"
    ), folder


def test_each_event_is_trained_on_at_values_drawn_from_the_prior(training_file, tmp_path):
    shifts = {"gain": {"sigma": 0.1, "set": {"hit_e": "hit_e * exp(strength)"}}}
    dataset = Dataset.for_training(
        EventStream.of_config(
            bdgcnn.load_config(toy_config(training_file, tmp_path / "a", systematics=shifts))
        )
    )
    nominal = dataset.sample
    strengths = np.array(
        [
            own.points[own.rows["start"], -1] - nominal.points[nominal.rows["start"], -1]
            for own in dataset.varied
        ]
    )
    assert strengths.mean() == pytest.approx(0, abs=0.005) and strengths.std() == pytest.approx(0.1, rel=0.05)
    assert np.abs(np.corrcoef(strengths) - np.eye(len(strengths))).max() < 0.12
    for own in dataset.varied:
        assert all(
            (own.rows[key] == nominal.rows[key]).all() for key in ("event_hash", "content_hash", "channel")
        )


def test_an_event_that_a_shift_would_cut_is_trained_on_as_it_is_stored(across):
    dataset = Dataset.for_training(EventStream.of_config(across.config))
    assert all(own.is_scored.all() and len(own) == len(dataset.sample) for own in dataset.varied)
    assert (dataset.varied[0].rows["size"] < dataset.sample.rows["size"]).any()


def test_training_across_a_shift_makes_the_network_lean_less_on_it(training_file, new_file, tmp_path):
    shifts = {"gain": {"sigma": 0.6, "set": {"hit_e": "hit_e * exp(strength)"}}}
    found = {}
    for goes_across in (True, False):
        config = toy_config(
            training_file, tmp_path / str(goes_across), systematics=shifts, training__systematics=goes_across
        )
        study = bdgcnn.stress(
            bdgcnn.train(config), new_file, output=tmp_path / f"s{goes_across}", only="shifts"
        )
        points = next(iter(study["runs"].values()))["shifts"]["gain"]
        assert [point["strength"] for point in points] == [-1.2, -0.6, 0.6, 1.2]
        found[goes_across] = [np.mean([point[key] for point in points[1:3]]) for key in ("nll", "coverage")]
    assert found[True][0] < 0.85 * found[False][0] and found[True][1] > 0.92 > found[False][1]


def test_the_varied_probabilities_are_those_of_a_file_that_is_really_shifted(across, tmp_path):
    events = with_gain(toy_events(400, 52), 1)
    ntuple = predicted(across, events, tmp_path, systematics=True)
    for side, factor in (("up", 1.15), ("down", 1 - 0.15)):
        shifted = predicted(across, with_gain(events, factor), tmp_path, side)
        assert (ntuple[f"bdgcnn_status__gain_{side}"] == shifted["bdgcnn_status"]).to_numpy().all()
        assert (shifted["bdgcnn_status"] != ntuple["bdgcnn_status"]).to_numpy().any()
        np.testing.assert_array_equal(
            table(ntuple, "prob", [f"{name}__gain_{side}" for name in CHANNELS]), table(shifted, "prob")
        )
    assert_same(
        ntuple, {name: (own := across.predict(ak.Array(events), systematics=True))[name] for name in ntuple}
    )
    assert own.fields == list(ntuple)


def test_data_at_two_sigma_give_the_fractions_and_the_nuisance(across, files, fitted, tmp_path):
    result, _ = fitted
    assert (np.abs(column(result, "fraction") - files["truth"]) < 3 * column(result, "error")).all()
    gain = result["nuisances"]["gain"]
    assert (
        gain["value"] == pytest.approx(-2, abs=0.25)
        and gain["error"] < 0.2
        and result["goodness_of_fit"]["passed"]
    )
    np.testing.assert_allclose(
        np.hypot(column(result, "error_statistical"), column(result, "error_systematic")),
        column(result, "error"),
    )
    assert sum(gain["impacts"].values()) == pytest.approx(0, abs=1e-9)
    blind = bdgcnn.fractions(
        across, files["data"], output=tmp_path, simulation=files["simulation"], settings="systematics=null"
    )
    assert (np.abs(column(blind, "fraction") - files["truth"]) > 4 * column(blind, "error")).any()


@pytest.mark.filterwarnings("ignore")
def test_cabinetry_opens_and_fits_the_workspace(fitted):
    import cabinetry

    result, folder = fitted
    model, data = cabinetry.model_utils.model_and_data(cabinetry.workspace.load(folder / "workspace.json"))
    found = cabinetry.fit.fit(model, data)
    best = dict(zip(found.labels, found.bestfit, strict=True))
    assert (
        np.abs([best[name] for name in CHANNELS] - column(result, "fraction")) < 0.1 * column(result, "error")
    ).all()
    assert best["gain"] == pytest.approx(result["nuisances"]["gain"]["value"], abs=0.02)


def test_ntuples_give_the_same_fit_with_nothing_scored(across, files, fitted, tmp_path, monkeypatch, refusal):
    observers = "data.observers=[energy, mean(hit_e)]"
    (data,) = bdgcnn.predict(
        across, files["data"], tmp_path, settings=observers, priors={"narrow": 5, "wide": 1, "hot": 1}
    )
    (simulation,) = bdgcnn.predict(
        across, files["simulation"], tmp_path, systematics=True, settings=observers
    )
    monkeypatch.setattr("bdgcnn.model.scoring.Scorer.score", None)
    again = bdgcnn.fractions(
        across, data, output=tmp_path / "fit", simulation=simulation, constrain="mean(hit_e)"
    )
    for key in ("channels", "nuisances", "goodness_of_fit", "counts", "simulation_counts", "warnings"):
        assert again[key] == fitted[0][key]
    command = ("fractions", across.folder, data, "--output", tmp_path / "no", "--simulation")
    assert "without --systematics" in refusal(*command, data)
    assert "no simulation" in refusal(*command, data, "--set", "systematics=null")
    assert "another data.cut" in refusal(*command, simulation, "--set", "data.cut=sum(hit_e) > 200")
    assert "another systematics.gain" in refusal(*command, simulation, "--set", "systematics.gain.sigma=0.3")
    assert "lacks the observer 'max(hit_e)'" in refusal(*command, simulation, "--constrain", "max(hit_e)")
    assert "lacks a branch of 'energy'" in refusal(*command, simulation, "--constrain", "energy")
    assert "some do not" in refusal(*command, simulation, files["simulation"])


def test_a_spectrum_is_found_where_summed_probabilities_miss_it(across, files, tmp_path):
    edges = [100, 200, 300, 450]
    result = bdgcnn.fractions(
        across, files["data"], output=tmp_path, simulation=files["simulation"], by="sum(hit_e)", edges=edges
    )
    total, labels = np.asarray(ak.sum(files["events"]["hit_e"], axis=1)), files["events"]["label"]
    scored = total > 100
    probabilities = table(read_ntuple(bdgcnn.predict(across, files["data"], tmp_path)[0]), "prob")
    missed = []
    for at, own in enumerate(result["spectrum"]["channels"].values()):
        true = np.histogram(total[scored & (labels == at)], edges)[0]
        assert (np.abs(own["yield"] - true) < 3 * np.array(own["error"])).all()
        assert sum(own["yield"]) + own["outside_yield"] == pytest.approx(column(result, "yield")[at])
        missed += list(
            (np.histogram(total[scored], edges, weights=probabilities[scored, at])[0] - true) / own["error"]
        )
    assert np.abs(missed).max() > 4 and np.shape(result["spectrum"]["covariance"]) == (9, 9)


def test_expected_errors_need_no_data_and_foretell_the_real_ones(across, files, fitted, tmp_path, cli):
    result, folder = fitted
    options = (
        "--simulation",
        files["simulation"],
        "--constrain",
        "mean(hit_e)",
        "--priors",
        folder / "fractions.json",
    )
    assert (
        cli("fractions", across.folder, "--output", tmp_path, "--expected", result["events"], *options)[0]
        == 0
    )
    expected = json.loads((tmp_path / "fractions.json").read_text())
    assert (
        expected["expected"]
        and expected["goodness_of_fit"] is None
        and expected["nuisances"]["gain"]["value"] == 0
    )
    np.testing.assert_allclose(
        column(expected, "selected_fraction"), column(result, "selected_fraction"), rtol=1e-3
    )
    np.testing.assert_allclose(column(expected, "error"), column(result, "error"), rtol=0.35)


@pytest.mark.parametrize("kind", ["weight", "files"])
def test_other_weights_and_other_files_are_nuisances_too(run, tmp_path, kind):
    def tilted(events):
        return np.asarray(ak.num(events["hit_e"])) / 12.5

    def thinned(seed):
        events = toy_events(16_000, seed)
        return take(events, np.random.default_rng(seed).random(16_000) < tilted(events) / 2)

    events, other = toy_events(8000, 53), thinned(55)
    simulation = write_tree(tmp_path / "simulation.root", events | {"w_up": tilted(events)})
    data = write_tree(tmp_path / "data.root", thinned(54))
    shift = (
        {"weight": {"up": "w_up"}}
        if kind == "weight"
        else {"files": [str(write_tree(tmp_path / "other.root", other))]}
    )
    settings = f"systematics.model={json.dumps(shift)}"
    result = bdgcnn.fractions(run, data, output=tmp_path, simulation=simulation, settings=settings)
    assert (
        result["nuisances"]["model"]["value"] == pytest.approx(1, abs=0.15)
        and result["goodness_of_fit"]["passed"]
    )
    assert (np.abs(column(result, "fraction") - 1 / 3) < 3 * column(result, "error")).all()
    (study,) = bdgcnn.stress(run, simulation, output=tmp_path, only="shifts", settings=settings)[
        "runs"
    ].values()
    (point,) = study["shifts"]["model"]
    accuracy = bdgcnn.evaluate(run, data, output=tmp_path / "report")["accuracy"]
    assert point["accuracy"] == pytest.approx(accuracy, abs=0.02) != study["nominal"]["accuracy"]
    assert 0 < point["channels"]["hot"]["fraction_shift_error"] < 0.02


@pytest.mark.parametrize(
    ("shift", "is_one_sided"),
    [
        ({"set": {"x": "x + strength * normal(event)"}}, True),
        ({"keep": "uniform(x) >= abs(strength)"}, True),
        ({"keep": "uniform(x) >= strength", "one_sided": True}, True),
        ({"set": {"x": "x * (1 + strength)"}}, False),
        ({"set": {"x": "x + (0.1 + strength) * normal(event)"}}, False),
    ],
)
def test_a_smearing_is_known_to_be_one_sided(shift, is_one_sided):
    config = bdgcnn.load_config(toy_config("a.root", "out", systematics={"a": shift | {"sigma": 0.1}}))
    assert config.systematics["a"].is_one_sided == is_one_sided


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("a={strengths: 1, set: {hit_e: hit_e + strength}}", "needs sigma"),
        ("a={sigma: 1, weight: w}", "leave out sigma"),
        ("a={weight: w, files: b.root}", "only one of"),
        ("hot={weight: w}", "channel of that name"),
        ("a={weight: w_upp}", "no branch 'w_upp'"),
        ("a={weight: 10 * w}", "If it is a factor"),
        ("a={files: gone.root}", "There is no file gone.root"),
        ("a={sigma: 1, set: {energy: energy + strength}}", "no input or cut reads"),
    ],
)
def test_a_wrong_systematic_is_refused(run, new_file, tmp_path, refusal, setting, says):
    assert says in refusal(
        "fractions", run.folder, new_file, "--output", tmp_path, "--set", f"systematics.{setting}"
    )


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"by": "energy"}, "go together"),
        ({"by": "energy", "edges": [3, 2]}, "that rise"),
        ({"by": "energy", "edges": [0, float("nan")]}, "that rise"),
        ({"by": "energy", "edges": [0, 9], "constrain": ["energy"]}, "each observer once"),
        ({"constrain": ["hit_e"]}, "value for each point"),
        ({"priors": "pdg"}, "only with --expected"),
        ({"expected": 0}, "number of events"),
    ],
)
def test_wrong_options_are_refused(run, new_file, tmp_path, options, says):
    with pytest.raises(bdgcnn.InputError, match=says):
        fractions_command.prepare(run, new_file, output=tmp_path, **options)
