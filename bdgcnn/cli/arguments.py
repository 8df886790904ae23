"""The commands and their options."""

import argparse
import re
from collections.abc import Callable
from typing import Any

import bdgcnn
from bdgcnn.cli import commands
from bdgcnn.cli.submit import add_submit

_OPTIONS: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN", "help": "a folder that train wrote"},
    "runs": {"metavar": "RUN", "nargs": "+", "help": "folders that train wrote"},
    "files": {"metavar": "FILE", "nargs": "+", "help": "paths, globs or URLs"},
    "--config": {"metavar": "C.yaml", "required": True},
    "--output": {"metavar": "DIR", "required": True, "help": "the folder to write to"},
    "--draws": {"metavar": "S", "type": int, "help": "posterior draws (default: the run's)"},
    "--alpha": {
        "metavar": "A",
        "type": float,
        "help": "sets miss this share of each channel (default: the run's)",
    },
    "--priors": {
        "metavar": "P",
        "help": "the mix of channels to assume: pdg, a mapping such as '{a: 0.7, b: 0.3}', or a file",
    },
    "--without": {
        "metavar": "CHANNEL",
        "nargs": "+",
        "action": "extend",
        "default": [],
        "help": "the fit holds these at zero",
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
_WRITING = ("--device", "--set", "--overwrite")
_SCORING = ("--output", "--draws", "--alpha", *_WRITING)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bdgcnn", description=bdgcnn.__doc__)
    parser.add_argument("--version", action="version", version=f"bdgcnn {bdgcnn.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(function: Callable[[argparse.Namespace], None], *options: str) -> Callable[..., argparse.Action]:
        """Returns the command's `add_argument`."""
        name, summary = function.__name__.replace("_", "-"), function.__doc__
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=function)
        for option in options:
            command.add_argument(option, **_OPTIONS[option])
        return command.add_argument

    add(commands.train, "--config", "--set", "--overwrite")

    predict = add(commands.predict, "run", "files", *_SCORING, "--priors")
    predict("--save-draws", action="store_true", help="also write each draw's probabilities")
    predict(
        "--shard", metavar="K/N", type=_shard, default=(1, 1), help="do every N-th file, from the K-th on"
    )

    evaluate = add(commands.evaluate, "run", *_SCORING, "--priors")
    evaluate("files", metavar="FILE", nargs="*", help="labelled files (default: the run's test split)")

    demo = add(commands.demo, "--set", "--overwrite")
    demo("--output", metavar="DIR", default="runs/demo", help="the folder to write to (default: runs/demo)")

    inspect = add(commands.inspect, "--overwrite")
    inspect("file", metavar="FILE")
    inspect("--tree", help="look at this tree only")
    inspect("--all", action="store_true", help="list every branch, however many there are")
    inspect("--starter-config", metavar="C.yaml", help="write a draft config here")

    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    fractions = add(commands.fractions, "run", "files", "--output", "--draws", "--without", *_WRITING)
    fractions(
        "--simulation",
        metavar="FILE",
        **several,
        help="labelled files for the templates (default: the run's)",
    )

    stress = add(commands.stress, "run", *_SCORING, "--priors", "--without")
    stress("files", metavar="FILE", nargs="*", help="labelled files (default: the run's test split)")
    stress("--also", metavar="RUN", **several, default=[], help="further runs to put through the same")
    stress("--config", metavar="C.yaml", help="take the section `stress` from this config, not the run's")
    stress("--only", choices=["shifts", "refits"], help="do one half of the study")

    recalibrate = add(commands.recalibrate, "run", "--output", *_WRITING)
    recalibrate("files", metavar="FILE", nargs="*", help="labelled files (default: the run's own splits)")

    select = add(commands.select, "run", "files", "--draws", *_WRITING)
    select("--count", metavar="N", type=int, required=True, help="how many events to choose")
    select("--output", metavar="F.root", required=True, help="the file to write, with a figure beside it")

    compare = add(commands.compare, "runs", *_SCORING)
    compare("--files", metavar="FILE", **several, help="labelled files (default: the first run's)")
    compare("--average", action="store_true", help="also write their best mixture, DIR/average")

    add(commands.join, "runs", "--output", *_WRITING)
    add(commands.prior_check, "--config", "--output", "--set", "--overwrite")

    export = add(commands.export, "run", "--draws", "--alpha", "--set", "--overwrite")
    export("files", metavar="FILE", nargs="*", help="events to check it on (default: the run's)")
    export("--output", metavar="M.onnx", required=True, help="the file to write")

    add_submit(subparsers)
    return parser


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)):
        raise argparse.ArgumentTypeError(f"expected K/N, such as 3/10, not {text!r}")
    return int(match[1]), int(match[2])
