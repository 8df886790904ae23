import re
from pathlib import Path

import pytest

from bdgcnn.config import Config
from bdgcnn.config.fields import Section

DOCS = Path(__file__).parents[1] / "docs"


def example(containing):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    (code,), names = [block for block in blocks if containing in block], {}
    exec(code, names)
    return names


def test_the_pyg_example():
    assert example("Batch")["draws"][0].sum(dim=1).tolist() == pytest.approx([1, 1, 1])


def test_the_regression_example_widens_in_the_gap():
    names = example("gap")
    assert names["band"][1] > 3 * max(names["band"][0], names["band"][2])
    assert names["curves"].mean(0)[[0, 2]].tolist() == pytest.approx([0.959, -0.959], abs=0.15)


def test_every_config_key_is_documented():
    text = (DOCS / "config.md").read_text()
    keys = {key for section in Section.__subclasses__() for key in section.model_fields}
    assert set(Config.model_fields) < keys
    assert not [key for key in keys if not re.search(rf"[`.{{ ]{key}[`.:]", text)]
