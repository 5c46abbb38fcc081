"""Hands an operator's results to the program, with a history where real autograd runs above the recorder."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import OpOverload, pytree
from torchpure._torch.dispatch import no_function_modes
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, items_in
from torchpure.ir.origin import located
from torchpure.ops import control_gradients
from torchpure.ops.facts import facts_of
from torchpure.tracing.control.bodies import Recorded
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Call, Handle, Trace, is_differentiable

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def results_of(recorder: Recorder, call: Call, like: Recorded, handles: Sequence[Handle], used: Sequence[Any]) -> Any:
    """Builds what the function of `like` returned around other handles. `used` has the tensors that the bodies met."""
    known = {tensor.handle: tensor for tensor in used if isinstance(tensor, StandIn)}
    new = with_history(recorder, call, used, [recorder.standin_for(handle) for handle in call.results])
    known.update(zip(call.results, new))
    items = like.result.rebuilt(recorder, [known.get(handle, handle) for handle in handles])
    wrappers = [item for item in items if isinstance(item, torch.Tensor) and not isinstance(item, StandIn)]
    if wrappers and (sources := _sources(recorder, call, used)):
        _attach(_Recomputation(call, recorder.trace, (), _SUBCLASS), wrappers, *sources)
    shown = recorder.twins.shown
    return pytree.tree_unflatten([shown.get(id(item), item) for item in items], like.spec)


def with_history(recorder: Recorder, call: Call, used: Sequence[Any], results: list[StandIn]) -> list[StandIn]:
    """`results` stand for the call's."""
    sources = _sources(recorder, call, used)
    if not sources:
        return results
    if any(is_differentiable(handle.layout.dtype) for handle in _tracked_writes(call)):
        raise recorder.refusal(
            "The body of a branch or loop writes to a tensor from outside it, in a program that records its backward.",
            "Write under torch.no_grad(), or return the new value and write it after the body.",
        )
    known = {tensor.handle: tensor for tensor in used if isinstance(tensor, StandIn)}
    handles = list(dict.fromkeys(operand for operand in call.operands if isinstance(operand, Handle)))
    operands = [known[handle] if handle in known else recorder.standin_for(handle) for handle in handles]
    wrappers = [tensor for tensor in sources if not isinstance(tensor, StandIn)]
    obstacle = _SUBCLASS if wrappers else _obstacle(call)
    if results:
        _attach(_Recomputation(call, recorder.trace, handles, obstacle), results, *operands, *wrappers)
    return results


def _sources(recorder: Recorder, call: Call, used: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors that real autograd would differentiate the call for."""
    if not (recorder.autograd and torch.is_grad_enabled()):
        return []
    operands = set(call.operands)
    with no_function_modes():
        wanted = {id(tensor): tensor for tensor in used if isinstance(tensor, torch.Tensor) and tensor.requires_grad}
    return [tensor for tensor in wanted.values() if not isinstance(tensor, StandIn) or tensor.handle in operands]


def _calls_in(call: Call) -> list[Any]:
    return [part for body in items_in(call.args, Graph) for node in body.nodes for part in (node, *_calls_in(node))]


def _tracked_writes(call: Call) -> list[Handle]:
    plain = (inner for inner in _calls_in(call) if inner.tracked and not items_in(inner.args, Graph))
    return [h for inner in plain for h in inner.written if h in call.written and not h.family.detached]


_SUBCLASS = "it works on a tensor subclass"


def _obstacle(call: Call) -> str | None:
    """Why the bodies cannot be run again to give their gradients."""
    if call.op not in control_gradients.RULES:
        return "it has no rule for that"
    if call.written:
        return "it writes to a tensor from outside it"
    if any(
        inner.effect and isinstance(inner.op, OpOverload) and facts_of(inner.op).seeded for inner in _calls_in(call)
    ):
        return "it draws random numbers"
    windows = {
        window for handle in call.operands if isinstance(handle, Handle) for window in handle.storage.facts.windows
    }
    if any(not windows.isdisjoint(inner.results) for inner in _calls_in(call)):
        return "it calls `as_strided` on a tensor from outside it"
    return None


class _Recomputation:
    """The backward pass of one call: its pure form is run again, and differentiated."""

    def __init__(self, call: Call, trace: Trace, handles: Sequence[Handle], obstacle: str | None) -> None:
        self.call, self.handles, self.obstacle = call, handles, obstacle
        self.shapes, self.constants = trace.shapes, trace.constants

    def gradients(self, operands: Sequence[Any], wanted: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
        from torchpure.purify.standalone import as_pure_function  # Lowering comes after tracing, and imports it.

        obstacle = self.obstacle or ("a second derivative is asked for" if torch.is_grad_enabled() else None)
        if obstacle:
            cause = f"A backward pass through {self.call.op} cannot be recorded, since {obstacle}."
            raise CaptureError(f"{located(cause, self.call.origin)}\nUse torch.where, or a Python loop.")
        function = as_pure_function(self.call, self.shapes, self.constants, self.handles, wanted)
        found = iter(control_gradients.pull_back(function, operands, wanted, gradients))
        return [next(found) if flag else None for flag in wanted]


class _Attached(torch.autograd.Function):
    """Gives results that exist already their history."""

    runs_unobserved = True

    @staticmethod
    def forward(context: Any, rule: _Recomputation, results: list[Any], *operands: torch.Tensor) -> Any:
        context.rule = rule
        context.save_for_backward(*(() if rule.obstacle else operands))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, None, *context.rule.gradients(context.saved_tensors, context.needs_input_grad[2:], gradients)


def _attach(rule: _Recomputation, results: list[Any], *operands: torch.Tensor) -> None:
    _Attached.apply(rule, results, *operands)
