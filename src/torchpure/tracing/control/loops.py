"""Records `while_loop`, `scan` and `map`.

The body is recorded once, on parameters that have memory of their own. In Python the first iteration gets the caller's
tensors. Where a write would tell the two apart, that iteration is recorded by itself.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import higher_order, pytree
from torchpure._torch.higher_order import symbols_in
from torchpure._torch.symbols import SYMBOLIC
from torchpure.ir.graph import items_in
from torchpure.layout.layout import Layout
from torchpure.layout.windows import may_overlap
from torchpure.ops import control
from torchpure.tracing.control import branches
from torchpure.tracing.control.bodies import (
    Function,
    Parts,
    add_call,
    close_over,
    forbid_writes,
    new_handle,
    record_body,
)
from torchpure.tracing.control.numbers import Boxes, is_number
from torchpure.tracing.control.results import results_of
from torchpure.tracing.subclasses import is_wrapper
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


class _Iteration:
    """One recording of a function of the carried values and of a row of each of some tensors."""

    def __init__(
        self, recorder: Recorder, function: Function, carried: Sequence[Any], tensors: Sequence[Any], shared: Any
    ) -> None:
        self.recorder, self.count = recorder, len(carried)
        self.start = Parts.of(recorder, carried)
        self.initial, self.stacks = self.start.handles, list(map(recorder.handle_of, tensors))
        self.parameters = [new_handle(recorder, handle.layout, [handle]) for handle in self.initial]
        self.rows = list(map(_row_of, self.stacks))
        args = [*self.start.rebuilt(recorder, self.parameters), *map(recorder.standin_for, self.rows), *shared]
        self.recorded = record_body(recorder, function, args, [*self.parameters, *self.rows])
        self.body, returned = self.recorded.body, self.recorded.result.handles
        self.body.carried, self.body.rows = len(self.parameters), len(self.rows)
        self.next, self.yielded = returned[: len(self.parameters)], returned[len(self.parameters) :]
        self.used = [*recorder.swap(items_in([carried, tensors], torch.Tensor)), *self.recorded.used]

    def check_carried(self) -> None:
        result = self.recorded.result
        if not self.start.is_like(result, self.count) or not all(map(_alike, self.initial, self.next, strict=False)):
            old, new = ([getattr(leaf, "layout", leaf) for leaf in parts.leaves] for parts in (self.start, result))
            raise self.recorder.refusal(
                f"The loop carries {old}, but its body returns {new}.",
                "Keep the type, shape, dtype and device of each carried value.",
            )

    def unchanged(self) -> set[int]:
        """The positions of the carried values that the body returns as it got them."""
        pairs = zip(self.start.owners, self.parameters, self.next)
        return set(range(self.count)) - {position for position, old, new in pairs if old is not new}

    def writes(self, handle: Handle) -> bool:
        return any(_may_share(handle, written) for written in self.body.written)

    def first_differs(self) -> bool:
        """Whether the body acts otherwise on the caller's tensors than on tensors of its own."""
        differs = any(map(self.writes, [*self.initial, *self.parameters]))
        if any(differs or self.writes(new) for new in self.next if not self.recorded.is_fresh(new, self.next)):
            raise self.recorder.refusal(
                "The body of a loop carries a tensor that shares memory with another, and writes to such memory.",
                "Return a clone from the body.",
            )
        # Strides decide whether `reshape` and its kin return a view, which a write then shows.
        readers, triples = self.recorder.trace.stride_readers, zip(self.initial, self.parameters, self.next)
        restrided = any(own in readers and not old.layout.has_strides_of(new.layout) for old, own, new in triples)
        return differs or (restrided and any(call.written for call in self.body.nodes))

    def carried_results(self, free: Sequence[Any]) -> list[Handle]:
        outside = [*self.initial, *self.stacks]
        results = [new_handle(self.recorder, handle.layout, [*outside, *free]) for handle in self.next]
        origins = {own.storage: outer for own, outer in zip([*self.parameters, *self.rows], outside)}
        for output, result in zip(self.next, results):
            if not self.recorded.is_fresh(output, self.next):
                forbid_writes(self.body, [result, origins.get(output.storage, output)])
        return results


def _alike(first: Handle, second: Handle) -> bool:
    one, other = first.layout, second.layout
    return (one.dtype, one.device, one.shape) == (other.dtype, other.device, other.shape)


def _row_of(stack: Handle) -> Handle:
    layout = Layout.make(stack.layout.dtype, stack.layout.device, stack.layout.shape[1:], stack.layout.strides[1:])
    return Handle.new(layout, 0, None, stack.family.requires_grad)


def _may_share(first: Handle, second: Handle) -> bool:
    """Inputs that are apart in the example are guarded to be so on each call."""
    one, other = first.storage, second.storage
    if one is other or one.space is None or one.space != other.space:
        return one is other
    return may_overlap(one.origin.window.in_example(), other.origin.window.in_example())


class _Fixed:
    """Takes some carried values out of a loop. Its functions then see the caller's own, as closures do."""

    def __init__(self, carried: Sequence[Any], positions: set[int], spec: Any) -> None:
        self.values, self.spec = {position: carried[position] for position in sorted(positions)}, spec

    def without(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(item for position, item in enumerate(items) if position not in self.values)

    def among(self, items: Sequence[Any]) -> list[Any]:
        whole = list(items)
        for position, value in self.values.items():
            whole.insert(position, value)
        return whole

    def body(self, function: Function) -> Function:
        return lambda *args: self.without(pytree.tree_leaves(function(*self.among(args))))

    def result(self, items: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(self.among(items), self.spec)


def while_loop(
    recorder: Recorder,
    test: Function,
    body: Function,
    carried: Sequence[Any],
    shared: Sequence[Any],
    *,
    private: bool = False,
) -> Any:
    """`private` says that nothing else refers to the carried tensors."""
    if positions := {position for position, item in enumerate(carried) if is_number(item)}:
        boxes = Boxes(positions)
        functions = lambda *args: test(*boxes.unpack(args)), lambda *args: boxes.packed(body(*boxes.unpack(args)))
        return boxes.unpacked(while_loop(recorder, *functions, boxes.pack(carried), shared))
    step = _Iteration(recorder, body, carried, (), shared)
    spec = step.recorded.spec
    if spec.num_leaves != len(carried):
        raise RuntimeError(f"The loop carries {len(carried)} values, but its body returns {spec.num_leaves}")
    step.check_carried()
    if positions := step.unchanged():
        fixed = _Fixed(carried, positions, spec)
        rest = (lambda *args: test(*fixed.among(args)), fixed.body(body), fixed.without(carried), shared)
        return fixed.result(while_loop(recorder, *rest, private=private))
    if step.first_differs() and not private:

        def enter() -> Any:
            return while_loop(recorder, test, body, pytree.tree_leaves(body(*carried, *shared)), shared, private=True)

        def skip() -> Any:
            return pytree.tree_unflatten(control.copies_of(carried), spec)

        return branches.cond(recorder, test(*carried, *shared), enter, skip, ())
    check = _Iteration(recorder, lambda *args: _as_tensor(recorder, test(*args)), carried, (), shared)
    if check.body.written:
        raise recorder.refusal("The test of a while_loop writes to a tensor.", "Move the write into the body.")
    free = close_over(check.recorded, step.recorded)
    results = step.carried_results(free)
    call = add_call(recorder, higher_order.while_loop, (check.body, step.body, step.initial, free), results)
    return results_of(recorder, call, step.recorded, results, [*step.used, *check.used])


def _as_tensor(recorder: Recorder, predicate: Any) -> Any:
    return Boxes([0]).packed(branches.as_predicate(recorder, predicate))


def scan(
    recorder: Recorder,
    body: Function,
    carried: Sequence[Any],
    tensors: Sequence[Any],
    shared: Sequence[Any],
    *,
    private: bool = False,
) -> Any:
    if any(is_wrapper(type(tensor)) for tensor in tensors):
        return control.scan(body, carried, tensors, shared)  # Only the subclass knows what a row of it is.
    length, *others = (tensor.shape[0] for tensor in tensors)
    if any(other != length for other in others):
        raise RuntimeError(f"Expected tensors of one length to loop over, but got the lengths {[length, *others]}")
    step = _Iteration(recorder, body, carried, tensors, shared)
    step.check_carried()
    if positions := step.unchanged():
        fixed = _Fixed(carried, positions, step.recorded.spec)
        return fixed.result(scan(recorder, fixed.body(body), fixed.without(carried), tensors, shared, private=private))
    if any(map(is_number, step.recorded.items[step.count :])):
        raise recorder.refusal("The body of a loop yields a number, which cannot be stacked.", "Yield a tensor.")
    written = [index for index, row in enumerate(step.rows) if step.writes(row)]
    step.body.outputs = [*step.next, *step.yielded, *(step.rows[index] for index in written)]
    free = close_over(step.recorded)
    if _must_unroll(step, written, free):
        return control.scan(body, carried, tensors, shared)
    if step.first_differs() and not private:
        return _scan_after_first(recorder, body, carried, tensors, shared)
    results = step.carried_results(free)
    sources = [*step.initial, *step.stacks, *free]
    stacks = [_stack_of(step, length, output, sources) for output in step.body.outputs[len(results) :]]
    call = add_call(recorder, higher_order.scan, (step.body, step.initial, step.stacks, free), results + stacks)
    position, yielded = len(recorder.trace.nodes) - 1, len(step.yielded)
    result = results_of(recorder, call, step.recorded, results + stacks[:yielded], step.used)
    for index, stack in zip(written, stacks[yielded:]):
        tensors[index].copy_(recorder.standin_for(stack))
        noted = step.stacks[index].storage.noting()
        noted.first_write = min(noted.first_write, position)  # The loop's own reads could have seen this write.
    return result


def _must_unroll(step: _Iteration, written: Sequence[int], free: Sequence[Any]) -> bool:
    """Whether one iteration can see another's write to a row, or yields a subclass, whose rows only it can stack."""
    if any(is_wrapper(type(item)) for item in step.recorded.items[step.count :]) or any(map(step.writes, step.stacks)):
        return True
    for index in written:
        stack, others = step.stacks[index], [*step.stacks[:index], *step.stacks[index + 1 :], *step.initial, *free]
        if step.recorder.autograd or stack.family.requires_grad or stack.layout.overlaps_itself:
            return True
        if any(_may_share(stack, other) for other in others if isinstance(other, Handle)):
            return True
    return False


def _stack_of(step: _Iteration, length: Any, row: Handle, sources: Sequence[Any]) -> Handle:
    own = {symbol for call in step.body.nodes for symbol in call.bindings or ()}
    if own & symbols_in(items_in([row.layout.shape], SYMBOLIC)):
        raise step.recorder.refusal(
            f"The body of a loop yields {row.layout}, which cannot be stacked.",
            "Yield a tensor whose shape is the same in each iteration.",
        )
    layout = Layout.make(row.layout.dtype, row.layout.device, (length, *row.layout.shape))
    return new_handle(step.recorder, layout, sources)


def _scan_after_first(
    recorder: Recorder, body: Function, carried: Sequence[Any], tensors: Sequence[Any], shared: Sequence[Any]
) -> Any:
    count = len(carried)
    first, spec = pytree.tree_flatten(control.scan(body, carried, [tensor[:1] for tensor in tensors], shared))
    if tensors[0].shape[0] == 1:
        return pytree.tree_unflatten(first, spec)
    rest = scan(recorder, body, first[:count], [tensor[1:] for tensor in tensors], shared, private=True)
    rest = pytree.tree_leaves(rest)
    stacks = [None if pair[0] is None else torch.cat(pair) for pair in zip(first[count:], rest[count:])]
    return pytree.tree_unflatten([*rest[:count], *stacks], spec)


def map_rows(recorder: Recorder, body: Function, tensors: Sequence[Any], shared: Sequence[Any]) -> Any:
    return scan(recorder, body, (), tensors, shared)
