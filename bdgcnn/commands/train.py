"""`train`: fit the networks, calibrate them, and report on the test split."""

from collections.abc import Sequence

import awkward as ak

from bdgcnn.config.loading import GivenConfig, as_list, files_named, load_config
from bdgcnn.io.sources import IN_MEMORY, Source
from bdgcnn.training.plan import TrainingPlan


def prepare(
    config: GivenConfig,
    events: ak.Array | None = None,
    *,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> TrainingPlan:
    """Train, calibrate and report into the config's `output`, and return the run.

    An unfinished run there goes on. Under torchrun or srun, all ranks train the one run together.

    Args:
        config: a YAML file, a mapping or a `Config`.
        events: an awkward array whose fields are the branches, in place of `data.files`.
        settings: changes to it, each "key=VALUE" as for `--set`.
        overwrite: replace a finished run in `output`.
    """
    if events is None:
        return TrainingPlan(load_config(config, settings), overwrite, files_named(config)).check()
    source = Source.in_memory(events)
    loaded = load_config(config, [*as_list(settings), f"data.files={IN_MEMORY}", "data.friends=null"])
    return TrainingPlan(loaded, overwrite, files_named(config), [source]).check()
