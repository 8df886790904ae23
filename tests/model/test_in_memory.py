import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import pytest
from test_docs import example
from toy import toy_config, toy_events

import bdgcnn


def test_an_array_trains_as_its_file_does(run, tmp_path, no_figures):
    config = toy_config("unused", tmp_path / "run")
    del config["data"]["files"]
    trained = bdgcnn.load(bdgcnn.train(config, ak.Array(toy_events(1500, seed=1))).folder, "cpu")
    assert trained.model_hash == run.model_hash
    assert (
        bdgcnn.train(config, ak.Array(toy_events(1500, seed=3)), overwrite=True).model_hash != run.model_hash
    )
    with pytest.raises(bdgcnn.InputError, match="in memory, so it has no files"):
        bdgcnn.evaluate(trained, output=tmp_path / "report")


def test_a_pickled_run_needs_no_folder_and_threads_can_share_it(variational_run, tmp_path):
    folder = shutil.copytree(variational_run.folder, tmp_path / "run")
    content = pickle.dumps(bdgcnn.load(folder, "cpu"))
    shutil.rmtree(folder)
    copy, events = pickle.loads(content), ak.Array(toy_events(300, 2))
    draws = [2, 8, 5, 3] * 4
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda count: copy.predict(events, draws=count), draws))
    expected = {count: variational_run.predict(events, draws=count) for count in set(draws)}
    assert all(
        ak.array_equal(own, expected[count], equal_nan=True)
        for own, count in zip(results, draws, strict=True)
    )


@pytest.mark.filterwarnings("ignore")
def test_the_dask_example(run, new_file, training_file):
    names = example("distributed", run=run, files=[new_file, training_file], tree="events")
    assert len(names["scores"]) == 2400
    assert ak.array_equal(
        names["scores"][:900], run.predict(ak.Array(toy_events(900, seed=2))), equal_nan=True
    )


def test_train_prunes_only_its_own_old_samples(training_file, new_file, tmp_path, no_figures):
    def train(file, name):
        bdgcnn.train(toy_config(file, tmp_path / name, training__epochs=1))
        return set(cache.glob("*/tally.json"))

    cache, long_ago = tmp_path / ".bdgcnn-cache", (time.time() - 31 * 86_400,) * 2
    (first,) = train(training_file, "a")
    (second,) = train(new_file, "b") - {first}
    foreign = shutil.copytree(first.parent, cache / "mine") / "tally.json"
    for index in (first, second, foreign):
        os.utime(index, long_ago)
    assert train(new_file, "c") == {second, foreign}
