"""Records views, and operators that change which window a tensor shows."""

from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch.symbols import Size, guarded, simplified, surely
from torchpure._torch.tensors import is_inference, storage_identity
from torchpure.ir.graph import map_nest, variables_in
from torchpure.layout.layout import Layout
from torchpure.ops import exceptions
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.results import Result
from torchpure.ops.twins import with_same_arguments
from torchpure.tracing.trace import DETACHING, Call, Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

aten = torch.ops.aten
UNSAFE_SPLITS = (aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
"""Autograd takes each of their pieces for a new tensor, with a version counter of its own."""
_MOVING = ("t", "transpose", "as_strided")
_TANGLING = (aten.expand.default, aten.unfold.default)


def record_view(recorder: Recorder, facts: Facts, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    handles = view_handles(recorder, facts, args, kwargs)
    if facts.op not in DETACHING and facts.name not in exceptions.HIDDEN_VIEWS:
        if type(handles) is not Handle or not handles.view.tracked:  # type: ignore[union-attr]
            for handle in variables_in([handles]):
                restrict(recorder, handle)
    if facts.op is aten.detach.default and tensor.is_inference() and not torch.is_inference_mode_enabled():
        standin = recorder.standin_for(handles)  # It keeps this version counter, as eager's gets one.
        standin.take_layout(handles.layout, handles.offset, like=tensor)
        return standin
    # A view of the same dtype is an inference tensor exactly if its base is one, whatever the mode.
    if torch.is_inference_mode_enabled() != tensor.is_inference() and facts.op is not aten.view.dtype:
        with torch.inference_mode(tensor.is_inference()):
            return map_nest(handles, Handle, recorder.standin_for)
    return map_nest(handles, Handle, recorder.standin_for)


def restrict(recorder: Recorder, view: Handle) -> None:
    view.restricted = view.storage.noting().restricted = recorder.trace.has_restricted_views = True


def view_handles(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    parent: Handle = args[0]
    if facts.op is aten.as_strided.default:
        shape, strides, offset = (facts.argument(name, args, kwargs) for name in ("size", "stride", "storage_offset"))
        return _strided(recorder, parent, shape, strides, offset)
    inference = recorder.trace.shapes.infer(facts, args, kwargs)
    call = recorder.add(facts.op, args, kwargs)
    try:
        call.result = map_nest(inference.result, Result, lambda result: _child(call, parent, result))
    except RuntimeError:
        recorder.trace.nodes.pop()  # The program may catch the error and go on.
        raise
    return call.result


def _child(call: Call, parent: Handle, result: Result) -> Handle:
    offset, sizes = parent.offset, (parent.layout.dtype.itemsize, result.layout.dtype.itemsize)
    if sizes[0] != sizes[1]:
        if offset * sizes[0] % sizes[1] != 0:
            raise RuntimeError(
                f"The storage offset must be divisible by {sizes[1] // sizes[0]} to view "
                f"{parent.layout.dtype} as {result.layout.dtype}, but it is {offset}"
            )
        offset = offset * sizes[0] // sizes[1]
    moved = result.offset
    return _derived(call, parent, result.layout, offset if type(moved) is int and not moved else offset + moved)


def _derived(call: Call, parent: Handle, layout: Layout, offset: Size) -> Handle:
    handle = Handle(layout, offset, parent.storage, parent.family.for_view(call.op, call.tracked))
    handle.parent, handle.view = parent, call
    if parent.restricted:
        handle.restricted = call.op not in DETACHING and facts_of(call.op).name not in exceptions.HIDDEN_VIEWS
    handle.tangled = parent.tangled or call.op in _TANGLING
    return handle


def detached(recorder: Recorder, parent: Handle) -> Handle:
    handle: Handle = view_handles(recorder, facts_of(aten.detach.default), (parent,), {})
    return handle


def _strided(recorder: Recorder, parent: Handle, shape: Any, strides: Any, offset: Size | None) -> Handle:
    if len(shape) != len(strides):
        raise RuntimeError("mismatch in length of strides and shape")
    if any(surely(number < 0) for number in (*shape, *strides, offset or 0)):
        raise RuntimeError(f"as_strided: negative sizes, strides and offsets are invalid: {shape}, {strides}, {offset}")
    if offset is not None:
        parent.storage.noting().offset_matters = True
    layout, offset = parent.layout.reshaped(shape, strides), simplified(parent.offset if offset is None else offset)
    needed = (offset + layout.span) * layout.dtype.itemsize
    holds = surely if parent.storage.space is not None else guarded  # Each call checks an input's storage.
    if not layout.empty and holds(needed > capacity_of(parent)):
        others = (given.storage for given in recorder.trace.inputs if given.storage is not parent.storage)
        if any(other.place == parent.storage.place and other.facts.grown_from is not None for other in others):
            cause = "`as_strided` reaches memory that `resize_` of another input has added."
            raise recorder.refusal(cause, "Take the window of the tensor that was resized.")
        raise RuntimeError(
            f"setStorage: sizes {list(shape)}, strides {list(strides)} and storage offset {offset}, requiring "
            f"a storage size of {needed}, are out of bounds for storage of size {capacity_of(parent)}"
        )
    return window(recorder, parent, layout, offset)


def window(recorder: Recorder, parent: Handle, layout: Layout, offset: Size) -> Handle:
    """Any window on the parent's storage, within the parent's elements or not."""
    recorder.trace.stride_readers.add(parent)
    call = recorder.add(aten.as_strided.default, (parent, layout.shape, layout.strides, offset), {})
    handle = call.result = _derived(call, parent, layout, simplified(offset))
    handle.tangled = layout.overlaps_itself
    parent.storage.noting().windows.append(handle)
    return handle


def capacity_of(handle: Handle) -> Size:
    storage = handle.storage
    if storage.capacity is not None:
        return storage.capacity
    return storage.origin.layout.span * storage.origin.layout.dtype.itemsize


def uninitialised(recorder: Recorder, layout: Layout) -> Handle:
    options = {"dtype": layout.dtype, "device": layout.device}
    if layout.contiguous:
        return recorder.handle_of(recorder.record(facts_of(aten.empty.memory_format), (layout.shape,), options))
    made = recorder.record(facts_of(aten.empty_strided.default), (layout.shape, layout.strides), options)
    return recorder.handle_of(made)


def resized(recorder: Recorder, handle: Handle, layout: Layout, offset: Size | None = None) -> Handle:
    """As `resize_`: the storage grows if it must, and keeps its bytes."""
    offset = handle.offset if offset is None else offset
    needed, capacity = (offset + layout.span) * layout.dtype.itemsize, capacity_of(handle)
    if not layout.empty and not surely(needed <= capacity):
        handle.storage.capacity = needed if surely(capacity == 0) else torch.sym_max(needed, capacity)
        noted = handle.storage.noting()
        noted.grown_from = capacity if noted.grown_from is None else noted.grown_from
    return window(recorder, handle, layout, offset)


def check_version_moves(tensor: torch.Tensor, handle: Handle) -> None:
    """An inference tensor has no version counter, unless it was detached outside inference mode."""
    if is_inference(tensor) and not torch.is_inference_mode_enabled():
        if not (handle.family.detached and handle.view is not None and handle.view.tangents and handle.is_base):
            raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")


def change_metadata(recorder: Recorder, facts: Facts, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    handle: Handle = args[0]
    resizes = facts.name in ("resize_", "resize_as_", "_resize_output_")
    if handle.family.requires_grad and torch.is_grad_enabled():
        if resizes or facts.name == "set_" or handle.family.leaf or handle.storage.facts.restricted:
            recorder.need_autograd()  # Autograd may forbid the change, and says so best itself.
    elif handle.storage.facts.restricted and handle.storage.origin.family.requires_grad and recorder.grad_mode.ambient:
        recorder.need_autograd()  # The change moves a version, which may spoil a view.
    if resizes:
        shape = args[1].layout.shape if isinstance(args[1], Handle) else args[1]
        new = _resize(recorder, handle, shape, kwargs.get("memory_format"))
        handle.storage.noting().forbids_leaf |= new is not handle and handle is handle.storage.origin
    elif facts.name == "set_":
        new = _set(recorder, facts, args, kwargs)
    elif (view := with_same_arguments(facts.op, facts.name.removesuffix("_"))) is not None:
        if view is not aten.detach.default:
            check_version_moves(tensor, handle)
        new = view_handles(recorder, facts_of(view), args, kwargs)
        if view is not aten.detach.default:
            note_reshaped(recorder, new, tensor.requires_grad)
    else:
        raise recorder.refusal(f"{facts.op} changes a tensor's metadata in an unknown way.", "Use a view instead.")
    recorder.rebind(tensor, new)
    return tensor


def note_reshaped(recorder: Recorder, new: Handle, requires_grad: bool = False) -> None:
    """The view takes its parent's place, as after `t_`. Even under `no_grad` the tensor keeps its history."""
    assert new.parent is not None and new.view is not None
    family = new.family = new.parent.family
    if family.leaf and family.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("a view of a leaf Variable that requires grad is being used in an in-place operation.")
    if (requires_grad or family.requires_grad) and not new.view.tracked and facts_of(new.view.op).name in _MOVING:
        recorder.trace.lost_gradient = "it transposes a tensor in place under no_grad, unseen by that tensor's history"
    noted = new.storage.noting()
    noted.forbids_leaf |= new.view.tracked and family is new.storage.origin.family
    new.view.tracked = True
    noted.reshaped[new] = with_same_arguments(new.view.op, f"{facts_of(new.view.op).name}_")
    if family.versioned:
        noted.last_write = len(recorder.trace.nodes) - 1
        noted.version_moves.append(noted.last_write)


def _resize(recorder: Recorder, handle: Handle, shape: Any, memory_format: torch.memory_format | None) -> Handle:
    layout = handle.layout.reshaped(shape)
    if memory_format is not None:
        options = {"dtype": layout.dtype, "device": layout.device, "memory_format": memory_format}
        layout = recorder.trace.shapes.infer(facts_of(aten.empty.memory_format), (shape,), options).result.layout
    elif layout.has_shape_of(handle.layout):
        return handle
    return resized(recorder, handle, layout)


def _set(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Handle:
    target: Handle = args[0]
    source = args[1]
    if not isinstance(source, Handle):
        if storage_identity(source) not in recorder.storages:
            raise recorder.refusal("`set_` is given a storage from outside the program.", "Give it a tensor instead.")
        source = recorder.storages[storage_identity(source)][1]
    elif source.layout.dtype != target.layout.dtype:
        raise RuntimeError(
            f"Could not set tensor of type {source.layout.dtype} to a tensor of type {target.layout.dtype}"
        )
    if (source.layout.conjugate, source.layout.negative) != (target.layout.conjugate, target.layout.negative):
        raise recorder.refusal(
            "`set_` is given a tensor with another conjugate or negative bit, and would keep its target's.",
            "Call resolve_conj() and resolve_neg() on both first.",
        )
    if facts.op is aten.set_.source_Tensor:
        return source if source.family.requires_grad and target.family.requires_grad else detached(recorder, source)
    source.storage.noting().offset_matters = True
    source = _as_dtype(recorder, detached(recorder, source), target.layout.dtype)
    if facts.op is aten.set_.source_Storage:
        return window(
            recorder, source, target.layout.reshaped([capacity_of(source) // target.layout.dtype.itemsize]), 0
        )
    offset, shape, strides = (facts.argument(name, args, kwargs) for name in ("storage_offset", "size", "stride"))
    return resized(recorder, source, target.layout.reshaped(shape, strides or None), offset)


def _as_dtype(recorder: Recorder, handle: Handle, dtype: torch.dtype) -> Handle:
    """A handle of this dtype on the same storage, with the same signs."""
    if handle.layout.dtype == dtype:
        return handle
    start = window(recorder, handle, handle.layout.reshaped([0]), 0)
    bits = {aten._conj.default: handle.layout.conjugate, aten._neg_view.default: handle.layout.negative}
    flips = [(op,) for op, is_set in bits.items() if is_set]  # A dtype view takes no tensor with a sign.
    for op, *args in (*flips, (aten.view.dtype, dtype), *flips):
        start = view_handles(recorder, facts_of(op), (start, *args), {})
    return start
