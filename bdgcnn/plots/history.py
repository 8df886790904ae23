"""Training curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bdgcnn.plots.style import BLUE, ORANGE, panels


def training_curves(histories: Sequence[Sequence[Mapping[str, Any]]]) -> Figure:
    """One line for each member."""
    figure, (nll, penalty, accuracy) = panels(3, 3, (4.6, 3.6))
    keys = ["kl" if "kl" in history[0] else "prior_penalty" for history in histories]
    for history, key in zip(histories, keys, strict=True):
        epochs, kept = [record["epoch"] for record in history], [record["kept"] for record in history]
        for axes, column, shade in (
            (nll, "nll", BLUE),
            (nll, "validation_nll", ORANGE),
            (penalty, key, BLUE),
            (accuracy, "validation_accuracy", ORANGE),
        ):
            axes.plot(
                epochs, [record[column] for record in history], "-o", color=shade, lw=1.2, markevery=kept
            )
    name = "KL(posterior ‖ prior)" if set(keys) == {"kl"} else "Prior's penalty"
    for axes, label in ((nll, "NLL"), (penalty, f"{name} (nats)"), (accuracy, "Validation accuracy")):
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    nll.legend(nll.lines[:2], ["training", "validation"])
    return figure
