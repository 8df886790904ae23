"""The operators and functions of `TTree::Draw`, where they differ from NumPy's.

tests/expressions/test_against_root.py holds them against ROOT itself.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bdgcnn.expressions.functions import ALIASES, ELEMENTWISE, REDUCTIONS

Function = Callable[..., Any]
LARGEST_EXPONENT = 700
#: Names that only bdgcnn knows. An expression with one of them was not pasted from ROOT.
_OURS_ALONE = {
    *("where", "if_missing", "clip", "delta_phi", "bit", "uniform", "normal", "mod", "power", "finite"),
    *(ALIASES.keys() - {"fabs"}),
}


def _zero_where(is_outside: Function, function: Function) -> Function:
    return lambda x: np.where(is_outside(x), 0.0, function(x))


def _as_integer(x: np.ndarray) -> np.ndarray:
    """C++'s cast to a 64-bit integer. On x86, what does not fit becomes the most negative one."""
    return np.where(np.abs(x) < 2.0**63, np.trunc(x), -(2.0**63))


_OPERATORS: dict[tuple[str, int], Function] = {
    ("<", 2): np.less,
    ("<=", 2): np.less_equal,
    (">", 2): np.greater,
    (">=", 2): np.greater_equal,
    ("==", 2): np.equal,
    ("!=", 2): np.not_equal,
    ("not", 1): np.logical_not,
    ("and", 2): np.logical_and,
    ("or", 2): np.logical_or,
    ("where", 3): lambda condition, a, b: np.where(condition != 0, a, b),
    ("/", 2): lambda a, b: np.where(b == 0, 0.0, a / b),
    ("%", 2): lambda a, b: np.fmod(_as_integer(a), _as_integer(b)) + 0.0,
}
#: By their spelling. ROOT guards its built-in functions, but not their twins in TMath.
_FUNCTIONS: dict[tuple[str, int], Function] = {
    ("ROOT's sqrt", 1): lambda x: np.sqrt(np.abs(x)),
    ("ROOT's sign", 1): lambda x: np.where(x < 0, -1.0, 1.0),
    ("ROOT's round", 1): lambda x: np.trunc(x + np.copysign(0.5, x)),
    ("ROOT's exp", 1): lambda x: np.where(x < -LARGEST_EXPONENT, 0.0, np.exp(x.clip(max=LARGEST_EXPONENT))),
    ("ROOT's log", 1): _zero_where(lambda x: ~(x > 0), np.log),
    ("ROOT's log10", 1): _zero_where(lambda x: ~(x > 0), np.log10),
    ("ROOT's acos", 1): _zero_where(lambda x: np.abs(x) > 1, np.acos),
    ("ROOT's asin", 1): _zero_where(lambda x: np.abs(x) > 1, np.asin),
    ("ROOT's atanh", 1): _zero_where(lambda x: np.abs(x) > 1, np.atanh),
    ("ROOT's acosh", 1): _zero_where(lambda x: x < 1, np.acosh),
    ("ROOT's min", 2): lambda a, b: np.where(b < a, b, a),
    ("ROOT's max", 2): lambda a, b: np.where(a < b, b, a),
    ("ROOT's TMath::Min", 2): lambda a, b: np.where(a <= b, a, b),
    ("ROOT's TMath::Max", 2): lambda a, b: np.where(a >= b, a, b),
}
ROOT_ELEMENTWISE = ELEMENTWISE | _OPERATORS | _FUNCTIONS


def root_function(spelling: str, function: str, arguments: int) -> str | None:
    """What ROOT runs for a `spelling` of our `function` with that many `arguments`; None if it has none."""
    if spelling in _OURS_ALONE or (function, arguments) in REDUCTIONS:
        return None
    if spelling == "Alt$":
        return spelling
    return f"ROOT's {spelling}" if (f"ROOT's {spelling}", arguments) in _FUNCTIONS else function
