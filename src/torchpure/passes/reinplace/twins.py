"""Finds the operator that writes what a pure call returns."""

from functools import cache
from typing import Any, NamedTuple

import torch

from torchpure._torch import OpOverload
from torchpure.ir.graph import Node, Value, variables_in
from torchpure.ops.facts import facts_of
from torchpure.ops.twins import overloads_named, pure_twin, twin_arguments

aten = torch.ops.aten


class InPlace(NamedTuple):
    op: OpOverload
    named: dict[str, Any]
    """The arguments, under the names of `op`."""
    pairs: list[tuple[Value, Value]]
    """Each operand that is written, with the pure result that it then holds."""


@cache
def _writing_twin(op: OpOverload) -> OpOverload | None:
    if op is aten.copy.default:
        return aten.copy_.default
    stem = facts_of(op).name.removesuffix("_functional")
    name = f"__i{stem[2:]}" if stem.startswith("__") else f"{stem}_"
    for twin in overloads_named(name) if op.namespace == "aten" else ():
        facts = facts_of(twin)
        only_writes = facts.written and all(result.alias_info is not None for result in facts.returns)
        if only_writes and not (facts.changes_metadata or facts.outs) and pure_twin(twin) is op:
            return twin
    return None


def in_place_form(node: Node) -> InPlace | None:
    twin = _writing_twin(node.op) if isinstance(node.op, OpOverload) and not node.bindings else None
    if twin is None:
        return None
    named = twin_arguments(facts_of(node.op), twin, node.args, node.kwargs)
    targets, results = variables_in([named.get(name) for name in facts_of(twin).written]), node.results
    if len(targets) != len(results) or not all(map(fits, targets, results, strict=True)):
        return None
    return InPlace(twin, named, list(zip(targets, results)))


def fits(target: Any, value: Any) -> bool:
    """Whether the value can take the target's memory as it is."""
    if not (isinstance(target, Value) and isinstance(value, Value)):
        return False
    first, second = target.layout, value.layout
    signed = first.conjugate or first.negative or second.conjugate or second.negative
    return (first.dtype, first.device) == (second.dtype, second.device) and first.has_shape_of(second) and not signed
