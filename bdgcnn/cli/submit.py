"""The options of `submit`, and of `task`, which its scripts call."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bdgcnn
from bdgcnn.cluster import units
from bdgcnn.cluster.resources import Resources
from bdgcnn.cluster.work import Work, plain_work, without
from bdgcnn.errors import InputError
from bdgcnn.outputs import local_path

if TYPE_CHECKING:
    from bdgcnn.prediction import Prediction


def add_submit(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "run a command as a batch job, or send what is still missing of it"
    submit = commands.add_parser("submit", help=summary, description=summary)
    submit.set_defaults(command=_submit, nodes=1, partition=None, requirements=None)
    schedulers = submit.add_subparsers(dest="scheduler", required=True)
    slurm, condor = (
        schedulers.add_parser(
            name, description=summary, usage="%(prog)s [options] -- COMMAND...", allow_abbrev=False
        )
        for name in ("slurm", "condor")
    )
    _add_options(slurm, memory="the cluster's", directive="a long option of sbatch, such as account=tau")
    _add_options(condor, memory="4G a process", directive="a submit command, such as accounting_group=tau")
    slurm.add_argument("--nodes", metavar="N", type=units.positive_count, default=1, help="for train")
    slurm.add_argument("--partition", metavar="NAME")
    condor.add_argument("--requirements", metavar="EXPRESSION", help="a ClassAd expression")

    task = commands.add_parser("task", description="run a command of a job that submit wrote")
    task.set_defaults(command=_task)
    task.add_argument(
        "more", metavar="ARGUMENTS.json", help="more arguments, too many or too secret for `ps`"
    )
    task.add_argument("words", metavar="COMMAND", nargs="+")


def _add_options(parser: argparse.ArgumentParser, memory: str, directive: str) -> None:
    add = parser.add_argument
    positive: dict[str, Any] = {"metavar": "N", "type": units.positive_count}
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("words", metavar="COMMAND", nargs="+", help="a bdgcnn command, such as: train --config C.yaml")
    add("--dry-run", action="store_true", help="check the command and write the script, but do not submit")
    add("--list-missing", action="store_true", help="only list the outputs that are not finished")
    add("--job-folder", metavar="DIR", default="bdgcnn-jobs", help="holds scripts and logs (%(default)s)")
    add("--shards", **positive, help="spread predict's files over N jobs")
    add("--members", action="store_true", help="train each member as a job, then join them")
    add("--at-once", **positive, help="run at most N of those jobs at a time")
    add("--gpus", metavar="N", type=units.count, default=0, help="on each node")
    add("--processes", **positive, help="of train, on each node (default: one for each GPU, or 1)")
    add("--cpus", **positive, default=1, help="for each process (default: 1)")
    add("--memory", dest="megabytes", metavar="8G", type=units.megabytes, help=f"a node (default: {memory})")
    add("--time", dest="seconds", metavar="4h", type=units.seconds, help="the limit for each start of a job")
    add("--margin", metavar="5m", type=units.seconds, help="save and requeue this long before the limit")
    add("--requeues", metavar="N", type=units.count, default=Resources.requeues, help="at most (%(default)s)")
    add("--setup", metavar="LINE", **repeated, help="a bash command to run first, such as 'module load cuda'")
    add("--python", metavar="PATH", default=sys.executable, help="the job's Python (default: this one)")
    add("--directive", dest="directives", metavar="KEY=VALUE", **repeated, help=directive)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    from bdgcnn.cli.arguments import make_parser

    if words[0] in ("submit", "task"):
        raise InputError(f"A job cannot run {words[0]}. After --, give a command such as train or predict.")
    return make_parser().parse_args(words)


class _Word(str):
    """Told apart from an equal one by identity, to find where argparse took a value from."""


def _submit(arguments: argparse.Namespace) -> None:
    typed = arguments.words[1:] if arguments.words[0] == "bdgcnn" and arguments.words[1:] else arguments.words
    words = [_Word(word) for word in typed]
    inner, resources = _parse(words), _resources(arguments)
    _check_fit(arguments, words[0], resources)

    from bdgcnn.cluster.condor import Condor
    from bdgcnn.cluster.slurm import Slurm
    from bdgcnn.cluster.submission import job_name, report_missing, submit

    work = _work(arguments, words, inner)
    if work.outputs:
        report_missing(work, in_full=arguments.list_missing)
    if work.steps and not arguments.list_missing:
        kind = Slurm if arguments.scheduler == "slurm" else Condor
        parent = local_path(arguments.job_folder).resolve()
        submit(kind(job_name(words), work.steps, resources), work, parent, arguments.dry_run)


def _resources(arguments: argparse.Namespace) -> Resources:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Resources)}
    given["processes"] = arguments.processes or arguments.gpus or 1
    return Resources(**given)


def _check_fit(arguments: argparse.Namespace, name: str, resources: Resources) -> None:
    if resources.is_distributed and name != "train":
        hint = " Spread its files over jobs with --shards." * (name == "predict")
        raise InputError(f"Only train can use several GPUs, processes or nodes, and {name} cannot.{hint}")
    for option, is_given, names in (
        ("--shards", arguments.shards, ["predict"]),
        ("--members", arguments.members, ["train"]),
        ("--list-missing", arguments.list_missing, ["train", "predict"]),
    ):
        if is_given and name not in names:
            raise InputError(f"{option} is for {' and '.join(names)}, not for {name}. Leave it out.")


def _check_device(device: str, arguments: argparse.Namespace) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"There is no device {device!r}. Use auto, cpu or cuda.")
    if device == "cpu" and arguments.gpus:
        raise InputError("The device is cpu, so the job's GPUs would be idle. Use auto, or leave out --gpus.")
    if ":" in device and arguments.gpus and (arguments.gpus > 1 or device != "cuda:0"):
        raise InputError(f"The device is {device}, but the scheduler chooses the job's GPUs. Write cuda.")
    # A directive can ask for a GPU in the site's own way.
    if device.startswith("cuda") and not (arguments.gpus or arguments.directives or arguments.list_missing):
        raise InputError(f"The device is {device}, but the job asks for no GPU. Add --gpus 1.")


def _work(arguments: argparse.Namespace, words: Sequence[str], inner: argparse.Namespace) -> Work:
    from bdgcnn.cluster.checks import check_command
    from bdgcnn.cluster.members import Training
    from bdgcnn.cluster.shards import prediction_work
    from bdgcnn.prediction import plan

    if words[0] == "train":
        config = bdgcnn.load_config(inner.config, inner.settings)
        _check_device(config.training.device, arguments)
        training = Training.checked(config, words, inner.overwrite, arguments.list_missing)
        return training.as_member_jobs() if arguments.members else training.as_one_job()
    _check_device(vars(inner).get("device", "auto"), arguments)
    if words[0] == "predict":
        files = set(map(id, inner.files))
        others = [word for word in words if id(word) not in files]
        if without(others, options=["--shard"]) != others:
            raise InputError("submit sets --shard for each job. Give submit --shards N in its place.")
        pairs = plan(inner.files, inner.output)
        return prediction_work(_prediction(inner), pairs, others, arguments.shards or 1, inner.overwrite)
    check_command(words[0], inner, _files_of(words[0]))
    return plain_work(words)


def _files_of(name: str) -> Sequence[str]:
    from bdgcnn.comparison import page
    from bdgcnn.measurement.job import FILES as FRACTION_FILES
    from bdgcnn.report import REPORT_FILES
    from bdgcnn.robustness.job import FILES as STRESS_FILES
    from bdgcnn.training import calibration, prior_check

    return {
        "evaluate": REPORT_FILES,
        "compare": page.FILES,
        "fractions": FRACTION_FILES,
        "stress": STRESS_FILES,
        "recalibrate": calibration.OWNED,
        "join": calibration.OWNED,
        "demo": calibration.OWNED,
        "prior-check": prior_check.FILES,
    }.get(name, ())


def _prediction(inner: argparse.Namespace) -> "Prediction":
    from bdgcnn.cli.commands import prediction_options
    from bdgcnn.prediction import Prediction

    # The machine that submits need not have the job's GPU.
    return Prediction(bdgcnn.load(inner.run, "cpu"), **prediction_options(inner))


def _task(arguments: argparse.Namespace) -> None:
    try:
        more = json.loads(Path(arguments.more).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {arguments.more}: {error}. Mend it, or submit again.") from None
    if not isinstance(more, list) or not all(isinstance(word, str) for word in more):
        raise InputError(f"{arguments.more} must hold a JSON list of strings. Mend it, or submit again.")
    inner = _parse([*arguments.words, *more])
    if arguments.words[0] == "predict" and inner.overwrite:
        from bdgcnn.cluster.shards import remove_outdated
        from bdgcnn.prediction import plan

        number, shards = inner.shard
        if 1 <= number <= shards:  # predict refuses any other
            remove_outdated(_prediction(inner), plan(inner.files, inner.output)[number - 1 :: shards])
        inner.overwrite = False
    inner.command(inner)
