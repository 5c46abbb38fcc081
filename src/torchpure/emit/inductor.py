"""Compiles a pure graph with Inductor's code generator. Neither Dynamo nor AOTAutograd takes part."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchpure._torch import OpOverload, fakes, inductor, symbols
from torchpure._torch.operators import run_composite
from torchpure.emit.fx import to_fx
from torchpure.ir.graph import Graph, Node, Value, map_variables
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.on_copies import describe_call, draw_on_copies
from torchpure.ops.twins import pure_twin, twin_arguments
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.decompose import decompose
from torchpure.passes.rewrite import KEEP, rewrite
from torchpure.passes.symbols import bind_symbols
from torchpure.runtime import execution
from torchpure.runtime.assumptions import where_sizes_allow
from torchpure.runtime.execution import Function, plain_function
from torchpure.runtime.inplace import _plain_write_backs, with_writes
from torchpure.stages import Stages

aten = torch.ops.aten
LARGE = 1 << 16
"""From so many bytes, writing only a part of an input gains more than Inductor's graph passes would."""


def executable(stages: Stages, example: list[Any], in_place: bool) -> Function:
    """From the graph's inputs to the caller's results. `in_place` says that no written input overlaps another."""
    uncompiled = partial(execution.executable, stages, example, None, in_place)
    values = [*stages.graph.inputs, *(result for node in stages.graph.nodes for result in node.results)]
    layouts = {value.layout for value in values if isinstance(value, Value)}
    if not stages.graph.nodes or any(layout.conjugate or layout.negative for layout in layouts):
        return uncompiled()  # Inductor's kernels read memory as it lies, without these lazy signs.
    if any(layout.device.type == "cpu" for layout in layouts) and (names := inductor.missing_cpp_compiler()):
        raise RuntimeError(
            f"Inductor needs a C++ compiler, and found none (it tried {', '.join(names)}). "
            "Install g++, or name another in the environment variable CXX."
        )
    return where_sizes_allow(stages, partial(_compile, stages, in_place), uncompiled)


def _compile(stages: Stages, in_place: bool) -> Function:
    shapes = stages.shapes
    graph = decompose(stages.graph, shapes, _table(stages), composites=True)
    graph = remove_dead_code(rewrite(graph, shapes, _opaque_draw))
    write_backs = _plain_write_backs(stages) if in_place else {}
    decomposed = copy.copy(stages)
    decomposed.graph = graph
    writing, epilogue = with_writes(decomposed, in_place)
    writes = _writes_parts_of_large_inputs(writing)
    graph = _with_lowered_writes(writing) if writes else _with_trailing_copies(graph, writing, write_backs.values())
    for output, _ in write_backs.values():
        graph.outputs[output] = graph.outputs[output] if _is_read(epilogue, len(graph.inputs) + output) else None

    mode = fakes.new_fake_mode(shapes.environment if shapes.has_symbols else symbols.new_environment())
    module = to_fx(bind_symbols(graph, shapes), [], mode)
    compiled, finish = inductor.compile_module(module, mode, _is_ordered, writes), plain_function(epilogue)
    written = [position for _, position in write_backs.values()]

    def run(*inputs: Any) -> Sequence[Any]:
        outputs = compiled(list(inputs))
        if written:
            torch.autograd.graph.increment_version([inputs[position] for position in written])
        return finish(*inputs, *outputs)

    return run


def _is_read(graph: Graph, position: int) -> bool:
    given = graph.inputs[position]
    return given in graph.outputs or any(given in node.operands for node in graph.nodes)


# The random stream


def _table(stages: Stages) -> dict[Any, Callable[..., Any]]:
    """Inductor's own, but random operators are taken apart only as eager does it."""
    table = inductor.decompositions()
    for op in {*table, *(node.op for node in stages.graph.nodes)}:
        if isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags:
            table.pop(op, None)
            if facts_of(op).composite:
                table[op] = partial(_as_in_eager, op, stages.shapes.has_symbols)
    return table


def _as_in_eager(op: OpOverload, symbolic: bool, /, *args: Any, **kwargs: Any) -> Any:
    return run_composite(op, args, kwargs, symbolic)


def _opaque_draw(builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Which element gets which number depends on strides, and Inductor chooses its own."""
    if not (isinstance(node.op, OpOverload) and node.effect):
        return KEEP
    facts = facts_of(node.op)
    if not (facts.seeded and facts.builtin) or "dropout_p" in facts.positions:
        return KEEP
    operands = list(dict.fromkeys(Node(node.op, args, kwargs, None, None).operands))
    places = {value: (memory, 0) for memory, value in enumerate(operands)}
    recipe, numbers = describe_call(node.op, facts.named(args, kwargs), [], places)  # type: ignore[arg-type]
    results = iter(builder.append(draw_on_copies, (recipe, operands, numbers), {}, node.results, effect=True))
    return map_variables(node.result, lambda _: next(results))


def _is_ordered(op: Any) -> bool:
    return isinstance(op, OpOverload) and (
        op.namespace == "torchpure" or not (facts_of(op).builtin or facts_of(op).returns or facts_of(op).written)
    )


# Writes


def _target_of(node: Node) -> Value | None:
    writes = isinstance(node.op, OpOverload) and facts_of(node.op).written and node.args
    return node.args[0] if writes and isinstance(node.args[0], Value) else None


def _writes_parts_of_large_inputs(graph: Graph) -> bool:
    roots = {item: item for item in graph.inputs if isinstance(item, Value) and _size_of(item) >= LARGE}
    for node in graph.nodes:
        if isinstance(node.op, OpOverload) and facts_of(node.op).view and node.args[0] in roots:
            roots |= dict.fromkeys(node.results, roots[node.args[0]])
        elif (target := _target_of(node)) in roots and _size_of(target) < _size_of(roots[target]):
            return True
    return False


def _size_of(value: Value) -> int:
    return (symbols.example_of(value.layout.count) or 0) * value.layout.dtype.itemsize


def _with_trailing_copies(graph: Graph, writing: Graph, write_backs: Any) -> Graph:
    """The form that Inductor's own re-inplacing knows."""
    copies = [
        Node(
            aten.copy_.default,
            (graph.inputs[position], graph.outputs[output]),
            {},
            Value(graph.inputs[position].layout, graph.inputs[position]),
            None,
            True,
        )
        for output, position in write_backs
    ]
    outputs = [None if other is None else item for item, other in zip(graph.outputs, writing.outputs)]
    return remove_dead_code(replace(graph, nodes=graph.nodes + copies, outputs=outputs))


def _with_lowered_writes(graph: Graph) -> Graph:
    """Keeps the writes that move only a part of a tensor. An elementwise one would only hinder fusion."""
    nodes: list[Node] = []
    shared = {*graph.inputs, *graph.constants}
    renamed: dict[Value, Value] = {}
    for node in graph.nodes:
        args, kwargs = (map_variables(nest, lambda item: renamed.get(item, item)) for nest in (node.args, node.kwargs))
        target, facts = _target_of(node), facts_of(node.op) if isinstance(node.op, OpOverload) else None
        twin = pure_twin(node.op) if target is not None and node.op is not aten.copy_.default else None
        if facts is None or facts.view:
            shared.update(node.operands + node.results)
        if target is None or facts is None or twin is None or (inductor.has_lowering(node.op) and not facts.pointwise):
            nodes.append(Node(node.op, args, kwargs, node.result, node.origin, node.effect, node.bindings))
            continue
        value = Value(target.layout)
        nodes.append(
            Node(twin, *facts_of(twin).call_form(twin_arguments(facts, twin, args, kwargs)), value, node.origin)
        )
        if target in shared:
            nodes.append(Node(aten.copy_.default, (args[0], value), {}, None, node.origin, True))
        else:
            renamed[target] = value
    return replace(graph, nodes=nodes, outputs=map_variables(graph.outputs, lambda item: renamed.get(item, item)))
