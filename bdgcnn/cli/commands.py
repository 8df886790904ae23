"""What each command does with its arguments. A function's docstring is its line in `--help`."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

import bdgcnn

if TYPE_CHECKING:
    from bdgcnn.run import Run


def _options(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("output", "settings", "overwrite", *names)}


def _run(arguments: Namespace) -> "Run":
    return bdgcnn.load(arguments.run, arguments.device)


def _runs(folders: list[str], arguments: Namespace) -> "list[Run]":
    return [bdgcnn.load(folder, arguments.device) for folder in folders]


def prediction_options(arguments: Namespace) -> dict[str, Any]:
    """The options of `predict` that decide an ntuple's content."""
    return {name: getattr(arguments, name) for name in ("draws", "save_draws", "alpha", "priors", "settings")}


def train(arguments: Namespace) -> None:
    """train, calibrate, and report on the test split; an unfinished run goes on"""
    bdgcnn.train(bdgcnn.load_config(arguments.config, arguments.settings), overwrite=arguments.overwrite)


def predict(arguments: Namespace) -> None:
    """write a probability ntuple for each file"""
    bdgcnn.predict(
        _run(arguments), arguments.files, **_options(arguments, "shard") | prediction_options(arguments)
    )


def evaluate(arguments: Namespace) -> None:
    """write the report for labelled files"""
    bdgcnn.evaluate(
        _run(arguments), arguments.files or None, **_options(arguments, "draws", "alpha", "priors")
    )


def fractions(arguments: Namespace) -> None:
    """fit the channels' fractions to unlabelled files"""
    bdgcnn.fractions(
        _run(arguments), arguments.files, **_options(arguments, "draws", "simulation", "without")
    )


def stress(arguments: Namespace) -> None:
    """show the quality under shifted inputs and changed assumptions"""
    options = _options(arguments, "draws", "alpha", "priors", "config", "only", "without")
    bdgcnn.stress(_run(arguments), arguments.files or None, also=_runs(arguments.also, arguments), **options)


def recalibrate(arguments: Namespace) -> None:
    """calibrate a run on new labelled files, into a new run"""
    bdgcnn.recalibrate(_run(arguments), arguments.files or None, **_options(arguments))


def select(arguments: Namespace) -> None:
    """rank the events whose labels would teach the model most"""
    bdgcnn.select(_run(arguments), arguments.files, **_options(arguments, "draws", "count"))


def export(arguments: Namespace) -> None:
    """write one ONNX file, checked against predict"""
    bdgcnn.export(arguments.run, arguments.files or None, **_options(arguments, "draws", "alpha"))


def compare(arguments: Namespace) -> None:
    """put runs side by side on the same events"""
    options = _options(arguments, "draws", "alpha", "average")
    bdgcnn.compare(_runs(arguments.runs, arguments), arguments.files, **options)


def join(arguments: Namespace) -> None:
    """make one run of members that were trained as separate jobs"""
    bdgcnn.join(_runs(arguments.runs, arguments), **_options(arguments))


def prior_check(arguments: Namespace) -> None:
    """show what networks drawn from the prior predict"""
    from bdgcnn.training.prior_check import prior_check

    prior_check(
        bdgcnn.load_config(arguments.config, arguments.settings), arguments.output, arguments.overwrite
    )


def demo(arguments: Namespace) -> None:
    """train and predict on the bundled sample"""
    from bdgcnn.demo import demo

    demo(**_options(arguments))


def inspect(arguments: Namespace) -> None:
    """list a file's trees and branches, and draft a config"""
    from bdgcnn.inspection import inspect

    print(
        inspect(arguments.file, arguments.tree, arguments.all, arguments.starter_config, arguments.overwrite)
    )
