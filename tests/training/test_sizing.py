import logging

from toy import toy_config

import bdgcnn
from bdgcnn.training.sizing import choices, sized
from bdgcnn.training.trainer import Trainer


def test_more_events_get_a_wider_network_fewer_epochs_and_more_steps():
    sizes = [300, 5_000, 50_000, 500_000, 5_000_000]
    chosen = [choices(events) for events in sizes]
    widths, epochs = (
        [own["model"]["widths"][0] for own in chosen],
        [own["training"]["epochs"] for own in chosen],
    )
    steps = [
        events * own["training"]["epochs"] / own["training"]["batch_size"]
        for events, own in zip(sizes, chosen, strict=True)
    ]
    assert widths == sorted(widths) and widths[0] < widths[-1]
    assert epochs == sorted(epochs, reverse=True) and steps == sorted(steps)


def test_what_the_config_gives_stays():
    config = sized(
        bdgcnn.load_config(toy_config("a", "b", training={"epochs": 7, "batch_size": "auto"})), 5_000_000
    )
    assert (config.training.epochs, config.training.batch_size, config.model.widths) == (7, 1024, (16, 16))
    assert config.training.patience is None


def test_the_choice_is_logged_and_stored_and_patience_ends_the_training(
    training_file, tmp_path, monkeypatch, caplog, no_figures
):
    def ever_worse(trainer):
        return {
            "validation_nll": len(trainer.progress.history),
            "validation_nll_error": 0.1,
            "validation_accuracy": 0.5,
        }

    monkeypatch.setattr(Trainer, "validate", ever_worse)
    monkeypatch.setattr(logging.getLogger("bdgcnn"), "propagate", True)
    with caplog.at_level(logging.INFO, "bdgcnn"):
        run = bdgcnn.train(
            toy_config(training_file, tmp_path / "run", model=None, training={"device": "cpu"})
        )
    spec = bdgcnn.load_config(run.folder / "resolved_config.yaml").training
    assert f"training.epochs {spec.epochs}" in caplog.text
    assert [record["kept"] for record in run.model.members[0].history] == [True] + [False] * spec.patience
