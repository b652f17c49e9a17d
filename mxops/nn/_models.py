"""A whole model over both kinds of site: finding its layers, running it, and installing steps."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mxops._calibration.closeness import are_alike
from mxops._graph import Names
from mxops._graph.blocks import graph_of, set_graph
from mxops._graph.model import give_parameters, plain, widen_float16
from mxops.nn._block_runs import BlockRunner, traced
from mxops.nn._block_sites import block_site
from mxops.nn._graph_runs import GraphRunner
from mxops.nn._graph_sites import GraphSite, finish_installing, graph_sites
from mxops.nn._repeated_calls import count_calls
from mxops.nn._sites import Additions, Call, Runner, Site, complete
from mxops.nn._trees import (
    WEIGHTED,
    blocks_in,
    clear_compiled_graphs,
    copy_model,
    has_weights,
    input_names,
    predict,
    walk,
)

import numpy as np
from mxnet import gluon


def float_copy(net: gluon.Block, function: str) -> gluon.Block:
    """On a CPU, where MXNet has no float16 layers, those become float32."""
    if not isinstance(net, gluon.Block):
        raise TypeError(f"{function} takes a Gluon Block, got {type(net).__name__}")
    net = copy_model(net)
    halves = [
        parameter
        for parameter in net.collect_params().values()
        if parameter._data and parameter.list_data()[0].dtype == np.float16
        if parameter.list_ctx()[0].device_type == "cpu"
    ]
    for block in blocks_in(net) if halves else ():
        if isinstance(block, gluon.SymbolBlock):
            give_parameters(graph := graph_of(block), plain(block))
            widen_float16(graph)
            set_graph(block, graph)
    for parameter in halves:
        parameter.cast("float32")
    return net


def find_sites(net: gluon.Block) -> list[Site]:
    sites: list[Site] = []
    for block, path in {block: path for path, block in walk(net)}.items():
        if isinstance(block, gluon.SymbolBlock):
            sites += graph_sites(block)
        elif isinstance(block, WEIGHTED) or has_weights(block.params.values()):
            sites.append(block_site(block, path, sites))
    labels = Names(())
    for site in sites:
        site.label = "" if site.obstacle else labels.new(site.name)
    return sites


def count_reads(net: gluon.Block) -> Counter[gluon.Parameter]:
    """How many blocks and nodes use each parameter."""
    reads: Counter[gluon.Parameter] = Counter()
    for block in blocks_in(net):
        if isinstance(block, gluon.SymbolBlock):
            variables = graph_of(block).variables()
            reads.update({p: len(variables[name].readers) for name, p in block.params.items()})
        else:
            reads.update(block._reg_params.values())
    return reads


def runner_for(net: gluon.Block, sites: Sequence[Site], example: list[Any]) -> Runner:
    """By its graph if it has one that gives the net's own outputs."""
    graphs = {}
    for block in blocks_in(net):
        own = [site for site in sites if isinstance(site, GraphSite) and site.block is block]
        if own and own[0].graph:
            layers = (site for site in own if not site.obstacle)
            calls = {node: Call(s, i) for s in layers for i, node in enumerate(s.nodes)}
            graphs[block] = GraphRunner(own[0].graph, input_names(block), block.params, calls)
    if net in graphs:
        return graphs[net]
    if not graphs:
        with contextlib.suppress(Exception):  # A user's block can fail on symbols in any way.
            runner = traced(net, sites, example)
            found = [each.asnumpy() for each in complete(runner.start(example))]
            if are_alike(found, predict(net, example)):
                return runner
    return BlockRunner(net, sites, graphs)


def install(net: gluon.Block, sites: list[Site], additions: Mapping[Site, Additions]) -> None:
    for site, each in additions.items():
        site.install(each)
    finish_installing(sites)
    count_calls(net)
    clear_compiled_graphs(net)
