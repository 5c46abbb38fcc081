"""Calls that depend on values: folded where those are constants, else given symbols or assertions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import OpOverload, symbols
from torchpure._torch.dispatch import undisturbed
from torchpure._torch.symbols import SYMBOLIC
from torchpure.ir.graph import Graph, items_in, map_nest
from torchpure.ir.interpreter import run_node
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.random_state import get_state, set_random_state, set_state
from torchpure.ops.results import NeedsValues
from torchpure.tracing.trace import Call, Handle, Storage

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

aten = torch.ops.aten
BRANCH_REMEDIES = (
    "Write the branch with torch.cond or torch.where, state what always holds with torch._check, pass "
    "assume_branches=True to follow the example's branch and assert it on each call, or use torchpure.functionalize."
)


class Replay:
    """Runs the trace so far eagerly, on private memory. Without inputs it computes only what is constant."""

    def __init__(self, recorder: Recorder, with_inputs: bool) -> None:
        self.recorder, self.with_inputs = recorder, with_inputs
        self.tensors: dict[Any, torch.Tensor] = {}
        self.storages: dict[Any, torch.UntypedStorage] = {}
        self.spoilt: set[Storage] = set()
        self.nodes_done = self.inputs_done = 0
        self.random_states: dict[torch.device | None, torch.Tensor] = {}

    def values_of(self, handles: list[Handle], stop: int | None = None) -> list[torch.Tensor] | None:
        """The values before the call at `stop`, or now."""
        trace = self.recorder.trace
        self.tensors.update(trace.constants)
        calls = trace.nodes[self.nodes_done : stop]
        with self.recorder.unobserved(), torch.no_grad(), ExitStack() as stack:
            if self.with_inputs:
                self._copy_inputs()
                for accelerator in {None, *_accelerators_in(calls)}:
                    stack.enter_context(self._own_generator(accelerator))
            for call in calls:
                self._run(call)
                self.nodes_done += 1
        return [self.tensors[handle] for handle in handles] if all(map(self._knows, handles)) else None

    @contextmanager
    def _own_generator(self, accelerator: torch.device | None) -> Iterator[None]:
        callers = get_state(accelerator)
        set_state(self.random_states.get(accelerator, callers), accelerator)
        try:
            yield
        finally:
            self.random_states[accelerator] = get_state(accelerator)
            set_state(callers, accelerator)

    def _copy_inputs(self) -> None:
        trace, real = self.recorder.trace, self.recorder.twins.real_parts
        copies = self.storages
        for handle, tensor in zip(trace.inputs[self.inputs_done :], real[self.inputs_done :]):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                key = handle.storage.space, handle.storage.address
                storage = copies[key] = copies[key] if key in copies else tensor.untyped_storage().clone()
                copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
                self.tensors[handle] = handle.layout.marked(copy)
        self.inputs_done = len(trace.inputs)

    def _knows(self, value: Any) -> bool:
        return value in self.tensors and getattr(value, "storage", None) not in self.spoilt

    def _run(self, call: Call) -> None:
        if not isinstance(call.op, OpOverload) and not items_in(call.args, Graph):
            return
        numbers = items_in([call.args, list(call.kwargs.values())], SYMBOLIC)
        possible = all(map(self._knows, call.operands)) and isinstance(call.op, OpOverload)
        if not possible or (not self.with_inputs and (call.effect or numbers)):
            self.spoilt.update(handle.storage for handle in call.written)
            return
        args, kwargs = (map_nest(nest, SYMBOLIC, symbols.value_in_example) for nest in (call.args, call.kwargs))
        results = call.result
        if call.mutates:
            fresh, returns = iter(call.result), facts_of(call.op).returns
            results = [next(fresh) if result.alias_info is None else None for result in returns]
            results = results[0] if len(results) == 1 else results or None
        example = Call(call.op, args, kwargs, call.origin, False)
        example.result = results
        run_node(example, self.tensors)


def _accelerators_in(calls: list[Call]) -> set[torch.device]:
    devices = {handle.layout.device for call in calls for handle in (*call.results, *call.written)}
    devices.update(items_in([call.args for call in calls if call.op is set_random_state], torch.device))
    return {device for device in devices if device.type not in ("cpu", "meta")}


class KnownValues:
    def __init__(self, recorder: Recorder, assume_branches: bool) -> None:
        self.recorder = recorder
        self.constants = Replay(recorder, with_inputs=False)
        self.example = Replay(recorder, with_inputs=True) if assume_branches else None

    def record(self, facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Handle]) -> Any:
        recorder = self.recorder
        if not facts.always_runs and not facts.seeded:
            folded = self._compute(self.constants, facts, args, kwargs, operands)
            if folded is not None:
                return map_nest(folded[0], torch.Tensor, recorder.constant)
        if facts.op is aten.equal.default:
            return self._equal(*args)
        try:
            inference = recorder.trace.shapes.infer(facts, args, kwargs, new_symbols=True)
        except NeedsValues:
            raise recorder.refusal(f"The result of {facts.op} depends on a tensor's values.", BRANCH_REMEDIES) from None
        if self.example and (computed := self._compute(self.example, facts, args, kwargs, operands)) is not None:
            symbols.give_examples(recorder.trace.shapes.environment, inference.bindings, computed[0])
        return recorder.add_inferred(facts, args, kwargs, operands, inference)

    def _equal(self, first: Handle, second: Handle) -> Any:
        pair = map_nest([first, second], Handle, self.recorder.standin_for)
        return pair[0].shape == pair[1].shape and self.recorder.redispatch(lambda: bool(torch.eq(*pair).all()))

    def _compute(
        self, replay: Replay, facts: Facts, args: Any, kwargs: Any, operands: list[Handle]
    ) -> tuple[Any] | None:
        symbolic = items_in([args, list(kwargs.values())], SYMBOLIC)
        if (symbolic and not replay.with_inputs) or replay.values_of(operands) is None:
            return None
        args, kwargs = map_nest([args, list(kwargs.items())], SYMBOLIC, symbols.value_in_example)
        args, kwargs = map_nest([args, kwargs], Handle, replay.tensors.__getitem__)
        with undisturbed():
            return (facts.op(*args, **dict(kwargs)),)
