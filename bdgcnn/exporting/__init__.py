"""A run as one ONNX file."""

from bdgcnn.exporting.job import export

__all__ = ["export"]
