"""Compiles a pure graph with Inductor's code generator. Neither Dynamo nor AOTAutograd takes part."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchpure._torch import OpOverload, inductor, symbols
from torchpure._torch.operators import run_composite
from torchpure.emit.fx import to_fx
from torchpure.emit.python import Function, to_python
from torchpure.ir.graph import Graph, Node, Value
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.decompose import decompose
from torchpure.passes.floats import box_floats
from torchpure.passes.stretches import compile_stretches, writes_through_views
from torchpure.passes.symbols import bind_symbols
from torchpure.passes.turns import taking_turns
from torchpure.runtime import execution
from torchpure.runtime.assumptions import where_sizes_allow
from torchpure.runtime.execution import followed_by
from torchpure.runtime.inplace import plain_write_backs, with_writes
from torchpure.stages import Stages

aten = torch.ops.aten
LARGE = 1 << 16
"""From so many bytes, writing only a part of an input gains more than cutting the graph loses."""
MOST_STRETCHES = 32
"""Each distinct one costs a run of the C++ compiler. Any more stay uncompiled."""


def executable(stages: Stages, example: list[Any], in_place: bool) -> Function:
    """From the graph's inputs to the caller's results. `in_place` says that no written input overlaps another."""
    uncompiled = partial(execution.executable, stages, example, None, in_place)
    values = [*stages.graph.inputs, *(result for node in stages.graph.nodes for result in node.results)]
    layouts = {value.layout for value in values if isinstance(value, Value)}
    if not stages.graph.nodes or any(layout.has_sign for layout in layouts):
        return uncompiled()  # Inductor's kernels read memory as it lies, without these lazy signs.
    if any(layout.device.type == "cpu" for layout in layouts) and (names := inductor.missing_cpp_compiler()):
        raise RuntimeError(
            f"Inductor needs a C++ compiler, and found none (it tried {', '.join(names)}). "
            "Install g++, or name another in the environment variable CXX."
        )
    try:
        return where_sizes_allow(stages, partial(_compile, stages, in_place), uncompiled)
    except inductor.FAILURES as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(f"torchpure runs a graph uncompiled, since Inductor failed on it: {reason}", stacklevel=2)
        return uncompiled()


def _compile(stages: Stages, in_place: bool) -> Function:
    """Inductor copies a whole input to write through a view of it, so such writes are made between its calls."""
    shapes, compiler = stages.shapes, _Compiler(stages.shapes)
    writing, epilogue = with_writes(stages, in_place)
    if _writes_parts_of_large_inputs(writing) and not any(node.bindings for node in writing.nodes):
        graph = compile_stretches(writing, shapes, compiler.with_same_strides)
        return to_python(followed_by(bind_symbols(graph, shapes), epilogue))
    write_backs = dict(plain_write_backs(stages).values()) if in_place else {}
    graph = _with_trailing_copies(compiler.decomposed(stages.graph), write_backs, epilogue)
    compiled, finish = compiler.function(graph), to_python(epilogue)

    def run(*inputs: Any) -> Sequence[Any]:
        outputs = compiled(*inputs)
        if write_backs:
            torch.autograd.graph.increment_version([inputs[position] for position in write_backs.values()])
        return finish(*inputs, *outputs)

    return run


class _Compiler:
    """Compiles equal graphs once."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.mode = inductor.new_fake_mode(shapes.environment if shapes.has_symbols else symbols.new_environment())
        self.compiled: dict[Hashable, Function] = {}

    def decomposed(self, graph: Graph) -> Graph:
        graph = decompose(graph, self.shapes, _table_for(graph, self.shapes), composites=True)
        return box_floats(graph, self.shapes)

    def function(self, graph: Graph) -> Function:
        graph = remove_dead_code(graph)
        ordered, count = taking_turns(graph), len(graph.outputs)
        if ordered is None:
            return to_python(bind_symbols(graph, self.shapes))
        module = to_fx(bind_symbols(ordered, self.shapes), [], self.mode)
        key = module.code, *(item.layout for item in graph.inputs if isinstance(item, Value))
        if key not in self.compiled and len(self.compiled) == MOST_STRETCHES:
            return to_python(bind_symbols(graph, self.shapes))
        if key not in self.compiled or graph.constants:
            self.compiled[key] = inductor.compile_module(module, self.mode)
        compiled = self.compiled[key]
        return lambda *inputs: compiled(*inputs)[:count]

    def with_same_strides(self, graph: Graph) -> Function:
        """A decomposition may give a result other strides than the calls after it expect."""
        builder = Builder(self.shapes)
        builder.graph = self.decomposed(graph)
        pairs = zip(builder.graph.outputs, graph.outputs)
        builder.graph.outputs = [builder.with_strides(new, old.layout) for new, old in pairs]
        return self.function(builder.graph)


def _table_for(graph: Graph, shapes: Shapes) -> dict[Any, Callable[..., Any]]:
    """Inductor's own, but random operators are taken apart only as eager does it."""
    table = inductor.decompositions()
    for op in {*table, *(node.op for node in graph.nodes)}:
        if isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags:
            table.pop(op, None)
            if facts_of(op).composite:
                table[op] = partial(_as_in_eager, op, shapes.has_symbols)
    return table


def _as_in_eager(op: OpOverload, symbolic: bool, /, *args: Any, **kwargs: Any) -> Any:
    return run_composite(op, args, kwargs, symbolic)


def _writes_parts_of_large_inputs(graph: Graph) -> bool:
    large = {item for item in graph.inputs if isinstance(item, Value) and _size_of(item) >= LARGE}
    return any(root in large and _size_of(view) < _size_of(root) for view, root in writes_through_views(graph))


def _size_of(value: Value) -> int:
    return (symbols.example_of(value.layout.count) or 0) * value.layout.dtype.itemsize


def _with_trailing_copies(graph: Graph, write_backs: dict[int, int], epilogue: Graph) -> Graph:
    """The form that Inductor's own re-inplacing knows. Outputs that the epilogue ignores become None."""
    copies = []
    for output, position in write_backs.items():
        target = graph.inputs[position]
        result = Value(target.layout, target)
        copies.append(Node(aten.copy_.default, (target, graph.outputs[output]), {}, result, None, effect=True))
    read = {*epilogue.outputs, *(item for node in epilogue.nodes for item in node.operands)}
    received = epilogue.inputs[len(graph.inputs) :]
    outputs = [output if given in read else None for output, given in zip(graph.outputs, received)]
    return replace(graph, nodes=graph.nodes + copies, outputs=outputs)
