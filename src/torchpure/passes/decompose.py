"""Replaces operators by their decompositions. Each kind of call is traced once, and its graph spliced in."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import torch

from torchpure._torch import OpOverload
from torchpure._torch.operators import is_composite, is_lazy_table, rule_in
from torchpure._torch.symbols import SYMBOLIC, key_of
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, Node, Value, items_in, map_variables, used_in, variables_in
from torchpure.ir.origin import located
from torchpure.ops.builder import Builder
from torchpure.ops.inference import Shapes
from torchpure.passes.core_rules import CORE_RULES
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.rewrite import KEEP, rewrite, splice
from torchpure.purify.fragments import trace_fragment

aten = torch.ops.aten
Table = Mapping[Any, Callable[..., Any]]
DEPTH_LIMIT = 32


def decompose(graph: Graph, shapes: Shapes, table: Table, *, composites: bool = False) -> Graph:
    """With `composites`, also takes apart every composite operator that the table does not name."""
    return rewrite(graph, shapes, _Decomposer(table, composites, used_in(graph)))


def has_rules(table: Table | None) -> TypeGuard[Table]:
    """`bool(table)` would make PyTorch's lazy table search every library for composites."""
    return table is not None and (is_lazy_table(table) or bool(table))


class _Decomposer:
    def __init__(self, table: Table, composites: bool, used: set[Any]) -> None:
        self.table, self.composites, self.used = table, composites, used
        self.to_core = not composites and rule_in(table, aten._unsafe_view.default) is not None
        """Whether this is one of PyTorch's tables for core ATen, which all respell that view."""
        self.rules: dict[Any, Callable[..., Any] | None] = {}
        self.fragments: dict[Hashable, tuple[Graph, Any] | None] = {}
        self.open: list[Hashable] = []
        """The calls being replaced. A rule may call its own operator, as `roll`'s does for each dimension."""

    def rule_for(self, op: Any) -> Callable[..., Any] | None:
        if not isinstance(op, OpOverload):
            return None
        if op not in self.rules:
            rule = rule_in(self.table, op) or (CORE_RULES.get(op) if self.to_core else None)
            # A core table does not list the composites that may alias or write, since PyTorch never keeps those.
            unlisted = self.composites or (self.to_core and torch.Tag.maybe_aliasing_or_mutating in op.tags)
            self.rules[op] = op.decompose if rule is None and unlisted and is_composite(op) else rule
        return self.rules[op]

    def __call__(self, builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule = self.rule_for(node.op)
        if rule is None or node.bindings:
            return KEEP
        if node.op is aten.reshape.default:
            return self._view(builder, args[0], node.result.layout.shape, args[1])
        operands = list(dict.fromkeys(variables_in(args) + variables_in(kwargs)))
        positions = {value: index for index, value in enumerate(operands)}
        key = node.op, _frozen([args, list(kwargs.items())], positions)
        if key in self.open or len(self.open) > DEPTH_LIMIT:
            return KEEP
        if key not in self.fragments:
            self.fragments[key] = self._trace(builder.shapes, rule, operands, args, kwargs)
        fragment = self.fragments[key]
        if fragment is None:
            return KEEP
        _check_result(node, fragment[1])
        if self._replaces_a_used_result(node, fragment[1]):
            return KEEP
        self.open.append(key)
        outputs = iter(splice(builder, fragment[0], operands, self))
        self.open.pop()
        return map_variables(fragment[1], lambda _: next(outputs))

    def _replaces_a_used_result(self, node: Node, result: Any) -> bool:
        """PyTorch's rule for fused attention returns the weights where the kernel returns their log-sum."""
        pairs = zip(items_in([node.result], Value), items_in([result], Value))
        return any(old in self.used and len(old.layout.shape) != len(new.layout.shape) for old, new in pairs)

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


def _check_result(node: Node, result: Any) -> None:
    """Only the first result: PyTorch's own rules differ from its kernels in what they save for backward."""
    wanted, given = (next((v.layout for v in items_in([nest], Value)), None) for nest in (node.result, result))
    if wanted is None or wanted.symbolic or (given and (given.dtype, given.shape) == (wanted.dtype, wanted.shape)):
        return
    cause = f"The decomposition of {node.op} returns {given or repr(result)}, and the operator returns {wanted}."
    raise CaptureError(f"{located(cause, node.origin)}\nCorrect it, or take it out of the table.")


def _frozen(item: Any, positions: dict[Value, int]) -> tuple[Any, ...]:
    if isinstance(item, Value):
        return positions[item], item.layout
    if isinstance(item, list | tuple):
        return tuple(_frozen(part, positions) for part in item)
    return type(item), key_of(item) if isinstance(item, SYMBOLIC) else repr(item)
