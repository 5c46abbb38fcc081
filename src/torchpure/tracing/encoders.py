"""`nn.TransformerEncoder` drops padded positions when it needs no gradient, and leaves zeros there.

It does so through nested tensors, which no graph holds. So its ordinary path is recorded, and then the zeros.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchpure._torch.dispatch import users_function_modes
from torchpure._torch.tensors import has_own_functions
from torchpure.layout.layout import Layout
from torchpure.ops.gradient_rules import needs_no_gradient
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def encode(
    recorder: Recorder,
    forward: Callable[..., Tensor],
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Stands for the module's `forward`."""
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _may_drop_padding(encoder, src):
        return forward(encoder, src, mask, padding, is_causal)
    drops = _needs_no_gradient(recorder, [src, *encoder.layers[0].parameters()])
    tail = torch.arange(src.shape[1], device=src.device) >= (padding == 0).sum(1, keepdim=True)
    if encoder.mask_check:
        drops = drops & (tail == (padding != 0)).all()
    hidden = tail if padding.dtype == torch.bool else torch.zeros_like(padding).masked_fill(tail, -math.inf)
    layers = SimpleNamespace(layers=encoder.layers, norm=None, use_nested_tensor=False)
    output = forward(layers, src, None, torch.where(drops, hidden, padding), is_causal)
    output = output.masked_fill((drops & tail).unsqueeze(-1), 0)
    return output if encoder.norm is None else encoder.norm(output)


def _may_drop_padding(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    if not (encoder.use_nested_tensor and torch.backends.mha.get_fastpath_enabled()) or first.training:
        return False
    overridden = users_function_modes() or any(has_own_functions(type(item)) for item in (src, *first.parameters()))
    return src.dim() == 3 and not (overridden or src.is_nested or torch.is_autocast_enabled())


def _needs_no_gradient(recorder: Recorder, operands: list[Tensor]) -> Tensor:
    """A boolean that each call decides anew, unless the history of this very run will serve."""
    twins, device = recorder.swap(operands), operands[0].device
    if recorder.autograd or recorder.open_bodies or not all(isinstance(twin, StandIn) for twin in twins):
        recorder.trace.reads_grad_mode = True
        has_history = any(twin.requires_grad for twin in twins) and torch.is_grad_enabled()
        return torch.full((), not has_history, device=device)
    call = recorder.add(needs_no_gradient, (list(map(recorder.handle_of, twins)),), {})
    call.result = Handle.new(Layout.make(torch.bool, device, []))
    return recorder.standin_for(call.result)
