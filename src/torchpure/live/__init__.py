"""`functionalize`: Python runs on every call, and only its operators are deferred and made pure."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torchpure.live.calls import call
from torchpure.live.recorder import LiveRecorder
from torchpure.live.results import make_real
from torchpure.passes.pipeline import Passes


def functionalize(fn: Callable[..., Any], *, remove: str = "mutations") -> Callable[..., Any]:
    """A function that behaves as `fn` does, and calls only pure operators until it writes its inputs back."""
    passes = Passes(remove)

    @functools.wraps(fn, updated=())
    def functionalized(*args: Any, **kwargs: Any) -> Any:
        recorder = LiveRecorder(passes, sys._getframe())
        try:
            return call(recorder, fn, args, kwargs)
        finally:
            settled = recorder.settled
            recorder.close()
            make_real(settled)

    return functionalized
