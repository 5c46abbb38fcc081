"""The function mode: swaps real tensors for twins before autograd sees them, and catches what never dispatches."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchpure._torch import HigherOrderOperator, dispatch, tensors
from torchpure._torch.fakes import FakeTensor
from torchpure.ir.graph import items_in, map_nest
from torchpure.tracing import higher_order
from torchpure.tracing.autograd_handlers import LOST_VIEW, make_leaf
from torchpure.tracing.handlers import HANDLERS
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.standin import DATA_REMEDIES, StandIn, wrappers_in
from torchpure.tracing.structure import ATOMS
from torchpure.tracing.subclasses import is_wrapper

_WRITES = re.compile(r"[a-z]\w*_|__i(add|sub|mul|truediv|pow)__|__setitem__")


class Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.shown = recorder.twins.shown

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        for kind in types:
            if tensors.has_own_functions(kind) and dispatch.subclass_functions_are_on():
                return self._subclass_first(function, args, kwargs or {})
        swap, foreign = recorder.swap, False
        swapped = []
        for item in args:
            kind = type(item)
            if kind not in ATOMS and (kind is not StandIn or item.recorder is not recorder):
                # A stray fake, such as a graph's `val`, becomes an input only if an operator uses it.
                item = item if kind is FakeTensor and not recorder.twins.is_expected(item) else swap(item)
                foreign = foreign or type(item) is not StandIn
            swapped.append(item)
        named = {}
        if kwargs:
            named = {name: swap(item) for name, item in kwargs.items()}
            foreign = foreign or recorder.trace.has_subclasses
        recorder.autocast = dispatch.autocast_keys()
        if recorder.became_views and swapped and id(swapped[0]) in recorder.became_views:
            _renew_history(function, swapped[0])
        handler = HANDLERS.get(function)
        try:
            if handler is not None:
                result = handler(self, function, swapped, named)
            elif kwargs and kwargs.get("requires_grad"):
                result = make_leaf(self, function, swapped, named)
            elif foreign or recorder.has_signs or dispatch.count_dispatch_modes() > 1:
                result = self.run(function, swapped, named)
            else:
                result = function(*swapped, **named)
        except RuntimeError as error:
            if tensors.is_lost_view(error):
                raise recorder.refusal(*LOST_VIEW) from error
            if recorder.unwritable and tensors.is_forbidden_write(error):
                # A twin is its views' base. In eager that may be another tensor, and then the write is allowed.
                for handle in map(recorder.handle_of, items_in([named.get("out", swapped[:1])], StandIn)):
                    recorder.check_writable(handle)
            if not tensors.is_missing_data(error):
                raise
            cause = f"`{getattr(function, '__name__', function)}` needs the data of a tensor, and a capture has none."
            result = recorder.without_trace(function, swapped, named, cause, DATA_REMEDIES)
        return self.shown.get(id(result), result) if type(result) is StandIn else recorder.twins.show(result)

    def _subclass_first(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A subclass's `__torch_function__` runs next, and the calls that it makes come back here.

        That of a wrapper reads and caches its sizes and inner tensors, so it must be given the twin.
        """
        swapped = False

        def twin_of(tensor: Tensor) -> Tensor:
            nonlocal swapped
            twin: Tensor = self.recorder.swap(tensor) if is_wrapper(type(tensor)) else tensor
            swapped |= twin is not tensor
            return twin

        args, kwargs = map_nest(args, Tensor, twin_of), map_nest(kwargs, Tensor, twin_of)
        if not swapped:
            return NotImplemented
        with self:
            result = function(*args, **kwargs)
        return self.recorder.twins.show(result)

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a function whose arguments are swapped already, and may be of any kind."""
        if isinstance(function, HigherOrderOperator) and function is not dispatch.custom_function_call:
            with self:
                return higher_order.record(self.recorder, function, args, kwargs)
        if self.recorder.autograd:
            return function(*args, **kwargs)
        wrappers = wrappers_in([*args, *kwargs.values()])
        if not wrappers and dispatch.count_dispatch_modes() <= 1 and not self._meets_signs(args):
            return function(*args, **kwargs)
        # Only autograd knows which writes to a wrapper it forbids.
        watched = [(w, tensors.version_of(w)) for w in wrappers if self.recorder.twins.differentiable_wrappers]
        # Eager takes composites apart before a subclass or the program's own mode sees them, or a sign is resolved.
        with dispatch.with_autograd():
            result = function(*args, **kwargs)
        may_forbid = torch.is_grad_enabled() or self.recorder.trace.has_restricted_views
        if may_forbid and any(tensors.version_of(w) != version for w, version in watched):
            self.recorder.need_autograd()
        return result

    def _meets_signs(self, args: Sequence[Any]) -> bool:
        return self.recorder.has_signs and any(item.is_conj() or item.is_neg() for item in items_in(args, StandIn))


def _renew_history(function: Any, view: Any) -> None:
    """Until its history is read, a view passes for a leaf if its base has just got one."""
    # Autograd makes other calls while it holds the view's lock, which reading the history would wait for.
    if _WRITES.fullmatch(getattr(function, "__name__", "")) and isinstance(view, StandIn) and torch.is_grad_enabled():
        _ = view.requires_grad and view.is_leaf and view.grad_fn
