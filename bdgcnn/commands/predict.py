"""`predict`: one probability ntuple for each input file."""

from collections.abc import Sequence
from pathlib import Path

from bdgcnn.analysis.ntuples import NtupleMaker, PredictionPlan, pair_up
from bdgcnn.config.loading import files_named, with_settings
from bdgcnn.config.mix import GivenMix
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Files
from bdgcnn.model import GivenRun, as_run
from bdgcnn.outputs import output_path
from bdgcnn.progress import log


def prepare(
    run: GivenRun,
    files: Files,
    output: str | Path,
    *,
    draws: int | None = None,
    save_draws: bool = False,
    score_fitted: bool = False,
    systematics: bool = False,
    alpha: float | None = None,
    priors: GivenMix | None = None,
    shard: tuple[int, int] = (1, 1),
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> PredictionPlan:
    """Write `output/<stem>.bdgcnn.root` for each file, and return those paths.

    An ntuple that was made from the same file, model and settings is kept, so a killed job can start again.

    Args:
        run: a trained run, or its folder.
        files: paths, globs or URLs.
        output: the folder for the ntuples, and for friends.tsv, which lists them with their inputs.
        draws: how many networks to draw from the posterior; by default the run's number.
        save_draws: also write each draw's probabilities.
        score_fitted: also score the rows that the network was trained on.
        systematics: also write the probabilities at ±1σ of each declared systematic.
        alpha: the share of each channel that the sets miss; by default the run's.
        priors: the mix of channels to assume: "pdg", a mapping, or a file.
        shard: (k, n) does every n-th file from the k-th on, under the names that one job would give them.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to the run's config, each "key=VALUE" as for `--set`.
        overwrite: replace ntuples that exist.
    """
    number, shards = shard
    if not 1 <= number <= shards:
        raise InputError(f"--shard K/N needs 1 <= K <= N, unlike {number}/{shards}.")
    run = as_run(run, device)
    folder = output_path(output)
    scorer = run.scorer(with_settings(run.config, settings), draws, alpha, priors)
    if not run.model.reference:
        log.warning("This run stored too little for bdgcnn_ood_pvalue. %s", run.upgrade_step)
    maker = NtupleMaker(run, scorer, save_draws, score_fitted, systematics)
    own = slice(number - 1, None, shards)
    return PredictionPlan.checked(
        maker, pair_up(files, folder, scorer.config.data), own, folder, overwrite, files_named(priors)
    )
