import awkward as ak
import numpy as np
import pytest
from toy import (
    assert_same,
    predicted,
    read_ntuple,
    table,
    take,
    toy_config,
    toy_events,
    write_config,
    write_tree,
)

import bdgcnn
from bdgcnn.hashing import hash_ids
from bdgcnn.model.model import Draws

pytestmark = pytest.mark.usefixtures("no_figures")
EVENTS = toy_events(1500, seed=1)
FOLDS = hash_ids([EVENTS["run"], EVENTS["event"]]) % 3


def config(file, output, **changes):
    return toy_config(file, output, training__folds=3, training__epochs=4, **changes)


@pytest.fixture(scope="module")
def folded(tmp_path_factory, training_file):
    return bdgcnn.train(config(training_file, tmp_path_factory.mktemp("runs") / "folded"))


@pytest.fixture(scope="module")
def ntuple(folded, training_file, tmp_path_factory):
    return read_ntuple(bdgcnn.predict(folded, training_file, tmp_path_factory.mktemp("out"))[0])


def test_every_event_is_scored_in_the_fold_of_its_id(ntuple):
    assert (np.asarray(ntuple["bdgcnn_fold"]) == FOLDS).all() and ntuple[
        "bdgcnn_fold"
    ].type.content.primitive == "int32"
    assert not (np.asarray(ntuple["bdgcnn_status"]) & 16).any() and np.isfinite(table(ntuple, "prob")).all()
    assert np.mean(np.asarray(ntuple["bdgcnn_pred"]) == EVENTS["label"]) > 0.7


def test_a_folds_networks_know_nothing_of_its_labels(folded, tmp_path):
    labels = np.where(FOLDS == 1, (EVENTS["label"] + 1) % 3, EVENTS["label"]).astype(np.int32)
    other = bdgcnn.train(
        config(write_tree(tmp_path / "a.root", EVENTS | {"label": labels}), tmp_path / "run")
    )
    ours, theirs = (Draws(run.model.members, 8).parts.values() for run in (folded, other))
    same = [
        (own.member.fold, bool((own.weights == its.weights).all()))
        for own, its in zip(ours, theirs, strict=True)
    ]
    assert same == [(fold, fold == 1) for fold in (0, 0, 1, 1, 2, 2)]


def test_a_row_gets_the_networks_of_its_own_fold_whatever_its_neighbours_are(folded, ntuple):
    for fold in range(3):
        alone = folded.predict(ak.Array(take(EVENTS, fold == FOLDS)))
        assert_same(
            {name: alone[name] for name in ntuple}, take(ntuple, fold == FOLDS), ignoring=["bdgcnn_entry"]
        )
    renumbered = folded.predict(ak.Array(toy_events(300, 7)))
    again = folded.predict(ak.Array(toy_events(300, 7) | {"run": np.full(300, 8)}))
    moved = np.asarray(renumbered["bdgcnn_fold"] != again["bdgcnn_fold"])
    assert ((table(renumbered, "prob") != table(again, "prob")).any(axis=1) == moved).all() and moved.any()


def test_training_events_keep_their_fold_when_their_ids_are_gone(folded, ntuple, tmp_path):
    bare = predicted(folded, {name: EVENTS[name] for name in EVENTS if "hit_" in name}, tmp_path)
    assert (np.asarray(bare["bdgcnn_fold"]) == FOLDS).all()
    np.testing.assert_array_equal(table(bare, "prob"), table(ntuple, "prob"))


def test_the_templates_get_the_whole_sample_and_the_report_most_of_it(
    folded, new_file, training_file, tmp_path
):
    result = bdgcnn.fractions(folded, new_file, output=tmp_path)
    assert sum(own["simulated_events"] for own in result["channels"].values()) == 1500
    for name, files in (("own", None), ("named", training_file)):
        assert (
            bdgcnn.evaluate(folded, files, output=tmp_path / name)["events"]
            == folded.provenance.splits["train"]
        )
    assert bdgcnn.evaluate(folded, new_file, output=tmp_path / "new")["coverage"] == pytest.approx(
        0.95, abs=0.04
    )


def test_folds_from_separate_jobs_join_into_the_same_run(folded, training_file, new_file, tmp_path, refusal):
    parts = [
        bdgcnn.train(config(training_file, tmp_path / f"fold{at}", training__fold=at)) for at in (2, 0, 1)
    ]
    assert "holds only fold 2 of 3" in refusal(
        "predict", parts[0].folder, new_file, "--output", tmp_path / "no"
    )
    assert "fold 1 has 0 member" in refusal(
        "join", parts[0].folder, parts[1].folder, "--output", tmp_path / "no"
    )
    assert bdgcnn.join(parts, tmp_path / "joined").model_hash == folded.model_hash


def test_submit_makes_a_job_of_each_fold(training_file, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_config(tmp_path / "c.yaml", config(training_file, tmp_path / "run"))
    status, _ = cli("submit", "slurm", "--dry-run", "--folds", "--", "train", "--config", path)
    script = (tmp_path / "bdgcnn-jobs" / "train-1" / "train.sh").read_text()
    assert status == 0 and "--array=0-2" in script and '--set training.fold="$task"' in script
    assert "run_fold_2" in (tmp_path / "bdgcnn-jobs" / "train-1" / "join.sh").read_text()


def test_select_and_recalibrate_still_know_the_training_events(
    folded, training_file, new_file, tmp_path, refusal
):
    assert "that the run was fitted on" in refusal(
        "select", folded.folder, training_file, "--count", 5, "--output", tmp_path / "a.root"
    )
    assert bdgcnn.select(folded, new_file, count=5, output=tmp_path / "b.root").exists()
    recalibrated = bdgcnn.recalibrate(folded, new_file, output=tmp_path / "run")
    bare = predicted(recalibrated, {name: EVENTS[name] for name in EVENTS if "hit_" in name}, tmp_path)
    assert (np.asarray(bare["bdgcnn_fold"]) == FOLDS).all() and (np.asarray(bare["bdgcnn_pred"]) >= 0).all()


@pytest.mark.parametrize("cmssw", [False, True])
def test_the_export_takes_the_fold(folded, tmp_path, cmssw):
    from bdgcnn.onnx.check import Exported
    from bdgcnn.onnx.events import real_events

    model = Exported(bdgcnn.export(folded, output=tmp_path / "m.onnx", cmssw=cmssw).read_bytes(), cmssw)
    event = real_events(folded.labelled_sources(None, folded.config), folded.config)[0]
    by_fold = [model(event.points, event.event_features, fold) for fold in range(4)]
    expected = table(folded.predict(ak.Array(take(EVENTS, slice(1)))), "prob")[0]
    assert [np.allclose(own["prob"], expected, atol=1e-5) for own in by_fold] == [
        at == FOLDS[0] for at in range(4)
    ]
    assert by_fold[3]["pred"] == -1
