"""How an expression responds when one name changes sign, so that a mirror image needs no second reading."""

from collections.abc import Mapping

from bdgcnn.expressions.parse import Call, Name, parse

EVEN = 1
ODD = -1
NEITHER = 0

# f(−a, −b) = −f(a, b)
_ODD_FUNCTIONS = {
    *("+", "-", "sign", "cbrt", "sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh"),
    *("round", "sum", "delta_phi"),
}
# Blind to the sign of each argument.
_EVEN_FUNCTIONS = {"abs", "cos", "cosh", "hypot", "isfinite", "isnan"}


def parity(text: str, flipped: str, definitions: Mapping[str, str]) -> int:
    """What the expression `text` does when the branch or definition `flipped` changes sign.

    `definitions` are the named expressions that it may use, in their written order.

    Returns:
        EVEN (1) if it stays, ODD (−1) if it changes sign too, and NEITHER (0) if neither can be shown.
    """
    known = {flipped: ODD}
    for name, definition in definitions.items():
        known[name] = ODD if name == flipped else _parity(definition, known)
    return _parity(text, known)


def ignores_sign(text: str, name: str) -> bool:
    """Whether the expression `text` has the same distribution when `name` changes sign, as a smearing has."""
    return any(_parity(text, {name: ODD}, of_normal) == EVEN for of_normal in (EVEN, ODD))


def _parity(text: str, known: Mapping[str, int], of_normal: int = EVEN) -> int:
    """Minus a normal random number is as likely as the number itself, so it may be taken as `of_normal`."""
    # Each item is a parity and, for a constant, its value.
    stack: list[tuple[int, float | None]] = []
    for step in parse(text).steps:
        if isinstance(step, Call):
            signs, constants = zip(*stack[-step.arguments :], strict=True)
            # The parser gives -3 as the negation of 3, and clip(x, -3, 3) must see a constant there.
            negated = -constants[0] if step == ("-", 1) and constants[0] is not None else None
            sign = _of_call(step.function, signs, constants)
            stack[-step.arguments :] = [(sign * of_normal if step.function == "normal" else sign, negated)]
        elif isinstance(step, Name):
            stack.append((known.get(step.name, EVEN), None))
        else:
            stack.append((EVEN, step))
    return stack[0][0]


def _of_call(function: str, signs: tuple[int, ...], constants: tuple[float | None, ...]) -> int:
    """A function's parity, from its arguments' parities `signs` and, where they are fixed, their values."""
    if NEITHER in signs:
        return NEITHER
    if ODD not in signs or function in _EVEN_FUNCTIONS:
        return EVEN
    if function in ("*", "/"):
        return signs[0] * signs[1]
    if function in _ODD_FUNCTIONS and EVEN not in signs:
        return ODD
    if function in ("mean", "circular_mean", "atan2") and signs in ((ODD,), (ODD, EVEN)):
        return ODD
    if function == "where" and signs == (EVEN, ODD, ODD):
        return ODD
    if function == "clip" and constants[2] is not None and constants[1] == -constants[2]:
        return ODD
    if function == "pow" and constants[1] is not None and constants[1].is_integer():
        return ODD if constants[1] % 2 else EVEN
    return NEITHER
