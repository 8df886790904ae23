"""Cuts, weights and labels that `TTree::Draw` could read too, and to which it may give another meaning."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions import RootScope, Scope, parse, truth


class Pasted:
    """Works out expressions in a `scope`, with the `arithmetic` that `data.arithmetic` chooses.

    If it chooses none, an event for which the choice would matter stops the job. `entries` has the entry's
    number for each row.
    """

    def __init__(
        self, scope: Scope, arithmetic: Literal["root", "numpy"] | None, entries: np.ndarray
    ) -> None:
        self._scope, self._arithmetic, self._entries = scope, arithmetic, entries

    def cut(self, text: str) -> np.ndarray:
        """[rows]: the expression `text` of `data.cut`. An event that it makes NaN is not selected either."""
        ours, of_root = self._both(text, lambda scope: scope.per_row(text, "data.cut"))
        if self._arithmetic == "root" and of_root is not ours:
            return truth(of_root).astype(float)
        self._refuse(truth(ours) != truth(of_root), "data.cut", text, ours, of_root)
        return ours

    def point_cut(self, text: str) -> np.ndarray:
        """[points]: the expression `text` of `points.cut`. Here a NaN matters: it costs the whole event."""
        ours, of_root = self._both(text, lambda scope: scope.per_point(text))
        if self._arithmetic == "root" and of_root is not ours:
            return truth(of_root).astype(float)
        differs = (truth(ours) != truth(of_root)) | (np.isnan(ours) & ~np.isnan(of_root))
        self._refuse(differs, "points.cut", text, ours, of_root)
        return ours

    def number(self, text: str, key: str, matters: np.ndarray) -> np.ndarray:
        """[rows]: the expression `text` of the config's `key`. The rows that `matters` marks are compared."""
        ours, of_root = self._both(text, lambda scope: scope.per_row(text, key))
        if self._arithmetic == "root":
            return of_root
        if of_root is not ours:
            differs = ~np.isclose(ours, of_root, rtol=1e-12, atol=0, equal_nan=True)
            self._refuse(differs & matters, key, text, ours, of_root)
        return ours

    def _both(self, text: str, evaluate: Callable[[Scope], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Our values and ROOT's, which are one array if ROOT's play no part."""
        ours, steps = evaluate(self._scope), parse(text).root_steps
        if self._arithmetic == "numpy" or not steps or len(steps) == 1:
            return ours, ours
        return ours, evaluate(RootScope(self._scope))

    def _refuse(
        self, differs: np.ndarray, key: str, text: str, ours: np.ndarray, of_root: np.ndarray
    ) -> None:
        if not differs.any():
            return
        per_point = key == "points.cut"
        # A NaN that is stored is no question of arithmetic: its event gets status 4.
        differs = differs & ~self._scope.reads_nan(text, per_point)
        if differs.any():
            at = differs.argmax()
            entries = np.repeat(self._entries, self._scope.sizes) if per_point else self._entries
            answer = "no value" if np.isnan(of_root[at]) else f"{of_root[at]:g}"
            raise InputError(
                f"{key}: in entry {entries[at]}, {text!r} gives {ours[at]:g} with NumPy's arithmetic, and "
                f"{answer} in ROOT's TTree::Draw. The two differ in x/0, in %, in log, sqrt and sign at or "
                "below 0, and where an element such as x[0] is missing. Say which you mean, with "
                "data.arithmetic: root or numpy."
            )
