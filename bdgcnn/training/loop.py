"""Training all the members: side by side where that pays, saving as they go, and stopping when asked."""

import math
import time
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from functools import partial
from threading import Event

import torch

from bdgcnn.cores import granted_cores, in_lanes
from bdgcnn.model.devices import torch_settings
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member
from bdgcnn.posterior.base import Batch
from bdgcnn.progress import progress_bar
from bdgcnn.training.checkpoint import Checkpoint
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.journal import journal
from bdgcnn.training.stopping import Stopped, StopRequest
from bdgcnn.training.team import Team
from bdgcnn.training.trainer import Trainer

# With the step under way and the write, a kill then loses less than five minutes.
SECONDS_BETWEEN_SAVES = 240.0
MEMBERS_ON_A_GPU = 8


class TrainingLoop:
    """Trains the members. The result depends neither on interruptions nor on how many train at once.

    Args:
        members: by their numbers. They are changed in place.
        inputs, dataset: how events become the networks' inputs, and the events.
        team: the ranks that share each batch; by default this process alone.
        checkpoint: where to save, and what to go on from. Only the leader of a team has one.
    """

    def __init__(
        self,
        members: Mapping[int, Member],
        inputs: Inputs,
        dataset: Dataset,
        team: Team | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.team = team or Team()
        self.checkpoint = checkpoint
        self.stop = StopRequest(can_resume=bool(checkpoint))
        self.trainers = {at: Trainer(member, inputs, dataset, self.team) for at, member in members.items()}
        for number, state in self.team.from_leader(checkpoint.states if checkpoint else {}).items():
            self.trainers[number].restore(state)
        records = [record for trainer in self.trainers.values() for record in trainer.progress.history]
        self._began = time.perf_counter() - max((record["elapsed"] for record in records), default=0.0)
        self._saved: dict[int, float] = {}

    def fit(self) -> None:
        """Train the epochs that each member still lacks. Every rank must call it."""
        first = next(iter(self.trainers.values())).member
        waiting = [at for at, trainer in self.trainers.items() if not trainer.is_done]
        steps_left = sum(trainer.steps - trainer.progress.step for trainer in self.trainers.values())
        # Side by side, one member's kernels fill the time that another spends in Python.
        compiled = first.network.compiled_trunk and first.device.type == "cpu" and self.team.size == 1
        lanes = math.gcd(len(self.trainers), granted_cores()) if compiled else 1
        with (
            torch_settings(first.network, first.device),
            self.stop.deferring(),
            progress_bar(steps_left, "training", "step") as self._bar,
        ):
            if first.device.type == "cuda" and self.team.size == 1:
                self._in_turns(waiting, first.device)
            else:
                in_lanes(self._in_a_lane, waiting, max(1, min(lanes, len(waiting))))

    def _in_a_lane(self, number: int, abandoned: Event) -> None:
        member = self.trainers[number].member
        # Again in each lane, since MKL keeps its number of threads by thread.
        with torch_settings(member.network, member.device), closing(self._steps(number)) as steps:
            for _ in steps:
                # Read first: a lane that has stopped for a signal sets it, and this one must then save too.
                gave_up = abandoned.is_set()
                self._save_or_stop(number, self.team)
                if gave_up:
                    raise CancelledError

    def _in_turns(self, waiting: list[int], device: torch.device) -> None:
        """One thread queues a step of each member in turn. On their own streams, the steps run at once."""
        active: dict[int, tuple[torch.cuda.Stream, Generator[None]]] = {}
        torch.cuda.synchronize(device)
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream(device)),
            ExitStack() as stack,
        ):
            stack.callback(torch.cuda.synchronize)
            while waiting or active:
                while waiting and len(active) < MEMBERS_ON_A_GPU:
                    number = waiting.pop(0)
                    active[number] = torch.cuda.Stream(), stack.enter_context(closing(self._steps(number)))
                for number, (stream, steps) in list(active.items()):
                    torch.cuda.set_stream(stream)
                    if next(steps, "finished"):
                        del active[number]
                        continue
                    try:
                        self._save_or_stop(number, self.team)
                    except Stopped:
                        torch.cuda.synchronize()
                        for other in active:
                            self._save(other)
                        raise

    def _steps(self, number: int) -> Generator[None]:
        """Train one member. It yields wherever the member can be saved."""
        trainer = self.trainers[number]
        self._saved[number] = time.monotonic()
        with journal(trainer, number, self.checkpoint.path.parent if self.checkpoint else None) as note:
            for record in trainer.train():
                if record:
                    record["elapsed"] = time.perf_counter() - self._began
                    self._save(number)
                    note(record)
                else:
                    self._bar.update()
                yield

    def finish(self) -> list[Member]:
        """What each method does after the epochs, on the leader alone."""
        members = []
        for number, trainer in self.trainers.items():
            self._saved[number] = time.monotonic()
            with torch_settings(trainer.member.network, trainer.member.device):
                members.append(trainer.finish(partial(self._watched, number)))
            self._save(number)
        return members

    def _watched(self, number: int, epoch: Iterator[Batch]) -> Iterator[Batch]:
        """The batches of a method's own epoch, with a chance to save or stop after each."""
        with self.stop.deferring():
            for batch in epoch:
                yield batch
                self._save_or_stop(number, Team())
            self._save(number)

    def _save_or_stop(self, number: int, team: Team) -> None:
        is_due = time.monotonic() - self._saved[number] > SECONDS_BETWEEN_SAVES
        signal, due = team.largest(self.stop.signal, int(is_due))
        if signal or due:
            self._save(number)
        if signal:
            self.stop.signal = signal
            # A launcher kills the leader as soon as another rank exits, so they wait until it has saved.
            team.from_leader(None)
            raise Stopped

    def _save(self, number: int) -> None:
        self.trainers[number].check_finite()
        if self.checkpoint:
            self.checkpoint.save(number, self.trainers[number].state())
        self._saved[number] = time.monotonic()
