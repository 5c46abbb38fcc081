"""Runs a composite's body in private. It stays whole if it only makes new tensors from its operands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import DispatchMode, below_autograd, inside_composite
from torchpure._torch.operators import run_composite
from torchpure._torch.symbols import Size, surely_equal
from torchpure.ir.graph import Node, Value, items_in, map_nest, variables_in
from torchpure.layout.layout import Layout
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.results import Body, Inference, NeedsValues, NoShapeRule, Result
from torchpure.ops.shell import Shell

Infer = Callable[[Facts, Sequence[Any], dict[str, Any]], Inference]


def run_body(facts: Facts, args: Any, kwargs: dict[str, Any], symbolic: bool) -> Any:
    """Torch's Python bodies keep sizes symbolic, but some of them copy where eager returns an alias."""
    may_alias = facts.view or facts.name.endswith("dropout") or facts.name.startswith("atleast_")
    return run_composite(facts.op, args, kwargs, symbolic and not may_alias)


class _Probe(Shell):
    """What the body sees in place of a tensor."""

    value: Value
    offset: Size

    @staticmethod
    def of(layout: Layout, base: Value | None = None, offset: Size = 0) -> _Probe:
        probe = _Probe.make(layout, offset)
        probe.value, probe.offset = Value(layout, base), offset
        return probe


class _Unforeseeable(Exception):
    """The body writes an operand, or depends on more than layouts."""


class Watcher(DispatchMode):
    def __init__(self, infer: Infer, symbolic: bool) -> None:
        super().__init__()
        self.infer, self.symbolic = infer, symbolic
        self.operands: list[Value] = []
        self.calls: list[Node] | None = []
        """None once the body has done something that a list of its calls would not repeat."""
        self.effect = False

    def watch(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Inference:
        def operand(value: Value) -> _Probe:
            probe = _Probe.of(value.layout)
            self.operands.append(probe.value)
            return probe

        try:
            probes, named = map_nest(args, Value, operand), map_nest(kwargs, Value, operand)
            with below_autograd(), self:
                result = run_body(facts, probes, named, self.symbolic)
        except _Unforeseeable, NeedsValues, NoShapeRule:
            return Inference(whole=False)
        tensors = items_in([result], torch.Tensor)
        if not tensors or not all(isinstance(tensor, _Probe) for tensor in tensors):
            return Inference(whole=False)
        roots = {probe.value.base or probe.value for probe in tensors}
        fresh = len(roots) == len(tensors) and roots.isdisjoint(self.operands) and not facts.view
        if fresh and all(probe.value.layout.dense and surely_equal(probe.offset, 0) for probe in tensors):
            return Inference(map_nest(result, _Probe, lambda p: Result(p.value.layout, None, 0)), True, self.effect)
        values = map_nest(result, _Probe, lambda probe: probe.value)
        return Inference(whole=False, body=None if self.calls is None else Body(self.operands, self.calls, values))

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(op), kwargs or {}
        if facts.composite:
            with self, inside_composite(None):
                return run_body(facts, args, kwargs, self.symbolic)
        probes: list[_Probe] = []

        def value_of(tensor: torch.Tensor) -> Value:
            if not isinstance(tensor, _Probe):
                tensor, self.calls = _Probe.of(Layout.of(tensor)), None
            probes.append(tensor)
            return tensor.value

        values, named = map_nest(args, torch.Tensor, value_of), map_nest(kwargs, torch.Tensor, value_of)
        written = variables_in([facts.argument(name, values, named) for name in facts.written_in(values, named)])
        if any((value.base or value) in self.operands for value in written) or facts.name.startswith("as_strided"):
            raise _Unforeseeable
        if facts.draws(values, named):
            # Which element gets which number depends on strides, and a back end may choose its own.
            if "dropout_p" not in facts.positions and not all(probe.value.layout.contiguous for probe in probes):
                raise _Unforeseeable
            self.effect = True
        inference = self.infer(facts, values, named)
        self.effect |= inference.effect
        result = map_nest(inference.result, Result, lambda described: _probe_for(described, probes, facts))
        if written or self.calls is None:
            self.calls = None
        else:
            self.calls.append(Node(op, values, named, map_nest(result, _Probe, lambda probe: probe.value), None))
        return result


def _probe_for(result: Result, operands: list[_Probe], facts: Facts) -> _Probe:
    if result.viewed is None:
        return _Probe.of(result.layout)
    source = operands[result.viewed]
    base = source.value.base or source.value
    if not facts.written:
        return _Probe.of(result.layout, base, source.offset + result.offset)
    if result.layout is not source.value.layout:
        source.take_layout(result.layout, source.offset)
        source.value = Value(result.layout, base)
    return source
