"""Running a parsed expression on arrays."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions.functions import CONDITIONS, ELEMENTWISE, REDUCTIONS, Groups
from bdgcnn.expressions.parse import LARGEST_EXACT_INTEGER, Call, Name, Step, Text, needs, parse
from bdgcnn.expressions.root_arithmetic import ROOT_ELEMENTWISE
from bdgcnn.hashing import text_codes


class Value(NamedTuple):
    """What an expression, or a part of one, comes to.

    Attributes:
        array: `[rows]`, `[points]` with the points of all rows in turn, or one constant.
        per_point: whether it is `[points]`.
        kind: "number" for a plain branch, "flag" for a boolean one, "condition" for the result of a test, and
            "formula" for any other result; or "text", which is held as codes.
        is_missing: in a `RootScope`, where it needs an element that a list lacks.
    """

    array: np.ndarray
    per_point: bool
    kind: str = "number"
    is_missing: np.ndarray | None = None


class Scope:
    """Evaluates expressions on some rows. Arithmetic is in float64, so unsigned integers do not wrap.

    Args:
        sizes: `[rows]`, how many points each row has.
        branch: gives a branch's values for these rows. It is asked once for each name.
    """

    FUNCTIONS = ELEMENTWISE

    def __init__(self, sizes: np.ndarray, branch: Callable[[Name], Value]) -> None:
        self.sizes = sizes
        self._branch = branch
        self._known: dict[Name, Value] = {}

    def define(self, definitions: Mapping[str, str], for_texts: Iterable[str]) -> None:
        """Work out those of the named `definitions` that the expressions `for_texts` depend on."""
        needed, _ = needs(for_texts, definitions)
        for name in needed:
            self._known[Name(name)] = self.evaluate(definitions[name])

    def per_point(self, text: str) -> np.ndarray:
        """The expression `text` as `[points]`. A row's value is repeated for each of its points."""
        return self._spread(self.evaluate(text))

    def per_row(self, text: str, key: str) -> np.ndarray:
        """The expression `text` as `[rows]`. If it varies by point, the error names the config's `key`."""
        value = self.evaluate(text)
        if value.per_point:
            raise InputError(
                f"{key}: {text!r} has a value for each point, but one for each event is needed. Reduce it "
                "(sum, mean, max; count(x > 5) > 0 for any), pick an element (name[0]), or name per-tau "
                "branches in data.objects."
            )
        return np.broadcast_to(value.array, self.sizes.shape)

    def evaluate(self, text: str) -> Value:
        """The value of the expression `text`, for each row or for each point as its inputs decide."""
        stack: list[Value] = []
        # NaN and infinity are results like any other: they get a status, not a warning.
        with np.errstate(all="ignore"):
            for step in self._program(text):
                if isinstance(step, Call):
                    stack[-step.arguments :] = [self._call(step, stack[-step.arguments :], text)]
                elif isinstance(step, Name):
                    stack.append(self._look_up(step))
                else:
                    stack.append(
                        Value(np.asarray(float(step)), False, "text" if isinstance(step, Text) else "number")
                    )
        if stack[0].kind == "text":
            raise InputError(f"{text!r} is text, and a number is needed. Compare it, as in name == 'rho'.")
        return stack[0]

    def reads_nan(self, text: str, per_point: bool) -> np.ndarray:
        """Where a whole branch or a definition in `text` is NaN: [points] if `per_point`, or else [rows]."""
        found = np.zeros(self.sizes.sum() if per_point else len(self.sizes), bool)
        for name in parse(text).names:
            if name.position is None:
                value = self._look_up(name)
                found |= np.isnan(self._spread(value) if per_point else value.array)
        return found

    def _program(self, text: str) -> tuple[Step, ...]:
        return parse(text).steps

    def _look_up(self, name: Name) -> Value:
        if name not in self._known:
            array, per_point, *_ = self._branch(name)
            if array.dtype.kind == "U":
                self._known[name] = Value(text_codes(array), per_point, "text")
                return self._known[name]
            numbers = array.astype(np.float64)
            if array.dtype.kind in "iu" and (np.abs(numbers) >= LARGEST_EXACT_INTEGER).any():
                raise InputError(
                    f"The branch {name.name!r} holds integers of 2**53 or more, which an expression would "
                    "round. It can serve as an event id or an observer only."
                )
            self._known[name] = Value(numbers, per_point, "flag" if array.dtype == bool else "number")
        return self._known[name]

    def _spread(self, value: Value) -> np.ndarray:
        if value.per_point:
            return value.array
        return np.repeat(np.broadcast_to(value.array, self.sizes.shape), self.sizes)

    def _call(self, call: Call, values: list[Value], text: str) -> Value:
        per_point = any(value.per_point for value in values)
        are_text = [value.kind == "text" for value in values]
        if any(are_text) and not (all(are_text) and call.function in ("==", "!=")):
            raise InputError(
                f"In {text!r}, text can only be compared with text, by == or !=. A branch's name takes no "
                "quotes."
            )
        if call in REDUCTIONS:
            if not per_point:
                raise InputError(
                    f"In {text!r}, {call.function}() reduces over points, but its argument has no value "
                    "for each point."
                )
            if call.function == "count" and values[0].kind == "condition":
                call = Call("sum", 1)
            elif call.function == "count" and values[0].kind != "number":
                raise InputError(
                    f"In {text!r}, count() could mean all points or those that pass. Give it a comparison, "
                    "such as count(flag != 0), or a branch of numbers to count all."
                )
            return Value(REDUCTIONS[call](Groups(self.sizes), *map(self._spread, values)), per_point=False)
        # A constant has no axis, and needs no copy for each point.
        arrays = [self._spread(value) if per_point and value.array.ndim else value.array for value in values]
        result = np.asarray(self.FUNCTIONS[call](*arrays), np.float64)
        return Value(result, per_point, "condition" if call in CONDITIONS else "formula")


class RootScope(Scope):
    """Evaluates expressions that have `root_steps` as `TTree::Draw` does, on the rows of another `scope`.

    Where ROOT gives no value, since a list lacks an element such as `x[5]`, the result is NaN.
    """

    FUNCTIONS = ROOT_ELEMENTWISE

    def __init__(self, scope: Scope) -> None:
        self.sizes = scope.sizes
        self._scope = scope

    def evaluate(self, text: str) -> Value:
        """The value of the expression `text`, and where ROOT has none."""
        value = super().evaluate(text)
        return (
            value
            if value.is_missing is None
            else value._replace(array=np.where(value.is_missing, np.nan, value.array))
        )

    def _program(self, text: str) -> tuple[Step, ...]:
        steps = parse(text).root_steps
        assert steps is not None
        return steps

    def _look_up(self, name: Name) -> Value:
        value = self._scope._look_up(name)
        return value if name.position is None else value._replace(is_missing=np.isnan(value.array))

    def _call(self, call: Call, values: list[Value], text: str) -> Value:
        per_point = any(value.per_point for value in values)
        masks = []
        for value in values:
            mask = np.zeros(value.array.shape, bool) if value.is_missing is None else value.is_missing
            masks.append(self._spread(Value(mask, value.per_point)) if per_point else mask)
        if call.function == "Alt$":
            chosen = super()._call(Call("where", 3), [Value(masks[0], per_point), values[1], values[0]], text)
            return chosen._replace(is_missing=masks[0] & masks[1])
        return super()._call(call, values, text)._replace(is_missing=reduce(np.logical_or, masks))
