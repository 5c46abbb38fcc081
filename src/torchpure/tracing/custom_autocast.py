"""In eager, autocast acts inside a custom operator that has no rule for it. A graph calls the operator without."""

from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch.dispatch import autocast_settings, inside_composite
from torchpure._torch.operators import has_autocast_rule, python_body_of
from torchpure.ops.exceptions import IN_LOW_PRECISION
from torchpure.ops.facts import Facts
from torchpure.tracing import bytecode
from torchpure.tracing.snapshot import Snapshot
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def acts_inside(facts: Facts, operands: list[Handle]) -> bool:
    """As far as the operator's own Python and its helpers show."""
    devices = {handle.layout.device for handle in operands if handle.layout.dtype is torch.float32}
    if (body := python_body_of(facts.op)) is None or all(has_autocast_rule(facts.op, device) for device in devices):
        return False
    return not IN_LOW_PRECISION.isdisjoint([*bytecode.read(body.__code__).names, *Snapshot([("", body)]).names])


def record(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Handle]) -> Any:
    with inside_composite(recorder.autocast):
        device = operands[0].layout.device.type
        dtype = autocast_settings().get(device)
    cause = f"Autocast would act inside {facts.op}, and a graph cannot say that."
    remedy = "Give the operator a rule with torch.library.register_autocast, or turn autocast off around the call."
    return recorder.without_trace(
        torch.autocast(device, dtype, dtype is not None)(facts.op), args, kwargs, cause, remedy
    )
