"""Inference graphs: for where mxops isn't installed, or packed for its integer kernels."""

from mxops.export._functions import fold, to_builtin, to_onnx, to_packed

__all__ = ["fold", "to_builtin", "to_onnx", "to_packed"]
