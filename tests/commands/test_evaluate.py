import json
import re
import shutil
from html.parser import HTMLParser

import awkward as ak
import numpy as np
import pytest
from matplotlib.image import imread
from sklearn import metrics
from toy import CHANNELS, read_ntuple, table, take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.reporting.evaluation import FIGURES as ALL_FIGURES

FIGURES = [name for name in ALL_FIGURES if name not in ("targets", "spectra")]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_no_other_file_and_the_figures_are_files_too(run, new_file, tmp_path):
    bdgcnn.evaluate(run, new_file, output=tmp_path)
    page = Page(tmp_path / "report.html")
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert sum(link.startswith("data:image/png") for link in page.links) == len(FIGURES)
    assert not re.search(r"\bnan\b", page.text)
    for name in FIGURES:
        assert imread(tmp_path / "figures" / f"{name}.png").std() > 0.05
        assert (tmp_path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_weighted_metrics_equal_scikit_learn_on_the_ntuple(run, new_file, tmp_path, no_figures):
    result = bdgcnn.evaluate(run, new_file, output=tmp_path, settings=["data.weight=w"])
    ntuple = read_ntuple(bdgcnn.predict(run, new_file, tmp_path)[0])
    probability, label, weight = table(ntuple, "prob"), np.asarray(ntuple["label"]), toy_events(900, 2)["w"]
    assert (result["events"], result["left_out_as_fitted"]) == (900, 0)
    assert result["accuracy"] == pytest.approx(np.average(probability.argmax(1) == label, weights=weight))
    assert result["nll"] == pytest.approx(metrics.log_loss(label, probability, sample_weight=weight))
    for key, summed_over in (("efficiency", "true"), ("purity", "pred")):
        matrix = metrics.confusion_matrix(
            label, probability.argmax(1), sample_weight=weight, normalize=summed_over
        )
        np.testing.assert_allclose(result["confusion"][key], matrix)
    for at, name in enumerate(CHANNELS):
        own, channel = label == at, result["channels"][name]
        assert channel["auc"] == pytest.approx(
            metrics.roc_auc_score(own, probability[:, at], sample_weight=weight)
        )
        assert channel["coverage"] == pytest.approx(
            np.average(table(ntuple, "inset")[own, at], weights=weight[own])
        )
    for part in result["observers"]["energy"]:
        inside = np.asarray((ntuple["energy"] >= part["low"]) & (ntuple["energy"] <= part["high"]))
        expected = np.average((probability.argmax(1) == label)[inside], weights=weight[inside])
        assert (part["events"], part["accuracy"]) == (inside.sum(), pytest.approx(expected))


def test_a_file_beside_its_copy_has_the_errors_of_the_file(run, new_file, tmp_path, no_figures):
    once = bdgcnn.evaluate(run, new_file, output=tmp_path / "once")
    twice = bdgcnn.evaluate(run, [new_file, shutil.copy(new_file, tmp_path / "copy.root")], output=tmp_path)
    assert (once["repeated_events"], twice["repeated_events"]) == (0, 900)
    for key in ("events", "accuracy", "accuracy_error", "nll_error", "coverage_error", "set_size_error"):
        assert twice[key] == pytest.approx(once[key], rel=1e-5)
    assert "900 more rows repeat" in Page(tmp_path / "report.html").text
    assert "rows repeat" not in Page(tmp_path / "once" / "report.html").text


def test_a_report_without_sets_says_so(cut_run, new_file, tmp_path):
    result = bdgcnn.evaluate(cut_run, new_file, output=tmp_path, settings="data.cut=null")
    assert result["coverage"] is result["set_size"] is result["channels"]["hot"]["threshold"] is None
    text = Page(tmp_path / "report.html").text
    assert "There are no sets" in text and "bdgcnn recalibrate" in text
    assert not re.search(r"\bnan\b", text)


def test_without_files_the_test_split_is_evaluated_again(run, tmp_path, no_figures):
    assert bdgcnn.evaluate(run.folder, output=tmp_path) == json.loads(
        (run.folder / "metrics.json").read_text()
    )


@pytest.mark.parametrize("settings", [[], ["--set", "data.event_id=null"]])
def test_fitted_events_are_left_out_even_from_a_merged_and_shuffled_copy(
    run, tmp_path, cli, no_figures, settings
):
    # The new events reuse the training events' ids, as separate simulations often do.
    old, new = toy_events(1500, 1), toy_events(200, 9) | {"run": np.ones(200, np.uint32)}
    merged = take({name: ak.concatenate([old[name], new[name]]) for name in old}, np.arange(1700)[::-1])
    status, text = cli(
        "evaluate", run.folder, write_tree(tmp_path / "m.root", merged), "--output", tmp_path, *settings
    )
    result, test = json.loads((tmp_path / "metrics.json").read_text()), run.provenance.splits["test"]
    assert (status, result["events"], result["left_out_as_fitted"]) == (0, test + 200, 1500 - test)
    note = f"{1500 - test:,} events that the run was fitted on are left out"
    assert note in text and note in Page(tmp_path / "report.html").text


@pytest.mark.parametrize("records_cut_rows", [True, False])
def test_a_looser_cut_lets_in_no_other_tau_of_a_fitted_event(
    tmp_path, no_figures, monkeypatch, records_cut_rows
):
    if not records_cut_rows:
        monkeypatch.setattr("bdgcnn.training.splitting.MOST_DROPPED_ROWS", 0)
    # The cut keeps the first of each event's two rows.
    source = write_tree(tmp_path / "a.root", toy_events(600, 1) | {"side": np.arange(600) % 2})
    trained = bdgcnn.train(toy_config(source, tmp_path / "run", data__cut="side == 0", training__epochs=1))
    result = bdgcnn.evaluate(trained, source, output=tmp_path, settings="data.cut=null")
    assert result["events"] == 2 * trained.provenance.splits["test"]


def test_an_empty_list_of_files_is_not_the_test_split(run, tmp_path):
    with pytest.raises(bdgcnn.InputError, match="there is none"):
        bdgcnn.evaluate(run, [], output=tmp_path)


def test_a_changed_training_file_is_not_taken_for_the_test_split(tmp_path, refusal, no_figures):
    source = write_tree(tmp_path / "a.root", toy_events(300, 1))
    bdgcnn.train(toy_config(source, tmp_path / "run", training__epochs=1))
    write_tree(source, toy_events(300, 2))
    assert "no longer hold its test split" in refusal(
        "evaluate", tmp_path / "run", "--output", tmp_path / "out"
    )


def test_refusals(run, new_file, tmp_path, refusal):
    unlabelled = {name: column for name, column in toy_events(9, 3).items() if name != "label"}
    command = ("evaluate", run.folder)
    assert "no branch 'label'" in refusal(
        *command, write_tree(tmp_path / "a.root", unlabelled), "--output", tmp_path
    )
    assert "900 failed the cut" in refusal(
        *command, new_file, "--output", tmp_path, "--set", "data.cut=false"
    )
    assert "--overwrite" in refusal(*command, "--output", run.folder)


def test_one_event_with_no_observer_value_still_gives_a_report(run, tmp_path):
    source = write_tree(tmp_path / "a.root", toy_events(1, 3) | {"energy": np.array([np.nan])})
    result = bdgcnn.evaluate(run, source, output=tmp_path)
    assert result["events"] == 1 and result["channels"]["hot"]["auc"] is None


def test_users_words_stay_text(training_file, tmp_path):
    words = r"<script>alert(1)</script> & $\frac{$ τ {{ 7 * 7 }}"
    source = shutil.copy(training_file, tmp_path / "<img src=x onerror=alert(1)>$^$.root")
    changes = {"report__titles": {"hot": words}, "report__heading": words, "training__epochs": 1}
    page = Page(bdgcnn.train(toy_config(source, tmp_path / "<b>", **changes)).folder / "report.html")
    assert "script" not in page.tags and page.tags.count("img") == len(FIGURES)
    assert words in page.text and source.name in page.text


def test_the_share_of_each_channel_that_is_not_scored_is_told(run, tmp_path, cli):
    events = toy_events(900, 2)
    is_lost = (events["label"] == 1) & (np.arange(900) % 2 == 0)
    file = write_tree(tmp_path / "a.root", toy_events(900, 2, sizes=np.where(is_lost, 0, 6)))
    share = is_lost.sum() / (events["label"] == 1).sum()
    _, text = cli("evaluate", run.folder, file, "--output", tmp_path)
    assert f"Not scored, by channel: narrow 0.0%, wide {share:.1%}, hot 0.0%" in text
    result = json.loads((tmp_path / "metrics.json").read_text())
    assert [channel["not_scored"] for channel in result["channels"].values()] == [0, share, 0]
    assert f"{share:.1%} of wide, after the cut and by weight, is not scored" in result["warnings"][0]
    assert f"<td>{share:.1%}</td>" in (tmp_path / "report.html").read_text()
    weighted = bdgcnn.evaluate(
        run, file, output=tmp_path / "weighted", settings="data.weight=1 + (event % 2 == 0)"
    )
    weights = 1 + (toy_events(900, 2)["event"] % 2 == 0)
    expected = weights[is_lost].sum() / weights[events["label"] == 1].sum()
    assert weighted["channels"]["wide"]["not_scored"] == pytest.approx(expected) != share
