"""Finding a command's faults now, and not after a wait in the queue."""

from argparse import Namespace
from collections.abc import Sequence

from bdgcnn.config import Config, load_config, with_settings, with_stress_of
from bdgcnn.data.sources import Source, find_sources, given_sources
from bdgcnn.data.streams import check_files
from bdgcnn.errors import InputError
from bdgcnn.evaluation import labelled_sources
from bdgcnn.outputs import check_free, check_writable, local_path
from bdgcnn.progress import progress_bar
from bdgcnn.run import load
from bdgcnn.run.scoring import Scorer

_WRITE_ONE_FILE = {"select": ".root", "export": ".onnx"}
_READ_LABELS = ("evaluate", "compare", "join", "stress", "recalibrate")


def checked_versions(sources: Sequence[Source], config: Config, labelled: bool) -> list[str]:
    """Each file must open and have the config's branches."""
    versions = []
    with progress_bar(len(sources), "checking", "file") as bar:
        for reader in check_files(sources, config, labelled=labelled):
            versions.append(reader.tree.version)
            bar.update()
    return versions


def check_command(name: str, arguments: Namespace, writes: Sequence[str]) -> None:
    """For commands other than `train` and `predict`. `writes` are the files in an output folder."""
    given = vars(arguments)
    if "output" in given:
        output, is_file = local_path(arguments.output), name in _WRITE_ONE_FILE
        if is_file and output.suffix != _WRITE_ONE_FILE[name]:
            raise InputError(
                f"--output must name a file that ends in {_WRITE_ONE_FILE[name]}, unlike {output}."
            )
        check_writable(output.parent if is_file else output)
        check_free([output] if is_file else [output / file for file in writes], arguments.overwrite)
    if "file" in given:
        given_sources(arguments.file)
    if "run" in given or "runs" in given:
        _check_runs_and_files(name, arguments)
    elif "config" in given:
        config = load_config(arguments.config, arguments.settings)
        checked_versions(find_sources(config.data.files), config, labelled=True)


def _check_runs_and_files(name: str, arguments: Namespace) -> None:
    given = vars(arguments)
    folders = [*(given.get("runs") or [arguments.run]), *given.get("also", ())]
    # The machine that submits need not have the job's GPU.
    run, *_ = [load(folder, "cpu") for folder in folders]
    base = with_stress_of(run.config, given.get("config"))
    config, files = with_settings(base, arguments.settings), given.get("files") or None
    if "draws" in given:
        Scorer(run, arguments.draws, given.get("alpha"), config, given.get("priors"), sets=False)
    if name in _READ_LABELS:
        checked_versions(labelled_sources(files, run, config), config, labelled=True)
        return
    # These make no sets, so their files need not have the observer that sets are binned in.
    config = config.replace(conformal={})
    sources = given_sources(files) if files else find_sources(config.data.files)
    checked_versions(sources, config, labelled=False)
    if "simulation" in given:
        checked_versions(labelled_sources(arguments.simulation, run, config), config, labelled=True)
