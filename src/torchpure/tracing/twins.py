"""Each real tensor that user code touches gets a twin without data, on first sight."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import GradientEdge

from torchpure._torch import tensors
from torchpure._torch.dispatch import (
    is_batched,
    is_batched_by_autograd,
    is_transformed,
    no_function_modes,
    outlived_its_transform,
    transforms_are_active,
)
from torchpure._torch.fakes import FakeTensor, fake_mode_is_active
from torchpure._torch.symbols import Size, key_of
from torchpure.errors import CaptureError
from torchpure.layout.layout import Layout
from torchpure.tracing import aliases
from torchpure.tracing.addresses import identity_of, storage_of, window_of
from torchpure.tracing.facades import Facades
from torchpure.tracing.standin import StandIn, computed_value
from torchpure.tracing.structure import ATOMS, Flattener, Leaf, Structure
from torchpure.tracing.subclasses import Outside, Varying, Wrapper, is_wrapper, layers_of, take_apart, unflattenable
from torchpure.tracing.trace import Handle, Storage
from torchpure.tracing.twin_gradients import mirror_autograd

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
    inner_edges: dict[int, GradientEdge] = field(default_factory=dict)
    """Likewise for each part of a wrapper that requires a gradient of its own, by its position among the parts."""

    @property
    def has_new_history(self) -> bool:
        return self.twin.grad_fn is not (self.edge and self.edge.node)


class Twins:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.lifted: list[Lifted] = []
        self.by_tensor: dict[int, torch.Tensor] = {}
        self.originals: dict[int, torch.Tensor] = {}
        """By the twin's id."""
        self.shown: dict[int, torch.Tensor] = {}
        """The originals that user code gets back in place of their twins."""
        self._names: dict[int, str] = {}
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
        self.outsides: dict[int, Outside] = {}
        """How each lifted wrapper and its twin began, by their ids."""
        self.differentiable_wrappers = False
        """Whether one requires a gradient. Without autograd nothing tracks which others then do."""
        self.facades = Facades(recorder)
        self.weights_device: torch.device | None = None
        """Where state on the meta device will be once it has data."""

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

    def show(self, result: Any) -> Any:
        """Undoes `swap`, for a result that goes back to user code."""
        if isinstance(result, tuple | list) and not self.shown.keys().isdisjoint(map(id, result)):
            return getattr(result, "_make", type(result))(map(self.show, result))
        return self.shown.get(id(result), result)

    def is_expected(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.by_tensor or self.recorder.existed_before(tensor)

    def is_traced(self, tensor: torch.Tensor) -> bool:
        kind = type(tensor)
        if isinstance(tensor, StandIn):
            return tensor.recorder is self.recorder
        if id(tensor) in self.facades.made:
            return True
        if is_transformed(tensor) and (transforms_are_active() or outlived_its_transform(tensor)):
            return True  # The capture starts outside every transform, so this one is the program's own.
        if is_batched_by_autograd(tensor):
            return True
        if kind is FakeTensor and fake_mode_is_active():
            return True  # The program works out shapes for itself.
        if not is_wrapper(kind) or not tensors.can_be_flattened(kind):
            return False
        # A wrapper that the program made around real tensors has no slot that a later call could read it from.
        if id(tensor) in self.originals or not self.recorder.existed_before(tensor):
            return True
        flatten = Flattener()
        try:
            with no_function_modes():
                take_apart(tensor, "", flatten)
        except AttributeError:
            return True  # Its constructor is still running.
        return any(isinstance(leaf, torch.Tensor) and self.is_traced(leaf) for leaf in flatten.leaves)

    def lift(self, tensor: torch.Tensor, name: str = "") -> Lifted:
        with no_function_modes():
            if is_wrapper(type(tensor)):
                lifted = self._lift_wrapper(tensor, name or self._names.get(id(tensor), ""))
            else:
                twin, handle = self._twin_of_part(tensor)
                lifted = Lifted(tensor, twin, Leaf(name), [twin], [handle], [""], tensors.version_of(tensor))
            self._positions[id(lifted.twin)] = len(self.lifted)
            self.lifted.append(lifted)
            if self.recorder.autograd:
                mirror_autograd(self.recorder, lifted)
        return lifted

    def expect_state(self, subclasses: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Once the arguments are lifted. Wrappers go next, so that a tensor read out of one is known as its part."""
        devices = {handle.layout.device for handle in self.recorder.trace.inputs}
        if len(devices) == 1:
            (self.weights_device,) = devices
        for name, tensor in subclasses:
            self._names.setdefault(id(tensor), name)
            if id(tensor) not in self.by_tensor and is_wrapper(type(tensor)) and tensors.can_be_flattened(type(tensor)):
                self.lift(tensor)

    def _lift_wrapper(self, tensor: torch.Tensor, name: str) -> Lifted:
        if not tensors.can_be_flattened(type(tensor)):
            raise self.recorder.refusal(*unflattenable(f"`{name}`" if name else "A tensor", type(tensor)))
        flatten = Flattener()
        structure = take_apart(tensor, name, flatten)
        lifted = Lifted(tensor, tensor, structure, [], [], [], tensors.version_of(tensor))
        leaves = []
        for path, leaf in zip(flatten.names, flatten.leaves):
            if isinstance(leaf, torch.Tensor):
                part, handle = self._twin_of_part(leaf)
                lifted.parts.append(part)
                lifted.handles.append(handle)
                lifted.names.append(path[len(name) :])
            # Wrappers may compare their inner tensors by identity, as jagged ones do their offsets.
            leaves.append(self.by_tensor[id(leaf)] if isinstance(leaf, torch.Tensor) else leaf)
        if id(tensor) in self.declared:
            self._let_vary(lifted)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            lifted.twin = structure.build(iter(leaves), ())
        for (real, layer), (twin, _) in zip(layers_of(tensor, structure), layers_of(lifted.twin, structure)):
            if isinstance(layer, Wrapper):
                self.by_tensor.setdefault(id(real), twin)
                self.originals[id(twin)] = self.shown[id(twin)] = real
                self.outsides[id(twin)] = Outside.of(twin, layer)
                self.outsides[id(real)] = Outside.of(real, layer)
        self.recorder.trace.has_subclasses = True
        self.differentiable_wrappers |= tensor.requires_grad
        return lifted

    def _let_vary(self, lifted: Lifted) -> None:
        inner = {key_of(size) for handle in lifted.handles for size in handle.layout.shape}
        for wrapper, layer in layers_of(lifted.tensor, lifted.structure):
            if isinstance(layer, Wrapper) and id(wrapper) in self.declared:
                layout = self.declared[id(wrapper)][0]
                if any(type(size) is not int and key_of(size) not in inner for size in layout.shape):
                    raise CaptureError(
                        f"A size of `{layer.name}` is declared dynamic, but no tensor inside that "
                        f"{layer.kind.__name__} has that size.\nDeclare it as Dim.STATIC, or pass the inner tensor."
                    )
                for index, number in enumerate((*layout.shape, *layout.strides)):
                    if isinstance(number, torch.SymInt):
                        layer.geometry.children[index] = Varying(number)

    def _twin_of_part(self, tensor: torch.Tensor) -> tuple[StandIn, Handle]:
        handle, inference = self.add_input(tensor), tensor.is_inference()
        if inference == torch.is_inference_mode_enabled():
            twin = self.recorder.standin_for(handle)
        else:
            with torch.inference_mode(inference):
                twin = self.recorder.standin_for(handle)
        earlier = self.by_tensor.setdefault(id(tensor), twin)
        if earlier is not twin:
            self.met_twice.append((self.first_handles[id(earlier)], handle))
        self.first_handles[id(twin)] = handle
        self.originals[id(twin)] = self.shown[id(twin)] = tensor
        return twin, handle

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
        if self.weights_device is not None and tensor.is_meta and self.recorder.existed_before(tensor):
            layout = Layout.make(
                layout.dtype, self.weights_device, layout.shape, layout.strides, layout.conjugate, layout.negative
            )
        if layout.symbolic:
            self.recorder.trace.shapes.adopt(layout)
        storage = Storage(*storage_of(tensor))
        storage.identity = identity_of(tensor)
        if is_batched(tensor) or (is_transformed(tensor) and tensors.unwrapped(tensor).dim() != tensor.dim()):
            storage.noting().batched = window_of(tensor)[1]
        handle = Handle.new(layout, offset, storage, tensor.requires_grad)
        batch = tensors.whole_batch(tensor)
        base = self.base_of(batch)
        handle.family.leaf = tensor.requires_grad and base.requires_grad and base.is_leaf
        handle.family = self.families.setdefault(id(base), handle.family)
        if self.recorder.live and base is not batch and tensors.is_restricted(batch):
            aliases.restrict(self.recorder, handle)
            storage.facts.version_moves += [-1] if tensors.is_spoilt(batch) else []
        self.recorder.trace.inputs.append(handle)
        self.real_parts.append(tensor)
        return handle

    def base_of(self, real: torch.Tensor) -> torch.Tensor:
        """Asking a stale view for its history may take the view again, which is no call of the program's."""
        with self.recorder.unobserved() if real.requires_grad and tensors.is_view(real) else nullcontext():
            return tensors.base_of(real)

    def keep_twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a transform's tensor, which user code must not see: a transform inside would wrap it as it is."""
        twin: torch.Tensor = self.swap(tensor)
        self.shown.pop(id(twin), None)
        return twin

    def lift_again(self, standin: StandIn) -> Handle:
        """After `functionalize` has computed a stand-in's value, that value is an input of the next trace."""
        handle = self.add_input(computed_value(standin))
        if not handle.layout.symbolic and 1 in handle.layout.shape:
            with no_function_modes():
                own = Layout.of(standin)
            # Eager compares the strides of dimensions of size 1 too, and a computed value may have any.
            if own.shape == handle.layout.shape and own.has_strides_of(handle.layout):
                handle.layout = handle.layout.reshaped(own.shape, own.strides)
        if id(standin) in self.originals:
            self.first_handles[id(standin)] = handle
        self.recorder.resume(standin, handle)
        return handle

    def hide_a_history(self) -> bool:
        """The twins of two views of one base are unrelated, so a write to one leaves the other's flag false."""
        flags: dict[Any, set[bool]] = {}
        with no_function_modes():
            for given in self.lifted:
                flags.setdefault(given.handles[0].family, set()).add(given.twin.requires_grad)
        return any(len(found) > 1 for found in flags.values())

    def position_of(self, twin: torch.Tensor) -> int | None:
        return self._positions.get(id(twin))

    def restore_versions(self) -> None:
        """A write that reaches the recorder without passing the function mode moves the real tensor's counter."""
        for lifted in self.lifted:
            if lifted.version is not None and any(handle.storage.facts.written for handle in lifted.handles):
                tensors.restore_version(lifted.tensor, lifted.version)
