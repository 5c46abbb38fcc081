"""Records `flex_attention`, whose bodies compute one score and one mask entry."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from torchpure._torch import higher_order
from torchpure.ir.graph import items_in, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops.control import attention_layout
from torchpure.tracing.control.bodies import Function, Recorded, add_call, close_over, new_handle, record_body
from torchpure.tracing.control.results import with_history
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


class _IndexingByTensors(TorchFunctionMode):
    """Python would read a scalar index as a number, but each stands for many positions."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__:
            tensor, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if all(isinstance(index, torch.Tensor | int) for index in indices):
                indices = [torch.as_tensor(index, device=tensor.device) for index in indices]
                return torch.ops.aten.index.Tensor(tensor, indices)
        return function(*args, **kwargs or {})


def flex_attention(
    recorder: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Function,
    block_mask: Sequence[Any],
    scale: Any,
    options: dict[str, Any],
    for_scores: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> Any:
    tensors = recorder.swap([query, key, value, tuple(block_mask[:-1])])
    if not all(isinstance(tensor, StandIn) for tensor in items_in(tensors, torch.Tensor)):
        raise recorder.refusal("flex_attention is given a tensor subclass.", "Pass plain tensors.")
    *given, mask = map_nest(tensors, torch.Tensor, recorder.handle_of)
    precision, positions = torch.promote_types(query.dtype, torch.float32), [torch.int64] * 4
    scores = _record_mod(recorder, score_mod, [precision, *positions], query.device, for_scores)
    masks = _record_mod(recorder, block_mask[-1], positions, query.device, for_mask)
    free = close_over(scores), close_over(masks)
    statistics = Layout.make(precision, query.device, query.shape[:3])
    layouts = attention_layout(given[0].layout, value.shape[-1]), statistics, statistics
    results = [new_handle(recorder, layout, [*given, *free[0]]) for layout in layouts]
    args = (*given, scores.body, (*mask, masks.body), scale, options, *free)
    call = add_call(recorder, higher_order.flex_attention, args, results)
    return tuple(with_history(recorder, call, [*tensors[:3], *scores.used], list(map(recorder.standin_for, results))))


def _record_mod(
    recorder: Recorder, mod: Function, dtypes: Sequence[torch.dtype], device: torch.device, shared: Sequence[Any]
) -> Recorded:
    def call(*args: Any) -> Any:
        with _IndexingByTensors():
            return mod(*args)

    parameters = [Handle.new(Layout.make(dtype, device, ())) for dtype in dtypes]
    recorded = record_body(recorder, call, [*map(recorder.standin_for, parameters), *shared], parameters)
    if recorded.body.written or [type(output) for output in recorded.body.outputs] != [Handle]:
        raise recorder.refusal(
            "A score_mod or mask_mod writes to a tensor that it did not make, or does not return one tensor.",
            "Make it a pure function.",
        )
    recorded.body.rows = len(parameters)
    return recorded
