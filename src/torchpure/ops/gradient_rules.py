"""Functions that change a gradient and no value. They appear only in graphs that are built for gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchpure._torch.autograd import saves_first_operand
from torchpure._torch.dispatch import transforms_are_active, vmap_randomness
from torchpure._torch.tensors import base_of, restore_version, version_of, whole_batch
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


def shift_versions(tensors: Sequence[Tensor], steps: int) -> None:
    """A view that is taken between two opposite shifts seems to be older than a write."""
    for tensor in () if transforms_are_active() else tensors:
        if (version := version_of(tensor)) is not None:
            restore_version(tensor, version + steps)


def without_gradient(tensor: Tensor) -> Tensor:
    """As under `no_grad`. Unlike `detach`, that lets forward-mode tangents through."""
    with torch.no_grad():
        return with_own_version(tensor)


def cut_off(tensor: Tensor) -> Tensor:
    """As a view that is taken under `no_grad`: it requires a gradient if its base does, and passes none on."""
    with torch.no_grad():
        view = tensor.view_as(tensor)
    return with_own_version(view)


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
    if transforms_are_active() and vmap_randomness():  # One value for all samples would sum their gradients.
        value = overwrite(value, carrier.detach())
    grafted: Tensor = _Graft.apply(without_gradient(value), carrier, own_tangent)
    return grafted


class _GraftOnView(_Graft):
    @staticmethod
    def forward(value: Tensor, carrier: Tensor, own_tangent: bool) -> Tensor:
        return value[...]  # `view_as` would change the strides of dimensions of size 1, which `copy_` compares.

    @staticmethod
    def jvp(context: Any, of_value: Tensor, of_carrier: Tensor, _: None) -> Tensor:
        return of_value[...]


def as_detached(view: Tensor, carrier: Tensor) -> Tensor:
    return view.detach()


def as_cut_off(view: Tensor, carrier: Tensor) -> Tensor:
    return cut_off(view)


def as_hooked_view(view: Tensor, carrier: Tensor) -> Tensor:
    """For a result whose hook is on the carrier. After a write eager would skip the hook, and here autograd raises."""
    if not whole_batch(carrier).requires_grad:
        return view
    result: Tensor = _GraftOnView.apply(view, carrier, True)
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
    result: Tensor = _NoDerivative.apply(value, name, *sources)
    return result


class _Final(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        raise RuntimeError(
            "A write has no second derivative in memory of which a view has a hook. Use the operator without the "
            "underscore, or hook the base."
        )

    @staticmethod
    def jvp(context: Any, tangent: Tensor) -> Tensor:
        return tangent


def forbid_second_derivative(written: list[Tensor]) -> None:
    """Eager saves an overwritten view with its old history, so only a second derivative meets that view's hooks."""

    def final(gradients: Any, _: Any) -> Any:
        return tuple(_Final.apply(item) if item is not None and item.requires_grad else item for item in gradients)

    for node in (whole_batch(tensor).grad_fn for tensor in written):
        if node is not None and saves_first_operand(node):
            node.register_hook(final)


def parts_of_empty(tensor: Tensor) -> Tensor:
    """`view_as_real` rejects most strides of an empty gradient, and a slice's derivative makes a new one."""
    parts: Tensor = aten.slice.Tensor(torch.view_as_real(tensor), -1, 0, 2)
    return parts


def overwrite(new: Tensor, old: Tensor) -> Tensor:
    """The new value, contiguous, and a gradient of zero for the old one, as `copy_` gives."""
    return torch.where(torch.ones((), dtype=torch.bool, device=new.device), new, old).contiguous()


def once_each(value: Tensor, window: Tensor) -> Tensor:
    """For a copy into a window that shows some element twice. Autograd would give both the element's gradient."""
    if not whole_batch(value).requires_grad or not (layout := Layout.of(window)).overlaps_itself:
        return value
    numbers = torch.arange(window.numel(), device=layout.device).view(layout.shape)
    owners = numbers.new_empty_strided(layout.shape, layout.strides).copy_(numbers)
    return torch.where(owners == numbers, value, without_gradient(value))


def shared_evenly(value: Tensor, strides: Sequence[Any]) -> Tensor:
    """Where these strides show an element several times, each gets an equal part of the gradient of any."""
    span = Layout.make(value.dtype, value.device, value.shape, strides).span
    places = torch.arange(span, device=value.device).as_strided(value.shape, strides).flatten()
    sums, counts = (
        value.new_zeros(span).index_add(0, places, item.flatten())[places] for item in (value, torch.ones_like(value))
    )
    return graft(value.contiguous(), (sums / counts).view(value.shape), True)


def with_gradients_of(values: list[Tensor], carriers: list[Tensor]) -> list[Tensor]:
    return [graft(value, carrier) for value, carrier in zip(values, carriers)]


def replace_data(tensors: Sequence[Tensor], data: Tensor) -> None:
    for tensor in () if transforms_are_active() else tensors:
        tensor.data = data.detach()


def write_unseen(tensor: Tensor, value: Tensor) -> None:
    if not transforms_are_active():
        tensor.data.copy_(value.detach())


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


def needs_no_gradient(operands: list[Tensor]) -> bool:
    """Only in a trace: lowering knows the answer."""
    return not (torch.is_grad_enabled() and any(operand.requires_grad for operand in operands))


def reject_history(kind: type[Exception], message: str, operand: Tensor) -> None:
    if operand.requires_grad:
        raise kind(message)


def collect_for(tensor: Tensor, leaf: Tensor) -> None:
    """Makes the tensor require a gradient, and gives it those of the leaf that has stood for it."""
    if leaf is not tensor and not transforms_are_active():
        leaf.register_hook(tensor.requires_grad_().backward)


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
