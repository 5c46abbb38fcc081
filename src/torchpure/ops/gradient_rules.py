"""Functions that change a gradient and no value. They appear only in graphs that are built for gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from torchpure._torch import patches
from torchpure._torch.dispatch import transforms_are_active
from torchpure._torch.tensors import base_of
from torchpure.errors import CaptureError
from torchpure.ir.graph import map_nest
from torchpure.layout.layout import Layout

aten = torch.ops.aten


def with_own_version(tensor: Tensor) -> Tensor:
    """The same memory and history, in a tensor that autograd takes for no view."""
    alias: Tensor = aten._unsafe_view.default(tensor, tensor.shape)
    return alias


def as_base(tensor: Tensor) -> Tensor:
    return tensor if base_of(tensor) is tensor else with_own_version(tensor)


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
    grafted: Tensor = _Graft.apply(without_gradient(value), carrier, own_tangent)  # type: ignore[no-untyped-call]
    return grafted


class _GraftOnView(_Graft):
    @staticmethod
    def forward(value: Tensor, carrier: Tensor, own_tangent: bool) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def jvp(context: Any, of_value: Tensor, of_carrier: Tensor, _: None) -> Tensor:
        return of_value.view_as(of_value)


def as_hooked_view(view: Tensor, carrier: Tensor) -> Tensor:
    """For a result whose hook is on the carrier. After a write eager would skip the hook, and here autograd raises."""
    if not carrier.requires_grad:
        return view
    result: Tensor = _GraftOnView.apply(view, carrier, True)  # type: ignore[no-untyped-call]
    return result


def is_hooked_view(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn.name().startswith(_GraftOnView.__name__)


class _NoDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, name: str, *sources: Tensor) -> Tensor:
        return with_own_version(value)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.operator = inputs[1]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(f"{context.operator} writes its arguments, so it has no derivative.")

    @staticmethod
    def jvp(context: Any, of_value: Tensor, *_: Any) -> Tensor:
        return torch.zeros_like(of_value)  # As in eager, where forward mode does not see the operator.


def without_derivative(value: Tensor, name: str, sources: Sequence[Tensor]) -> Tensor:
    """The value, with a history through which a backward pass fails."""
    result: Tensor = _NoDerivative.apply(value, name, *sources)  # type: ignore[no-untyped-call]
    return result


def overwrite(new: Tensor, old: Tensor) -> Tensor:
    """The new value, and a gradient of zero for the old one, as `copy_` gives."""
    return torch.where(torch.ones((), dtype=torch.bool, device=new.device), new, old)


def once_each(value: Tensor, window: Tensor) -> Tensor:
    """For a copy into a window that shows some element twice. Autograd would give both the element's gradient."""
    if not value.requires_grad or not (layout := Layout.of(window)).overlaps_itself:
        return value
    numbers = torch.arange(window.numel(), device=layout.device).view(layout.shape)
    owners = numbers.new_empty_strided(layout.shape, layout.strides).copy_(numbers)
    return torch.where(owners == numbers, value, without_gradient(value))


def shared_evenly(value: Tensor, strides: Sequence[Any]) -> Tensor:
    """Where these strides show an element several times, each gets an equal part of the gradient of any."""
    span = Layout.make(value.dtype, value.device, value.shape, strides).span
    places = torch.arange(span, device=value.device).as_strided(value.shape, strides).flatten()  # type: ignore[arg-type]
    sums, counts = (
        value.new_zeros(span).index_add(0, places, item.flatten())[places] for item in (value, torch.ones_like(value))
    )
    return graft(value.contiguous(), (sums / counts).view(value.shape), True)


def with_gradients_of(values: list[Tensor], carriers: list[Tensor]) -> list[Tensor]:
    return [graft(value, carrier) for value, carrier in zip(values, carriers)]


def as_leaves(values: list[Tensor]) -> list[Tensor]:
    return values if transforms_are_active() else [value.detach().requires_grad_() for value in values]


def with_data(leaf: Tensor, value: Tensor) -> Tensor:
    """A new leaf that the program has written under `no_grad`. Only the leaf itself collects its gradient."""
    if not (leaf.requires_grad and leaf.is_leaf) or transforms_are_active():
        return value
    leaf.data = value.detach()
    return leaf


def require_gradients(inputs: list[Tensor]) -> list[Tensor]:
    return inputs if transforms_are_active() else [tensor.requires_grad_() for tensor in inputs]


@dataclass(eq=False)
class Saving:
    """Marks the start of a block whose tensors are saved through hooks, or without any are computed again."""

    hooks: Any

    def __call__(self) -> None:
        pass

    def run(self, body: Callable[..., Any], may_draw: bool, *operands: Any) -> Any:
        if self.hooks is not None:
            with self.hooks:
                return body(*operands)
        if transforms_are_active():
            return body(*operands)
        return checkpoint(body, *operands, use_reentrant=False, preserve_rng_state=may_draw)


def end_of_saving() -> None:
    pass


def is_rule(op: Any) -> bool:
    return getattr(op, "__module__", None) == __name__


Overwritten = Callable[[int], bool]
"""Says of a rule's tensor, by its position, whether the program writes it later."""


class _Substitution(TorchFunctionMode):
    def __init__(self, callback: Callback, values: Sequence[Tensor]) -> None:
        super().__init__()
        self.overwritten, self.values = callback.overwritten, values
        self.positions = {id(tensor): position for position, tensor in enumerate(callback.enclosed)}

    def _value_of(self, tensor: Tensor) -> Tensor:
        position = self.positions.get(id(tensor))
        if position is not None and self.overwritten(position):
            raise CaptureError(
                f"A hook or a custom backward uses a tensor of shape {tuple(self.values[position].shape)} that the "
                "program writes afterwards, and only its earlier value is kept. Give that code a clone."
            )
        return tensor if position is None else self.values[position]

    def replace(self, nest: Any) -> Any:
        return map_nest(nest, Tensor, self._value_of)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self.replace(args), **self.replace(kwargs or {}))


@dataclass(eq=False)
class Callback:
    """User code that runs during backward, and the tensors of the capture that it closed over."""

    function: Any
    enclosed: Sequence[Tensor]
    overwritten: Overwritten

    def run(self, function: Callable[..., Any], values: Sequence[Tensor], *args: Any) -> Any:
        if not self.enclosed:
            return function(*args)
        with _Substitution(self, values) as mode:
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
            _ = tensor.grad_fn  # Renews a stale view's history.
            tensor.register_hook(partial(self._run, callback, closure))

    def _run(self, callback: Callback, closure: list[Tensor], gradient: Tensor | None) -> Any:
        # A compiled program's node sends None to an input where eager would not reach that input at all.
        skips = gradient is None or self.removable.id not in self.registered
        return None if skips else callback.run(callback.function, closure, gradient)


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
    takes_tensor: list[bool]
    """For each of the Function's arguments."""
    positions: list[int | None]
    """For each of the Function's outputs, its place among the differentiable ones."""
    outputs: list[tuple[Any, torch.dtype, torch.device] | None]
    saved_outputs: list[int | None]
    """For each saved tensor, which differentiable output it is."""
    saved_for_backward: int
    """The rest were saved for forward mode."""
    overwritten: Overwritten
    """Of the saved tensors."""
    materializes: bool
    """Whether a missing gradient arrives as zeros."""
    hooks: tuple[dict[int, Any], dict[int, Any]]
    """What the program has put on the Function's node, to run before and after it. Module hooks work so."""

    def __call__(
        self, values: list[Tensor], inputs: list[Any], saved: list[Any], closure: list[Tensor]
    ) -> list[Tensor]:
        counts = len(inputs), len(values), len(saved)
        return list(_Replayed.apply(self, counts, *inputs, *map(without_gradient, values), *saved, *closure))  # type: ignore[no-untyped-call]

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
        context.set_materialize_grads(context.rule.materializes)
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
        if any(map(rule.overwritten, range(rule.saved_for_backward))):
            raise overwritten_error(f"a tensor that was saved for {rule}")
        given = tuple(
            gradients[position] if position is not None else _zeros(*output) if output and rule.materializes else None
            for position, output in zip(rule.positions, rule.outputs)
        )
        before, after = rule.hooks
        for hook in before.values():
            given = hook(given) or given
        name = "vjp" if "vjp" in vars(rule.function) else "backward"
        results = _Replayed._call(context, name, slice(rule.saved_for_backward), given)
        if len(results) < inputs or any(extra is not None for extra in results[inputs:]):
            raise RuntimeError(f"{rule} returned {len(results)} gradients for {inputs} inputs")
        results = results[:inputs]
        for hook in after.values():
            results = _hooked(hook, results, given, rule.takes_tensor, context.needs_input_grad[2:])
        return None, None, *results, *[None] * (context.total - inputs)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        rule = context.rule
        results = _Replayed._call(
            context, "jvp", slice(rule.saved_for_backward, None), tangents[2 : 2 + context.counts[0]]
        )
        return tuple(result for result, position in zip(results, rule.positions) if position is not None)


def _hooked(
    hook: Any, results: Sequence[Any], given: Any, takes_tensor: list[bool], needed: Sequence[bool]
) -> tuple[Any, ...]:
    """A node's hook sees one gradient for each tensor argument, and may return others."""
    seen = tuple(
        result if need else None for result, is_tensor, need in zip(results, takes_tensor, needed) if is_tensor
    )
    changed = iter(hook(seen, given) or seen)
    return tuple(next(changed) if is_tensor else None for is_tensor in takes_tensor)


def overwritten_error(tensor: str) -> RuntimeError:
    """Starts as eager's does."""
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {tensor}"
    )


def _zeros(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    static = [size if isinstance(size, int) else 1 for size in shape]
    return torch.zeros(static, dtype=dtype, device=device)
