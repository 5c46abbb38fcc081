"""Functions that change a gradient and no value. They appear only in graphs that are built for gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchpure._torch import patches
from torchpure._torch.dispatch import transforms_are_active
from torchpure.ir.graph import map_nest

aten = torch.ops.aten


def with_own_version(tensor: Tensor) -> Tensor:
    """The same memory and history, in a tensor that autograd takes for no view."""
    alias: Tensor = aten._unsafe_view.default(tensor, tensor.shape)
    return alias


def expire(tensors: Sequence[Tensor]) -> None:
    """Eager overwrites these later, so a backward pass that needs them must fail as eager's does."""
    if not transforms_are_active():
        torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])


def without_gradient(tensor: Tensor) -> Tensor:
    """As under `no_grad`. Unlike `detach`, that lets forward-mode tangents through."""
    with torch.no_grad():
        return with_own_version(tensor)


class _Graft(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, carrier: Tensor, own_tangent: bool) -> Tensor:
        return with_own_version(value)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.own_tangent = inputs[2]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, gradient, None

    @staticmethod
    def jvp(context: Any, of_value: Tensor, of_carrier: Tensor, _: None) -> Tensor:
        return (of_value if context.own_tangent else of_carrier).clone()


def graft(value: Tensor, carrier: Tensor, own_tangent: bool = False) -> Tensor:
    """The value, with its gradient going to the carrier: what a write that autograd does not see leaves."""
    grafted: Tensor = _Graft.apply(without_gradient(value), carrier, own_tangent)
    return grafted


def overwrite(new: Tensor, old: Tensor) -> Tensor:
    """The new value, and a gradient of zero for the old one, as `copy_` gives."""
    return torch.where(torch.ones((), dtype=torch.bool, device=new.device), new, old)


def with_gradients_of(values: list[Tensor], carriers: list[Tensor]) -> list[Tensor]:
    return [graft(value, carrier) for value, carrier in zip(values, carriers)]


def as_leaves(values: list[Tensor]) -> list[Tensor]:
    return values if transforms_are_active() else [value.detach().requires_grad_() for value in values]


def require_gradients(inputs: list[Tensor]) -> list[Tensor]:
    return inputs if transforms_are_active() else [tensor.requires_grad_() for tensor in inputs]


class _Substitution(TorchFunctionMode):
    def __init__(self, values: dict[int, Tensor]) -> None:
        super().__init__()
        self.values = values

    def replace(self, nest: Any) -> Any:
        return map_nest(nest, Tensor, lambda tensor: self.values.get(id(tensor), tensor))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self.replace(args), **self.replace(kwargs or {}))


@dataclass(eq=False)
class Callback:
    """User code that runs during backward, and the stand-ins that it closed over at capture."""

    function: Any
    standins: Sequence[Tensor]

    def run(self, function: Callable[..., Any], values: Sequence[Tensor], *args: Any) -> Any:
        if not self.standins:
            return function(*args)
        with _Substitution(dict(zip(map(id, self.standins), values))) as mode:
            return mode.replace(function(*args))


@dataclass(eq=False)
class Hook:
    callback: Callback | None
    """None for `retain_grad`."""
    removable: Any

    def __post_init__(self) -> None:
        self.registered = self.removable and self.removable.hooks_dict_ref()

    def __call__(self, tensor: Tensor, closure: list[Tensor]) -> None:
        callback = self.callback
        if not tensor.requires_grad:
            return
        if callback is None:
            tensor.retain_grad()
        elif self.removable.id in self.registered:
            tensor.register_hook(lambda gradient: callback.run(callback.function, closure, gradient))


class _Context:
    """What a custom Function's `backward` and `jvp` get: the attributes from capture, and this call's tensors."""

    def __init__(self, attributes: dict[str, Any], saved: Sequence[Any], needs_input_grad: Sequence[bool]) -> None:
        vars(self).update(attributes)
        self.saved_tensors, self.needs_input_grad = tuple(saved), tuple(needs_input_grad)


@dataclass(eq=False)
class CustomBackward:
    function: Any
    callback: Callback
    attributes: dict[str, Any]
    positions: list[int | None]
    """For each of the Function's outputs, its place among the differentiable ones."""
    outputs: list[tuple[Any, torch.dtype, torch.device] | None]
    saved_outputs: list[int | None]
    """For each saved tensor, which differentiable output it is."""
    saved_for_backward: int
    """The rest were saved for forward mode."""

    def __call__(
        self, values: list[Tensor], inputs: list[Any], saved: list[Any], closure: list[Tensor]
    ) -> list[Tensor]:
        counts = len(inputs), len(values), len(saved)
        return list(_Replayed.apply(self, counts, *inputs, *map(without_gradient, values), *saved, *closure))

    def __repr__(self) -> str:
        return f"{self.function.__name__}.backward"


class _Replayed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: CustomBackward, counts: tuple[int, int, int], *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(map(with_own_version, tensors[counts[0] : counts[0] + counts[1]]))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.rule, context.counts, *tensors = inputs
        kept = tensors[context.counts[0] + context.counts[1] :]
        for index, position in enumerate(context.rule.saved_outputs):
            kept[index] = kept[index] if position is None else output[position]
        context.total = len(tensors)
        context.save_for_backward(*kept)
        context.save_for_forward(*kept)

    @staticmethod
    def _call(context: Any, name: str, saved: slice, arguments: Sequence[Any]) -> tuple[Any, ...]:
        rule, (inputs, _, saved_count) = context.rule, context.counts
        kept = context.saved_tensors
        own = _Context(rule.attributes, kept[:saved_count][saved], context.needs_input_grad[2 : 2 + inputs])
        result = rule.callback.run(patches.static_member(rule.function, name), kept[saved_count:], own, *arguments)
        return result if isinstance(result, tuple) else (result,)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        rule, inputs = context.rule, context.counts[0]
        given = [
            gradients[position] if position is not None else output and _zeros(*output)
            for position, output in zip(rule.positions, rule.outputs)
        ]
        name = "vjp" if "vjp" in vars(rule.function) else "backward"
        results = _Replayed._call(context, name, slice(rule.saved_for_backward), given)
        if len(results) < inputs or any(extra is not None for extra in results[inputs:]):
            raise RuntimeError(f"{rule} returned {len(results)} gradients for {inputs} inputs")
        return None, None, *results[:inputs], *[None] * (context.total - inputs)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        rule = context.rule
        results = _Replayed._call(
            context, "jvp", slice(rule.saved_for_backward, None), tangents[2 : 2 + context.counts[0]]
        )
        return tuple(result for result, position in zip(results, rule.positions) if position is not None)


def _zeros(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    static = [size if isinstance(size, int) else 1 for size in shape]
    return torch.zeros(static, dtype=dtype, device=device)
