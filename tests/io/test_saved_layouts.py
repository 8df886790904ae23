"""One sample in the many ways in which it is saved. Each must give the rows of the plain file."""

import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot
from toy import CHANNELS, assert_same, predicted, read_ntuple, take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.data.streams import EventStream

EVENTS = toy_events(300, 5) | {"event": np.arange(300)}
UNLABELLED = {name: column for name, column in EVENTS.items() if name != "label"}
LABELS = {name: EVENTS[name] for name in ("run", "event", "label")}
SHARED = Path(__file__).parents[3] / "shared" / "layouts"
written_by_root = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/layouts is absent")


def rows_of(config):
    """Each event's id, channel and points, in the order of the ids."""
    samples = [events.sample for events in EventStream.of_config(bdgcnn.load_config(config)).read("")]
    found = []
    for sample in samples:
        found += [
            (row["event_hash"], row["channel"], sample.points[row["start"] :][: row["size"]])
            for row in sample.rows
        ]
    return sorted(found, key=lambda row: row[0])


def assert_alike(config, plain):
    ours, theirs = rows_of(config), rows_of(plain)
    assert [row[:2] for row in ours] == [row[:2] for row in theirs]
    np.testing.assert_allclose(
        *(np.concatenate([row[2] for row in rows]) for rows in (ours, theirs)), atol=1e-5
    )


@pytest.fixture
def check(tmp_path):
    plain = toy_config(write_tree(tmp_path / "plain" / "plain.root", EVENTS), "unused")
    return lambda files, **changes: assert_alike(toy_config(files, "unused", **changes), plain)


def write_trees(path, trees):
    with uproot.recreate(path) as file:
        for name, columns in trees.items():
            file.mktree(name, {key: ak.Array(own).type.content for key, own in columns.items()}).extend(
                {key: ak.to_packed(own) for key, own in columns.items()}
            )
    return path


def defining(**names):
    """The toy's definitions, below those that give its branches."""
    return {"points__define": names | toy_config("a", "b")["points"]["define"]}


def test_a_shuffled_friend_is_matched_by_id_and_never_silently_by_position(check, tmp_path, monkeypatch):
    monkeypatch.setattr("bdgcnn.io.root_files.BYTES_PER_BLOCK", 1)
    main = write_tree(tmp_path / "a.root", UNLABELLED, per_basket=70)
    friend = write_tree(
        tmp_path / "a_labels.root",
        take(LABELS, np.random.default_rng(0).permutation(300)),
        "labels",
        per_basket=45,
    )
    check(main, data__friends=str(friend))
    check(main, data__friends="{folder}/{stem}_labels.root")
    with pytest.raises(bdgcnn.InputError, match="another order"):
        check(main, data__friends=str(friend), data__event_id=[])
    bare = write_tree(tmp_path / "bare.root", {"label": EVENTS["label"]})
    with pytest.raises(bdgcnn.InputError, match="by_position"):
        check(main, data__friends=str(bare))
    check(main, data__friends={"files": str(bare), "by_position": True})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (take(LABELS, np.arange(299)), "0 entries with the id of entry 299"),
        (take(LABELS, np.append(np.arange(300), 7)), "2 entries with the id of entry 7"),
        (LABELS | {"hit_e": EVENTS["hit_e"]}, "events.hit_e or labels.hit_e"),
        (None, "A friend may have it. Cannot open"),
    ],
)
def test_a_friend_that_does_not_fit_is_refused(check, tmp_path, columns, message):
    if columns:
        write_tree(tmp_path / "f.root", columns, "labels")
    with pytest.raises(bdgcnn.InputError, match=message):
        check(write_tree(tmp_path / "a.root", UNLABELLED), data__friends=str(tmp_path / "f.root"))


def test_each_of_several_trees_needs_its_own_friend(check, tmp_path):
    trees = {}
    for at in range(3):
        trees |= {
            f"DF_{at}/{name}": take(own, slice(100 * at, 100 * at + 100))
            for name, own in (("taus", UNLABELLED), ("labels", LABELS))
        }
    file = write_trees(tmp_path / "a.root", trees)
    check(file, data__tree="DF_*/taus", data__friends={"tree": "DF_*/labels"})
    with pytest.raises(bdgcnn.InputError, match="an earlier input was matched with"):
        check(
            file,
            data__tree="DF_*/taus",
            data__event_id=[],
            data__friends={"tree": "DF_0/labels", "by_position": True},
        )


def test_a_friend_that_is_damaged_stops_the_job_and_one_of_the_same_name_is_friend(check, tmp_path):
    main = write_tree(tmp_path / "a.root", EVENTS | {"label": 2 - EVENTS["label"]})
    friend = write_tree(tmp_path / "f.root", LABELS)
    check(main, data__friends=str(friend), data__label="friend.label")
    friend.write_bytes(friend.read_bytes()[:500])
    with pytest.raises(bdgcnn.InputError, match="Cannot open"):
        check(main, data__friends=str(friend))


def test_a_groups_own_friend_is_stored_with_the_run(tmp_path, no_figures):
    write_tree(tmp_path / "a_labels.root", LABELS)
    files = [
        {"files": str(write_tree(tmp_path / "a.root", UNLABELLED)), "friends": "{folder}/{stem}_labels.root"}
    ]
    run = bdgcnn.train(toy_config(files, tmp_path / "run", training__epochs=1))
    assert bdgcnn.evaluate(run.folder, output=tmp_path / "report")["events"] == run.provenance.splits["test"]


def test_a_named_friend_stays_with_its_file(tmp_path, no_figures):
    main, friend = write_tree(tmp_path / "a.root", UNLABELLED), write_tree(tmp_path / "f.root", LABELS)
    run = bdgcnn.load(
        bdgcnn.train(toy_config(main, tmp_path / "run", data__friends=str(friend), training__epochs=1)).folder
    )
    (own,) = bdgcnn.predict(run, main, tmp_path / "own")
    assert ak.array_equal(read_ntuple(own)["label"], EVENTS["label"])
    # Another sample with the same ids.
    assert "label" not in predicted(
        run, {name: own for name, own in (toy_events(300, 6) | LABELS).items() if name != "label"}, tmp_path
    )


def test_vectors_columns_and_text(check, tmp_path):
    pt, eta, phi = (ak.values_astype(EVENTS[name], float) for name in ("hit_e", "hit_eta", "hit_phi"))
    others = {name: own for name, own in EVENTS.items() if not name.startswith("hit_")}
    p4 = ak.zip(
        {"x": pt * np.cos(phi), "y": pt * np.sin(phi), "z": pt * np.sinh(eta), "t": pt * np.cosh(eta)}
    )
    file = write_tree(tmp_path / "v.root", others | {"p4": p4}, rntuple=True)
    check(file, **defining(hit_e="round(p4.pt)", hit_eta="round(p4.Eta() * 1e9) / 1e9", hit_phi="p4.phi"))
    with pytest.raises(bdgcnn.InputError, match=r"p4\.energy would not follow"):
        shift = {"scale": {"sigma": 0.1, "set": {"p4.pt": "p4.pt * (1 + strength)"}}}
        check(
            file, systematics=shift, **defining(hit_e="p4.pt + p4.energy", hit_eta="p4.eta", hit_phi="p4.phi")
        )
    matrix = ak.unflatten(
        np.stack([ak.flatten(own).to_numpy() for own in (pt, eta, phi)], axis=1), ak.num(pt)
    )
    file = write_tree(tmp_path / "m.root", others | {"hit": matrix}, rntuple=True)
    check(file, **defining(hit_e="hit[:, 0]", hit_eta="hit[:,1]", hit_phi="hit[:, 2]"))
    with pytest.raises(bdgcnn.InputError, match="only 3 columns"):
        check(file, **defining(hit_e="hit[:, 0]", hit_eta="hit[:, 1]", hit_phi="hit[:, 3]"))
    file = write_tree(
        tmp_path / "t.root", EVENTS | {"label": ak.Array([CHANNELS[at] for at in EVENTS["label"]])}
    )
    check(file, channels={name: name for name in CHANNELS})
    check(file, data__label="where(label == 'wide', 1, 2 * (label != 'narrow'))")
    with pytest.raises(bdgcnn.InputError, match="is text"):
        check(file, event_features="label")
    with pytest.raises(bdgcnn.InputError, match="holds numbers"):
        check(write_tree(tmp_path / "n.root", EVENTS), channels={name: name for name in CHANNELS})


def test_a_text_label_is_copied_to_the_ntuple(tmp_path, no_figures):
    events = EVENTS | {"label": ak.Array([CHANNELS[at] for at in EVENTS["label"]])}
    config = toy_config(
        write_tree(tmp_path / "t.root", events), tmp_path / "run", channels={"narrow": "narrow", "hot": "hot"}
    )
    run = bdgcnn.train(config, settings="training.epochs=1")
    assert set(run.provenance.tally.unclaimed) == {"wide"}
    assert predicted(run, events, tmp_path)["label"].tolist() == events["label"].tolist()


def test_several_trees_in_a_file(check, run, tmp_path, no_figures):
    file = write_trees(
        tmp_path / "f.root",
        {f"DF_{at}/taus": take(EVENTS, slice(100 * at, 100 * at + 100)) for at in range(3)},
    )
    check(file, data__tree="DF_*/taus")
    ntuples = bdgcnn.predict(run, file, tmp_path / "out", settings=["data.tree=DF_*/taus"])
    assert [read_ntuple(path)["event"][0] for path in ntuples] == [0, 100, 200]
    file = write_trees(
        tmp_path / "c.root",
        {name: take(UNLABELLED, EVENTS["label"] == at) for at, name in enumerate(CHANNELS)},
    )
    groups = [{"files": str(file), "tree": name, "channel": name} for name in CHANNELS]
    check(groups, data__label=None)
    trained = bdgcnn.train(toy_config(groups, tmp_path / "run", data__label=None, training__epochs=1))
    moved = shutil.copy(file, tmp_path / "moved.root")
    assert (
        bdgcnn.evaluate(trained, moved, output=tmp_path / "report")["events"]
        == trained.provenance.splits["test"]
    )


def test_a_list_of_files_and_a_tree_with_no_branches(check, run, tmp_path, monkeypatch):
    write_tree(tmp_path / "in" / "a.root", take(EVENTS, slice(200)))
    write_tree(tmp_path / "in" / "b 09:30:00.root", take(EVENTS, slice(200, None)))
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "branchless.root", tmp_path / "in" / "0.root")
    listing = tmp_path / "in" / "files.txt"
    listing.write_bytes("\ufeff# two halves\r\n0.root\r\n a.root \r\n\r\nb 09:30:00.root".encode())
    check(listing)
    blank, other, _ = map(read_ntuple, bdgcnn.predict(run, listing, tmp_path / "out"))
    assert list(blank) == list(other) and len(blank["bdgcnn_entry"]) == 0
    assert (
        len(read_ntuple(*bdgcnn.predict(run, tmp_path / "in" / "0.root", tmp_path / "alone"))["bdgcnn_pred"])
        == 0
    )
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path / "a.root", EVENTS)
    with pytest.raises(bdgcnn.InputError, match="Write the whole path"):
        check(listing)


@pytest.mark.parametrize("writer", ["awkward", "pyarrow"])
def test_parquet_in_gives_parquet_out(check, run, tmp_path, writer, refusal):
    file = tmp_path / "a.parquet"
    if writer == "awkward":
        ak.to_parquet(ak.Array(EVENTS), file, row_group_size=70)
    else:
        pq.write_table(
            pa.table({name: ak.to_arrow(own, extensionarray=False) for name, own in EVENTS.items()}), file
        )
    check(file)
    (output,) = bdgcnn.predict(run, file, tmp_path / "out", save_draws=True)
    assert output.name == "a.bdgcnn.parquet" and bdgcnn.read_metadata(output)["entries"] == 300
    ours, theirs = ak.from_parquet(output), predicted(run, EVENTS, tmp_path, save_draws=True)
    assert_same({name: ours[name] for name in ours.fields}, theirs)
    written = output.stat().st_mtime_ns
    assert bdgcnn.predict(run, file, tmp_path / "out", save_draws=True)[0].stat().st_mtime_ns == written
    assert "too little for a fit" in refusal("fractions", run.folder, output, "--output", tmp_path / "fit")


def test_nulls_leave_a_row_unscored(run, tmp_path):
    lists = {
        name: [own[0].tolist(), None, [*own[2].tolist(), None]]
        for name, own in EVENTS.items()
        if name.startswith("hit_")
    }
    pq.write_table(pa.table(lists), tmp_path / "a.parquet")
    (output,) = bdgcnn.predict(run, tmp_path / "a.parquet", tmp_path / "out")
    assert (ak.from_parquet(output)["bdgcnn_status"] & 7).tolist() == [0, 2, 4]


def test_two_collections_make_one_cloud(check, tmp_path):
    is_track = EVENTS["hit_e"] % 2 == 0
    columns = {name: own for name, own in EVENTS.items() if not name.startswith("hit_")}
    collections = {}
    for kind, mask in (("trk", is_track), ("clu", ~is_track)):
        collections[kind] = {f"hit_{name}": f"{kind}_{name}" for name in ("e", "eta", "phi")}
        columns |= {own: EVENTS[name][mask] for name, own in collections[kind].items()}
    file = write_tree(tmp_path / "a.root", columns)
    check(file, points__collections=collections)
    collections["trk"]["charged"] = 2
    features = ["hit_e % 2", "clu", "charged", {"hit_e % 2": [0, 1]}]
    points = np.concatenate(
        [
            row[2]
            for row in rows_of(
                toy_config(file, "b", points__collections=collections, points__features=features)
            )
        ]
    )
    odd = points[:, 2]
    np.testing.assert_array_equal(points[:, 3:].T, [odd, 2 - 2 * odd, 1 - odd, odd])
    collections["trk"]["charged"] = "clu_e"
    with pytest.raises(bdgcnn.InputError, match="equal lengths"):
        rows_of(toy_config(file, "b", points__collections=collections, points__features="charged"))


def passing(config):
    return np.concatenate(
        [
            own.sample.rows["status"] & 5 == 0
            for own in EventStream.of_config(bdgcnn.load_config(config)).read("")
        ]
    )


def test_roots_sums_see_any_stored_list_whatever_the_points_cut(tmp_path):
    muons = EVENTS["hit_e"][EVENTS["hit_e"] > 60]
    file, e = write_tree(tmp_path / "a.root", EVENTS | {"mu": muons}), EVENTS["hit_e"]
    for cut, expected in {
        "Sum$(hit_e*(TMath::Abs(hit_eta)<0.01))>100": ak.sum(e * (abs(EVENTS["hit_eta"]) < 0.01), axis=1)
        > 100,
        "Max$(mu)<70 && Length$(hit_e)>=5": (ak.fill_none(ak.max(muons, axis=1), 0) < 70) & (ak.num(e) >= 5),
        "(label==1 ? @mu.size() : label ? 0 : 2) > 1": (EVENTS["label"] == 0)
        | ((EVENTS["label"] == 1) & (ak.num(muons) > 1)),
        "Alt$(mu[0], 0) < TMath::Power(2, 6)": ak.fill_none(ak.firsts(muons), 0) < 64,
    }.items():
        assert (
            passing(toy_config(file, "b", data__cut=cut, points__cut="hit_e > 15")).tolist()
            == expected.tolist()
        ), cut
    with pytest.raises(bdgcnn.InputError, match="Use an event id"):
        passing(toy_config(file, "b", data__cut="Entry$ % 2"))


def shared(file, *settings):
    return bdgcnn.load_config(SHARED / "clean.yaml", [f"data.files={SHARED / file}.root", *settings])


VECTOR = [f"points.define.hit_{name}=round(256 * hit_p4.{name}) / 256" for name in ("pt", "eta", "phi")]
COLUMNS = [f"points.define.hit_{name}=hit[:, {at}]" for at, name in enumerate(("pt", "eta", "phi", "d0"))]


@written_by_root
@pytest.mark.parametrize(
    "case",
    [
        ["friend_main", f"data.friends={SHARED}/friend_shuffled.root"],
        ["stored_friend"],
        ["lorentz_vectors", *VECTOR],
        ["genvectors", *VECTOR],
        ["leaf_list", "data.label=info.label", "data.event_id=[info.run, info.event]"],
        [
            "n_by_3",
            *COLUMNS,
        ],
        ["string_label", "channels={pi: pi, rho: rho}"],
        ["trees_in_folders", "data.tree=DF_*/taus"],
        ["clean", f"data.files=[{SHARED}/branchless_empty.root, {SHARED}/clean.root]"],
    ],
    ids=lambda case: case[0],
)
def test_what_root_wrote(case):
    assert_alike(shared(*case), shared("clean"))


@written_by_root
def test_cuts_pass_as_many_events_as_in_root():
    cuts = {
        "Sum$(hit_pt)>60": 181,
        "Length$(hit_pt)>=5": 268,
        "Max$(hit_pt)>18": 170,
        "hit_pt[0]>8": 236,
        "@hit_pt.size()>3": 322,
    }
    assert {cut: passing(shared("clean", f"data.cut='{cut}'")).sum() for cut in cuts} == cuts


@written_by_root
@pytest.mark.parametrize(
    "name",
    ["lorentz_vectors", "genvectors", "leaf_list", "string_label", "stored_friend", "trees_in_folders"],
)
def test_the_draft_for_what_root_wrote_reads_every_event(name, cli, tmp_path):
    assert cli("inspect", SHARED / f"{name}.root", "--starter-config", tmp_path / "c.yaml")[0] == 0
    config = bdgcnn.load_config(tmp_path / "c.yaml")
    assert len(config.data.event_id) == 2 and config.points.coordinates == ("u", "v")
    assert [row[:2] for row in rows_of(config)] == [row[:2] for row in rows_of(shared("clean"))]


def test_the_draft_guesses_no_label_and_takes_no_truth(cli, tmp_path):
    columns = UNLABELLED | {
        "kind": np.sort(EVENTS["label"]),
        "fBits": EVENTS["label"],
        "hit_truthId": EVENTS["hit_e"],
    }
    assert (
        cli("inspect", write_tree(tmp_path / "a.root", columns), "--starter-config", tmp_path / "c.yaml")[0]
        == 0
    )
    text, config = (tmp_path / "c.yaml").read_text(), bdgcnn.load_config(tmp_path / "c.yaml")
    assert config.data.label is None and '"kind": [0, 1, 2]' in text and 'fBits":' not in text
    assert (
        "log(hit_e)" in config.points.features
        and text.count('"hit_truthId"') == 1
        and "truthId" not in str(config)
    )
    assert len(rows_of(bdgcnn.load_config(tmp_path / "c.yaml", "data.label=kind"))) == 300
