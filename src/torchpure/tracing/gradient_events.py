"""Records what changes gradients and no value: hooks, new leaves, `detach_` and `.data =`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import tensors
from torchpure._torch.autograd import is_held
from torchpure._torch.dispatch import no_function_modes
from torchpure._torch.symbols import surely_equal
from torchpure.ops import gradient_rules
from torchpure.ops.callbacks import Hook
from torchpure.tracing import aliases
from torchpure.tracing.standin import StandIn, parts_of
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def regrade(recorder: Recorder, rule: Callable[..., Any], targets: list[Handle], *operands: Any) -> None:
    """Gives the targets the history that `rule(targets, *operands)` returns. Their values stay."""
    call = recorder.add(rule, (targets, *operands), {})
    call.written, call.tracked = targets, True
    for handle in targets:
        handle.storage.noting().regraded = True


def add_hook(recorder: Recorder, tensor: torch.Tensor, hook: Any = None, *, removable: Any) -> None:
    """Without a hook, records `retain_grad`."""
    callback, closure = recorder.backward_code.callback_for(hook, {})
    recorder.trace.hooks_an_input |= hook is not None and id(tensor) in recorder.twins.originals
    if not isinstance(tensor, StandIn):
        return
    rule = Hook(None if hook is None else callback, removable)
    recorder.backward_code.objects.append(rule.registered)
    handle = recorder.handle_of(tensor)
    recorder.add(rule, (handle, closure), {}).tracked = True
    if recorder.twins.first_handles.get(id(tensor), handle) is not handle:
        recorder.trace.lost_gradient = "it puts a hook on an input after changing that input's metadata"
    if handle in recorder.trace.successors.values():
        recorder.trace.lost_gradient = "it puts a hook on a tensor after assigning that tensor's `.data`"
    if tensor.temporary is not None:
        tensor.temporary[0].note_hook(tensor.temporary[1])
    if tensor.was_bypassed:
        recorder.trace.lost_gradient = "it hooks a view or a written tensor that it used before Python read a value"
    noted = handle.storage.noting()
    noted.regraded, noted.hooked[handle] = True, handle.is_base and not _is_input_view(recorder, handle)


def _is_input_view(recorder: Recorder, handle: Handle) -> bool:
    real = [part for given, part in zip(recorder.trace.inputs, recorder.twins.real_parts) if given is handle]
    with no_function_modes():
        return any(recorder.twins.base_of(part) is not part for part in real)


def set_requires_grad(recorder: Recorder, tensor: torch.Tensor, wanted: bool) -> None:
    simulated = isinstance(tensor, StandIn) and recorder.handle_of(tensor).family.requires_grad
    if wanted or (simulated and not recorder.autograd):
        recorder.need_autograd()
    before = tensor.requires_grad
    if wanted and before:
        return
    if wanted and _has_older_views(recorder, tensor):
        cause = "The program makes a tensor require a gradient, and still holds a view that it took before."
        refusal = recorder.refusal(cause, "Call requires_grad_() first, or on the result of detach().")
        if id(tensor) not in recorder.twins.originals:
            raise refusal
        recorder.unwritable[recorder.handle_of(tensor).storage.place] = refusal
    if recorder.live and wanted != before and id(tensor) in recorder.twins.originals:
        recorder.without_trace(torch.Tensor.requires_grad_, (tensor, wanted), {}, "", "")
        tensor.requires_grad = wanted
        return
    if wanted and _has_other_windows(recorder, tensor):
        cause = "The program makes an input require a gradient, which it has reshaped or which another one views."
        raise recorder.refusal(cause, "Call requires_grad_() outside, or on the result of detach().")
    tensor.requires_grad = wanted
    if not isinstance(tensor, StandIn) or tensor.requires_grad != wanted:  # A view has its base's flag too.
        return
    handle = recorder.handle_of(tensor)
    if not wanted:
        tensor.handle = aliases.detached(recorder, handle)
        tensor.handle.family.frozen = handle if before else None
    elif handle.family.frozen is not None:
        tensor.handle = handle.family.frozen
    else:
        is_input = handle is handle.storage.origin and handle.storage.space is not None
        leaf = tensor.handle = handle if is_input else aliases.detached(recorder, handle)
        leaf.family.leaf = leaf.family.requires_grad = recorder.trace.makes_leaves = True
        leaf.storage.noting().made_leaves[leaf] = handle.is_base and not _is_input_view(recorder, handle)
        regrade(recorder, gradient_rules.require_gradients if is_input else gradient_rules.as_leaves, [leaf])


def _has_older_views(recorder: Recorder, tensor: torch.Tensor) -> bool:
    """They would seem to require a gradient too, and get one only after a write."""
    if not (isinstance(tensor, StandIn) and is_held(tensor) and tensors.unviewed(tensor) is tensor):
        return False
    handle = recorder.handle_of(tensor)
    is_viewed = tensor.computed is not None or any(
        view.parent is handle for call in recorder.trace.nodes for view in call.results if isinstance(view, Handle)
    )
    return is_viewed and handle.family.frozen is None


def _has_other_windows(recorder: Recorder, tensor: torch.Tensor) -> bool:
    """For an input whose flag the program has not itself cleared."""
    first = recorder.twins.first_handles.get(id(tensor))
    if first is None or (handle := recorder.handle_of(tensor)).family.frozen is not None:
        return False
    real = recorder.twins.originals[id(tensor)]
    with no_function_modes():
        is_base = any(part is not real and recorder.twins.base_of(part) is real for part in recorder.twins.real_parts)
    return is_base or (
        (handle.layout is not first.layout or handle in handle.storage.facts.reshaped) and not recorder.live
    )


def detach_in_place(recorder: Recorder, tensor: torch.Tensor) -> None:
    recorder.need_autograd()
    real = recorder.twins.originals.get(id(tensor))
    with no_function_modes():
        changes_input = real is not None and (tensor.requires_grad or recorder.twins.base_of(real) is not real)
    if changes_input:
        cause = "The program detaches an input in place, and a graph cannot."
        recorder.without_trace(torch.Tensor.detach_, (tensor,), {}, cause, "Use detach(), or do that outside.")
        tensor.detach_()
        return
    if real is not None:  # It has no history to lose, and must get the one that a later write gives it.
        recorder.trace.reads_requires_grad = True
        for part in parts_of(tensor):
            recorder.handle_of(part).storage.noting().detached_in_place = True
        return
    before = [recorder.handle_of(part) for part in parts_of(tensor)]
    tensors.swap_contents(tensor, tensor.detach()) if id(tensor) in recorder.became_views else tensor.detach_()
    for part, handle in zip(parts_of(tensor), before):
        part.handle = aliases.detached(recorder, handle)


def set_data(recorder: Recorder, tensor: StandIn, data: StandIn) -> None:
    """The tensor takes other memory and keeps its own history."""
    old, given = recorder.handle_of(tensor), recorder.handle_of(data)
    if given.storage is old.storage and given.layout is old.layout and surely_equal(given.offset, old.offset):
        return  # As at the end of `tensor.data -= 1`.
    new = aliases.detached(recorder, given)
    new.family.requires_grad, new.family.leaf = old.family.requires_grad, old.family.leaf
    recorder.rebind(tensor, new)
    tensor.take_layout(new.layout, new.offset, like=data)
    recorder.trace.successors[old] = new
    if new.layout.has_shape_of(old.layout) and new.layout.dtype == old.layout.dtype:
        regrade(recorder, gradient_rules.with_gradients_of, [new], [old])
    elif old.family.requires_grad or tensor.requires_grad:
        recorder.trace.lost_gradient = "`.data =` changes the shape or dtype of a tensor that requires a gradient"
    else:
        recorder.trace.reads_requires_grad = True
