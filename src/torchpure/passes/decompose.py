"""Replaces operators by their decompositions. Each kind of call is traced once, and its graph spliced in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.symbols import SYMBOLIC, key_of
from torchpure.ir.graph import Graph, Node, Value, map_variables, variables_in
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.rewrite import KEEP, rewrite, splice
from torchpure.purify.fragments import trace_fragment

aten = torch.ops.aten
Table = Mapping[Any, Callable[..., Any]]


def decompose(graph: Graph, shapes: Shapes, table: Table, *, composites: bool = False) -> Graph:
    """With `composites`, also takes apart every composite operator that the table does not name."""
    return rewrite(graph, shapes, _Decomposer(table, composites))


class _Decomposer:
    def __init__(self, table: Table, composites: bool) -> None:
        self.table, self.composites = table, composites
        self.rules: dict[Any, Callable[..., Any] | None] = {}
        self.fragments: dict[Hashable, tuple[Graph, Any] | None] = {}
        self.open: list[Any] = []

    def rule_for(self, op: Any) -> Callable[..., Any] | None:
        if op not in self.rules:
            rule = self.table[op] if isinstance(op, OpOverload) and op in self.table else None
            if rule is None and self.composites and isinstance(op, OpOverload) and facts_of(op).composite:
                rule = op.decompose
            self.rules[op] = rule
        return self.rules[op]

    def __call__(self, builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule = self.rule_for(node.op)
        if rule is None or node.op in self.open or node.bindings:
            return KEEP
        if node.op is aten.reshape.default:
            return self._view(builder, args[0], node.result.layout.shape, args[1])
        operands = list(dict.fromkeys(variables_in(args) + variables_in(kwargs)))
        positions = {value: index for index, value in enumerate(operands)}
        key = node.op, _frozen([args, list(kwargs.items())], positions)
        if key not in self.fragments:
            self.fragments[key] = self._trace(builder.shapes, rule, operands, args, kwargs)
        fragment = self.fragments[key]
        if fragment is None:
            return KEEP
        self.open.append(node.op)
        outputs = iter(splice(builder, fragment[0], operands, self))
        self.open.pop()
        return map_variables(fragment[1], lambda _: next(outputs))

    def _trace(
        self, shapes: Shapes, rule: Callable[..., Any], operands: list[Value], args: Any, kwargs: Any
    ) -> tuple[Graph, Any] | None:
        def call(*tensors: torch.Tensor) -> Any:
            given = dict(zip(operands, tensors))
            return rule(*map_variables(args, given.__getitem__), **map_variables(kwargs, given.__getitem__))

        graph, result = trace_fragment(call, [value.layout for value in operands], shapes)
        return None if result is NotImplemented else (remove_dead_code(graph), result)

    def _view(self, builder: Builder, value: Value, shape: Any, spelled: Any) -> Value:
        """Core ATen has only `view`, which needs fitting strides."""
        layout = builder.viewed_as(value, shape)
        if layout is None:
            value = builder.packed(value)
            layout = value.layout.reshaped(shape)
        result: Value = builder.append(aten.view.default, (value, spelled), {}, layout, view=True)
        return result


def _frozen(item: Any, positions: dict[Value, int]) -> Hashable:
    if isinstance(item, Value):
        return positions[item], item.layout
    if isinstance(item, list | tuple):
        return tuple(_frozen(part, positions) for part in item)
    return type(item), key_of(item) if isinstance(item, SYMBOLIC) else repr(item)
