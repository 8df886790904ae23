"""Telling of each epoch: in the log and, if asked, to TensorBoard."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from bdgcnn.config import Config
from bdgcnn.errors import InputError
from bdgcnn.outputs import writing
from bdgcnn.progress import log
from bdgcnn.training.trainer import Trainer

Record = dict[str, Any]


def check_tensorboard(config: Config) -> None:
    """Raise InputError if `config` asks for TensorBoard and it is not installed."""
    if config.training.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise InputError(
            "training.tensorboard needs TensorBoard. Install bdgcnn with its extra 'tensorboard'."
        )


def clear_tensorboard(run_folder: Path) -> None:
    """Delete the curves in `run_folder`. An earlier run's further members would pass for this one's."""
    with writing(run_folder):
        for path in run_folder.glob("tensorboard/member_*/events.out.tfevents.*"):
            path.unlink()


def _name(trainer: Trainer, number: int) -> str:
    members = trainer.config.posterior.members
    fold = "" if trainer.member.fold is None else f"fold {trainer.member.fold}  "
    return fold + (f"member {(number - 1) % members + 1}  " if members > 1 else "")


def _log(trainer: Trainer, number: int, record: Record) -> None:
    config, penalty = trainer.config, trainer.posterior.penalty_name
    epochs = config.training.epochs
    shown = {"loss": "loss"}
    shown |= {"nll": "NLL"} if config.classifies else {}
    shown |= {"target_loss": "targets' loss", penalty: penalty.replace("kl", "KL").replace("_", " ")}
    shown |= (
        {"validation_nll": "validation NLL", "validation_accuracy": "accuracy"} if config.classifies else {}
    )
    shown |= {"validation_target_loss": "validation targets' loss"}
    figures = [
        f"{words} {record[key]:.{0 if key == penalty else 4}f}"
        for key, words in shown.items()
        if key in record
    ]
    epoch = f"{record['epoch']:{len(str(epochs))}}/{epochs}"
    log.info("%sepoch %s  %s  %.1f s", _name(trainer, number), epoch, "  ".join(figures), record["seconds"])


@contextmanager
def journal(trainer: Trainer, number: int, run_folder: Path | None) -> Iterator[Callable[[Record], None]]:
    """Give a function that logs the record of an epoch, for the `trainer` of the member with that `number`.

    If the config asks for TensorBoard and there is a `run_folder`, the function also writes curves there.
    """
    if not (run_folder and trainer.config.training.tensorboard):
        yield partial(_log, trainer, number)
        return
    from torch.utils.tensorboard import SummaryWriter

    def plot(record: Record) -> None:
        for name in sorted(record.keys() - {"epoch"}):
            writer.add_scalar(name, record[name], record["epoch"])
        writer.flush()

    def note(record: Record) -> None:
        _log(trainer, number, record)
        plot(record)

    folder = run_folder / "tensorboard" / f"member_{number}"
    # Each start hides what earlier ones wrote and tells the history anew, so the curves match history.json.
    with writing(folder), SummaryWriter(folder, purge_step=1) as writer:
        for record in trainer.progress.history:
            plot(record)
        yield note
