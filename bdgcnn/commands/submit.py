"""`submit`: run a command as a batch job, or send what is still missing of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bdgcnn.analysis.ntuples import PredictionPlan
from bdgcnn.batch.arrays import TrainingJobs, prediction_work
from bdgcnn.batch.condor import Condor
from bdgcnn.batch.resources import Resources
from bdgcnn.batch.scheduler import Scheduler
from bdgcnn.batch.slurm import Slurm
from bdgcnn.batch.submission import check_can_submit, job_name, report_missing, submit
from bdgcnn.batch.work import Work, plain_work, without
from bdgcnn.config import load_config
from bdgcnn.config.schema import DEVICE_PATTERN
from bdgcnn.errors import InputError
from bdgcnn.outputs import local_path
from bdgcnn.plan import Call, Parser
from bdgcnn.training.plan import TrainingPlan

SCHEDULERS = {"slurm": Slurm, "condor": Condor}


@dataclass(frozen=True)
class SubmissionPlan:
    """The `work` for a `scheduler`, whose files go below `parent`. Without one, nothing is to be sent.

    `dry_run` and `list_missing` are as for `prepare`.
    """

    work: Work
    scheduler: Scheduler | None
    parent: Path
    dry_run: bool
    list_missing: bool

    def run(self) -> Work:
        """Say what is missing, write the job's files and, unless this is a dry run, submit them."""
        if self.work.outputs:
            report_missing(self.work, in_full=self.list_missing)
        if self.scheduler:
            submit(self.scheduler, self.work, self.parent, self.dry_run)
        return self.work


class _Word(str):
    """Told apart from an equal one by identity, to find where argparse took a value from."""


def prepare(
    scheduler: str,
    words: Sequence[str],
    parse: Parser,
    *,
    dry_run: bool,
    list_missing: bool,
    job_folder: str,
    shards: int | None,
    members: bool,
    folds: bool,
    processes: int | None,
    **asked: Any,
) -> SubmissionPlan:
    """Check a command as it would check itself, and cut it into jobs.

    Args:
        scheduler: "slurm" or "condor".
        words: the command, with or without `bdgcnn` in front.
        parse: reads such words as the command line does.
        dry_run: write the job's files, but submit nothing.
        list_missing: only list the outputs that are not finished.
        job_folder: below which the job's scripts and logs go.
        shards: over how many jobs `predict` spreads its files.
        members: give each member of a training a job of its own, and then join them.
        folds: likewise for each fold.
        processes: how many train together on each node; by default one for each GPU, or one.
        **asked: the other attributes of `Resources`.
    """
    if words[0] == "bdgcnn" and len(words) > 1:
        words = words[1:]
    words = [_Word(word) for word in words]
    call = parse(words)
    resources = Resources(processes=processes or asked["gpus"] or 1, **asked)
    _check_options(call.name, resources, shards, members, folds, list_missing)
    if call.name == "train":
        work = _training_work(call, words, resources, members, folds, list_missing)
    else:
        work = _other_work(call, words, resources, shards, list_missing)
    parent = local_path(job_folder).resolve()
    chosen = None
    if work.steps and not list_missing:
        chosen = SCHEDULERS[scheduler](job_name(words), work.steps, resources)
        check_can_submit(chosen, parent, dry_run)
    return SubmissionPlan(work, chosen, parent, dry_run, list_missing)


def _check_options(
    name: str, resources: Resources, shards: int | None, members: bool, folds: bool, list_missing: bool
) -> None:
    if resources.is_distributed and name != "train":
        hint = " Spread its files over jobs with --shards." if name == "predict" else ""
        raise InputError(f"Only train can use several GPUs, processes or nodes, and {name} cannot.{hint}")
    if members and folds:
        raise InputError("Cut the training into jobs either by --members or by --folds.")
    for option, is_given, names in (
        ("--shards", shards, ["predict"]),
        ("--members", members, ["train"]),
        ("--folds", folds, ["train"]),
        ("--list-missing", list_missing, ["train", "predict"]),
    ):
        if is_given and name not in names:
            raise InputError(f"{option} is for {' and '.join(names)}, not for {name}. Leave it out.")


def _check_device(device: str, resources: Resources, list_missing: bool) -> None:
    if not re.fullmatch(DEVICE_PATTERN, device):
        raise InputError(f"There is no device {device!r}. Use auto, cpu or cuda.")
    if device == "cpu" and resources.gpus:
        raise InputError("The device is cpu, so the job's GPUs would be idle. Use auto, or leave out --gpus.")
    if ":" in device and resources.gpus and (resources.gpus > 1 or device != "cuda:0"):
        raise InputError(f"The device is {device}, but the scheduler chooses the job's GPUs. Write cuda.")
    # A directive can ask for a GPU in the site's own way.
    if device.startswith("cuda") and not (resources.gpus or resources.directives or list_missing):
        raise InputError(f"The device is {device}, but the job asks for no GPU. Add --gpus 1.")


def _training_work(
    call: Call, words: Sequence[str], resources: Resources, members: bool, folds: bool, list_missing: bool
) -> Work:
    """A finished run is no error here, as it is for `train`: it is work that is done."""
    path = call.options["config"]
    plan = TrainingPlan(load_config(path, call.options["settings"]), call.options["overwrite"], [path])
    _check_device(plan.config.training.device, resources, list_missing)
    jobs = TrainingJobs(plan, words, list_missing)
    if folds:
        return jobs.as_fold_jobs()
    return jobs.as_member_jobs() if members else jobs.as_one_job()


def _other_work(
    call: Call, words: Sequence[str], resources: Resources, shards: int | None, list_missing: bool
) -> Work:
    if without(words, options=["--shard"]) != list(words):
        raise InputError("submit sets --shard for each job. Give submit --shards N in its place.")
    if "device" in call.options:
        _check_device(call.options["device"], resources, list_missing)
        plan = call.prepare(device="cpu")  # the machine that submits need not have the job's GPU
    else:
        plan = call.prepare()
    if call.name == "error-bars":
        config = load_config(call.options["config"], call.options["settings"])
        _check_device(config.training.device, resources, list_missing)
    if not isinstance(plan, PredictionPlan):
        return plain_work(words)
    files = set(map(id, call.options["files"]))
    return prediction_work(plan, [word for word in words if id(word) not in files], shards or 1)
