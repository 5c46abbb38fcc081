"""Handlers for the functions and properties that read or change autograd's state. None reaches a dispatch mode."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import redispatch_function

from torchpure._torch import dispatch, tensors
from torchpure.errors import CaptureError
from torchpure.ir.graph import items_in, map_nest
from torchpure.ops.facts import facts_of
from torchpure.tracing import aliases, ancestry, gradient_events, twin_gradients
from torchpure.tracing.spending import spending
from torchpure.tracing.standin import StandIn, parts_of
from torchpure.tracing.subclasses import is_wrapper
from torchpure.tracing.trace import Handle, is_differentiable

if TYPE_CHECKING:
    from torchpure.tracing.interception import Interceptor
    from torchpure.tracing.recorder import Recorder

Handler = Callable[["Interceptor", Any, Any, dict[str, Any]], Any]
LOST_VIEW = (
    "Autograd loses track of this view, since it or its base was detached or reshaped in place.",
    "Use the operator without the underscore.",
)


def _set_grad_enabled(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    mode.recorder.grad_mode.notice(args[0])
    function(*args)


def _get_data(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(args[0], StandIn) and args[0].is_inference() and not torch.is_inference_mode_enabled():
        function = Tensor.detach  # In eager both get a version counter, which lets them be written.
    result = function(*args)
    for part in parts_of(result):
        part.handle = aliases.detached(mode.recorder, mode.recorder.handle_of(part))
        part.handle.family.versioned = False
    return result


def _set_data(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not all(isinstance(tensor, StandIn) for tensor in args):
        raise mode.recorder.refusal("`.data =` involves a tensor subclass.", "Use `copy_` under torch.no_grad().")
    gradient_events.set_data(mode.recorder, *args)


def _check_known_history(recorder: Recorder, tensor: Tensor) -> None:
    if recorder.autograd and isinstance(tensor, StandIn) and is_differentiable(tensor.dtype):
        if recorder.trace.writes_an_input and not tensor.requires_grad and recorder.twins.hide_a_history():
            cause = "The program asks about a history, after a write has given one to inputs that share a base."
            raise recorder.refusal(cause, "Pass the base, and take the views inside.")


def _get_requires_grad(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    recorder = mode.recorder
    if not isinstance(args[0], StandIn):
        if is_wrapper(type(args[0])) and recorder.twins.differentiable_wrappers:
            recorder.trace.reads_requires_grad = True
            recorder.need_autograd()
        return bool(function(*args))
    recorder.trace.reads_requires_grad = True
    _check_known_history(recorder, args[0])
    return bool(function(*args)) if recorder.autograd else recorder.handle_of(args[0]).family.requires_grad


def _set_requires_grad(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    gradient_events.set_requires_grad(mode.recorder, args[0], wanted)
    return args[0]


def _detach_in_place(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    gradient_events.detach_in_place(mode.recorder, args[0])
    return args[0]


def _reshape_in_place(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd takes a stand-in's views again by their calls, not their strides, so a base must keep its shape.

    The object therefore becomes a view of what it was.
    """
    recorder, (tensor, *rest) = mode.recorder, args
    if not (recorder.autograd and isinstance(tensor, StandIn) and tensors.must_keep_shape(tensor)):
        return mode.run(function, args, kwargs)
    before = aliases.view_handles(recorder, facts_of(torch.ops.aten.alias.default), (recorder.handle_of(tensor),), {})
    view = getattr(Tensor, function.__name__.removesuffix("_"))(tensor, *rest, **kwargs)
    aliases.note_reshaped(recorder, view.handle)
    tensors.swap_contents(tensor, view)
    tensor.handle, view.handle = view.handle, before
    torch.autograd.graph.increment_version(tensor)
    recorder.became_views.add(id(tensor))
    return tensor


def make_leaf(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs | {"requires_grad": False})
    gradient_events.set_requires_grad(mode.recorder, result, True)
    return result


def _ask_autograd(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.need_autograd()
    return function(*args, **kwargs)


def _ask_of_history(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.trace.reads_requires_grad = True
    _check_known_history(mode.recorder, args[0])
    return _ask_autograd(mode, function, args, kwargs)


def _note_question(recorder: Recorder, tensor: Tensor, name: str, ask: Callable[[Tensor], bool]) -> None:
    if name in recorder.names and (position := recorder.twins.position_of(tensor)) is not None:
        recorder.questions[position, name] = ask


def _is_leaf(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _note_question(mode.recorder, args[0], "is_leaf", _getter("is_leaf"))
    return _ask_of_history(mode, function, args, kwargs)


def _is_inference(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _note_question(mode.recorder, args[0], "is_inference", Tensor.is_inference)
    return function(*args)


def _get_history(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _note_question(mode.recorder, args[0], "grad_fn", _getter("is_leaf"))
    node = _ask_of_history(mode, function, args, kwargs)
    mode.recorder.history_nodes += [] if node is None or hasattr(node, "replays_hooks") else [node]
    return node


def _use_gradient(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.need_autograd()
    twin_gradients.attach_gradient(mode.recorder.twins, args[0])
    return function(*args)


def _hook(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.need_autograd()
    tensors.is_spoilt(args[0])  # Asking renews a stale view's history, without which PyTorch crashes on a hook.
    removable = function(*args, **kwargs)
    gradient_events.add_hook(mode.recorder, args[0], *args[1:], removable=removable, **kwargs)
    return removable


def _hook_accumulation(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    cause = "The program registers a hook for a gradient's accumulation, and a graph cannot."
    return mode.recorder.without_trace(function, args, kwargs, cause, "Register it once, outside the function.")


def _from_forward_pass(recorder: Recorder, twins: Any) -> Any:
    """While a backward pass is recorded: the forward pass's stand-ins for these, which alone have its history."""
    originals = map_nest(twins, Tensor, lambda twin: recorder.twins.originals.get(id(twin), twin))
    found = items_in(originals, Tensor)
    return originals if found and all(isinstance(item, StandIn) and item.recorder.closed for item in found) else None


def _check_reshaped(recorder: Recorder, results: Any, targets: Any) -> None:
    """In eager, a base's older views follow it through `t_`. A stand-in has become one more view beside them."""
    for target in items_in([targets], StandIn):
        if id(target) in recorder.became_views and (new := recorder.handle_of(target)).is_base:
            later = takewhile(partial(is_not, new.view), reversed(recorder.trace.nodes))
            used = [*map(recorder.handle_of, items_in([results], StandIn)), *(h for c in later for h in c.operands)]
            for step in (handle for handle in used if isinstance(handle, Handle) and handle.family is new.family):
                while step is not new and step.parent is not None:
                    step = step.parent
                if step is not new:
                    raise recorder.refusal(*LOST_VIEW)


def _backward(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stays on during the backward pass, whose hooks and custom backwards are user code too."""
    recorder = mode.recorder
    recorder.need_autograd()
    if recorder.gap_in_history is not None:
        raise CaptureError(recorder.gap_in_history)
    recorder.trace.reads_inference_mode |= recorder.grad_mode.ambient_inference  # There its results get no history.
    twin_gradients.attach_hooks(recorder.twins)
    if function is torch.autograd.grad and (earlier := _from_forward_pass(recorder, args[:2])):
        args, kwargs = [*earlier, *args[2:]], kwargs | {"retain_graph": True}  # It may be recorded again.
    else:
        inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
        _check_reshaped(recorder, args[0], inputs)
        ancestry.note_differentiation(recorder, args[0], inputs)
    frees = function is not torch.autograd.grad and not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
    if function is not torch.autograd.grad:
        for lifted in list(recorder.twins.lifted):
            if lifted.twin.requires_grad:
                twin_gradients.attach_gradient(recorder.twins, lifted.twin)
    if kwargs.get("create_graph") and recorder.packs_tensors:
        # Autograd gives an unpacked tensor its old history, and the trace shows only what the hooks did to it.
        recorder.need_history("it differentiates twice through a checkpoint or saved-tensor hooks")
    wanted, recorder.grad_mode.wanted = recorder.grad_mode.wanted, bool(kwargs.get("create_graph"))
    try:
        spends = spending(recorder, args[0], kwargs.get("inputs")) if frees else nullcontext()
        with spends, torch.autograd.set_multithreading_enabled(False), mode:
            return redispatch_function(function, (), tuple(args), kwargs)
    finally:
        recorder.grad_mode.wanted = wanted


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _setter(name: str) -> Any:
    return getattr(Tensor, name).__set__


AUTOGRAD_HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys([Tensor.backward, torch.autograd.backward, torch.autograd.grad], _backward),
    **dict.fromkeys([tensors.get_base, tensors.is_view, _getter("output_nr")], _ask_of_history),
    **dict.fromkeys([_getter("grad"), _setter("grad")], _use_gradient),
    **dict.fromkeys([_setter("requires_grad"), Tensor.requires_grad_], _set_requires_grad),
    **dict.fromkeys([Tensor.register_hook, Tensor.retain_grad], _hook),
    **dict.fromkeys([Tensor.detach_, torch.detach_], _detach_in_place),
    **{getattr(Tensor, name): _reshape_in_place for name in ("t_", "transpose_", "squeeze_", "unsqueeze_")},
    **{getattr(Tensor, name): _reshape_in_place for name in ("swapaxes_", "swapdims_", "as_strided_")},
    Tensor.register_post_accumulate_grad_hook: _hook_accumulation,
    dispatch.set_grad_enabled: _set_grad_enabled,
    tensors.get_version: _ask_autograd,
    _getter("data"): _get_data,
    _setter("data"): _set_data,
    _getter("requires_grad"): _get_requires_grad,
    _getter("is_leaf"): _is_leaf,
    Tensor.is_inference: _is_inference,
    _getter("grad_fn"): _get_history,
}
