"""Every public function and class has a docstring, which names all its arguments."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "bdgcnn"


def arguments_of(node):
    if isinstance(node, ast.FunctionDef):
        given = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        return [argument.arg for argument in given if argument.arg not in ("self", "cls")]
    if any(ast.unparse(base) in ("Section", "Sized") for base in node.bases):
        return []  # docs/config.md describes a config's keys
    for part in node.body:
        if isinstance(part, ast.FunctionDef) and part.name == "__init__":
            return arguments_of(part)
    return [part.target.id for part in node.body if isinstance(part, ast.AnnAssign)]


def faults_in(parent):
    for node in parent.body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
            continue
        text = ast.get_docstring(node)
        if not text:
            yield f"{node.name} has no docstring"
        else:
            # An argument is named between backticks, or before the colon of an indented line.
            named = re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`|^ +[\w, ]+:", text, re.MULTILINE)))
            for name in arguments_of(node):
                if name not in named and not name.startswith("_"):
                    yield f"{node.name} does not describe {name}"
        if isinstance(node, ast.ClassDef):
            yield from faults_in(node)


def test_the_check_notices_what_is_missing():
    code = 'def f(a, b, c):\n """Of `a`, and not b.\n\n Args:\n     c: more."""\nclass K:\n def g(self): ...'
    assert list(faults_in(ast.parse(code))) == [
        "f does not describe b",
        "K has no docstring",
        "g has no docstring",
    ]


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE))
)
def test_docstrings(path):
    faults = list(faults_in(ast.parse(path.read_text(encoding="utf-8"))))
    if path.parent.name == "gpu_kernels":
        # The arguments that all these kernels share are described once, in a table.
        table = ast.get_docstring(ast.parse(path.with_name("forward.py").read_text(encoding="utf-8")))
        shared = re.findall(r"\w+", " ".join(re.findall(r"^ +(\w+(?:, \w+)*)  ", table, re.MULTILINE)))
        faults = [fault for fault in faults if fault.split()[-1] not in shared]
    assert not faults
