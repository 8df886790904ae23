"""Finding a command's faults now, and not after a wait in the queue."""

from argparse import Namespace
from collections.abc import Sequence

from bdgcnn.config import Config, load_config, with_data_settings
from bdgcnn.data.reader import Reader
from bdgcnn.data.sources import Source, find_sources, given_sources
from bdgcnn.data.trees import open_tree
from bdgcnn.evaluation import labelled_sources
from bdgcnn.outputs import check_free, check_writable, local_path
from bdgcnn.progress import progress_bar
from bdgcnn.run import load
from bdgcnn.run.trained import Scorer


def check_files(sources: Sequence[Source], config: Config, labelled: bool) -> list[str]:
    """Each file must open and have the config's branches. Returns their UUIDs."""
    uuids = []
    with progress_bar(len(sources), "checking", "file") as bar:
        for source in sources:
            with open_tree(source, config.data.tree) as tree:
                Reader(tree, config, labelled)
                uuids.append(tree.uuid)
            bar.update()
    return uuids


def check_command(name: str, arguments: Namespace, writes: Sequence[str]) -> None:
    """For commands other than `train` and `predict`, by their options. `writes` lies in the output."""
    given = vars(arguments)
    if "output" in given:
        output = local_path(arguments.output)
        check_writable(output.parent if output.is_file() else output)
        written = [output] if output.is_file() else [output / file for file in writes]
        check_free(written, arguments.overwrite)
    if "file" in given:
        given_sources(arguments.file)
    if "config" in given:
        config = load_config(arguments.config, arguments.settings)
        check_files(find_sources(config.data.files), config, labelled=True)
    # The machine that submits need not have the job's GPU.
    runs = [load(folder, "cpu") for folder in ([arguments.run] if "run" in given else given.get("runs", []))]
    for run in runs:
        Scorer(run, given.get("draws"), given.get("alpha"))
    if runs:
        config = with_data_settings(runs[0].config, given.get("settings", ()))
        if name in ("evaluate", "compare", "join"):
            check_files(labelled_sources(given.get("files") or None, runs[0], config), config, labelled=True)
        elif given.get("files"):
            check_files(given_sources(arguments.files), config, labelled=False)
