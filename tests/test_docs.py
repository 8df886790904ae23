import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from toy import read_ntuple, take, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.config import Config, dump_config, load_config
from bdgcnn.config.fields import Section

DOCS = Path(__file__).parents[1] / "docs"


def example(containing, page="python.md", **names):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (code,) = [block for block in blocks if containing in block]
    exec(code, names)
    return names


def test_the_pyg_example():
    assert example("Batch")["draws"][0].sum(dim=1).tolist() == pytest.approx([1, 1, 1])


def test_the_regression_example_widens_in_the_gap():
    names = example("gap")
    assert names["band"][1] > 3 * max(names["band"][0], names["band"][2])
    assert names["curves"].mean(0)[[0, 2]].tolist() == pytest.approx([0.959, -0.959], abs=0.15)


def test_the_worked_page_runs_and_finds_the_fractions(tmp_path, monkeypatch, cli, no_figures):
    """Its very commands, with a config that is cut down to take seconds."""
    quick = [
        "training.epochs=3",
        "posterior={members: 1, draws: 2}",
        "points.max=16",
        "model.widths=[16, 16]",
    ]
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "demo.yaml").write_text(
        dump_config(load_config(DOCS.parent / "configs" / "demo.yaml", quick))
    )
    (tmp_path / "data").symlink_to(DOCS.parent / "data")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "measurement.md").read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            for command in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
                status, text = cli(*shlex.split(command.removeprefix("bdgcnn ")))
                assert status == 0, text
    true = np.bincount(names["recorded"]["channel"]) / len(names["recorded"])
    fit = json.loads(Path("runs/taus/fractions/fractions.json").read_text())
    assert list(fit["channels"])[8] == "unclaimed"
    for fraction, channel in zip(true, fit["channels"].values(), strict=True):
        assert abs(channel["fraction"] - fraction) < 3 * channel["error"] < 0.25
    assert (
        abs(fit["nuisances"]["light_yield"]["value"] + 1) < 3 * fit["nuisances"]["light_yield"]["error"] < 1
    )


def test_the_yield_recipe_closes_on_another_mix_than_the_trainings(training_file, tmp_path, no_figures):
    run = bdgcnn.train(toy_config(training_file, tmp_path / "run", channels={"e": 0, "mu": 1, "pi": 2}))
    events = toy_events(6000, 70)
    events = take(events, (events["label"] < 2) | (np.arange(6000) % 4 == 0))
    file, truth = write_tree(tmp_path / "data.root", events), (events["label"] == 2).sum()
    pions = example("yield_error", "output.md", bdgcnn=bdgcnn, run=run, data_files=file, output=tmp_path)[
        "pions"
    ]
    assert abs(pions["yield"] - truth) < 2 * pions["yield_error"] < 0.6 * truth
    summed = read_ntuple(bdgcnn.predict(run, file, tmp_path)[0])["bdgcnn_prob_pi"].to_numpy().sum()
    assert summed - truth > 2 * pions["yield_error"]


def test_every_link_leads_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for path, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (
                    page.name,
                    anchor,
                )


def test_every_config_key_is_documented():
    text = (DOCS / "config.md").read_text()
    keys = {key for section in Section.__subclasses__() for key in section.model_fields}
    assert set(Config.model_fields) < keys
    assert not [key for key in keys if not re.search(rf"[`.{{ ]{key}[`.:]", text)]
