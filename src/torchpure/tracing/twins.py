"""Each real tensor that user code touches gets a twin without data, on first sight."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import GradientEdge

from torchpure._torch import tensors
from torchpure._torch.dispatch import is_batched, is_transformed, no_function_modes, transforms_are_active
from torchpure._torch.symbols import Size
from torchpure.layout.layout import Layout
from torchpure.tracing.addresses import storage_of, window_of
from torchpure.tracing.standin import StandIn, computed_value
from torchpure.tracing.structure import ATOMS, Flattener, Structure
from torchpure.tracing.subclasses import is_wrapper, take_apart
from torchpure.tracing.trace import Handle, Storage

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


@dataclass(eq=False, slots=True)
class Lifted:
    """A real tensor that became an input. A wrapper subclass has several parts."""

    tensor: torch.Tensor
    twin: torch.Tensor
    structure: Structure
    parts: list[StandIn]
    handles: list[Handle]
    names: list[str]
    """Of the parts, as suffixes of the tensor's own name."""
    version: int | None
    gradient: torch.Tensor | None = None
    gradient_was_used: bool = False
    has_hooks: bool = False
    edge: GradientEdge | None = None
    """Where a non-leaf twin's history began, before any write."""


class _NonLeaf(torch.autograd.Function):
    """Gives a twin a history, as its tensor has."""

    runs_unobserved = True

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, made: list[Any], recorder: Recorder) -> Any:
        context.recorder = recorder
        return made.pop()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        raise context.recorder.refusal(
            "`backward()` reaches a tensor that was computed outside the captured function.",
            "Compute that tensor inside the function, or detach it.",
        )


class Twins:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.lifted: list[Lifted] = []
        self.by_tensor: dict[int, torch.Tensor] = {}
        self.originals: dict[int, torch.Tensor] = {}
        """By the twin's id."""
        self.shown: dict[int, torch.Tensor] = {}
        """The originals that user code gets back in place of their twins."""
        self._positions: dict[int, int] = {}
        self.first_handles: dict[int, Handle] = {}
        """By the id of a plain twin."""
        self.real_parts: list[torch.Tensor] = []
        """What each input of the trace stands for."""
        self.families: dict[int, Any] = {}
        self.declared: dict[int, tuple[Layout, Size]] = {}
        """Symbolic layouts and offsets, by the id of a plain tensor that will be lifted."""
        self.met_twice: list[tuple[Handle, Handle]] = []
        """Inputs that are one object, so that the program may have read either for the other."""

    def swap(self, value: Any) -> Any:
        """Replaces real tensors by twins, through lists and tuples."""
        kind = type(value)
        if kind in ATOMS or (kind is StandIn and value.recorder is self.recorder):
            return value
        if kind is tuple or kind is list:
            return kind([item if type(item) in ATOMS else self.swap(item) for item in value])
        if isinstance(value, torch.Tensor):
            twin = self.by_tensor.get(id(value))
            return twin if twin is not None else value if self.is_traced(value) else self.lift(value).twin
        if kind is slice and isinstance(value.start, torch.Tensor) | isinstance(value.stop, torch.Tensor):
            return slice(self.swap(value.start), self.swap(value.stop), value.step)
        return value

    def is_traced(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, StandIn):
            return tensor.recorder is self.recorder
        if transforms_are_active() and is_transformed(tensor):
            return True  # The capture starts outside every transform, so this one is the program's own.
        if not (is_wrapper(type(tensor)) and tensors.is_traceable_wrapper_subclass(tensor)):
            return False
        if id(tensor) in self.originals:
            return True
        flatten = Flattener()
        try:
            with no_function_modes():
                take_apart(tensor, "", flatten)
        except AttributeError:
            return True  # Its constructor is still running.
        parts = [leaf for leaf in flatten.leaves if isinstance(leaf, torch.Tensor)]
        # A wrapper that the program made around real tensors has no slot that a later call could read it from.
        return any(map(self.is_traced, parts)) or not self.recorder.existed_before(tensor)

    def lift(self, tensor: torch.Tensor, name: str = "") -> Lifted:
        recorder = self.recorder
        with no_function_modes():
            flatten = Flattener()
            structure = take_apart(tensor, name, flatten)
            made = [self._twin_of_part(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in flatten.leaves]
            parts = [part for part in made if isinstance(part, StandIn)]
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                twin = structure.build(iter(made), ())
            recorder.trace.has_subclasses |= is_wrapper(type(tensor))
            handles = [recorder.handle_of(part) for part in parts]
            names = [path[len(name) :] for path, part in zip(flatten.names, made) if isinstance(part, StandIn)]
            lifted = Lifted(tensor, twin, structure, parts, handles, names, tensors.version_of(tensor))
            self.lifted.append(lifted)
            self._positions[id(twin)] = len(self.lifted) - 1
            self.by_tensor.setdefault(id(tensor), twin)
            self.originals[id(twin)] = self.shown[id(twin)] = tensor
            if recorder.autograd:
                self._mirror_autograd(lifted)
        return lifted

    def _twin_of_part(self, tensor: torch.Tensor) -> StandIn:
        handle = self.add_input(tensor)
        with torch.inference_mode(tensor.is_inference()):
            twin = self.recorder.standin_for(handle)
        earlier = self.by_tensor.setdefault(id(tensor), twin)
        if earlier is not twin:
            self.met_twice.append((self.first_handles[id(earlier)], handle))
        self.first_handles[id(twin)] = handle
        self.originals[id(twin)] = self.shown[id(twin)] = tensor
        return twin

    def add_input(self, tensor: torch.Tensor) -> Handle:
        declared = self.declared.get(id(tensor))
        if isinstance(tensor, StandIn) and tensor.recorder.closed:
            tensor = computed_value(tensor)
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            kind = "quantized" if tensor.is_quantized else "strided nested" if tensor.is_nested else tensor.layout
            raise self.recorder.refusal(
                f"A {str(kind).removeprefix('torch.')} tensor cannot be captured.",
                "Pass a dense tensor, or a wrapper subclass around dense ones.",
            )
        layout, offset = declared or (Layout.of(tensor), tensor.storage_offset())
        if layout.symbolic:
            self.recorder.trace.shapes.adopt(layout)
        storage = Storage(*storage_of(tensor))
        if is_batched(tensor) or (is_transformed(tensor) and tensors.unwrapped(tensor).dim() != tensor.dim()):
            storage.noting().batched = window_of(tensor)[1]
        handle = Handle.new(layout, offset, storage, tensor.requires_grad)
        handle.family.leaf = tensor.requires_grad and tensors.base_of(tensor).is_leaf
        handle.family = self.families.setdefault(id(tensors.base_of(tensor)), handle.family)
        self.recorder.trace.inputs.append(handle)
        self.real_parts.append(tensor)
        return handle

    def keep_twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a transform's tensor, which user code must not see: a transform inside would wrap it as it is."""
        twin: torch.Tensor = self.swap(tensor)
        self.shown.pop(id(twin), None)
        return twin

    def lift_again(self, standin: StandIn) -> Handle:
        """After `functionalize` has computed a stand-in's value, that value is an input of the next trace."""
        handle = standin.handle = self.add_input(computed_value(standin))
        if id(standin) in self.originals:
            self.first_handles[id(standin)] = handle
        assert self.recorder.made is not None
        self.recorder.made.append(weakref.ref(standin))
        return handle

    def _mirror_autograd(self, lifted: Lifted) -> None:
        if not lifted.tensor.requires_grad:
            return
        with self.recorder.unobserved():
            if tensors.base_of(lifted.tensor).is_leaf:
                lifted.twin.requires_grad_()
            else:
                _NonLeaf.apply(torch.empty(0, device="cpu", requires_grad=True), [lifted.twin], self.recorder)
                lifted.edge = GradientEdge(lifted.twin.grad_fn, 0)

    def attach_hooks(self) -> None:
        """Before the program runs a backward pass of its own."""
        for lifted in self.lifted:
            if lifted.twin.requires_grad and lifted.tensor.is_leaf and not lifted.has_hooks:
                lifted.has_hooks = True
                on_gradient, on_accumulation = tensors.hooks_of(lifted.tensor)
                for hook in on_gradient:
                    lifted.twin.register_hook(hook)
                for hook in on_accumulation:
                    lifted.twin.register_post_accumulate_grad_hook(hook)

    def position_of(self, twin: torch.Tensor) -> int | None:
        return self._positions.get(id(twin))

    def attach_gradient(self, twin: torch.Tensor) -> None:
        """Gives a twin its tensor's `.grad`, which from then on is state of the program."""
        lifted = self.lifted[self._positions[id(twin)]] if id(twin) in self._positions else None
        if lifted is not None and not lifted.gradient_was_used:
            lifted.gradient_was_used = True
            lifted.gradient = lifted.tensor.grad if lifted.tensor.is_leaf else None
            if lifted.gradient is not None:
                twin.grad = self.by_tensor.get(id(lifted.gradient))
                if twin.grad is None:
                    twin.grad = self.lift(lifted.gradient).twin

    def restore_versions(self) -> None:
        """A write that reaches the recorder without passing the function mode moves the real tensor's counter."""
        for lifted in self.lifted:
            if lifted.version is not None and any(handle.storage.facts.written for handle in lifted.handles):
                tensors.restore_version(lifted.tensor, lifted.version)
