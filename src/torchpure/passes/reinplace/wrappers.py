"""Pure calls that copy an operand and write the copy."""

from collections.abc import Callable
from typing import Any

import torch

from torchpure._torch import operators
from torchpure.ir.graph import Node, Value
from torchpure.ops.facts import facts_of

aten = torch.ops.aten
Emit = Callable[..., Any]
"""Appends a call, given its operator, arguments and result, and returns the result."""


def is_custom_write(node: Node) -> bool:
    """`auto_functionalized_v2`, with its written arguments given as whole bases or by strides."""
    if "_all_bases" not in node.kwargs or node.op is not operators.auto_functionalized():
        return False
    return not any(name.endswith(("_slice_dim", "_alias")) for name in node.kwargs)


def updated_operands(node: Node) -> list[tuple[Value, Value]]:
    """Each operand that the call starts from a copy of, with the result that the copy becomes."""
    if node.op is aten.clone.default:
        return [(node.args[0], node.result)]
    if is_custom_write(node):
        bases = node.kwargs["_all_bases"]
        return list(zip(bases, node.result[len(node.result) - len(bases) :]))
    return []


def call_custom_write(node: Node, kwargs: dict[str, Any], emit: Emit) -> None:
    """Calls the operator itself, on the bases in `kwargs`."""
    facts, bases = facts_of(node.args[0]), kwargs["_all_bases"]

    def window(prefix: str) -> Value | None:
        if kwargs[f"{prefix}_base_index"] is None:
            return None
        base: Value = bases[kwargs[f"{prefix}_base_index"]]
        if f"{prefix}_size" not in kwargs:
            return base
        shape, strides, offset = (kwargs[f"{prefix}_{part}"] for part in ("size", "stride", "storage_offset"))
        # Without an offset of its own, `as_strided` starts where its operand does.
        count, root = base.layout.count, base.base or base
        flat = emit(aten.view.default, (base, [-1]), Value(base.layout.reshaped([count]), root))
        rest = emit(aten.slice.Tensor, (flat, 0, offset), Value(base.layout.reshaped([count - offset]), root))
        result = Value(base.layout.reshaped(shape, strides), root)
        emit(aten.as_strided.default, (rest, shape, strides), result)
        return result

    def written(name: str) -> Any:
        if f"_{name}_length" not in kwargs:
            return window(f"_{name}")
        length = kwargs[f"_{name}_length"]
        return None if length is None else [window(f"_{name}_{index}") for index in range(length)]

    given = [name for name in facts.positions if name in kwargs or name in facts.written]
    args, named = facts.call_form({name: written(name) if name in facts.written else kwargs[name] for name in given})
    own = node.result[: len(facts.returns)]
    emit(facts.op, args, own[0] if len(own) == 1 else own or None, named, effect=True)
