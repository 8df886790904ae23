"""Parquet as pandas, awkward and Spark write it, and coffea's arrays."""

import datetime

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot
from toy import TAUS, read_clouds, toy_config, toy_events, write_tree

import bdgcnn

pytestmark = pytest.mark.usefixtures("no_figures")

EVENTS = toy_events(300, 2)
TABLE = ak.to_arrow_table(ak.Array(EVENTS), extensionarray=False)
HITS = [name for name in EVENTS if name.startswith("hit_")]


def scores(run, file, folder, **options):
    return ak.concatenate(
        [ak.from_parquet(path) for path in bdgcnn.predict(run, file, folder / "out", **options)]
    )


def assert_same_scores(found, expected):
    for name in expected.fields:
        if name.startswith("bdgcnn_"):
            assert ak.array_equal(found[name], expected[name], equal_nan=True), name


def test_categories_are_their_values_and_other_unused_columns_do_not_matter(run, tmp_path):
    era = pa.array(["early", "late"] * 150).cast(pa.dictionary(pa.int8(), pa.string()))
    table = TABLE.append_column("era", era).append_column("day", pa.array([datetime.date(2020, 1, 1)] * 300))
    table = table.append_column("notes", pa.array([[("a", 1)]] * 300, pa.map_(pa.string(), pa.int8())))
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=70)
    assert_same_scores(scores(run, tmp_path / "a.parquet", tmp_path), run.predict(ak.Array(EVENTS)))
    rows, _ = read_clouds(tmp_path / "a.parquet", data__cut="era == 'late'")
    assert np.array_equal(rows["status"] & 1, [1, 0] * 150)


def test_null_padding_is_cut_away_among_integers_too(tmp_path):
    events = EVENTS | {"hit_e": ak.values_astype(EVENTS["hit_e"], np.int16)}
    padded = events | {name: ak.pad_none(events[name], 30, clip=True) for name in HITS}
    ak.to_parquet(ak.Array(padded), tmp_path / "a.parquet")
    rows, clouds = read_clouds(tmp_path / "a.parquet", points__cut="isfinite(hit_e)")
    expected_rows, expected = read_clouds(write_tree(tmp_path / "a.root", events))
    assert np.array_equal(rows["content_hash"], expected_rows["content_hash"])
    assert all(map(np.array_equal, clouds, expected))


def test_null_labels_are_copied_by_predict_and_left_out_by_evaluate(run, tmp_path):
    labels = ak.mask(EVENTS["label"], (np.arange(300) < 200) | (np.arange(300) % 2 == 0))
    ak.to_parquet(ak.Array(EVENTS | {"label": labels}), tmp_path / "a.parquet", row_group_size=100)
    for found in (
        scores(run, tmp_path / "a.parquet", tmp_path),
        run.predict(ak.Array(EVENTS | {"label": labels})),
    ):
        assert_same_scores(found, run.predict(ak.Array(EVENTS)))
        assert found["label"].tolist() == labels.tolist() and str(found["label"].type) == "300 * ?int32"
    assert bdgcnn.evaluate(run, tmp_path / "a.parquet", output=tmp_path / "report")["events"] == 250
    assert bdgcnn.select(run, tmp_path / "a.parquet", count=5, output=tmp_path / "chosen.root").exists()


def test_a_null_id_is_refused(run, tmp_path):
    events = ak.Array(EVENTS | {"event": ak.mask(EVENTS["event"], np.arange(300) != 7)})
    with pytest.raises(bdgcnn.InputError, match="null or NaN in entry 7"):
        run.predict(events)


def test_a_file_of_empty_lists_has_rows_without_points(run, tmp_path):
    pq.write_table(
        pa.table({"label": [None] * 3, **{name: [[], [], []] for name in HITS}}), tmp_path / "a.parquet"
    )
    assert scores(run, tmp_path / "a.parquet", tmp_path)["bdgcnn_status"].tolist() == [2, 2, 2]


def test_a_file_with_no_rows_gives_an_ntuple_that_can_be_read(run, tmp_path):
    pq.write_table(TABLE.slice(0, 0), tmp_path / "a.parquet")
    assert len(scores(run, tmp_path / "a.parquet", tmp_path)) == 0


def test_a_folder_of_parts(run, tmp_path):
    folder = tmp_path / "taus.parquet"
    for part in range(3):
        (folder / f"era={part}").mkdir(parents=True)
        pq.write_table(TABLE.slice(100 * part, 100), folder / f"era={part}" / "part-0.parquet")
    (folder / "_SUCCESS").touch()
    found = scores(run, folder, folder)
    assert ak.array_equal(found["bdgcnn_prob_hot"], run.predict(ak.Array(EVENTS))["bdgcnn_prob_hot"])
    assert (
        len(scores(run, folder, folder))
        == bdgcnn.evaluate(run, folder, output=tmp_path / "report")["events"]
        == 300
    )
    with pytest.raises(bdgcnn.InputError, match="a folder with no Parquet file"):
        bdgcnn.predict(run, tmp_path / "report", tmp_path / "out")


def test_a_vertex_and_a_time_are_not_taken_for_a_momentum(tmp_path):
    members = {"pt": 10.0, "eta": 1.0, "phi": 0.5, "mass": 0.14, "z": 0.3, "t": 2.0, "x": 0.1, "y": 0.2}
    track = ak.zip({name: ak.ones_like(EVENTS["hit_e"]) * value for name, value in members.items()})
    ak.to_parquet(ak.Array(EVENTS | {"trk": track}), tmp_path / "a.parquet")
    features = ["trk.pz", "trk.energy", "trk.px", "trk.z"]
    (first, *_), *_ = read_clouds(tmp_path / "a.parquet", points__features=features)[1]
    assert first[2:] == pytest.approx(
        [10 * np.sinh(1), np.hypot(10 * np.cosh(1), 0.14), 10 * np.cos(0.5), 0.3]
    )
    (first, *_), *_ = read_clouds(
        tmp_path / "a.parquet", points__features=features, data__as_in_format_3=True
    )[1]
    assert first[2] == pytest.approx(0.3)


def test_commands_take_an_array_in_place_of_files(run, new_file, training_file, tmp_path):
    new, own = ak.Array(toy_events(900, seed=2)), ak.Array(toy_events(1500, seed=1))
    of_file, of_array = (
        bdgcnn.evaluate(run, given, output=tmp_path, overwrite=True) for given in (new_file, new)
    )
    assert of_array["nll"] == of_file["nll"]
    of_file, of_array = (
        bdgcnn.fractions(run, data, simulation=simulation, output=tmp_path, overwrite=True)["channels"]
        for data, simulation in ((new_file, training_file), (new, own))
    )
    assert of_array == of_file
    assert sum(bdgcnn.recalibrate(run, new, output=tmp_path / "again").provenance.splits.values()) == 900
    with pytest.raises(bdgcnn.InputError, match=r"call run\.predict"):
        bdgcnn.predict(run, new, tmp_path)
    for other in (EVENTS, TABLE.to_pandas()):
        with pytest.raises(bdgcnn.InputError, match="one awkward array"):
            bdgcnn.evaluate(run, other, output=tmp_path / "report")
    assert len(repr(run)) < 300 and str(run.folder) in repr(run)


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    """A file like NanoAOD, with several taus in an entry, and a run for it."""
    folder, counts = tmp_path_factory.mktemp("nano"), np.tile(TAUS, 5)

    def write(name, seed):
        taus = {name: ak.unflatten(column, counts) for name, column in toy_events(400, seed).items()}
        owner = ak.broadcast_arrays(ak.local_index(taus["label"]), taus["hit_e"])[0]
        lists = {"pt": taus["hit_e"], "eta": taus["hit_eta"], "phi": taus["hit_phi"], "tauIdx": owner}
        zeros = ak.zeros_like(taus["energy"])
        columns = {
            **dict.fromkeys(("run", "luminosityBlock"), np.full(len(counts), seed, np.uint32)),
            "event": np.arange(len(counts), dtype=np.uint64),
            "Tau": ak.zip(
                {
                    "pt": taus["energy"],
                    "eta": zeros,
                    "phi": zeros,
                    "mass": zeros,
                    "charge": zeros,
                    "mode": taus["label"],
                }
            ),
            "TauProd": ak.zip({name: ak.flatten(column, axis=2) for name, column in lists.items()}),
        }
        with uproot.recreate(folder / name) as file:
            types = {name: ak.Array(column).type.content for name, column in columns.items()}
            file.mktree("Events", types).extend(columns)
        return folder / name

    data = {"objects": "Tau_*", "label": "Tau_mode", "cut": "nTau > 1", "observers": "Tau_pt"}
    config = toy_config(
        write("own.root", 1), folder / "run", training__epochs=1, points__index="TauProd_tauIdx"
    )
    config["data"] |= data
    names = {"hit_e": "TauProd_pt", "hit_eta": "TauProd_eta", "hit_phi": "TauProd_phi"}
    config["points"]["define"] = names | config["points"]["define"]
    return bdgcnn.train(config), write("new.root", 2)


def nano_events(file, mode):
    from coffea.nanoevents import NanoAODSchema, NanoEventsFactory

    steps = {"object_path": "Events", "steps": [[0, 100], [100, 330]]} if mode == "dask" else "Events"
    return NanoEventsFactory.from_root({str(file): steps}, schemaclass=NanoAODSchema, mode=mode).events()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["eager", "virtual", "dask"])
def test_nanoevents_give_the_rows_of_their_file(nano, mode, tmp_path):
    run, file = nano
    with uproot.open(file) as stored:
        arrays = stored["Events"].arrays()
    events = nano_events(file, mode)
    for given, plain in ((events, arrays), (events[events.event % 3 > 0], arrays[arrays["event"] % 3 > 0])):
        found = run.predict(given)
        likely = given.Tau[found["bdgcnn_prob_hot"] > 0.3].pt
        if mode == "dask":
            found, likely = found.compute(), likely.compute()
        expected = run.predict(plain)
        assert found.fields == expected.fields
        if mode == "dask" and not given.known_divisions:
            assert found["bdgcnn_entry"][-1] == -1
            expected = ak.without_field(expected, "bdgcnn_entry")
        assert_same_scores(found, expected)
        assert likely.tolist() == plain["Tau_pt"][expected["bdgcnn_prob_hot"] > 0.3].tolist()
    reports = [bdgcnn.evaluate(run, given, output=tmp_path, overwrite=True) for given in (events, file)]
    assert reports[0]["nll"] == reports[1]["nll"]


@pytest.mark.filterwarnings("ignore")
def test_the_coffea_example(nano):
    from test_docs import example

    run, file = nano
    found = example("ProcessorABC", run=run, files=[str(file)], channel="hot")["result"]
    with uproot.open(file) as stored:
        expected = ak.sum(run.predict(stored["Events"].arrays())["bdgcnn_inset_hot"])
    assert found["selected"] == expected > 0
