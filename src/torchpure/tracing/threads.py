"""Work that the function gives to another thread. No recorder sees it, so it must not touch the same tensors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from torchpure.errors import CaptureError
from torchpure.ir.graph import items_in
from torchpure.tracing.standin import StandIn

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder, refusal: CaptureError) -> None:
        super().__init__()
        self.recorder, self.refusal = recorder, refusal
        self.existing, self.refusals = recorder.existing, recorder.refusals_elsewhere

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in () if self.recorder.closed else items_in([args, list((kwargs or {}).values())], torch.Tensor):
            if id(tensor) in self.existing or isinstance(tensor, StandIn):
                self.refusals.append(self.refusal)  # The function may never look at the thread's error.
                raise self.refusal
        return function(*args, **kwargs or {})


def watched(recorder: Recorder, work: Callable[..., Any]) -> Callable[..., Any]:
    cause = "The program hands its tensors to another thread, and a graph records one thread."
    watcher = _Watcher(recorder, recorder.refusal(cause, "Do that work in the calling thread."))

    def run(*args: Any, **kwargs: Any) -> Any:
        with watcher:
            return work(*args, **kwargs)

    return run
