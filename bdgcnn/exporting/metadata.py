"""What a caller must know about an exported model. docs/export.md lists the keys."""

from typing import Any

import onnx
import onnxruntime

from bdgcnn.expressions import needs
from bdgcnn.run.scoring import Scorer
from bdgcnn.version import __version__

EXPORT_FORMAT = 1


def conformal_rule(scorer: Scorer) -> dict[str, Any]:
    """A channel is in the set if its score, from the first `draws` draws, reaches its threshold."""
    conformal, settings = scorer.conformal, scorer.config.conformal
    thresholds = (conformal.probability_thresholds if settings.cuts_on_probability else conformal.thresholds)(
        scorer.alpha
    )
    return settings.model_dump(exclude={"alpha"}) | {"draws": conformal.draws, "thresholds": thresholds}


def describe(scorer: Scorer) -> dict[str, Any]:
    run, config, points = scorer.run, scorer.run.config, scorer.run.config.points
    texts = filter(None, (*config.input_names, points.sort_by, points.cut, config.data.cut))
    return {
        "format_version": EXPORT_FORMAT,
        "package_version": __version__,
        "onnx_version": onnx.__version__,
        "onnxruntime_version": onnxruntime.__version__,
        "model_hash": run.model_hash,
        "seed": config.seed,
        "draws": scorer.draws,
        "channels": run.channels.names,
        "class_priors": run.class_priors,
        "alpha": scorer.alpha,
        "conformal": conformal_rule(scorer),
        # Pairs, since each may use those before it and JSON readers need not keep an object's order.
        "definitions": [[name, points.define[name]] for name in needs(texts, points.define)[0]],
        "coordinates": points.coordinates,
        "features": points.features,
        "event_features": config.event_features,
        "sort_by": points.sort_by,
        "max": points.max,
        "cut": config.data.cut,
        "point_cut": points.cut,
        "objects": config.data.objects,
        "point_index": points.index,
        "warnings": scorer.warnings,
    }
