"""Lowers control flow and other operators that take graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchpure.tracing.trace import Call

if TYPE_CHECKING:
    from torchpure.purify.lowering import Lowering


def lower(lowering: Lowering, call: Call) -> None:
    lowering.lower_call(call)
