"""`demo`: train and predict on the bundled sample."""

from pathlib import Path

from bdgcnn.config import load_config
from bdgcnn.data.sources import given_sources
from bdgcnn.outputs import check_free, local_path
from bdgcnn.prediction import output_paths, predict
from bdgcnn.training import train


def demo(output: str | Path, settings: list[str], overwrite: bool) -> None:
    package = Path(__file__).parent
    # A wheel carries the config and the sample; a checkout has them beside the package.
    home = package / "bundled" if (package / "bundled").is_dir() else package.parent
    config = load_config(home / "configs" / "demo.yaml", settings)
    files = [str(home / name) for group in config.data.files for name in group.files]
    predictions = local_path(output) / "predictions"
    check_free(output_paths(given_sources(files), predictions), overwrite)
    run = train(config.replace(output=output, data=config.data.replace(files=files)), overwrite=overwrite)
    predict(run, files, predictions, overwrite=overwrite)
