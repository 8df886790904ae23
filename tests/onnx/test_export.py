import dataclasses
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import awkward as ak
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from toy import CHANNELS, predicted, table, toy_config, toy_events, with_value, write_tree

import bdgcnn
from bdgcnn.data.scaling import Scaling
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member
from bdgcnn.onnx import check, events, inputs, model, neighbours, network, summaries
from bdgcnn.onnx.graph import Graph

# It has one member of each posterior method.
RUN = Path(__file__).parents[1] / "fixtures" / "format_1" / "run"
EVENTS = RUN.parent / "events.root"


@pytest.fixture(scope="module", autouse=True)
def _few_events():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(events, "REAL_EVENTS", 20)
        patch.setattr(events, "EVENTS_PER_HARD_CASE", 10)
        yield


@pytest.fixture(scope="module")
def stored():
    return bdgcnn.load(RUN, "cpu")


@pytest.fixture(scope="module")
def exported(tmp_path_factory, stored):
    """More draws than the run was calibrated with."""
    return bdgcnn.export(stored, EVENTS, output=tmp_path_factory.mktemp("m") / "m.onnx", draws=14, alpha=0.2)


@pytest.fixture(scope="module")
def for_cmssw(tmp_path_factory, stored):
    output = tmp_path_factory.mktemp("cmssw") / "m.onnx"
    return bdgcnn.export(stored, EVENTS, output=output, draws=14, alpha=0.2, cmssw=True)


def untrained(stored, *members, **changes):
    """A run of random networks, one for each dict of changes."""

    def config(**own):
        settings = {"event_features": ["energy"], "posterior": {"draws": 6, "initial_sigma": 0.3}}
        return bdgcnn.load_config(toy_config(EVENTS, "unused", **(settings | changes | own)))

    features = len(config().event_features)
    scalings = stored.model.inputs.point_scaling, stored.model.inputs.event_scaling[:features]
    networks = tuple(Member.untrained(config(**own), torch.device("cpu")) for own in members or [{}])
    return replace(stored, model=replace(stored.model, inputs=Inputs(config(), *scalings), members=networks))


def feeds(columns):
    """What a framework would compute from the branches, without bdgcnn."""
    for entry in range(len(columns["energy"])):
        eta, phi, e = (np.array(columns[name][entry], float) for name in ("hit_eta", "hit_phi", "hit_e"))
        turn = phi - np.arctan2(np.sin(phi).sum(), np.cos(phi).sum())
        yield {
            "point:u": eta - eta.sum() / max(len(eta), 1),
            "point:v": turn - 2 * np.pi * np.floor(turn / (2 * np.pi) + 0.5),
            "point:log(hit_e)": np.log(e),
            "point:hit_e": e,
            "event:energy": np.array([columns["energy"][entry]], float),
        }


def score(path, many_feeds):
    session, results = onnxruntime.InferenceSession(path), []
    for feed in many_feeds:
        results.append(session.run(None, {given.name: feed[given.name] for given in session.get_inputs()}))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(np.stack, zip(*results, strict=True)), strict=True))


class CmsswWrapper:
    """A stand-in for cms::Ort::ONNXRuntime, with the limits of that class."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.output_names = [output.name for output in self.session.get_outputs()]

    def run(self, values, shapes, batch_size=1):
        """Flat lists of floats go in, by name, and flat lists of floats come out."""
        feed = {}
        for name in (given.name for given in self.session.get_inputs()):
            assert shapes[name][0] == batch_size
            feed[name] = np.array(values[name], np.float32).reshape(shapes[name])
        outputs = {}
        for name, tensor in zip(self.output_names, self.session.run(None, feed), strict=True):
            # The wrapper converts nothing: it takes an output's bytes for floats.
            outputs[name] = np.frombuffer(tensor.tobytes(), np.float32, count=tensor.size)
        return outputs


def score_as_cmssw(path, many_feeds):
    wrapper = CmsswWrapper(path)
    results = []
    for feed in many_feeds:
        results.append(wrapper.run(feed, {name: [1, len(values)] for name, values in feed.items()}))
    outputs = {name: np.stack([result[name] for result in results]) for name in wrapper.output_names}
    outputs["draws"] = outputs["draws"].reshape(len(results), -1, len(CHANNELS))
    return outputs


def metadata(path):
    return json.loads(
        onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["bdgcnn_metadata"]
    )


def assert_draws_match(outputs, ntuple):
    close = np.isclose(outputs["draws"], table(ntuple, "draws"), rtol=0, atol=2e-5, equal_nan=True)
    # A rare near-tie can fall the other way.
    assert (~close.all(axis=2)).sum() <= 1


@pytest.mark.parametrize(("form", "call"), [("exported", score), ("for_cmssw", score_as_cmssw)])
def test_every_output_is_the_ntuples_branch(stored, tmp_path, request, form, call):
    columns = toy_events(62, seed=5, sizes=[*range(31)] * 2)
    columns["hit_e"] = with_value(columns["hit_e"], 30, np.nan)
    columns["energy"][7] = np.inf
    ntuple = predicted(stored, columns, tmp_path, draws=14, alpha=0.2, save_draws=True)
    outputs = call(request.getfixturevalue(form), feeds(columns))
    assert set(ntuple["bdgcnn_status"].tolist()) == {0, 2, 4, 8}
    assert_draws_match(outputs, ntuple)
    for name in ("prob", "std", "inset"):
        np.testing.assert_allclose(outputs[name], table(ntuple, name), atol=1e-4)
    for name in ("pred", "entropy", "mutual_info"):
        np.testing.assert_allclose(outputs[name][:, 0], np.asarray(ntuple[f"bdgcnn_{name}"]), atol=1e-4)


def test_the_types_and_shapes_of_both_forms(exported, for_cmssw):
    def declared(path):
        session = onnxruntime.InferenceSession(path)
        return {end.name: (end.type, end.shape) for end in (*session.get_inputs(), *session.get_outputs())}

    plain = {f"point:{text}": ("tensor(double)", ["points"]) for text in ("u", "v", "log(hit_e)", "hit_e")}
    plain |= {
        "event:energy": ("tensor(double)", [1]),
        "prob": ("tensor(float)", [3]),
        "std": ("tensor(float)", [3]),
        "draws": ("tensor(float)", [14, 3]),
        "pred": ("tensor(int32)", [1]),
        "entropy": ("tensor(float)", [1]),
        "mutual_info": ("tensor(float)", [1]),
        "inset": ("tensor(bool)", [3]),
    }
    assert declared(exported) == plain
    assert declared(for_cmssw) == {name: ("tensor(float)", [1, *shape]) for name, (_, shape) in plain.items()}
    assert [metadata(path)["cmssw"] for path in (exported, for_cmssw)] == [False, True]
    onnx.checker.check_model(for_cmssw, full_check=True)


def test_cmssw_gets_an_error_for_a_batch_of_two_and_for_the_other_form(exported, for_cmssw):
    (feed,) = feeds(toy_events(1, seed=6, sizes=[30]))
    twice = {name: np.tile(values, 2) for name, values in feed.items()}
    shapes = {name: [2, len(values)] for name, values in feed.items()}
    with pytest.raises(InvalidArgument, match="Got: 2 Expected: 1"):
        CmsswWrapper(for_cmssw).run(twice, shapes, batch_size=2)
    with pytest.raises(InvalidArgument, match="double"):
        score_as_cmssw(exported, [feed])


def test_the_cmssw_form_is_itself_checked(stored, tmp_path, monkeypatch):
    right = model._declare_output

    def wrong_in_that_form(graph, output, cmssw):
        if cmssw and output.name == "inset":
            output = replace(output, tensor=graph.op("Not", output.tensor))
        return right(graph, output, cmssw)

    monkeypatch.setattr(model, "_declare_output", wrong_in_that_form)
    with pytest.raises(bdgcnn.JobError, match="its output 'inset' differs"):
        bdgcnn.export(stored, EVENTS, output=tmp_path / "m.onnx", cmssw=True)
    assert not list(tmp_path.iterdir())


def test_an_order_that_floats_cannot_hold_is_refused_for_cmssw_alone(stored, tmp_path):
    run = untrained(stored, points__sort_by="1e12 + hit_e", points__max=5)
    with pytest.raises(bdgcnn.JobError, match=r"points\.sort_by \(1e12 \+ hit_e\).*without --cmssw"):
        bdgcnn.export(run, output=tmp_path / "m.onnx", cmssw=True)
    assert bdgcnn.export(run, output=tmp_path / "m.onnx").exists()


def test_made_up_events_do_not_ask_more_of_floats_than_they_hold(stored, tmp_path, monkeypatch):
    """The grid's blur parts values of this sort_by by less than a float's last bit."""
    monkeypatch.setattr(events, "EVENTS_PER_HARD_CASE", 30)
    run = untrained(stored, points__coordinates=["u", "hit_e"], points__max=5)
    columns = toy_events(20, seed=7)
    outputs = score_as_cmssw(bdgcnn.export(run, output=tmp_path / "m.onnx", cmssw=True), feeds(columns))
    assert_draws_match(outputs, predicted(run, columns, tmp_path, save_draws=True))


def test_the_order_of_the_points_changes_no_bit(exported):
    (feed,), random = feeds(toy_events(1, seed=6, sizes=[60])), np.random.default_rng(0)
    shuffled = [
        {name: values[order] if name.startswith("point:") else values for name, values in feed.items()}
        for order in (random.permutation(60) for _ in range(10))
    ]
    draws = score(exported, shuffled)["draws"]
    assert (draws == draws[0]).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"model__edge_layers": 3},
        {"model__aggregation": "mean"},
        {"model__aggregation": "mean", "model__edge_layers": 2, "model__k": 11},
        {"model__graph_features": 0, "model__head": []},
        {"model__widths": [7, 12, 5], "model__graph_features": 9, "model__head": [6, 5]},
        {"model__widths": [16], "model__k": 1, "points__max": 1},
        {"event_features": [], "points__max": None, "points__sort_by": None},
        {"points__sort_by": "log(hit_e)"},
        {"posterior__method": "point"},
    ],
    ids=str,
)
def test_other_models(stored, tmp_path, changes):
    run, columns = untrained(stored, **changes), toy_events(14, seed=7, sizes=[*range(1, 13), 25, 40])
    outputs = score(bdgcnn.export(run, output=tmp_path / "m.onnx"), feeds(columns))
    assert_draws_match(outputs, predicted(run, columns, tmp_path, save_draws=True))


def test_an_average_of_runs_with_their_own_models_shares_and_temperatures(stored, tmp_path):
    run = untrained(
        stored, {}, {"model__widths": [8], "model__k": 7}, {"seed": 2, "posterior__method": "point"}
    )
    facts = zip(run.model.members, (0.2, 0.3, 0.5), (0.5, 1.3, 2.0), strict=True)
    members = tuple(replace(member, share=s, temperature=t) for member, s, t in facts)
    run = replace(run, model=replace(run.model, members=members))
    columns = toy_events(20, seed=8)
    outputs = score(bdgcnn.export(run, output=tmp_path / "m.onnx", draws=11), feeds(columns))
    assert_draws_match(outputs, predicted(run, columns, tmp_path, draws=11, save_draws=True))


def test_a_large_cloud_is_searched_in_blocks_and_one_that_predict_refuses_is_not_scored(stored, tmp_path):
    run, columns = untrained(stored, points__max=None), toy_events(1, seed=9, sizes=[700])
    assert neighbours.DISTANCES_AT_ONCE < 700**2
    path = bdgcnn.export(run, output=tmp_path / "m.onnx")
    assert_draws_match(score(path, feeds(columns)), predicted(run, columns, tmp_path, save_draws=True))
    assert np.isnan(score(path, feeds(toy_events(1, seed=9, sizes=[20_001])))["prob"]).all()


def test_it_is_checked_on_files_with_several_taus_an_entry(stored, tmp_path):
    columns = toy_events(10, seed=10)
    columns["tau_eta"] = ak.unflatten(np.tile([-0.01, 0.01], 10), 2)
    run = untrained(stored, data__objects=["tau_eta"], points__cut="abs(hit_eta - tau_eta) < 0.02")
    path = bdgcnn.export(run, write_tree(tmp_path / "taus.root", columns), output=tmp_path / "m.onnx")
    scored = ak.sum(predicted(run, columns, tmp_path)["bdgcnn_pred"] >= 0)
    assert metadata(path)["check"]["events"] == scored + 4 * events.EVENTS_PER_HARD_CASE
    assert metadata(path)["point_cut"] == "abs(hit_eta - tau_eta) < 0.02"


def test_inputs_that_cannot_be_scored_never_give_a_number(exported):
    (feed,) = feeds(toy_events(1, seed=6, sizes=[30]))
    dropped_by_the_cap = np.arange(30) == feed["point:hit_e"].argmin()
    faulty = [feed | {"point:u": np.where(dropped_by_the_cap, value, 0)} for value in (np.nan, 1e39)]
    assert np.isnan(score(exported, faulty)["draws"]).all()
    for name in ("point:u", "point:hit_e"):
        for length in (0, 1, 29):
            with pytest.raises(Fail, match="Concat"):
                score(exported, [feed | {name: feed[name][:length]}])


def test_the_file_is_plain_onnx_and_describes_itself(stored, exported):
    onnx.checker.check_model(exported, full_check=True)
    assert [path.name for path in exported.parent.iterdir()] == ["m.onnx"]
    facts = metadata(exported)
    expected = {
        "channels": list(CHANNELS),
        "coordinates": ["u", "v"],
        "features": ["u", "v", "log(hit_e)"],
        "event_features": ["energy"],
        "definitions": [
            ["u", "hit_eta - mean(hit_eta)"],
            ["v", "delta_phi(hit_phi, circular_mean(hit_phi))"],
        ],
        "sort_by": "hit_e",
        "max": 20,
        "draws": 14,
        "alpha": 0.2,
        "class_priors": stored.class_priors,
        "model_hash": stored.model_hash,
    }
    assert {key: facts[key] for key in expected} == expected
    outputs, rule = score(exported, feeds(toy_events(50, seed=3))), facts["conformal"]
    assert rule["draws"] == 6
    assert (outputs["inset"] == (outputs["draws"][:, :6].mean(axis=1) >= rule["thresholds"])).all()
    documented = re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs" / "export.md").read_text())
    assert {*facts, *outputs} <= set(documented)


def wrong_temperature(patch):
    right = model.network_outputs
    patch.setattr(
        model,
        "network_outputs",
        lambda graph, *given: graph.op("Div", right(graph, *given), graph.constant(1.002)),
    )


def wrong_weights_in_one_draw(patch):
    def outputs(graph, cloud, inputs, stack):
        trunks = stack.trunks.clone()
        stack.network.architecture.layout.split(trunks)[3][3] *= 1.01
        return network.network_outputs(graph, cloud, inputs, dataclasses.replace(stack, trunks=trunks))

    patch.setattr(model, "network_outputs", outputs)


def wrong_scaling(patch):
    right = inputs._scale

    def scale(graph, values, scaling):
        return right(
            graph, values, Scaling(scaling.centre, scaling.spread * 1.002, scaling.low, scaling.high)
        )

    patch.setattr(inputs, "_scale", scale)


def outliers_not_compressed(patch):
    patch.setattr(inputs, "LINEAR_RANGE", 50.0)


def no_tolerance_for_ties(patch):
    patch.setattr(neighbours, "GRID_TOLERANCE", 0.0)


def equal_priorities_left_in_storage_order(patch):
    right = inputs._sort
    patch.setattr(inputs, "_sort", lambda *given, falling: right(*given, falling) if falling else given[1])


def small_clouds_lose_a_neighbour(patch):
    def slots(graph, cloud, k):
        fewer = graph.op("Max", graph.op("Sub", cloud.size, graph.integers(1)), graph.integers(1))
        return graph.op("Min", fewer, graph.integers(k))

    patch.setattr(neighbours, "_slots", slots)


def later_graphs_lose_a_neighbour(patch):
    right = neighbours.later_neighbours
    patch.setattr(network, "later_neighbours", lambda *given: right(*given[:-1], given[-1] - 1))


def no_cap(patch):
    right = Graph.part
    patch.setattr(Graph, "part", lambda graph, x, *span: right(graph, x, *span) if span[-1] else x)


def wrong_thresholds(patch):
    patch.setattr(summaries, "conformal_rule", lambda scorer: {"draws": 6, "thresholds": [0.5] * 3})


def infinity_is_scored(patch):
    def all_finite(graph, x):
        return graph.op(
            "Not", graph.op("IsNaN", graph.op("ReduceSum", graph.cast(x, np.float32), keepdims=0))
        )

    patch.setattr(inputs, "_all_finite", all_finite)


@pytest.mark.parametrize(
    "plant",
    [
        wrong_temperature,
        wrong_weights_in_one_draw,
        wrong_scaling,
        outliers_not_compressed,
        no_tolerance_for_ties,
        equal_priorities_left_in_storage_order,
        small_clouds_lose_a_neighbour,
        later_graphs_lose_a_neighbour,
        no_cap,
        wrong_thresholds,
        infinity_is_scored,
    ],
)
def test_a_fault_is_caught_even_if_the_files_have_no_hard_case(stored, tmp_path, monkeypatch, plant):
    columns, random = toy_events(20, seed=11, sizes=[12] * 20), np.random.default_rng(0)
    for name in ("hit_eta", "hit_phi", "hit_e"):
        columns[name] = columns[name] + ak.unflatten(random.uniform(0, 0.005, 240), 12)
    path = write_tree(tmp_path / "smooth.root", columns)
    plant(monkeypatch)
    with pytest.raises(bdgcnn.JobError, match=r"disagrees with predict: (draw|its output|it scores)"):
        bdgcnn.export(stored, path, output=tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == [path]


def test_swapped_neighbours_pass_only_with_a_near_tie_and_only_while_rare(stored, tmp_path, monkeypatch):
    def blur(size):
        def later_neighbours(graph, cloud, hidden, networks, k):
            noise = graph.op("Sin", graph.op("Mul", hidden, graph.constant(1e4)))
            blurred = graph.op("Add", hidden, graph.op("Mul", noise, graph.constant(size)))
            return neighbours.later_neighbours(graph, cloud, blurred, networks, k)

        monkeypatch.setattr(network, "later_neighbours", later_neighbours)
        return bdgcnn.export(stored, EVENTS, output=tmp_path / "m.onnx", overwrite=True)

    # Coarse rounding makes swaps common enough to meet in a few events.
    with pytest.raises(bdgcnn.JobError, match=r"draw \d differs"):
        blur(1e-3)
    monkeypatch.setattr(check, "NEAR_TIE", 3e-3)
    assert metadata(blur(1e-3))["check"]["swapped_draws"] > 0
    monkeypatch.setattr(check, "NEAR_TIE", 10)
    with pytest.raises(bdgcnn.JobError, match="on average"):
        blur(1)


def test_the_command_keeps_a_file_unless_told(cli, refusal, tmp_path):
    target = tmp_path / "new" / "m.onnx"
    command = ("export", RUN, "--set", f"data.files={EVENTS}", "--output", target)
    assert cli(*command, "--draws", 7)[0] == 0
    assert "--overwrite" in refusal(*command)
    assert metadata(target)["draws"] == 7
    assert cli(*command, "--overwrite")[0] == 0
    assert metadata(target)["draws"] == 6


def test_settings_of_data_leave_the_model_as_it_is(run, new_file, tmp_path):
    def export(name, *settings):
        settings = ["conformal.coverage=marginal", *settings]
        return bdgcnn.export(run, new_file, output=tmp_path / name, settings=settings)

    own, other = export("own.onnx"), export("other.onnx", "data.cut=count(hit_e) > 12")
    assert metadata(other)["conformal"]["coverage"] == "marginal"
    for key in ("conformal", "cut", "warnings"):
        assert metadata(other)[key] == metadata(own)[key]
    assert onnx.load(other).graph == onnx.load(own).graph


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name a file with the same branches"),
        ([EVENTS, "--set", "data.cut=energy < 0"], "can be scored"),
        ([EVENTS, "--set", "data.files=other.root"], "not both"),
        ([EVENTS, "--set", "points.max=5"], "fixed by the training"),
        ([EVENTS, "--draws", 0], "--draws must be"),
        ([EVENTS, "--draws", 10**12], "--draws must be"),
        ([EVENTS, "--output", "events.root"], "ends in .onnx"),
    ],
)
def test_wrong_input(refusal, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(
        "export", RUN, *arguments, *["--output", "m.onnx"] * ("--output" not in arguments)
    )
    assert not list(tmp_path.iterdir())


def test_more_than_a_file_holds_is_refused_before_any_draw(stored, tmp_path, monkeypatch):
    run = untrained(stored, model__widths=[512, 512])
    monkeypatch.setattr(type(run.model.members[0].posterior), "draw", None)
    with pytest.raises(bdgcnn.InputError, match=r"take 4\.4 GB.*Lower --draws to about 46\d"):
        bdgcnn.export(run, output=tmp_path / "m.onnx", draws=1024)


def test_a_missing_extra_is_named_before_the_run_is_opened(refusal, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "'.[onnx]'" in refusal("export", tmp_path / "no_run", "--output", tmp_path / "m.onnx")
