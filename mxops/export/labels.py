"""Labels: the variables that only a loss reads."""

from __future__ import annotations

from collections.abc import Container

from mxops.export.graph import VARIABLE, Entry, Graph, Node, make_node

LOSS_OUTPUTS = (
    "LinearRegressionOutput",
    "LogisticRegressionOutput",
    "MAERegressionOutput",
    "SVMOutput",
    "SoftmaxOutput",
)
"""They pass on a prediction. Their second input matters to the gradient alone."""
LOSSES = ("CTCLoss", "MakeLoss", "make_loss", "softmax_cross_entropy")


def with_unused_labels(graph: Graph) -> Graph:
    """Gives each loss output a variable of its own for a label, whose shape MXNet can infer."""
    names = graph.names()

    def detach(copy: Graph, index: int, node: Node) -> None:
        if node["op"] in LOSS_OUTPUTS:
            node["inputs"][1] = copy.add(make_node(VARIABLE, names.new(f"{node['name']}_unused")))

    return graph.rewrite(detach).pruned()


def prediction_nodes(graph: Graph, losses: bool = False) -> set[int]:
    """The nodes that the outputs' values depend on. Outputs that are `losses` count if asked."""
    predictions = [h for h in graph.heads if losses or graph.nodes[h[0]]["op"] not in LOSSES]
    nodes = [
        {**node, "inputs": node["inputs"][:1]} if node["op"] in LOSS_OUTPUTS else node
        for node in graph.nodes
    ]
    return Graph(nodes, [], {}).needed_for(predictions or graph.heads)


def find_labels(graph: Graph) -> set[str]:
    needed = prediction_nodes(graph)
    return {name for name, (index, _) in graph.variables().items() if index not in needed}


def passes_for_label(graph: Graph, name: str, has_batch_axis: bool) -> bool:
    """For a variable that nobody supplied, and that the outputs do depend on."""
    has_only_losses = all(graph.nodes[index]["op"] in LOSSES for index, _ in graph.heads)
    return name.endswith("label") or (has_only_losses and has_batch_axis)


def without_losses(graph: Graph, supplied: Container[str]) -> Graph:
    """Drops the losses that need a variable that is not `supplied`, unless all do."""

    def can_stay(head: Entry) -> bool:
        if graph.nodes[head[0]]["op"] not in LOSSES:
            return True
        return all(name in supplied for name in graph.pruned([head]).variables())

    return graph.pruned(list(filter(can_stay, graph.heads)))
