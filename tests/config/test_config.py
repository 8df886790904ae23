from pathlib import Path

import pytest

from bdgcnn import InputError, load_config
from bdgcnn.config import dump_config
from bdgcnn.io.finding import find_sources

CLEAN = """\
output: runs/a
data:
  files: [a.root]
  label: channel
  observers: [energy]
channels:
  "no": [0]
  pi: [1, 2]
points:
  coordinates: [x, y]
  features: [e]
training:
  epochs: 100000
  learning_rate: 0.001
"""


@pytest.fixture
def read(tmp_path):
    def call(content, *settings):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "c.yaml", settings)

    return call


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'1e-3'"),
        CLEAN.replace("100000", "1e5"),
        CLEAN.replace("100000", "100_000"),
        CLEAN.replace("[a.root]", "a.root")
        .replace("[energy]", "energy")
        .replace("[0]", "0")
        .replace("[e]", "e"),
        CLEAN.replace('"no"', "no"),
        "---\n" + CLEAN + "model:\n# widths: 3\n",
    ],
    ids=range(10),
)
def test_a_config_as_people_type_it_equals_the_clean_one(read, typed):
    assert read(typed) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("epochs", "epoch", "training: unknown key 'epoch'. Did you mean 'epochs'?"),
        ("output: runs/a\n", "", "the key output is required"),
        ("100000", "2.5", "training.epochs"),
        ("100000", "true", "expected a number"),
        ("0.001", ".nan", "finite"),
        ("0.001", "0,001", "training.learning_rate"),
        ("[e]", "[hypot(u, v)]", "put quotes around the whole expression"),
        ("[e]", "[]", "points.features"),
        ("[e]", "[e]\n  max: 5", "max needs sort_by"),
        ("[e]", "[e]\n  sort_by: e\n  max: 1e6", "20000"),
        ("[e]", "[e]\n  define: {pi: 3}", "reserved"),
        ("[e]", "[e]\n  index: i", "needs data.objects"),
        ("[1, 2]", "[1, 0]", "value 0 is claimed by more than one"),
        ("[1, 2]", "", "channels.pi needs a label value"),
        ("  pi:", "  <b>π</b>:", "report.titles"),
        ("  pi:", '  "no":', "duplicate key"),
        ("label: channel", "label: channel\n  cut: ! veto", "line 5 has a value that starts with '!'"),
        ("label: channel", "label: !!python/object/apply:os.getpid []", "starts with '!'"),
        ("label: channel", "label: `a:b`", "line 4"),
        ("data:\n", "data:\u00a0\n", "no-break spaces"),
        ("[e]", "[x − y]", "typographic dash"),
        ("  label", "\tlabel", "Indent with spaces"),
        ("[a.root]", "[{files: a.root, channel: mu}]", "'mu' is not one of the channels"),
        ("  epochs", "  augment: {flip: z}\n  epochs", "no coordinate or feature uses 'z'"),
        ("  epochs", "  augment: {noise: {z: 1}}\n  epochs", "'z' is not one of"),
        ("[e]\ntraining:", "[x + y]\ntraining:\n  augment: {flip: x}", "'x + y' neither stays"),
        ("training:", "model: {prior: {scale: wide}}\ntraining:", "model.prior.scale"),
    ],
)
def test_a_fault_is_named(read, old, new, says):
    with pytest.raises(InputError, match=r"c\.yaml") as caught:
        read(CLEAN.replace(old, new))
    assert says in str(caught.value)


@pytest.mark.parametrize(
    "content", [b"", b"- a", b"root\x00\x01\xff", "# é\na: 1".encode("latin-1"), b"[" * 5000]
)
def test_a_file_that_is_no_config_is_named(read, content):
    with pytest.raises(InputError, match=r"c\.yaml"):
        read(content)


def test_settings_are_yaml(read):
    config = read(CLEAN, "model.widths=[16, 32]", "data.cut=x == 1 && y", "seed=1e2", "data.label=null")
    assert (config.model.widths, config.data.cut, config.seed) == ((16, 32), "x == 1 && y", 100)
    assert config.data.label is None
    for setting, says in (
        ("seed", "KEY=VALUE"),
        ("output.x=1", "plain value"),
        ("sed=1", "Did you mean 'seed'"),
    ):
        with pytest.raises(InputError, match=says):
            read(CLEAN, setting)


def test_a_tilde_means_home(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.root").touch()
    (source,) = find_sources(read(CLEAN.replace("[a.root]", "~/*.root")).data.files)
    assert source.location == str(tmp_path / "a.root")
    assert load_config("~/c.yaml").output == "runs/a"


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")), ids=lambda p: p.stem
)
def test_shipped_configs_survive_being_written_and_read(read, path):
    config = load_config(path)
    again = read(dump_config(config))
    assert again == config
    assert list(again.channels) == list(config.channels)
