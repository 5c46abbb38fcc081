"""Forms that survive the passes of the runtimes that take an exported program."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node, Value, map_variables, used_in, variables_in
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.passes.decompose import Table, decompose
from torchpure.passes.rewrite import KEEP, rewrite

aten = torch.ops.aten
_COPIED_OPERAND = {aten.clone.default: 0, aten.lift_fresh_copy.default: 0, aten.copy.default: 1}


def diagonal_indices(base: Tensor, offset: int, dim1: int, dim2: int) -> tuple[Tensor, Tensor]:
    steps = torch.arange(base.diagonal(offset, dim1, dim2).shape[-1], device=base.device)
    return steps + max(-offset, 0), steps + max(offset, 0)


def _diagonal_scatter(base: Tensor, new: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    indices = diagonal_indices(base, offset, dim1, dim2)
    return base.movedim((dim1, dim2), (0, 1)).index_put(indices, new.movedim(-1, 0)).movedim((0, 1), (dim1, dim2))


def _unfold(base: Tensor, dim: int, size: int, step: int) -> Tensor:
    if base.dim() == 0:
        return base.reshape(1)[:size]
    dim %= base.dim()
    starts = torch.arange(base.unfold(dim, size, step).shape[dim], device=base.device) * step
    indices = starts[:, None] + torch.arange(size, device=base.device)
    if base.dim() == 1 and base.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return base[indices]  # Torch 2.13 has no `index_select` for these.
    return torch.unflatten(base.index_select(dim, indices.flatten()), dim, indices.shape).movedim(dim + 1, -1)


OUTSIDE_CORE: Table = {aten.diagonal_scatter.default: _diagonal_scatter, aten.unfold.default: _unfold}
"""Lowering emits these, but Core ATen lacks them and PyTorch's default table keeps them, so ExecuTorch rejects them."""


def portable(graph: Graph, shapes: Shapes, written: Sequence[Value], state: Collection[Value | None]) -> Graph:
    """`written` are the inputs that the first outputs go back to, and `state` those that the consumer holds."""
    if written:
        graph = _with_late_writes(_with_lasting_copies(graph, shapes, set(written)), shapes, written)
    if single := {v for v in written if v in state and v.layout.count == 1 and not v.layout.dtype.is_complex}:
        graph = _with_opaque_reads(graph, shapes, single)
    if any(node.op in OUTSIDE_CORE for node in graph.nodes):
        graph = decompose(graph, shapes, OUTSIDE_CORE)
    return graph


def with_lasting_checks(graph: Graph) -> Graph:
    """An unused call stays for the error that it may raise. fx would drop it, unless an assertion reads its result."""
    checks = [node for node in graph.nodes if node.effect and isinstance(node.op, OpOverload) and node.results]
    checks = [node for node in checks if facts_of(node.op).builtin and not facts_of(node.op).seeded]
    if not checks:
        return graph
    used = used_in(graph)
    unused = {node for node in checks if isinstance(node.results[0], Value) and used.isdisjoint(node.results)}
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if node in unused:
            nodes.append(Node(aten._assert_tensor_metadata.default, node.results[:1], {}, None, node.origin, True))
    return replace(graph, nodes=nodes)


def _with_opaque_reads(graph: Graph, shapes: Shapes, single: set[Value]) -> Graph:
    """AOTInductor 2.13 takes a buffer of one element for a constant, written or not, unless a reduction reads it."""
    reads: dict[Value, Value] = {}

    def rule(builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if single.isdisjoint(node.operands) or node.op is aten.as_strided.default:  # That reads the memory around it.
            return KEEP
        for value in node.operands:
            if value in single and value not in reads:
                reads[value] = builder.call(aten.amax.default, value, list(range(len(value.layout.shape))), True)
        args, kwargs = (map_variables(nest, lambda value: reads.get(value, value)) for nest in (args, kwargs))
        return builder.repeat(node, args, kwargs, False)

    return rewrite(graph, shapes, rule)


def _with_lasting_copies(graph: Graph, shapes: Shapes, written: set[Value]) -> Graph:
    """AOTInductor drops the `clone` of a buffer that it then overwrites. It keeps a `where`."""
    snapshots: set[Value] = set()
    for node in graph.nodes:
        if node.op in _COPIED_OPERAND:
            source = node.args[_COPIED_OPERAND[node.op]]
            if (source.base or source) in written or (source.base or source) in snapshots:
                snapshots.add(node.result)
    builder = Builder(shapes)
    lasting = {}
    for output in dict.fromkeys(variables_in(graph.outputs)):
        if (output.base or output) in snapshots:
            builder.origin = graph.nodes[-1].origin  # To `unflatten`, an earlier one would be a new call.
            always = builder.call(aten.full.default, [], True, dtype=torch.bool, device=output.layout.device)
            lasting[output] = builder.call(aten.where.self, always, output, output)
    outputs = map_variables(graph.outputs, lambda output: lasting.get(output, output))
    return replace(graph, nodes=graph.nodes + builder.graph.nodes, outputs=outputs)


def _with_late_writes(graph: Graph, shapes: Shapes, written: Sequence[Value]) -> Graph:
    """`unflatten` writes an input as soon as its new value is made, and lets what follows read that input instead."""
    made: dict[Any, int] = {}
    last_read: dict[Any, int] = {}
    for position, node in enumerate(graph.nodes):
        made.update(dict.fromkeys(node.results, position))
        last_read.update((operand.base or operand, position) for operand in node.operands)
    results = graph.outputs[len(written) :]
    viewed = {value.base for value in variables_in(results)}
    builder = Builder(shapes)
    builder.origin = graph.nodes[-1].origin if graph.nodes else None
    news = [
        builder.call(aten.clone.default, new) if last_read.get(old, -1) > made.get(new, inf) or new in viewed else new
        for old, new in zip(written, graph.outputs)
    ]
    # A result that is the written input itself stays that.
    copies = dict(zip(graph.outputs, news))
    results = map_variables(results, lambda value: copies.get(value, value))
    return replace(graph, nodes=graph.nodes + builder.graph.nodes, outputs=news + results)
