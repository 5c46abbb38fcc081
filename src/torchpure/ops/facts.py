"""What an operator's schema and tags say, worked out once."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.operators import has_registered_effect, is_composite, lacks_autograd_kernel, schema_of
from torchpure.ops import exceptions

_VALUE_TAGS = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
SIZE_READS = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int)


class Facts:
    def __init__(self, op: OpOverload) -> None:
        schema = schema_of(op)
        self.op = op
        self.builtin = op.namespace in ("aten", "prims", "prim")
        self.name = schema.name.partition("::")[2] if op.namespace == "aten" else schema.name
        self.arguments = schema.arguments
        self.returns = schema.returns
        self.positions = {argument.name: index for index, argument in enumerate(self.arguments)}
        self.written = [a.name for a in self.arguments if a.alias_info is not None and a.alias_info.is_write]
        self.outs = [a.name for a in self.arguments if a.is_out] if self.builtin else []
        self.composite = is_composite(op) and self.name not in exceptions.OPAQUE_COMPOSITES
        self.differentiated_inside = not (self.builtin or self.composite) and lacks_autograd_kernel(op)
        """Whether autograd follows the calls that the kernel makes."""
        self.differentiated_inside &= bool(self.written) or any("Tensor" in str(item.type) for item in self.returns)
        self.view = (op.is_view and not self.written) or self.name in exceptions.HIDDEN_VIEWS
        self.changes_metadata = torch.Tag.inplace_view in op.tags or self.name in ("set_", "resize_", "resize_as_")
        self.pointwise = torch.Tag.pointwise in op.tags or self.name in exceptions.UNTAGGED_POINTWISE
        self.foreach = self.name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"))
        self.takes_any_strides = self.pointwise or torch.Tag.reduction in op.tags or self.name in exceptions.ANY_STRIDES
        self.may_hide_writes = self.name in exceptions.HIDDEN_WRITERS
        self.may_not_wait = self.builtin and "non_blocking" in self.positions
        self.seeded = torch.Tag.nondeterministic_seeded in op.tags
        self.depends_on_values = not _VALUE_TAGS.isdisjoint(op.tags)
        self.always_runs = (
            not (self.returns or self.written)
            or self.name in exceptions.CHECKS
            or not self.builtin  # Nothing says that another library's operator is free of side effects.
            or has_registered_effect(op)
        )

    def argument(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        position = self.positions[name]
        if position < len(args):
            return args[position]
        return kwargs.get(name, self.arguments[position].default_value)

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        return {**dict(zip(self.positions, args)), **kwargs}

    def call_form(self, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments, from arguments by name."""
        args: list[Any] = []
        rest = dict(named)
        for argument in self.arguments:
            if argument.kwarg_only or argument.name not in rest:
                break
            args.append(rest.pop(argument.name))
        return args, rest

    def written_in(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        """The arguments that this call writes, declared or not."""
        if self.may_hide_writes and ("training" not in self.positions or self.argument("training", args, kwargs)):
            hidden = [name for name in exceptions.STATISTICS if self.argument(name, args, kwargs) is not None]
            return hidden + self.written
        return self.written

    def draws(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether this call advances the random stream."""
        if not self.seeded:
            return False
        switches = (self.argument(n, args, kwargs) for n in exceptions.RANDOMNESS_SWITCHES if n in self.positions)
        return all(switch is None or not isinstance(switch, int | float) or switch for switch in switches)


@cache
def facts_of(op: OpOverload) -> Facts:
    return Facts(op)
