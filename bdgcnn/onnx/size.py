"""Whether a model's draws fit into an ONNX file."""

from bdgcnn.errors import InputError
from bdgcnn.model import Model
from bdgcnn.model.members import draw_places

# Protobuf stops at 2³¹ bytes. The difference is room for the graph.
MAX_WEIGHT_BYTES = 2_000_000_000
BYTES_PER_WEIGHT = 4


def check_size(model: Model, draws: int) -> None:
    """Raise InputError if that many `draws` of `model` do not fit into an ONNX file. It draws none."""
    size = 0
    for index, places in draw_places(model.members, draws).items():
        member = model.members[index]
        networks = member.config.posterior.distinct_networks(len(places))
        size += networks * member.network.architecture.layout.size * BYTES_PER_WEIGHT
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"{draws} draws of this run take {size / 1e9:.1f} GB, and an ONNX file holds 2 GB. "
            f"Lower --draws to about {draws * MAX_WEIGHT_BYTES // size}."
        )
