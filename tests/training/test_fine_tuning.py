import awkward as ak
import numpy as np
import pytest
import torch
from toy import in_split, predicted, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.nn.weights import mean_weights, prior_vectors


def dimmer(count, seed):
    events = toy_events(count, seed)
    return events | {"hit_e": events["hit_e"] * 0.8}


def test_it_starts_at_the_posterior_beats_nothing_and_remembers_what_was_seen(
    run, training_file, tmp_path, no_figures
):
    few, test = (
        write_tree(tmp_path / "few.root", dimmer(200, 7)),
        write_tree(tmp_path / "test.root", dimmer(2000, 8)),
    )
    files = [str(few), str(training_file)]
    fresh = bdgcnn.train(toy_config(few, tmp_path / "fresh"))
    tuned = bdgcnn.load(
        bdgcnn.train(
            toy_config(few, tmp_path / "tuned", model=None, training__start_from=str(run.folder))
        ).folder,
        "cpu",
    )
    nll = [
        bdgcnn.evaluate(own, test, output=tmp_path / f"report{at}")["nll"]
        for at, own in enumerate((fresh, tuned))
    ]
    assert nll[1] < 0.9 * nll[0]
    for first, second in zip(run.model.members, tuned.model.members, strict=True):
        means, log_scales = prior_vectors(second.network)
        assert (
            torch.equal(means, mean_weights(first.network))
            and (log_scales < prior_vectors(first.network)[1]).all()
        )
    old = toy_events(1500, seed=1)
    np.testing.assert_array_equal(
        predicted(tuned, old, tmp_path)["bdgcnn_status"] & 16 > 0, in_split(run, old, "train")
    )
    both = bdgcnn.train(
        toy_config(files, tmp_path / "both", training__start_from=str(run.folder), training__epochs=1)
    )
    assert sum(both.provenance.splits.values()) == 200 + run.provenance.splits["test"]
    other_splits = toy_config(
        files, tmp_path / "other", training__start_from=str(run.folder), data__split={"calibration": 0.5}
    )
    flagged = predicted(bdgcnn.train(other_splits), old, tmp_path / "other")["bdgcnn_status"] & 16 > 0
    assert ak.all(flagged[in_split(run, old, "train")])
    assert bdgcnn.recalibrate(both, output=tmp_path / "again").temperature == both.temperature


def test_other_channels_keep_the_outputs_of_the_same_names(run, new_file, tmp_path, no_figures):
    config = toy_config(
        new_file, tmp_path / "run", training__start_from=str(run.folder), channels={"hot": 2, "cool": [0, 1]}
    )
    prior = bdgcnn.train(config).model.members[0].network.named_layers["output"].prior_mean
    assert (
        torch.equal(prior[:, 0], run.model.members[0].network.named_layers["output"].mean[:, 2])
        and not prior[:, 1].any()
    )
    for setting, message in {
        "points.features=[v, u, log(hit_e)]": "other coordinates or features",
        "points.cut=hit_e > 15": "other points.cut",
        "points.sort_by=hit_e / energy": "other branches",
        "model.k=5": "k 4, and this config 5",
    }.items():
        with pytest.raises(bdgcnn.InputError, match=message):
            bdgcnn.train(config, settings=[setting], overwrite=True)
