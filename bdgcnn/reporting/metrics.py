"""The figures of a labelled sample, under the names that metrics.json gives them."""

from collections.abc import Sequence
from typing import Any

from bdgcnn.stats.performance import ChannelPerformance, ObserverBin, Performance
from bdgcnn.stats.resolution import Binned, Quality, TargetPerformance
from bdgcnn.stats.taggers import Tagger
from bdgcnn.stats.weighted import Estimate


def estimates(result: object) -> dict[str, float]:
    """Each attribute of `result` that is an Estimate, under the two keys `name` and `name_error`."""
    flat: dict[str, float] = {}
    for name, field in vars(result).items():
        if isinstance(field, Estimate):
            flat |= {name: field.value, f"{name}_error": field.error}
    return flat


def _tagger(tagger: Tagger, channels: Sequence[str], observers: Sequence[str]) -> dict[str, Any]:
    points = []
    for point, rejections in zip(tagger.roc.working_points, tagger.rejections, strict=True):
        backgrounds = {
            channels[at]: estimates(own) | {"least_rejection": own.least} for at, own in rejections.items()
        }
        points.append(
            {
                "target": point.target,
                "threshold": point.threshold,
                **estimates(point),
                "backgrounds": backgrounds,
            }
        )
    sculpting = {
        name: [{"low": part.low, "high": part.high, **estimates(part)} for part in bins]
        for name, bins in zip(observers, tagger.sculpting, strict=True)
    }
    return {**estimates(tagger.roc), "working_points": points, "sculpting": sculpting}


def _channel(
    channel: ChannelPerformance, channels: Sequence[str], observers: Sequence[str]
) -> dict[str, Any]:
    return {
        "events": channel.events,
        "auc_posterior_spread": channel.auc_spread,
        "ece": channel.reliability.ece,
        **estimates(channel),
        "calibration_events": channel.calibration_events,
        "threshold": channel.threshold,
        "always_in_set": channel.always_in_set,
        "alpha": channel.alpha,
        "in_sets": dict(zip(channels, channel.in_sets, strict=True)),
        **_tagger(channel.tagger, channels, observers),
    }


def _bin(part: ObserverBin, channels: Sequence[str]) -> dict[str, Any]:
    edges = {"low": part.low, "high": part.high}
    efficiencies = {name: own._asdict() for name, own in zip(channels, part.efficiencies, strict=True)}
    return {**edges, "events": part.events, **estimates(part), "efficiency": efficiencies}


def metrics(result: Performance, channels: Sequence[str], observers: Sequence[str]) -> dict[str, Any]:
    """The figures of `result` as metrics.json has them, under the names of `channels` and `observers`."""
    return {
        "events": result.events,
        "repeated_events": result.repeated,
        "effective_events": result.effective_events,
        **estimates(result),
        "ece": result.reliability.ece,
        "alpha": result.alpha,
        "channels": {
            name: _channel(own, channels, observers)
            for name, own in zip(channels, result.channels, strict=True)
        },
        "discriminants": {
            name: _tagger(own, channels, observers) for name, own in result.discriminants.items()
        },
        "confusion": {"efficiency": result.efficiency_matrix, "purity": result.purity_matrix},
        "observers": {
            name: [_bin(part, channels) for part in bins]
            for name, bins in zip(observers, result.observers, strict=True)
        },
    }


def target_metrics(
    target: TargetPerformance, channels: Sequence[str], observers: Sequence[str], has_baseline: bool
) -> dict[str, Any]:
    """The figures of one `target`, under the names of `channels` and `observers`.

    Those of its `ratio_to` alone are among them if it `has_baseline`.
    """

    def figures(quality: Quality) -> dict[str, Any]:
        wanted = {
            key: value for key, value in estimates(quality).items() if has_baseline or "baseline" not in key
        }
        return {"events": quality.events, **wanted}

    def binned(bins: list[Binned]) -> list[dict[str, Any]]:
        return [{"low": part.low, "high": part.high, **figures(part.quality)} for part in bins]

    return {
        **figures(target.overall),
        "is_ratio": target.is_ratio,
        "channels": dict(zip(channels, map(figures, target.channels), strict=True)),
        "thirds": binned(target.thirds),
        "observers": dict(zip(observers, map(binned, target.observers), strict=True)),
    }
