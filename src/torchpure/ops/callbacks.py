"""The user's own code in a graph for gradients: hooks and custom backwards. It runs during each backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchpure._torch import patches
from torchpure._torch.dispatch import transforms_are_active
from torchpure._torch.tensors import is_missing_data
from torchpure.errors import CaptureError
from torchpure.ir.graph import map_nest
from torchpure.ops.gradient_rules import with_own_version, without_gradient
from torchpure.ops.shell import Shell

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

    undo_changes: Callable[[], list[str]] = list
    """Restores the objects that the captured run has made, and names them. In eager each call has its own."""

    def run(self, function: Callable[..., Any], values: Sequence[Tensor], *args: Any) -> Any:
        try:
            result = self._substituted(function, values, args) if self.enclosed else function(*args)
        finally:
            changed = self.undo_changes()
        if changed:
            raise CaptureError(
                f"A hook or a custom backward changes `{changed[0]}`, and a program cannot make that anew for each "
                "call. Keep it in the module or in a tensor, or use torchpure.functionalize."
            )
        return result

    def _substituted(self, function: Callable[..., Any], values: Sequence[Tensor], args: Sequence[Any]) -> Any:
        try:
            with _Substitution(self, values) as mode:
                return mode.replace(function(*args))
        except RuntimeError as error:
            if not is_missing_data(error):
                raise
            raise CaptureError(
                "A hook or a custom backward reads the memory of a tensor that it closes over. Give that code a clone."
            ) from error

    def with_values(self, attributes: dict[str, Any], values: Sequence[Tensor]) -> dict[str, Any]:
        """For code that no mode sees, such as `set_rng_state`."""
        known = {id(tensor): values[index] for index, tensor in enumerate(self.enclosed) if not self.overwritten(index)}
        return {name: known.get(id(item), item) for name, item in attributes.items()}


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
            handles: list[Any] = []
            handles.append(tensor.register_hook(partial(self._run, callback, closure, handles)))

    def _run(self, callback: Callback, closure: list[Tensor], handles: list[Any], gradient: Tensor | None) -> Any:
        # A compiled program's node sends None to an input where eager would not reach that input at all.
        if gradient is None or self.removable.id not in self.registered:
            return None
        result = callback.run(callback.function, closure, gradient)
        if self.removable.id not in self.registered:  # It has removed itself, for this call.
            self.registered[self.removable.id] = callback.function
            if isinstance(gradient, Shell):
                raise CaptureError("A hook removes itself, and a backward graph cannot. Remove it outside.")
            handles.pop().remove()
        return result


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
    """For each saved tensor, then each that the code can reach: which differentiable output it is."""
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
        context.set_materialize_grads(context.rule.materializes)
        # Autograd must not check the versions of a context's attributes. But a transform follows only what is saved.
        count, context.unchecked = context.counts[2], {}
        for index in () if transforms_are_active() else range(count, len(kept)):
            if context.rule.saved_outputs[index] is None:
                context.unchecked[index], kept[index] = kept[index], None
        context.save_for_backward(*kept)
        context.save_for_forward(*kept)

    @staticmethod
    def _call(context: Any, name: str, saved: slice, arguments: Sequence[Any]) -> tuple[Any, ...]:
        rule, (inputs, _, saved_count) = context.rule, context.counts
        kept = [context.unchecked.get(index, tensor) for index, tensor in enumerate(context.saved_tensors)]
        attributes = rule.callback.with_values(rule.attributes, kept[saved_count:])
        own = _Context(attributes, kept[:saved_count][saved], context.needs_input_grad[2 : 2 + inputs])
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
