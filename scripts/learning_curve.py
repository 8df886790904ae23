"""Do the events that `select` chooses teach more than random ones? A learning curve for each.

The config's training split is the pool. Both strategies start from the same random events, and every
training has the same validation events. Results are with equal priors, since `select` changes the mix.
"""

import argparse
from pathlib import Path

import awkward as ak
import numpy as np
import uproot

import bdgcnn
from bdgcnn.config import Config
from bdgcnn.data.streams import EventStream
from bdgcnn.io.finding import find_sources
from bdgcnn.io.opening import open_tree
from bdgcnn.training.dataset import Dataset


class Pool:
    """The config's files as one table, of which any entries can be written to a file."""

    def __init__(self, config: Config) -> None:
        sources, tables = find_sources(config.data.files), []
        for source in sources:
            with open_tree(source, config.data.tree) as tree:
                self.name = tree.name
                tables.append(ak.Array({name: tree.read(name, 0, tree.entries) for name in tree.leaves}))
        self.table, dataset = ak.concatenate(tables), Dataset.for_training(EventStream.of_config(config))
        rows = dataset.sample.rows
        entries = np.cumsum([0, *map(len, tables)])[rows["source"]] + rows["entry"]
        self.train, self.held_out = entries[dataset.train], np.delete(entries, dataset.train)

    def write(self, path: Path, entries: np.ndarray) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        columns = {name: ak.to_packed(self.table[name][entries]) for name in self.table.fields}
        with path.open("x+b") as handle, uproot.recreate(handle) as file:
            file.mktree(self.name, {name: column.type.content for name, column in columns.items()}).extend(
                columns
            )
        return path


def curves(pool: Pool, config: Config, sizes: list[int], score: str, folder: Path) -> np.ndarray:
    """[random or select, sizes, accuracy or NLL]"""

    def train(name: str, entries: np.ndarray) -> tuple[Path, list[float]]:
        file = pool.write(folder / f"{name}.root", np.concatenate([entries, pool.held_out]))
        run = bdgcnn.train(config.replace(output=folder / name, data=config.data.replace(files=file)))
        metrics = bdgcnn.evaluate(
            run, score, output=folder / name / "scored", priors=dict.fromkeys(config.channels, 1)
        )
        print(f"{run.folder}: accuracy {metrics['accuracy']:.4f}, NLL {metrics['nll']:.4f}", flush=True)
        return run.folder, [metrics["accuracy"], metrics["nll"]]

    order = np.random.default_rng(config.seed).permutation(pool.train)
    known, (run, first) = order[: sizes[0]], train("start", order[: sizes[0]])
    by_chance, by_choice = [first], [first]
    for size in sizes[1:]:
        by_chance.append(train(f"random_{size}", order[:size])[1])
        rest = np.setdiff1d(order, known)
        unlabelled = pool.write(folder / f"pool_{size}.root", rest)
        path = bdgcnn.select(run, unlabelled, count=size - len(known), output=folder / f"chosen_{size}.root")
        with path.open("rb") as handle, uproot.open(handle) as file:
            known = np.concatenate([known, rest[file["selected"]["bdgcnn_entry"].array(library="np")]])
        run, figures = train(f"select_{size}", known)
        by_choice.append(figures)
    return np.array([by_chance, by_choice])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--score", required=True, metavar="FILE", help="other labelled events")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[1000, 2000, 3000, 5000], help="training events"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--config", default="configs/demo.yaml", help="with one tau in each entry")
    parser.add_argument("--set", dest="settings", metavar="KEY=VALUE", action="append", default=[])
    parser.add_argument("--output", type=Path, default=Path("runs/learning_curve"))
    arguments = parser.parse_args()
    try:
        config = bdgcnn.load_config(arguments.config, arguments.settings).replace(
            output=arguments.output / "pool"
        )
        pool, sizes = Pool(config), sorted(set(arguments.sizes))
        if config.data.objects or sizes[-1] > len(pool.train) or len(arguments.seeds) < 2:
            parser.error(
                f"it needs one tau in each entry, two or more seeds, and sizes up to {len(pool.train)}"
            )
        results = np.array(
            [
                curves(
                    pool, config.replace(seed=seed), sizes, arguments.score, arguments.output / f"seed_{seed}"
                )
                for seed in arguments.seeds
            ]
        )
    except bdgcnn.InputError as error:
        parser.exit(2, f"error: {error}\n")
    print(
        "\n| events | accuracy, random | accuracy, select | NLL, random | NLL, select |\n"
        + "| --- " * 5
        + "|"
    )
    for size, means, spreads in zip(
        sizes,
        results.mean(axis=0).transpose(1, 2, 0),
        results.std(axis=0, ddof=1).transpose(1, 2, 0),
        strict=True,
    ):
        shown = (f"{mean:.3f} ± {spread:.3f}" for mean, spread in zip(means.flat, spreads.flat, strict=True))
        print(f"| {size:,} | {' | '.join(shown)} |")


if __name__ == "__main__":
    main()
