import numpy as np
import pytest
from toy import CHANNELS, predicted, table, toy_config, toy_events

import bdgcnn
from bdgcnn.reporting.plots.events import display_columns

SETTINGS = [
    "discriminants={cool: {signal: [narrow, wide]}, shape: {signal: narrow, background: wide}}",
    "conformal.channel_alpha={hot: 0.3}",
]


@pytest.fixture
def both(run, new_file, tmp_path, no_figures):
    """The report and the ntuple of the same events."""
    metrics = bdgcnn.evaluate(run, new_file, output=tmp_path / "report", settings=SETTINGS)
    ntuple = predicted(run, toy_events(900, seed=2), tmp_path, settings=SETTINGS)
    return metrics, {name: np.asarray(column) for name, column in ntuple.items()}


def test_a_threshold_applied_to_the_ntuple_gives_the_reports_rates(both):
    metrics, ntuple = both
    narrow, wide, _ = table(ntuple, "prob").T
    np.testing.assert_allclose(ntuple["bdgcnn_discriminant_shape"], narrow / (narrow + wide), rtol=1e-5)
    cases = [
        (metrics["channels"]["hot"], "bdgcnn_prob_hot", [2], ["narrow", "wide"]),
        (metrics["discriminants"]["cool"], "bdgcnn_discriminant_cool", [0, 1], ["hot"]),
        (metrics["discriminants"]["shape"], "bdgcnn_discriminant_shape", [0], ["wide"]),
    ]
    for tagger, column, signal, backgrounds in cases:
        for point in tagger["working_points"]:
            passes = ntuple[column] >= point["threshold"]
            assert passes[np.isin(ntuple["label"], signal)].mean() == pytest.approx(point["efficiency"])
            assert list(point["backgrounds"]) == backgrounds
            for name, own in point["backgrounds"].items():
                rate = passes[ntuple["label"] == CHANNELS.index(name)].mean()
                assert own["rejection"] == (pytest.approx(1 / rate) if rate else None)
    (point,) = [own for own in metrics["channels"]["hot"]["working_points"] if own["target"] == 0.8]
    for part in metrics["channels"]["hot"]["sculpting"]["energy"]:
        inside = (
            (part["low"] <= ntuple["energy"]) & (ntuple["energy"] <= part["high"]) & (ntuple["label"] == 2)
        )
        assert (ntuple["bdgcnn_prob_hot"][inside] >= point["threshold"]).mean() == pytest.approx(
            part["signal"]
        )


def test_each_channel_has_its_alpha_and_the_report_says_what_fills_its_sets(both):
    metrics, ntuple = both
    sets = table(ntuple, "inset")
    for at, (name, alpha) in enumerate(zip(CHANNELS, (0.05, 0.05, 0.3), strict=True)):
        own, is_own = metrics["channels"][name], ntuple["label"] == at
        assert own["alpha"] == alpha and abs(own["coverage"] - (1 - alpha)) < 3 * own["coverage_error"]
        assert list(own["in_sets"].values()) == pytest.approx(sets[is_own].mean(axis=0))
        alone = sets[:, at] & (sets.sum(axis=1) == 1)
        assert [own["alone_efficiency"], own["alone_purity"]] == pytest.approx(
            [alone[is_own].mean(), is_own[alone].mean()]
        )


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ({"features": ["log(hit_e)", "u"]}, ["log(hit_e)"]),
        ({"features": ["log(trk_pt)", "charge"], "sort_by": None, "max": None}, ["log(trk_pt)"]),
        ({"features": ["u", "charge"], "sort_by": None, "max": None}, []),
        ({"pairs": {"energy": "light", "direction": ["u", "v"]}}, ["light"]),
    ],
)
def test_displays_size_points_by_energy_or_not_at_all(points, expected):
    config = bdgcnn.load_config(
        toy_config("a", "b", **{f"points__{key}": own for key, own in points.items()})
    )
    assert [config.points.columns[at] for at in display_columns(config)[2:]] == expected
