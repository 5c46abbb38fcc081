"""Functions of torch that decide something, by values or by autograd's state, before any operator is dispatched."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch.dispatch import below_autograd
from torchpure._torch.operators import FOREACH_ADD, SHAPE_AS_TENSOR, without_mkldnn
from torchpure.ir.graph import items_in
from torchpure.tracing import literals
from torchpure.tracing.standin import StandIn

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

Handler = Callable[["Recorder", Any, Any, dict[str, Any]], Any]


def equal(input: torch.Tensor, other: torch.Tensor) -> Any:
    """As `item` does, this and `allclose` give a symbol, which C++ could not return."""
    return input.shape == other.shape and torch.eq(input, other).all().item()


def allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def _tensor_split(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """C++ would read a tensor of indices through its data pointer."""
    if len(args) > 1 and isinstance(args[1], StandIn) and args[1].dtype == torch.int64 and args[1].dim() < 2:
        args = args[0], args[1].tolist(), *args[2:]
    return function(*args, **kwargs)


def _seeing_requires_grad(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These choose their operator by it, and a stand-in shows it only while autograd runs."""
    tensors = items_in([args, list(kwargs.values())], StandIn)
    if recorder.carries_gradient(list(map(recorder.handle_of, tensors))):
        recorder.trace.reads_requires_grad = True
        recorder.need_autograd()
    return function(*args, **kwargs)


def _linear_cross_entropy(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In chunks, it works out during the forward pass just the gradients that will be needed."""
    if kwargs.get("options") is not None:
        recorder.trace.reads_requires_grad = recorder.trace.reads_grad_mode = True
        operands = list(map(recorder.handle_of, items_in(args, StandIn)))
        if recorder.grad_mode.tracks() and not (recorder.autograd or recorder.carries_gradient(operands)):
            recorder.trace.lost_gradient = "its loss in chunks needed no gradient in the example"
    return _seeing_requires_grad(recorder, function, args, kwargs)


def _shape_as_tensor(input: torch.Tensor) -> Any:
    return literals.make(torch.tensor, list(input.shape), dtype=torch.int64, device="cpu")


def _foreach_add(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Without `alpha` it reads a tensor's value, and no symbol stands for a complex number."""
    if args and isinstance(args[-1], StandIn) and args[-1].is_complex():
        kwargs = {"alpha": 1} | kwargs
    return _seeing_requires_grad(recorder, function, args, kwargs)


def _matmul(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only for a tensor without data does it drop a batch of one, and it then cannot fill a strided out."""
    if kwargs.get("out") is not None and [tensor.dim() for tensor in args] == [3, 3]:
        args = [own.expand(other.shape[0], -1, -1) if own.shape[0] == 1 else own for own, other in (args, args[::-1])]
    return function(*args, **kwargs)


def _one_hot(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd would take it apart, and for a tensor without data its body does not check the classes."""
    with below_autograd():
        return function(*args, **kwargs)


def _lstm(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """MKL-DNN's kernel returns what its backward needs only in grad mode, and a recorded forward runs without."""
    with without_mkldnn() if recorder.autograd and not recorder.live else nullcontext():
        return function(*args, **kwargs)


def _dropout(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under a function transform, eager draws one contiguous mask, whatever the operand's strides."""
    if not (recorder.under_layers and args):
        return function(*args, **kwargs)
    tensor, ones = args[0], torch.ones(args[0].shape, dtype=args[0].dtype, device=args[0].device)
    mask = function(ones, *args[1:], **kwargs)
    if not recorder.handle_of(mask).storage.facts.written and mask is ones:
        return tensor
    return tensor.mul_(mask) if mask is ones else tensor * mask


def _ctc_loss(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """C++ would copy lengths that are given as numbers into a tensor through its data pointer."""

    def as_tensor(lengths: Any) -> Any:
        return torch.tensor(lengths, device="cpu") if isinstance(lengths, list | tuple) else lengths

    return function(*map(as_tensor, args), **{name: as_tensor(item) for name, item in kwargs.items()})


def _replaced_by(replacement: Callable[..., Any]) -> Handler:
    def handler(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        plain = all(isinstance(item, StandIn) for item in items_in([args, list(kwargs.values())], torch.Tensor))
        return (replacement if plain else function)(*args, **kwargs)

    return handler


SPECIAL_FUNCTIONS: dict[Any, Handler] = {
    **dict.fromkeys([torch.equal, torch.Tensor.equal], _replaced_by(equal)),
    **dict.fromkeys([torch.allclose, torch.Tensor.allclose], _replaced_by(allclose)),
    **dict.fromkeys([torch.tensor_split, torch.Tensor.tensor_split], _tensor_split),
    **dict.fromkeys([torch.lstm, torch.ops.aten.lstm.input], _lstm),
    **dict.fromkeys([torch.nn.functional.dropout, torch.dropout, torch.dropout_], _dropout),
    **dict.fromkeys([torch.nn.functional.ctc_loss, torch.ctc_loss], _ctc_loss),
    torch.nn.functional.one_hot: _one_hot,
    torch.nn.functional.linear_cross_entropy: _linear_cross_entropy,
    SHAPE_AS_TENSOR: _replaced_by(_shape_as_tensor),
    **dict.fromkeys(FOREACH_ADD, _foreach_add),
    **dict.fromkeys([torch.matmul, torch.linalg.matmul], _matmul),
}
