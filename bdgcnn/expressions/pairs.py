"""Expressions over the two ends of an edge, such as `charge.i * charge.j`.

They are worked out beside the network, in torch or in ONNX, so they have only the functions that both do.
"""

import math
from collections.abc import Callable
from typing import Any

from bdgcnn.errors import InputError
from bdgcnn.expressions.parse import Call, Name, parse

ENDS = (".i", ".j")
#: What a back end must provide, by name and number of arguments.
BASIC = (
    *((name, 2) for name in ("+", "-", "*", "/", "pow", "min", "max", "<", "<=", ">", ">=", "==")),
    *((name, 1) for name in ("-", "abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "asinh", "floor")),
)
#: The others, as expressions of their arguments a and b.
DERIVED = {
    ("!=", 2): "1 - (a == b)",
    ("hypot", 2): "sqrt(a * a + b * b)",
    ("delta_phi", 2): f"a - b - {2 * math.pi} * floor((a - b) / {2 * math.pi} + 0.5)",
}


def ends_of(text: str) -> list[str]:
    """The names that the expression `text` reads at an edge's ends. Raises InputError if it is unfit."""
    expression = parse(text)
    for step in expression.steps:
        if isinstance(step, Call) and step not in (*BASIC, *DERIVED):
            known = ", ".join(sorted({name for name, _ in (*BASIC, *DERIVED) if name.isidentifier()}))
            raise InputError(
                f"A pair's feature cannot use {step.function}, as {text!r} does. It can use {known}."
            )
        if isinstance(step, Name) and (step.position is not None or not step.name.endswith(ENDS)):
            raise InputError(f"In {text!r}, say at which end of the edge: {step.name}.i or {step.name}.j.")
    if not expression.names:
        raise InputError(
            f"The pair's feature {text!r} is a constant. Use a name's two ends, as in q.i * q.j."
        )
    return list(dict.fromkeys(name[:-2] for name, _ in expression.names))


def run_on_edges(
    text: str, look_up: Callable[[str], Any], constant: Callable[[float], Any], apply: Callable[..., Any]
) -> Any:
    """The value of the expression `text` in some back end.

    Args:
        look_up, constant: give its value for a name, and for a number.
        apply: takes a `BASIC` function and then its arguments.
    """
    stack: list[Any] = []
    for step in parse(text).steps:
        if isinstance(step, Name):
            stack.append(look_up(step.name))
        elif not isinstance(step, Call):
            stack.append(constant(step))
        elif step in DERIVED:
            arguments = dict(zip("ab", stack[-2:], strict=True))
            stack[-2:] = [run_on_edges(DERIVED[step], arguments.__getitem__, constant, apply)]
        else:
            stack[-step.arguments :] = [apply(step, *stack[-step.arguments :])]
    return stack[0]
