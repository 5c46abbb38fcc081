"""`functionalize`: Python runs on every call, and only its operators are deferred and made pure."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torchpure._torch.dispatch import is_under_transform
from torchpure._torch.higher_order import current_dispatch_mode
from torchpure.live.calls import call
from torchpure.live.recorder import LiveRecorder
from torchpure.live.results import make_real
from torchpure.passes.pipeline import Passes
from torchpure.tracing.recorder import Recorder


def _is_pure_already(passes: Passes) -> bool:
    """Whether the calls go straight to a capture, or to another `functionalize` that removes as much."""
    outer = current_dispatch_mode()
    if not isinstance(outer, Recorder) or is_under_transform():
        return False
    return passes == Passes() or (isinstance(outer, LiveRecorder) and passes == outer.passes)


def functionalize(fn: Callable[..., Any], *, remove: str = "mutations") -> Callable[..., Any]:
    """A function that behaves as `fn` does, and calls only pure operators until it writes its inputs back."""
    passes = Passes(remove)

    @functools.wraps(fn, updated=())
    def functionalized(*args: Any, **kwargs: Any) -> Any:
        if _is_pure_already(passes):
            return fn(*args, **kwargs)
        recorder = LiveRecorder(passes, sys._getframe())
        try:
            return call(recorder, fn, args, kwargs)
        finally:
            make_real(recorder)
            recorder.close()

    return functionalized
