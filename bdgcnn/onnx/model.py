"""The whole ONNX model: inputs, networks, outputs named after the ntuple's branches, and metadata."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, ValueInfoProto, helper

from bdgcnn.errors import InputError
from bdgcnn.expressions import needs
from bdgcnn.model.scoring import Scorer
from bdgcnn.onnx.graph import IR_VERSION, OPSET, Graph, declare
from bdgcnn.onnx.inputs import FOLD, Cloud, declare_inputs, prepare_cloud
from bdgcnn.onnx.network import network_outputs
from bdgcnn.onnx.summaries import Output, conformal_rule, summaries
from bdgcnn.version import __version__

EXPORT_FORMAT = 1


def build_model(scorer: Scorer, cmssw: bool) -> ModelProto:
    """The model that scores one tau as `scorer` does.

    With `cmssw`, every input and output is float, and has a leading batch axis of length 1.
    """
    graph = Graph()
    config = scorer.model.config
    for name, scale in zip(config.targets, scorer.model.inputs.target_scales, strict=True):
        if cmssw and scale.needs_doubles:
            raise InputError(
                f"--cmssw has only floats, which would round the target {name}. Train with a constant or "
                "another branch subtracted from it."
            )
    inputs, doubles = declare_inputs(graph, config, cmssw)
    cloud = prepare_cloud(graph, scorer.model.inputs, doubles)
    if config.training.folds == 1:
        draws = _draws(graph, cloud, scorer, fold=0)
    else:
        by_fold = [
            _draws_if_in_fold(graph, cloud, scorer, fold, doubles[FOLD])
            for fold in range(config.training.folds)
        ]
        draws = graph.op("Sum", *by_fold)
    results = summaries(graph, draws, cloud, scorer)
    outputs = [_declare_output(graph, output, cmssw) for output in results]
    return helper.make_model(
        graph.finish(inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="bdgcnn",
        producer_version=__version__,
    )


def _draws(graph: Graph, cloud: Cloud, scorer: Scorer, fold: int) -> str:
    """The outputs [draws, ·] of the networks of that `fold`."""
    stacks = scorer.networks.stacks[fold]
    stacked = [network_outputs(graph, cloud, scorer.model.inputs, stack) for stack in stacks]
    return graph.pick(
        graph.op("Concat", *stacked, axis=0),
        np.argsort(np.concatenate([stack.places for stack in stacks])),
        0,
    )


def _draws_if_in_fold(graph: Graph, cloud: Cloud, scorer: Scorer, fold: int, given: str) -> str:
    """`_draws` if the input `given` is that `fold`. Otherwise they are zeros, and no network is run."""
    shape = [scorer.draws, scorer.model.members[0].network.architecture.classes]
    inside, outside = Graph(graph), Graph(graph)
    branches = {
        "then_branch": inside.finish([], [declare(_draws(inside, cloud, scorer, fold), np.float32, shape)]),
        "else_branch": outside.finish(
            [], [declare(outside.op("Identity", outside.constant(np.zeros(shape))), np.float32, shape)]
        ),
    }
    return graph.op("If", graph.op("Equal", graph.cast(given, np.float32), graph.constant(fold)), **branches)


def _declare_output(graph: Graph, output: Output, cmssw: bool) -> ValueInfoProto:
    if cmssw:
        # CMSSW's wrapper reads the bytes of every output as floats, whatever its type.
        as_float = graph.cast(output.tensor, np.float32)
        graph.op("Unsqueeze", as_float, graph.integers(0), name=output.name)
        return declare(output.name, np.float32, [1, *output.shape])
    graph.op("Identity", output.tensor, name=output.name)
    return declare(output.name, output.dtype, output.shape)


def describe(scorer: Scorer) -> dict[str, Any]:
    """The exported model's metadata: what a caller needs to feed it and read it as `scorer` would."""
    config = scorer.model.config
    points = config.points
    texts = filter(
        None, (*config.input_names, *config.event_inputs, points.sort_by, points.cut, config.data.cut)
    )
    return {
        "format_version": EXPORT_FORMAT,
        "package_version": __version__,
        "onnx_version": onnx.__version__,
        "onnxruntime_version": onnxruntime.__version__,
        "model_hash": scorer.model.hash,
        "seed": config.seed,
        "draws": scorer.draws,
        "folds": config.training.folds,
        "event_id": config.data.event_id,
        "channels": scorer.model.channels.names,
        "class_priors": scorer.model.class_priors,
        "alpha": scorer.alpha,
        "conformal": conformal_rule(scorer),
        # Pairs, since each may use those before it and JSON readers need not keep an object's order.
        "definitions": [[name, points.define[name]] for name in needs(texts, points.define)[0]],
        "coordinates": points.coordinates,
        "features": points.features,
        "pair_inputs": list(points.pairs.ends.values()),
        "event_features": config.event_features,
        "targets": {name: {"ratio_to": own.ratio_to} for name, own in config.targets.items()},
        "sort_by": points.sort_by,
        "max": points.max,
        "cut": config.data.cut,
        "collections": points.collections,
        "point_cut": points.cut,
        "objects": config.data.objects,
        "point_index": points.index,
        "warnings": scorer.warnings,
    }
