"""The command line: each command's options, and the exit status that its outcome gives.

An option reaches the command's `prepare` as the keyword of the same name. This file only parses, so that
`--help` does not wait for the slow imports of the work itself.
"""

import argparse
import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import bdgcnn
from bdgcnn.batch import resources
from bdgcnn.batch.resources import Resources
from bdgcnn.errors import InputError, JobError
from bdgcnn.plan import Call

#: An argument's name, and the keywords for argparse's `add_argument`.
Option = tuple[str, dict[str, Any]]


def option(name: str, help: str | None, metavar: str | None = None, **more: Any) -> Option:
    """An argument `name` that takes a value, shown in `--help` as `metavar` with the text `help`.

    `more` is as for argparse's `add_argument`.
    """
    return name, {"help": help, "metavar": metavar, **more}


def flag(name: str, help: str, **more: Any) -> Option:
    """An option `name` that is off unless it is given. `help` and `more` are as for `option`."""
    return name, {"help": help, "action": "store_true", **more}


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected K/N, such as 3/10, not {text!r}")
    return int(match[1]), int(match[2])


SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
REPEATED: dict[str, Any] = {"action": "append", "default": []}

RUN = option("run", "a folder that train wrote", "RUN")
RUNS = option("runs", "folders that train wrote", "RUN", nargs="+")
FILES = option("files", "paths, globs or URLs", "FILE", nargs="+")
LABELLED = option("files", "labelled files (default: the run's own)", "FILE", nargs="*")
CONFIG = option("--config", None, "C.yaml", required=True)
OUTPUT = option("--output", "the folder to write to", "DIR", required=True)
DRAWS = option("--draws", "posterior draws (default: the run's)", "S", type=int)
ALPHA = option("--alpha", "sets miss this share of each channel (default: the run's)", "A", type=float)
PRIORS = option(
    "--priors", "the mix of channels to assume: pdg, a mapping such as '{a: 0.7, b: 0.3}', or a file", "P"
)
WITHOUT = option("--without", "the fit holds these at zero", "CHANNEL", **SEVERAL, default=[])
DEVICE = option("--device", "auto, cpu, cuda or cuda:N", default="auto")
SET = option(
    "--set", "change a config key, such as data.cut; VALUE is YAML", "KEY=VALUE", dest="settings", **REPEATED
)
OVERWRITE = flag("--overwrite", "replace outputs that exist")
SCORING = (DRAWS, ALPHA, PRIORS)
USUAL = (DEVICE, SET, OVERWRITE)

PREDICT = (
    flag("--save-draws", "also write each draw's probabilities"),
    flag("--score-fitted", "also score the events that the network was trained on"),
    flag("--systematics", "also write the probabilities at ±1σ of each declared systematic"),
    option("--shard", "do every N-th file, from the K-th on", "K/N", type=_shard, default=(1, 1)),
)
DEMO = option("--output", "the folder to write to (default: runs/demo)", "DIR", default="runs/demo")
INSPECT = (
    option("file", None, "FILE"),
    option("--tree", "look at this tree only"),
    flag("--all", "list every branch, however many there are", dest="everything"),
    option("--starter-config", "write a draft config here", "C.yaml"),
)
FRACTIONS = (
    option("files", "the data, or the ntuples that predict wrote of them", "FILE", nargs="*"),
    OUTPUT,
    option("--simulation", "labelled files or their ntuples (default: the run's files)", "FILE", **SEVERAL),
    option("--constrain", "also bin in these, to measure nuisances", "OBSERVER", **SEVERAL, default=[]),
    option("--by", "fit the yields in bins of this", "OBSERVER"),
    option("--edges", "of those bins", "X", type=float, **SEVERAL, default=[]),
    option("--expected", "read no data, and give the errors to expect from N events", "N", type=float),
    option("--priors", "their mix of channels (default: the simulation's)", "P"),
)
STRESS = (
    option("--also", "further runs to put through the same", "RUN", **SEVERAL, default=[]),
    option("--config", "take `stress` and `systematics` from this config, not the run's", "C.yaml"),
    option("--only", "do one half of the study", choices=["shifts", "refits"]),
)
SELECT = (
    option("--count", "how many events to choose", "N", type=int, required=True),
    option("--output", "the file to write, with a figure beside it", "F.root", required=True),
)
COMPARE = (
    option("--files", "labelled files (default: the first run's)", "FILE", **SEVERAL),
    flag("--average", "also write their best mixture, DIR/average"),
)
PARTS = (
    option("--parts", "train on N disjoint parts (default: 4)", "N", type=int, default=4),
    option("--events", "at most N training events in each", "N", type=int),
)
EVENTS = option("--events", "use at most N (default: 4000)", "N", type=int, default=4000)
EXPORT = (
    option("files", "events to check it on (default: the run's)", "FILE", nargs="*"),
    option("--output", "the file to write", "M.onnx", required=True),
    flag("--cmssw", "float inputs and outputs with a batch axis, as CMSSW's wrapper needs"),
)

#: For each command: its line in `--help`, and its arguments.
COMMANDS: dict[str, tuple[str, list[Option]]] = {
    "train": ("train, calibrate and report; an unfinished run goes on", [CONFIG, SET, OVERWRITE]),
    "predict": ("write an ntuple for each file", [RUN, FILES, OUTPUT, *SCORING, *PREDICT, *USUAL]),
    "evaluate": ("write the report for labelled files", [RUN, LABELLED, OUTPUT, *SCORING, *USUAL]),
    "explain": ("show how much each input and point matters", [RUN, LABELLED, OUTPUT, EVENTS, DRAWS, *USUAL]),
    "demo": ("train and predict on the bundled sample", [DEMO, SET, OVERWRITE]),
    "inspect": ("list a file's trees and branches, and draft a config", [*INSPECT, OVERWRITE]),
    "fractions": ("fit the channels' fractions and the nuisances", [RUN, *FRACTIONS, WITHOUT, DRAWS, *USUAL]),
    "stress": ("try shifts and refits", [RUN, LABELLED, OUTPUT, *STRESS, WITHOUT, *SCORING, *USUAL]),
    "recalibrate": ("calibrate a run on new labelled files, into a new run", [RUN, LABELLED, OUTPUT, *USUAL]),
    "select": ("rank the events whose labels would teach most", [RUN, FILES, *SELECT, DRAWS, *USUAL]),
    "compare": ("put runs side by side on the same events", [RUNS, OUTPUT, *COMPARE, DRAWS, ALPHA, *USUAL]),
    "join": ("make one run of members or folds that were trained as separate jobs", [RUNS, OUTPUT, *USUAL]),
    "error-bars": ("test the posterior's width by retraining", [CONFIG, OUTPUT, *PARTS, SET, OVERWRITE]),
    "prior-check": ("show what networks drawn from the prior predict", [CONFIG, OUTPUT, SET, OVERWRITE]),
    "export": ("write one ONNX file, checked against predict", [RUN, *EXPORT, DRAWS, ALPHA, SET, OVERWRITE]),
}

POSITIVE: dict[str, Any] = {"metavar": "N", "type": resources.positive_count}
TIME: dict[str, Any] = {"metavar": "4h", "dest": "seconds", "type": resources.seconds}
SUBMIT = (
    option("words", "a bdgcnn command, such as: train --config C.yaml", "COMMAND", nargs="+"),
    flag("--dry-run", "check the command and write the script, but do not submit"),
    flag("--list-missing", "only list the outputs that are not finished"),
    option("--job-folder", "holds scripts and logs (%(default)s)", "DIR", default="bdgcnn-jobs"),
    option("--shards", "spread predict's files over N jobs", **POSITIVE),
    flag("--members", "train each member as a job, then join them"),
    flag("--folds", "train each fold as a job, then join them"),
    option("--at-once", "run at most N of those jobs at a time", **POSITIVE),
    option("--gpus", "on each node", "N", type=resources.count, default=0),
    option("--processes", "of train, on each node (default: one for each GPU, or 1)", **POSITIVE),
    option("--cpus", "for each process (default: 1)", **POSITIVE, default=1),
    option("--time", "the limit for each start of a job (HTCondor: a day)", **TIME),
    option("--margin", "save and requeue this long before the limit", "5m", type=resources.seconds),
    option("--requeues", "at most (%(default)s)", "N", type=resources.count, default=Resources.requeues),
    option("--setup", "a bash command to run first, such as 'module load cuda'", "LINE", **REPEATED),
    option("--python", "the job's Python (default: this one)", "PATH", default=sys.executable),
)
MEMORY: dict[str, Any] = {"metavar": "8G", "dest": "megabytes", "type": resources.megabytes}
DIRECTIVE: dict[str, Any] = {"metavar": "KEY=VALUE", "dest": "directives", **REPEATED}
SCHEDULERS = {
    "slurm": [
        option("--memory", "a node (default: the cluster's)", **MEMORY),
        option("--directive", "a long option of sbatch, such as account=tau", **DIRECTIVE),
        option("--nodes", "for train", **POSITIVE, default=1),
        option("--partition", None, "NAME"),
    ],
    "condor": [
        option("--memory", "a node (default: 4G a process)", **MEMORY),
        option("--directive", "a submit command, such as accounting_group=tau", **DIRECTIVE),
        option("--requirements", "a ClassAd expression", "EXPRESSION"),
    ],
}
TASK = [
    option("more", "more arguments, too many or too secret for `ps`", "ARGUMENTS.json"),
    option("words", None, "COMMAND", nargs="+"),
]


def _add(commands: Any, name: str, options: Sequence[Option], **texts: str) -> argparse.ArgumentParser:
    """Add the subcommand `name` to argparse's group `commands`. `texts` are for its `--help`."""
    parser = commands.add_parser(name, allow_abbrev=False, **texts)
    for flag_or_name, keywords in options:
        parser.add_argument(flag_or_name, **keywords)
    return parser


def make_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line."""
    parser = argparse.ArgumentParser(prog="bdgcnn", description=bdgcnn.__doc__)
    parser.add_argument("--version", action="version", version=f"bdgcnn {bdgcnn.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for name, (summary, options) in COMMANDS.items():
        _add(commands, name, options, help=summary, description=summary)
    summary = "run a command as a batch job, or send what is still missing of it"
    submit = _add(commands, "submit", [], help=summary, description=summary)
    submit.set_defaults(parse=_parse_for_a_job)
    schedulers = submit.add_subparsers(dest="scheduler", required=True)
    usage = "%(prog)s [options] -- COMMAND..."
    for name, options in SCHEDULERS.items():
        _add(schedulers, name, [*SUBMIT, *options], description=summary, usage=usage)
    task = _add(commands, "task", TASK, description="run a command of a job that submit wrote")
    task.set_defaults(parse=_parse_for_a_job)
    return parser


def parse(words: Sequence[str] | None) -> Call:
    """The call that the `words` after `bdgcnn` mean. With None, this program's own words are read."""
    options = vars(make_parser().parse_args(words))
    if options.get("files") == []:
        options["files"] = None
    return Call(options.pop("command"), options)


def _parse_for_a_job(words: Sequence[str]) -> Call:
    if words[0] in ("submit", "task"):
        raise InputError(f"A job cannot run {words[0]}. After --, give a command such as train or predict.")
    return parse(words)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv`, the words after `bdgcnn`, names, and return the exit status.

    The status is 0 when it is done, 2 when the input is wrong, and anything else after a failure or an
    interruption.
    """
    call = parse(argv)
    # Spinning OpenMP threads make torch tens of times slower whenever another job shares a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # NumPy's threads spin too, and its matrices here are too small to gain from them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting torch's objects on the way out would take a tenth of a short command.
    # Triton, though, complains if its own are left.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    from bdgcnn.progress import log_to_console

    log_to_console()
    before = {number: signal.signal(number, _unwind) for number in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        call.prepare().run()
    except (InputError, JobError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        # Torch's OutOfMemoryError is recognised by its name, since torch is not imported here.
        if not type(error).__name__.endswith("MemoryError"):
            raise
        message = "Out of memory. Lower points.max or training.batch_size, or ask for more."
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 0


def _unwind(number: int, frame: FrameType | None) -> None:
    # An exception, unlike the default action, removes half-written files on its way out.
    raise SystemExit(128 + number)
