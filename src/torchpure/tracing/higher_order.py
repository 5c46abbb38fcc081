"""Records control flow and other operators that take functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def record(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    raise recorder.refusal(f"The higher-order operator {op} is not supported.", "Write it with plain operators.")
