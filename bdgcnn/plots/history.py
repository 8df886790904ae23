"""Training curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bdgcnn.plots.style import BLUE, GREY, ORANGE, panels


def training_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    figure, (nll, penalty, accuracy) = panels(3, 3, (4.6, 3.6))
    key, name = ("kl", "KL(posterior ‖ prior)") if "kl" in history[0] else ("prior_penalty", "Prior penalty")
    epochs = [record["epoch"] for record in history]
    for axes, column, shade, label in (
        (nll, "nll", BLUE, "training"),
        (nll, "validation_nll", ORANGE, "validation, tempered"),
        (penalty, key, BLUE, None),
        (accuracy, "validation_accuracy", ORANGE, None),
    ):
        axes.plot(
            epochs, [record[column] for record in history], ".-", color=shade, label=label, ms=4, lw=1.4
        )
    kept = next(record["epoch"] for record in history if record["kept"])
    for axes, label in (
        (nll, "NLL of one draw"),
        (penalty, f"{name} (nats)"),
        (accuracy, "Validation accuracy"),
    ):
        axes.axvline(kept, color=GREY, ls=":", lw=1.2, label="epoch kept")
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    nll.legend()
    return figure
