"""Inference graphs: for where mxops isn't installed, or packed for its integer kernels."""

from mxops.export.builtin import to_builtin as to_builtin
from mxops.export.folding import fold as fold
from mxops.export.onnx_model import to_onnx as to_onnx
from mxops.export.packed import to_packed as to_packed
