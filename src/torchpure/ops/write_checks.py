"""The errors that an in-place or `out=` call raises in eager, and its pure twin would not."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from torchpure._torch.dispatch import undisturbed
from torchpure._torch.operators import require
from torchpure._torch.symbols import SYMBOLIC, Size, guarded, surely_equal
from torchpure.ir.graph import Value, items_in, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops import rehearsal
from torchpure.ops.facts import Facts
from torchpure.ops.twins import twin_call

_accepted: set[Hashable] = set()


def check_broadcast(source: Sequence[Size], target: Sequence[Size]) -> None:
    def message() -> str:
        return f"output with shape {list(target)} doesn't match the broadcast shape of {list(source)}"

    if len(source) > len(target):
        raise RuntimeError(message())
    for size, other in zip(reversed(source), reversed(target)):
        if not (surely_equal(size, other) or guarded(size == 1)):
            require(size == other, message)


def check_dtypes(facts: Facts, args: Any, kwargs: Any, results: list[Layout], targets: Sequence[Value]) -> None:
    """Some kernels cast their result to the target's dtype and some refuse, and only the kernel knows which."""
    pairs = tuple((result.dtype, target.layout.dtype) for result, target in zip(results, targets))
    if all(result == target for result, target in pairs):
        return
    operands = rehearsal.operands_of(args, kwargs)
    key = facts, pairs, tuple((value.layout.dtype, not value.layout.shape) for value in operands)
    if key in _accepted:
        return
    small = rehearsal.in_miniature(args, kwargs)
    if _kernel_accepts(facts, *small):
        _accepted.add(key)
        return
    for result, target in pairs:
        if not torch.can_cast(result, target):
            if rehearsal.is_possible(facts, *small):
                if isinstance(error := rehearsal.error_of(facts, *small), NotImplementedError):
                    raise error  # Eager looks for a kernel first.
            raise RuntimeError(f"result type {result} can't be cast to the desired output type {target}")


def _kernel_accepts(facts: Facts, args: Any, kwargs: dict[str, Any]) -> bool:
    """Raises if the twin succeeds and the call does not. False if the rehearsal proves nothing."""
    twin = twin_call(facts, args, kwargs)
    if not (rehearsal.is_possible(facts, args, kwargs) and rehearsal.is_possible(*twin)):
        return False
    try:
        results = iter(items_in([rehearsal.rehearse(*twin)], torch.Tensor))
    except rehearsal.KERNEL_ERRORS:
        return False

    def fitted(out: Value) -> Value:
        return Value(out.layout.reshaped(next(results).shape))

    rehearsal.rehearse(facts, args, kwargs | {name: map_nest(kwargs[name], Value, fitted) for name in facts.outs})
    return True


def error_for_history(facts: Facts, args: Any, kwargs: dict[str, Any], operand: Value) -> str | None:
    """What autograd says if this operand of an `out=` call requires a gradient. It checks that before any size."""

    def placeholder(item: Any) -> Any:
        if not isinstance(item, Value):
            return 1
        return torch.empty(0, dtype=item.layout.dtype, device="meta", requires_grad=item is operand)

    with undisturbed(), torch.inference_mode(False), torch.enable_grad():
        args, kwargs = (map_nest(nest, (Value, *SYMBOLIC), placeholder) for nest in (args, kwargs))
        try:
            facts.op(*args, **kwargs)
        except Exception as error:
            return str(error) if "out=" in str(error) and "differentiation" in str(error) else None
    return None
