"""One look for every figure."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Distinct for readers with colour blindness too.
PALETTE = ("#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6", "#a96b59", "#e76300", "#b9ac70")
BLUE, ORANGE, RED, GREY = PALETTE[:4]

_SETTINGS: dict[Any, Any] = {
    "font.size": 12,
    "axes.titlesize": 13,
    "axes.linewidth": 1.0,
    "legend.frameon": False,
    "legend.fontsize": 11,
    "lines.linewidth": 1.8,
    "lines.markersize": 5,
    "xaxis.labellocation": "right",
    "yaxis.labellocation": "top",
    "xtick.top": True,
    "ytick.right": True,
    "savefig.dpi": 120,
    "pdf.fonttype": 42,
    **{f"{axis}tick.direction": "in" for axis in "xy"},
    **{f"{axis}tick.major.size": 5 for axis in "xy"},
}


@contextmanager
def house_style() -> Iterator[None]:
    """Give figures the package's look, whatever the user's matplotlibrc says: it might ask for LaTeX."""
    with mpl.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        mpl.rcdefaults()
        mpl.rcParams.update(_SETTINGS)
        # At level INFO, fontTools logs every step of putting a font into a PDF.
        fonts = logging.getLogger("fontTools")
        level = fonts.level
        fonts.setLevel(max(fonts.getEffectiveLevel(), logging.WARNING))
        try:
            yield
        finally:
            fonts.setLevel(level)


def as_text(text: str, width: int = 40) -> str:
    """A user's `text`, cut to `width` characters and kept from being read as mathtext."""
    return (text if len(text) <= width else text[: width - 1] + "…").replace("$", r"\$")


def panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """`count` panels in rows of at most `columns`, each about `size` inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows + 0.3), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def channel_axis(axes: Axes, titles: list[str]) -> None:
    """Put the `titles` along the x axis of `axes`, slanted, at 0, 1, 2 and so on."""
    axes.set_xticks(range(len(titles)), map(as_text, titles), rotation=35, ha="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, len(titles) - 0.5)


def share_errors(shares: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """[2, points]: lower and upper bars for `shares` with those `errors`, which stop at 0 and 1."""
    return np.minimum(errors, np.abs([shares, 1 - shares]))


def with_error(value: float, *errors: float) -> str:
    """The text "`value` ± each of `errors`", to two digits of the largest."""
    error = max(errors)
    if math.isnan(value):
        return "n/a"
    digits = min(6, max(0, 1 - math.floor(math.log10(error)))) if error > 0 else 3
    return " ± ".join(f"{number:.{digits}f}" for number in (value, *errors))


def draw_bins(
    axes: Axes, bins: Sequence[Any], estimates: Sequence[tuple[float, float]], marker: str = "o", **style: Any
) -> None:
    """Draw on `axes` one of the `estimates` across each of the `bins`, which have a `low` and a `high`.

    `marker` and `style` are matplotlib's.
    """
    low, high = np.reshape([(part.low, part.high) for part in bins], (-1, 2)).T
    values, errors = np.reshape(estimates, (-1, 2)).T
    reach = (high - low) / 2
    axes.errorbar((low + high) / 2, values, errors, reach, marker=marker, ls="none", elinewidth=1, **style)
