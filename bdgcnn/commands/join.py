"""`join`: one run from members that were trained as separate jobs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bdgcnn.config import with_settings
from bdgcnn.errors import InputError
from bdgcnn.model import GivenRun, Run, as_run
from bdgcnn.model.members import Member, by_fold
from bdgcnn.posterior.bootstrap import Bootstrap
from bdgcnn.progress import log
from bdgcnn.training.joining import Combination


@dataclass(frozen=True)
class JoinPlan:
    """The run to be made of a `combination` of runs, with these `members` and that many `draws`."""

    combination: Combination
    members: list[Member]
    draws: int

    def run(self) -> Run:
        """Calibrate the members together, and write the run."""
        return self.combination.join(self.members, self.draws)


def _as_one_of(member: Member, count: int) -> Member:
    """The width of a bootstrap member depends on how many there are."""
    if not isinstance(member.posterior, Bootstrap):
        return member
    spec = member.config.posterior.replace(members=count, draws=max(count, member.config.posterior.draws))
    other = Member.untrained(member.config.replace(posterior=spec), member.device)
    other.posterior.load_state_dict(member.posterior.state_as_one_of(count))
    return dataclasses.replace(member, config=other.config, network=other.network, posterior=other.posterior)


def prepare(
    runs: Sequence[GivenRun],
    output: str | Path,
    *,
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> JoinPlan:
    """Write and return a run with all the runs' members in equal shares, as if one job had trained them.

    Args:
        runs: trained on the same events. Those are read again; if they have moved, set data.files.
        output: the folder of the new run.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to the first run's config, each "key=VALUE" as for `--set`.
        overwrite: replace a finished run in `output`.
    """
    loaded = [as_run(run, device) for run in runs]
    if not loaded:
        raise InputError("Give the runs to combine.")
    members = [dataclasses.replace(member, share=1.0) for run in loaded for member in run.model.members]
    members.sort(key=lambda member: member.fold or 0)
    networks = {member.posterior.draws(0, 1).cpu().numpy().tobytes() for member in members}
    if len(networks) < len(members):
        raise InputError(
            "join: the same member is given twice. Give each job its own posterior.member or training.fold."
        )
    combination = Combination.checked(loaded, with_settings(loaded[0].config, settings), output, overwrite)
    count = _members_of_each_fold(members, loaded[0].config.training.folds)
    planned = max(run.config.posterior.members for run in loaded)
    if count < planned:
        log.warning("Joining %d members, where posterior.members is %d.", count, planned)
    draws = max(run.config.posterior.draws for run in loaded)
    if count != planned:
        draws += -draws % count  # so that each member has as many
    return JoinPlan(combination, [_as_one_of(member, count) for member in members], draws)


def _members_of_each_fold(members: Sequence[Member], folds: int) -> int:
    counts = [len(by_fold(members).get(fold, ())) for fold in range(folds)]
    if min(counts) < max(counts):
        raise InputError(
            f"join: fold {counts.index(min(counts))} has {min(counts)} member(s), and another has "
            f"{max(counts)}. Give the runs of all {folds} folds."
        )
    return counts[0]
