import awkward as ak
import numpy as np
import pytest
import uproot
from scipy import stats
from toy import (
    CHANNELS,
    PER_TAU,
    TAUS,
    assert_same,
    per_tau_events,
    predicted,
    read_metadata,
    read_ntuple,
    snapshot,
    table,
    take,
    toy_config,
    toy_events,
    with_value,
    write_tree,
)

import bdgcnn
from bdgcnn.data import reader
from bdgcnn.io import ntuple as ntuple_module

EVENTS = toy_events(80, seed=4)


@pytest.fixture(scope="module")
def clean(run, tmp_path_factory):
    return predicted(run, EVENTS, tmp_path_factory.mktemp("clean"), save_draws=True)


def test_the_ntuple_has_the_promised_branches(run, new_file, tmp_path, cli):
    assert (
        cli(
            "predict",
            run.folder,
            new_file,
            "--output",
            tmp_path,
            "--save-draws",
            "--alpha",
            0.1,
            "--draws",
            5,
        )[0]
        == 0
    )
    with uproot.open(tmp_path / "new.bdgcnn.root") as file:
        assert file.classname_of("bdgcnn") == "TTree"
        types = file["bdgcnn"].typenames()
    per_channel = {"prob": "float", "std": "float", "pvalue": "float", "inset": "bool", "draws": "float[5]"}
    assert types == {
        **{"bdgcnn_entry": "int64_t", "bdgcnn_status": "uint32_t", "bdgcnn_pred": "int32_t"},
        **{"bdgcnn_weight_factor": "float", "bdgcnn_ood_score": "float", "bdgcnn_ood_pvalue": "float"},
        **{"bdgcnn_entropy": "float", "bdgcnn_mutual_info": "float", "bdgcnn_set_size": "int32_t"},
        **{f"bdgcnn_{kind}_{name}": type_ for kind, type_ in per_channel.items() for name in CHANNELS},
        **{"run": "uint32_t", "event": "uint64_t", "label": "int32_t", "energy": "float"},
    }
    expected = {
        "channels": list(CHANNELS),
        "class_priors": run.class_priors,
        "alpha": 0.1,
        "draws": 5,
        "seed": 1,
    }
    expected |= {"model_hash": run.model_hash, "source_file": str(new_file), "format_version": 4}
    assert expected.items() <= read_metadata(tmp_path / "new.bdgcnn.root").items()
    ntuple = read_ntuple(tmp_path / "new.bdgcnn.root")
    assert np.array_equal(table(ntuple, "inset"), table(ntuple, "pvalue") > 0.1)
    covered = table(ntuple, "inset")[np.arange(900), np.asarray(ntuple["label"])]
    assert covered.mean() == pytest.approx(0.9, abs=0.045)


def test_the_branches_agree_with_the_draws(clean):
    draws = table(clean, "draws").astype(float)
    np.testing.assert_allclose(draws.sum(2), 1, atol=1e-6)
    np.testing.assert_allclose(table(clean, "prob"), draws.mean(1), atol=1e-7)
    np.testing.assert_allclose(table(clean, "std"), draws.std(1), atol=1e-7)
    np.testing.assert_allclose(clean["bdgcnn_entropy"], stats.entropy(draws.mean(1), axis=1), atol=1e-6)
    assert table(clean, "std").min() > 0
    assert clean["bdgcnn_set_size"].tolist() == table(clean, "inset").sum(1).tolist()
    assert clean["bdgcnn_entry"].tolist() == list(range(80))


def test_a_draw_is_one_network_for_every_event_chunk_and_file(run, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "ENTRIES_PER_CHUNK", 7)
    monkeypatch.setattr(ntuple_module, "BYTES_PER_WRITE", 3000)
    order = np.random.default_rng(0).integers(0, 80, 200)
    shuffled = predicted(run, take(EVENTS, order), tmp_path, save_draws=True)
    assert_same(shuffled, take(clean, order), ignoring=["bdgcnn_entry"])
    assert shuffled["bdgcnn_entry"].tolist() == list(range(200))
    fewer = predicted(run, EVENTS, tmp_path, "fewer", save_draws=True, draws=3)
    assert np.array_equal(table(fewer, "draws"), table(clean, "draws")[:, :3])


def test_clouds_around_k_points_score_the_same_alone(run, tmp_path):
    events = toy_events(5, 1, sizes=[1, 3, 4, 5, 20])
    together = table(predicted(run, events, tmp_path), "prob")
    assert np.isfinite(together).all()
    for at in range(5):
        assert np.array_equal(
            table(predicted(run, take(events, [at]), tmp_path, f"{at}"), "prob")[0], together[at]
        )


@pytest.mark.parametrize(
    ("sizes", "cut", "status"),
    [
        ([2, 0], "true", [0, 2]),
        ([0, 0, 0], "true", [2, 2, 2]),
        ([3, 3, 30], "count(hit_e) == 7", [1, 1, 1]),
        ([3, 4, 5], "count(hit_e) != 4", [0, 1, 0]),
        ([0, 21], "count(hit_e) > 0", [3, 8]),
        ([3], "true", [0]),
        ([], "true", []),
    ],
)
def test_every_entry_gets_a_row(run, tmp_path, sizes, cut, status):
    ntuple = predicted(
        run, toy_events(len(sizes), 1, sizes), tmp_path, settings=[f"data.cut={cut}"], save_draws=True
    )
    assert ntuple["bdgcnn_status"].tolist() == status
    unscored = np.array(status, int) & 7 > 0
    for kind in ("prob", "std", "pvalue", "draws"):
        assert (
            np.isnan(table(ntuple, kind)[unscored]).all()
            and np.isfinite(table(ntuple, kind)[~unscored]).all()
        )
    assert np.array_equal(ntuple["bdgcnn_pred"] == -1, unscored)
    assert not table(ntuple, "inset")[unscored].any()


def test_non_finite_inputs_are_flagged_counted_and_touch_no_other_row(run, clean, tmp_path, cli):
    broken = EVENTS | {"hit_eta": with_value(with_value(EVENTS["hit_eta"], 3, np.nan), 10, np.inf)}
    broken["hit_e"] = with_value(EVENTS["hit_e"], 79, 0)
    _, text = cli(
        "predict", run.folder, write_tree(tmp_path / "a.root", broken), "--output", tmp_path, "--save-draws"
    )
    assert "warning" in text and "3 had a non-finite input" in text
    ntuple = read_ntuple(tmp_path / "a.bdgcnn.root")
    assert np.flatnonzero(ntuple["bdgcnn_status"] == 4).tolist() == [3, 10, 79]
    others = np.setdiff1d(np.arange(80), [3, 10, 79])
    assert_same(take(ntuple, others), take(clean, others))


def test_a_huge_finite_input_is_scored(run, tmp_path):
    ntuple = predicted(run, EVENTS | {"hit_eta": with_value(EVENTS["hit_eta"], 0, 3e38)}, tmp_path)
    assert np.isfinite(table(ntuple, "prob")).all()


def test_a_cloud_across_phi_pi_scores_as_it_does_elsewhere(run, clean, tmp_path):
    phi = ak.values_astype(EVENTS["hit_phi"], float)
    # Each cloud's first cell lands on the seam.
    turned = ak.values_astype((phi - phi[:, 0] + 2 * np.pi) % (2 * np.pi) - np.pi, np.float32)
    assert ak.sum(ak.any(turned > 3, axis=1) & ak.any(turned < -3, axis=1)) > 40
    rotated = predicted(run, EVENTS | {"hit_phi": turned}, tmp_path)
    np.testing.assert_allclose(table(rotated, "prob"), table(clean, "prob"), atol=1e-3)


def test_ids_and_observers_are_copied_bit_for_bit(run, tmp_path):
    ids = np.array([5, 2**32 + 5, 2**53 + 1, 2**64 - 1, 5], np.uint64)
    energy = np.array([0x7FC01234, 0x80000000, 1, 0x7F800000, 7], np.uint32).view(np.float32)
    events = take(EVENTS, slice(5)) | {"event": ids, "energy": energy, "big": ids}
    ntuple = predicted(run, events, tmp_path, settings=["data.observers=[energy, big, sum(hit_e)]"])
    for name in ("event", "energy", "big"):
        assert np.asarray(ntuple[name]).tobytes() == events[name].tobytes()
    np.testing.assert_allclose(ntuple["sum_hit_e"], ak.sum(events["hit_e"], axis=1))


def test_an_unlabelled_file_needs_only_the_inputs(run, clean, tmp_path):
    ntuple = predicted(
        run, {name: EVENTS[name] for name in ("hit_eta", "hit_phi", "hit_e")}, tmp_path, save_draws=True
    )
    assert_same(ntuple, {name: column for name, column in clean.items() if name.startswith("bdgcnn_")})


def test_a_cut_gives_the_same_on_a_ttree_and_its_rntuple_twin(run, tmp_path):
    twins = [write_tree(tmp_path / f"{kind}.root", EVENTS, rntuple=kind) for kind in (False, True)]
    first, second = map(read_ntuple, bdgcnn.predict(run, twins, tmp_path, settings=["data.cut=energy > 20"]))
    assert_same(first, second)
    assert np.array_equal(first["bdgcnn_status"] == 1, EVENTS["energy"] <= 20)


def test_outputs_keep_their_folders_and_odd_names_harm_nothing(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["a/out.root", "b/out.root", "b/keep::x.root", "b/run[1] $x:t.root"]
    for count, name in enumerate(names, 1):
        write_tree(tmp_path / "in" / name, take(EVENTS, slice(count)))
    outputs = bdgcnn.predict(run, [f"in/{name}" for name in names], "keep::out")
    assert [str(path) for path in outputs] == [f"keep::out/{name[:-5]}.bdgcnn.root" for name in names]
    assert [len(read_ntuple(path)["bdgcnn_entry"]) for path in outputs] == [1, 2, 3, 4]
    assert len(snapshot(tmp_path)) == 9  # with friends.tsv


def test_a_restart_skips_only_what_the_same_model_and_settings_made(
    run, training_file, tmp_path, cli, refusal, no_figures
):
    files = [write_tree(tmp_path / f"{name}.root", EVENTS) for name in "ab"]
    command = ("predict", run.folder, *files, "--output", tmp_path / "out")
    cli(*command)
    first, second = sorted((tmp_path / "out").glob("*.root"))
    second.unlink()
    stamp = first.stat()
    assert cli(*command)[0] == 0
    assert second.exists() and first.stat().st_mtime_ns == stamp.st_mtime_ns

    before = snapshot(tmp_path / "out")
    for change in (["--draws", 3], ["--alpha", 0.2], ["--save-draws"], ["--set", "data.cut=energy > 9"]):
        assert "--overwrite" in refusal(*command, *change)
    other = bdgcnn.train(toy_config(training_file, tmp_path / "other", training__epochs=1))
    assert "another model_hash" in refusal("predict", other.folder, *command[2:])
    write_tree(files[1], take(EVENTS, slice(9)))
    assert "another source_identity" in refusal(*command)
    assert snapshot(tmp_path / "out") == before
    assert cli(*command, "--overwrite")[0] == 0
    assert len(read_ntuple(second)["bdgcnn_entry"]) == 9
    first.write_text("not ours")
    assert "exists" in refusal(*command)


def test_a_restart_beside_the_inputs_ignores_its_own_outputs_and_a_chmod(run, tmp_path):
    source = write_tree(tmp_path / "a.root", EVENTS)
    outputs = bdgcnn.predict(
        run, tmp_path.glob("*.root"), tmp_path, draws=2.0, settings="data.cut=energy > 9"
    )
    before = snapshot(tmp_path)
    source.chmod(0o444)
    assert (
        bdgcnn.predict(run, tmp_path / "*.root", tmp_path, draws=2, settings=["data.cut=energy > 9"])
        == outputs
    )
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("factor", [1, 1000, 0.001])
def test_other_units_warn_by_feature(run, tmp_path, cli, factor, no_figures):
    source = write_tree(tmp_path / "a.root", EVENTS | {"hit_e": EVENTS["hit_e"] * factor})
    for command in ("predict", "evaluate"):
        status, text = cli(command, run.folder, source, "--output", tmp_path / "out")
        warnings = [line for line in text.splitlines() if line.startswith("warning")]
        assert status == 0
        assert ["'log(hit_e)' lie outside" in line for line in warnings] == [True] * (factor != 1)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--draws", 0], "--draws"),
        (["--alpha", 95], "--alpha"),
        (["--set", "points.max=5"], "fixed by the training"),
    ],
)
def test_wrong_options_are_refused(run, new_file, tmp_path, refusal, options, says):
    assert says in refusal("predict", run.folder, new_file, "--output", tmp_path, *options)
    assert "not a finished run" in refusal("predict", tmp_path, new_file, "--output", tmp_path)


def test_several_taus_get_lists_that_line_up(run, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "ENTRIES_PER_CHUNK", 1)
    source = write_tree(tmp_path / "a.root", per_tau_events(EVENTS), rntuple=True)
    ntuple = read_ntuple(bdgcnn.predict(run, source, tmp_path, settings=PER_TAU, save_draws=True)[0])
    assert ntuple["bdgcnn_entry"].tolist() == ntuple["event"].tolist() == list(range(len(TAUS)))
    assert ntuple["bdgcnn_n"].tolist() == TAUS.tolist()
    assert ntuple["tau_label"].tolist() == per_tau_events(EVENTS)["tau_label"].tolist()
    kept = EVENTS["label"] != 1
    assert np.array_equal(ak.flatten(ntuple["bdgcnn_status"]) == 1, ~kept)
    assert ak.flatten(ntuple["bdgcnn_prob_hot"])[kept].tolist() == clean["bdgcnn_prob_hot"][kept].tolist()
    draws = np.reshape(ak.flatten(ntuple["bdgcnn_draws_wide"]).to_numpy(), (80, 8))
    assert ntuple["bdgcnn_n_draws"].tolist() == (8 * TAUS).tolist()
    assert draws[kept].tolist() == clean["bdgcnn_draws_wide"][kept].tolist()


@pytest.mark.parametrize("entries", [0, 80])
def test_events_in_memory_get_the_ntuples_columns(run, clean, entries, monkeypatch):
    monkeypatch.setattr(reader, "ENTRIES_PER_CHUNK", 7)
    columns = run.predict(ak.Array(EVENTS)[:entries], save_draws=True)
    assert_same(dict(zip(columns.fields, ak.unzip(columns), strict=True)), take(clean, slice(entries)))


def test_in_memory_there_can_be_records_and_several_taus_and_fitted_events(run, tmp_path):
    events = per_tau_events(EVENTS)
    stored = write_tree(tmp_path / "a.root", events, rntuple=True)
    expected = read_ntuple(bdgcnn.predict(run, stored, tmp_path, settings=PER_TAU)[0])
    events["tau"] = ak.zip({"label": events.pop("tau_label")})
    columns = run.predict(ak.Array(events), settings=[text.replace("tau_", "tau.") for text in PER_TAU])
    for name in ("bdgcnn_prob_hot", "bdgcnn_status", "tau_label"):
        assert ak.array_equal(columns[name], expected[name], equal_nan=True)
    status = run.predict(ak.Array(toy_events(1500, 1)))["bdgcnn_status"]
    assert ak.sum(status & 16 > 0) == run.provenance.splits["train"]


def test_an_array_that_is_no_table_of_branches_is_refused(run):
    with pytest.raises(bdgcnn.InputError, match="one record of branches"):
        run.predict(EVENTS["hit_e"])
    with pytest.raises(bdgcnn.InputError, match="no branch 'hit_phi'"):
        run.predict(ak.Array({"hit_e": EVENTS["hit_e"]}))
