"""Inference graphs that run where mxops isn't installed."""

from mxops.export.builtin import to_builtin as to_builtin
from mxops.export.folding import fold as fold
from mxops.export.onnx_model import to_onnx as to_onnx
