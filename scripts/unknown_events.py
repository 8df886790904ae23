"""How well does each out-of-distribution score find a channel that the training never saw?"""

import argparse
from pathlib import Path

import numpy as np

import bdgcnn
from bdgcnn.config import Config
from bdgcnn.data.splits import TEST
from bdgcnn.io.finding import given_sources
from bdgcnn.model import Run
from bdgcnn.progress import log_to_console
from bdgcnn.stats.roc import roc
from bdgcnn.stats.unusual import MEASURES, measures


def study(run: Run, file: str, known: Config, missing: str) -> str:
    """A row of the table. `known` has all the channels."""
    scorer, parts = run.scorer(), []
    assert run.model.reference and run.model.usual
    stream = run.stream(given_sources(file), known, labelled=True, first_split=TEST)
    for scored in scorer.score_all(stream, "scoring", stream.new_findings()):
        given = (
            scored.predictions,
            run.model.reference.distances(scored.embeddings, scored.batch.rows["fold"]),
        )
        scaled = [run.model.usual.scores(measure, *given) for measure in MEASURES]
        rows = scored.batch.rows
        parts.append([rows["channel"], rows["weight"], scored.ood_pvalues, *scaled, *measures(*given)])
    channels, weights, pvalues, *scores = np.concatenate(parts, axis=1)
    is_new = channels == list(known.channels).index(missing)
    areas = [roc(score, is_new, weights, ()).auc.value for score in scores]
    shown = [f"{scaled:.3f} ({raw:.3f})" for scaled, raw in zip(areas, areas[len(MEASURES) :], strict=False)]
    flagged = [f"{np.average(pvalues[side] < 0.05, weights=weights[side]):.3f}" for side in (is_new, ~is_new)]
    return "| " + " | ".join([missing, *shown, *flagged]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("channels", metavar="CHANNEL", nargs="+", help="each is left out of one training")
    parser.add_argument("--score", required=True, metavar="FILE", help="other labelled events")
    parser.add_argument("--config", default="configs/demo.yaml")
    parser.add_argument("--set", dest="settings", metavar="KEY=VALUE", action="append", default=[])
    parser.add_argument("--output", type=Path, default=Path("runs/unknown"))
    arguments = parser.parse_args()
    log_to_console()
    rows = []
    try:
        config = bdgcnn.load_config(arguments.config, arguments.settings)
        if not set(arguments.channels) <= set(config.channels):
            parser.error(f"the channels are {', '.join(config.channels)}")
        for missing in arguments.channels:
            channels = {name: labels for name, labels in config.channels.items() if name != missing}
            without = config.replace(
                output=arguments.output / f"without_{missing}", channels=channels, report={}
            )
            rows.append(study(bdgcnn.train(without), arguments.score, config, missing))
    except bdgcnn.InputError as error:
        parser.exit(2, f"error: {error}\n")
    print("AUROC of each score as it is written (and before it is scaled by predicted channel)\n")
    print(f"| left out | {' | '.join(MEASURES)} | its share with p < 0.05 | the known channels' |")
    print("| --- " * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
