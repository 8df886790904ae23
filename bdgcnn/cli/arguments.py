"""The commands and their options."""

import argparse
import re
from collections.abc import Callable
from typing import Any

import bdgcnn

_OPTIONS: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN", "help": "a folder that train wrote"},
    "runs": {"metavar": "RUN", "nargs": "+", "help": "folders that train wrote"},
    "--config": {"metavar": "C.yaml", "required": True},
    "--output": {"metavar": "DIR", "required": True, "help": "the folder to write to"},
    "--draws": {"metavar": "S", "type": int, "help": "posterior draws (default: the run's)"},
    "--alpha": {
        "metavar": "A",
        "type": float,
        "help": "sets miss this share of each channel (default: the run's)",
    },
    "--device": {"default": "auto", "help": "auto, cpu, cuda or cuda:N"},
    "--set": {
        "metavar": "KEY=VALUE",
        "dest": "settings",
        "action": "append",
        "default": [],
        "help": "change a config key, such as data.cut; VALUE is YAML",
    },
    "--overwrite": {"action": "store_true", "help": "replace outputs that exist"},
}
_SCORING = ("--output", "--draws", "--alpha", "--device", "--set", "--overwrite")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bdgcnn", description=bdgcnn.__doc__)
    parser.add_argument("--version", action="version", version=f"bdgcnn {bdgcnn.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(function: Callable[[argparse.Namespace], None], *options: str) -> argparse.ArgumentParser:
        name, summary = function.__name__.lstrip("_").replace("_", "-"), function.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=function)
        for option in options:
            command.add_argument(option, **_OPTIONS[option])
        return command

    add(_train, "--config", "--set", "--overwrite")

    predict = add(_predict, "run", *_SCORING)
    predict.add_argument("files", metavar="FILE", nargs="+", help="paths, globs or URLs")
    predict.add_argument(
        "--shard", metavar="K/N", type=_shard, default=(1, 1), help="do every N-th file, from the K-th on"
    )
    predict.add_argument("--save-draws", action="store_true", help="also write each draw's probabilities")

    add(_evaluate, "run", *_SCORING).add_argument(
        "files", metavar="FILE", nargs="*", help="labelled files (default: the run's test split)"
    )
    add(_demo, "--set", "--overwrite").add_argument(
        "--output", metavar="DIR", default="runs/demo", help="the folder to write to (default: runs/demo)"
    )

    compare = add(_compare, "runs", *_SCORING)
    compare.add_argument(
        "--files", metavar="FILE", nargs="+", help="labelled files (default: the first run's)"
    )
    compare.add_argument("--average", action="store_true", help="also write their best mixture, DIR/average")
    add(_join, "runs", "--output", "--device", "--set", "--overwrite")
    add(_prior_check, "--config", "--output", "--set", "--overwrite")

    inspect = add(_inspect, "--overwrite")
    inspect.add_argument("file", metavar="FILE")
    inspect.add_argument("--tree", help="look at this tree only")
    inspect.add_argument("--all", action="store_true", help="list every branch, however many there are")
    inspect.add_argument("--starter-config", metavar="C.yaml", help="write a draft config here")
    return parser


def _shared(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("output", "draws", "alpha", "settings", "overwrite")}


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)):
        raise argparse.ArgumentTypeError(f"expected K/N, such as 3/10, not {text!r}")
    return int(match[1]), int(match[2])


def prediction_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of `predict` that decide an ntuple's content."""
    return {name: getattr(arguments, name) for name in ("draws", "save_draws", "alpha", "settings")}


def _train(arguments: argparse.Namespace) -> None:
    """train, calibrate, and report on the test split"""
    config = bdgcnn.load_config(arguments.config, arguments.settings)
    bdgcnn.train(config, overwrite=arguments.overwrite)


def _predict(arguments: argparse.Namespace) -> None:
    """write a probability ntuple for each file"""
    run = bdgcnn.load(arguments.run, arguments.device)
    place = {name: getattr(arguments, name) for name in ("output", "shard", "overwrite")}
    bdgcnn.predict(run, arguments.files, **place, **prediction_options(arguments))


def _evaluate(arguments: argparse.Namespace) -> None:
    """write the report for labelled files"""
    bdgcnn.evaluate(
        bdgcnn.load(arguments.run, arguments.device), arguments.files or None, **_shared(arguments)
    )


def _compare(arguments: argparse.Namespace) -> None:
    """put runs side by side on the same events"""
    runs = [bdgcnn.load(run, arguments.device) for run in arguments.runs]
    bdgcnn.compare(runs, arguments.files, average=arguments.average, **_shared(arguments))


def _join(arguments: argparse.Namespace) -> None:
    """make one run of members that were trained as separate jobs"""
    runs = [bdgcnn.load(run, arguments.device) for run in arguments.runs]
    bdgcnn.join(runs, arguments.output, settings=arguments.settings, overwrite=arguments.overwrite)


def _prior_check(arguments: argparse.Namespace) -> None:
    """show what networks drawn from the prior predict"""
    from bdgcnn.training.prior_check import prior_check

    prior_check(
        bdgcnn.load_config(arguments.config, arguments.settings), arguments.output, arguments.overwrite
    )


def _demo(arguments: argparse.Namespace) -> None:
    """train and predict on the bundled sample"""
    from bdgcnn.demo import demo

    demo(arguments.output, arguments.settings, arguments.overwrite)


def _inspect(arguments: argparse.Namespace) -> None:
    """list a file's trees and branches, and draft a config"""
    from bdgcnn.inspection import inspect

    print(
        inspect(arguments.file, arguments.tree, arguments.all, arguments.starter_config, arguments.overwrite)
    )
