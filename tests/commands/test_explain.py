import json

import awkward as ak
import numpy as np
from toy import take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.analysis.importance import pulls, some_events


def test_noise_is_near_zero_and_a_leak_on_top_even_in_a_sorted_file(tmp_path, cli):
    def leaking(count, seed):
        events = toy_events(count, seed)
        events["leak"] = events["label"] + np.random.default_rng(seed).normal(0, 0.2, count)
        return take(events, np.argsort(events["label"], kind="stable"))

    options = {
        "points__features": ["u", "v", "log(hit_e)", "normal(event, hit_eta, hit_phi)"],
        "event_features": ["leak", "energy"],
    }
    run = bdgcnn.train(
        toy_config(write_tree(tmp_path / "a.root", leaking(4000, 1)), tmp_path / "run", **options)
    )
    assert (
        cli(
            "explain",
            run.folder,
            write_tree(tmp_path / "b.root", leaking(5000, 2)),
            "--output",
            tmp_path / "why",
            "--events",
            1500,
        )[0]
        == 0
    )
    found = json.loads((tmp_path / "why" / "explain.json").read_text())
    features = found["features"]
    assert found["events"] == 1500 and next(iter(features)) == "leak" and len(features) == 6
    assert features["leak"]["importance"] > 1 and all(
        own["importance"] > 0 for own in features["leak"]["channels"].values()
    )
    for noise in ("normal(event, hit_eta, hit_phi)", "energy"):
        assert abs(features[noise]["importance"]) < min(0.02, 4 * features[noise]["error"])
    assert (tmp_path / "why" / "figures" / "pulls.png").exists()


def test_a_pull_is_the_change_in_the_log_odds_without_that_point(tmp_path, training_file, no_figures):
    raw = {"coordinates": ["hit_eta", "hit_e"], "features": ["hit_eta", "log(hit_e)"], "sort_by": "hit_e"}
    run = bdgcnn.train(toy_config(training_file, tmp_path / "run", points=raw, training__epochs=2))
    events = toy_events(1, 9, sizes=[6])
    scorer = run.scorer()
    stream = run.held_out(write_tree(tmp_path / "a.root", events), scorer.reading)
    found = pulls(scorer, some_events(stream, 1, stream.new_findings()))
    others = ak.local_index(events["hit_e"]) != np.argmax(events["hit_e"][0])
    whole, without = (
        run.predict(ak.Array({name: events[name][kept] for name in ("hit_eta", "hit_e")}))
        for kept in (slice(None), others)
    )
    p, q = (own[f"bdgcnn_prob_{run.channels.names[whole.bdgcnn_pred[0]]}"][0] for own in (whole, without))
    np.testing.assert_allclose(found[0], np.log(p / (1 - p)) - np.log(q / (1 - q)), atol=1e-4)
