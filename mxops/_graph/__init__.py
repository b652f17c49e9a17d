"""A model as one graph of typed nodes and values. `nn`, `inline` and the exports all work on it."""

from mxops._graph.graph import CUSTOM, VARIABLE, Graph, Names, Node, Origin, Value
from mxops._graph.grid import Grid

__all__ = ["CUSTOM", "VARIABLE", "Graph", "Grid", "Names", "Node", "Origin", "Value"]
