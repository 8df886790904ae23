"""Everything that an expression can call. Arguments arrive as float64 arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bdgcnn.hashing import hash_columns, uniform

CONSTANTS = {"pi": np.pi, "true": 1.0, "false": 0.0, "True": 1.0, "False": 0.0}
# Functions of one argument that NumPy has under the same name.
_FROM_NUMPY = (
    *("abs", "sign", "sqrt", "cbrt", "exp", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "round"),
)


def truth(x: np.ndarray) -> np.ndarray:
    """Where `x` counts as true: where it is neither zero nor NaN."""
    return np.abs(x) > 0


def _unless_nan(test: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Make `test` give NaN for a NaN. In C++ it gives false, and the NaN vanishes without a trace."""
    # A test has one argument or two, so the first and the last are all of them.
    return lambda *x: np.where(np.isnan(x[0]) | np.isnan(x[-1]), np.nan, test(*x))


def _and(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """0 if either is false; otherwise NaN if either is NaN; otherwise 1."""
    return np.where((a == 0) | (b == 0), 0.0, np.abs(np.sign(a) * np.sign(b)))


def _or(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """1 if either is true; otherwise NaN if either is NaN; otherwise 0."""
    return np.where(truth(a) | truth(b), 1.0, np.abs(a + b))


def _delta_phi(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a − b, wrapped into [−π, π)."""
    difference = a - b
    return difference - 2 * np.pi * np.floor(difference / (2 * np.pi) + 0.5)


def _where(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(condition), np.nan, np.where(condition != 0, a, b))


def _uniform(*keys: np.ndarray, seed: int = 0) -> np.ndarray:
    """A random number in (0, 1) that is a function of the keys alone: the same in every file and job."""
    # Adding zero makes −0.0 and 0.0 one key.
    table = np.stack(np.broadcast_arrays(*keys)) + 0.0
    flat = table.reshape(len(keys), -1)
    values = uniform(hash_columns(flat, flat.shape[1]), seed).reshape(table.shape[1:])
    return np.where(np.isnan(table).any(axis=0), np.nan, values)


def _normal(*keys: np.ndarray) -> np.ndarray:
    """A standard normal number, from two uniform ones: √(−2 ln u₁) cos(2π u₂) (Box and Muller, 1958)."""
    return np.sqrt(-2 * np.log(_uniform(*keys, seed=1))) * np.cos(2 * np.pi * _uniform(*keys, seed=2))


# By name and number of arguments. Operators are here under their symbols.
CONDITIONS: dict[tuple[str, int], Callable[..., np.ndarray]] = {
    ("<", 2): _unless_nan(np.less),
    ("<=", 2): _unless_nan(np.less_equal),
    (">", 2): _unless_nan(np.greater),
    (">=", 2): _unless_nan(np.greater_equal),
    ("==", 2): _unless_nan(np.equal),
    ("!=", 2): _unless_nan(np.not_equal),
    ("not", 1): _unless_nan(np.logical_not),
    ("and", 2): _and,
    ("or", 2): _or,
    ("bit", 2): _unless_nan(lambda x, position: np.floor(x / 2**position) % 2 == 1),
    ("isfinite", 1): np.isfinite,
    ("isnan", 1): np.isnan,
}
ELEMENTWISE: dict[tuple[str, int], Callable[..., np.ndarray]] = {
    **CONDITIONS,
    **{(name, 1): getattr(np, name) for name in _FROM_NUMPY},
    ("-", 1): np.negative,
    ("+", 2): np.add,
    ("-", 2): np.subtract,
    ("*", 2): np.multiply,
    ("/", 2): np.divide,
    ("%", 2): np.mod,
    ("mod", 2): np.mod,
    ("pow", 2): np.power,
    ("atan2", 2): np.arctan2,
    ("hypot", 2): np.hypot,
    ("min", 2): np.minimum,
    ("max", 2): np.maximum,
    ("delta_phi", 2): _delta_phi,
    ("where", 3): _where,
    ("if_missing", 2): lambda x, other: _where(np.isnan(x), other, x),
    ("clip", 3): np.clip,
    **{("uniform", keys): _uniform for keys in range(1, 7)},
    **{("normal", keys): _normal for keys in range(1, 7)},
}


@dataclass(frozen=True)
class Groups:
    """Reduces `[points]` to `[rows]`, where row i owns the next `sizes[i]` points."""

    sizes: np.ndarray

    def reduce(self, operation: np.ufunc, x: np.ndarray, if_empty: float) -> np.ndarray:
        """`operation`, such as np.add, over each row's part of `x`. A row with no points gets `if_empty`."""
        starts = np.cumsum(self.sizes) - self.sizes
        filled = self.sizes > 0
        out = np.full(len(self.sizes), if_empty)
        out[filled] = operation.reduceat(x, starts[filled], dtype=np.float64)
        return out

    def sum(self, x: np.ndarray) -> np.ndarray:
        """The sum of `x` over each row's points; 0 if it has none."""
        return self.reduce(np.add, x, 0.0)

    def mean(self, x: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """Σ w x / Σ w over each row's points, for the values `x`. The `weight` w is 1 if not given."""
        return self.sum(x) / self.sizes if weight is None else self.sum(x * weight) / self.sum(weight)

    def circular_mean(self, angle: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """Each row's mean `angle` φ: atan2(⟨sin φ⟩, ⟨cos φ⟩), where ⟨·⟩ is the `mean` with `weight`."""
        return np.arctan2(self.mean(np.sin(angle), weight), self.mean(np.cos(angle), weight))


REDUCTIONS: dict[tuple[str, int], Callable[..., np.ndarray]] = {
    ("sum", 1): Groups.sum,
    ("mean", 1): Groups.mean,
    ("mean", 2): Groups.mean,
    ("circular_mean", 1): Groups.circular_mean,
    ("circular_mean", 2): Groups.circular_mean,
    ("min", 1): lambda groups, x: groups.reduce(np.minimum, x, np.nan),
    ("max", 1): lambda groups, x: groups.reduce(np.maximum, x, np.nan),
    ("count", 1): lambda groups, x: groups.sizes.astype(np.float64),
}

# NumPy's and C's names for the same functions.
ALIASES = {
    "fabs": "abs",
    "minimum": "min",
    "maximum": "max",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
}
