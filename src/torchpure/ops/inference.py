"""The layouts that a call returns. Asked of PyTorch once for each kind of call, then remembered."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchpure._torch import OpOverload, fakes, symbols
from torchpure._torch.dispatch import DispatchMode, below_autograd, inside_composite, undisturbed
from torchpure._torch.operators import backend_settings, python_kernels, run_composite
from torchpure._torch.symbols import SYMBOLIC, Size, key_of
from torchpure._torch.tensors import storage_identity
from torchpure.ir.graph import Value, items_in, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops.corrections import fake_result
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.shell import Shell

MEMO_LIMIT = 20_000


class Result(NamedTuple):
    layout: Layout
    viewed: int | None
    """The position, among the tensor operands, of the one whose memory this result shares."""
    offset: Size
    """From that operand's first element, or else from the storage's, in this result's elements."""


@dataclass(slots=True)
class Inference:
    result: Any = None
    """The call's result, with a `Result` for each tensor."""
    whole: bool = True
    """False for a composite that writes, aliases or looks at values: the calls in its body stand for it."""
    effect: bool = False
    bindings: dict[Any, tuple[Any, ...]] = field(default_factory=dict)


class NeedsValues(Exception):
    """The result's shape, or the result itself, depends on the operands' values."""


class NoShapeRule(Exception):
    """Nothing says what this operator returns, short of running it."""


_static_memo: dict[Hashable, Inference] = {}


class Shapes:
    """Infers results for one capture. Symbols, and whatever was inferred about them, belong to it."""

    def __init__(self, environment: Any = None) -> None:
        self._environment = environment
        self._oracle: fakes.FakeTensorMode | None = None
        self._memo: dict[Hashable, Inference] = {}

    @property
    def has_symbols(self) -> bool:
        return self._environment is not None

    @property
    def environment(self) -> Any:
        """The `ShapeEnv`, made on first use."""
        if self._environment is None:
            self._environment = symbols.new_environment()
        return self._environment

    def adopt(self, layout: Layout) -> None:
        """Takes the environment of a tensor that came with symbols of its own."""
        for number in (*layout.shape, *layout.strides):
            if self._environment is None and isinstance(number, torch.SymInt):
                self._environment = symbols.environment_of(number)

    def infer(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], new_symbols: bool = False) -> Inference:
        """Tensors in the arguments are values. Raises `NeedsValues` unless `new_symbols` may stand for those."""
        key: list[Any] = [facts, backend_settings() if facts.composite else torch.get_default_dtype()]
        symbolic = _describe(args, key, facts.pointwise)
        if kwargs:
            key += kwargs
            symbolic |= _describe(kwargs.values(), key, facts.pointwise)
        memo, frozen = self._memo if symbolic else _static_memo, tuple(key)
        inference = memo.get(frozen)
        if inference is None:
            with undisturbed(), torch.no_grad():
                inference = self._work_out(facts, args, kwargs, symbolic, new_symbols)
            if not inference.bindings:
                if len(memo) >= MEMO_LIMIT:
                    memo.clear()
                memo[frozen] = inference
        return inference

    def _work_out(
        self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], symbolic: bool, new_symbols: bool
    ) -> Inference:
        if facts.composite:
            return _Watcher(self).watch(facts, args, kwargs, symbolic)
        if facts.view and facts.builtin and not symbolic:
            return _ask(facts, args, kwargs, None)
        try:
            inference = _ask(facts, args, kwargs, self._symbolic_oracle() if symbolic else fakes.static_oracle())
        except fakes.NEEDS_VALUES:
            if not new_symbols:
                raise NeedsValues from None
            try:
                return _ask(facts, args, kwargs, self._symbolic_oracle())
            except fakes.NEEDS_VALUES:
                raise NeedsValues from None
        if inference.bindings and not new_symbols:
            raise NeedsValues
        return inference

    def _symbolic_oracle(self) -> fakes.FakeTensorMode:
        if self._oracle is None:
            self._oracle = fakes.new_oracle(self.environment)
        return self._oracle


def _describe(items: Any, key: list[Any], pointwise: bool) -> bool:
    """Appends to a memo key all that can decide a result. Returns whether a symbol is among it."""
    symbolic = False
    for item in items:
        kind = type(item)
        if isinstance(item, Value):
            key.append(item.layout)
            symbolic |= item.layout.symbolic
        elif kind is int:
            key.append(int if pointwise and 0 <= item < 128 else item)
        elif kind is float:
            key.append(float if pointwise else (float, item))
        elif isinstance(item, list | tuple):
            key.append((list, len(item)))
            symbolic |= _describe(item, key, pointwise)
        elif isinstance(item, SYMBOLIC):
            key.append((kind, key_of(item)))
            symbolic = True
        else:
            key.append((kind, item) if kind.__hash__ is not None and kind is not torch.ScriptObject else kind)
    return symbolic


def _ask(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], oracle: fakes.FakeTensorMode | None) -> Inference:
    """Runs the call on fake tensors, or on meta tensors where the device plays no part."""
    sources: dict[Hashable, int] = {}
    operands: list[tuple[Value, torch.Tensor]] = []

    def stand_in(value: Value) -> torch.Tensor:
        tensor = value.layout.on_meta_device()
        sources[storage_identity(tensor.untyped_storage())] = len(operands)
        operands.append((value, tensor if oracle is None else fakes.fake_of(oracle, tensor, value.layout.device)))
        return operands[-1][1]

    def describe(tensor: torch.Tensor) -> Result:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NoShapeRule(f"it returns a {'quantized' if tensor.is_quantized else tensor.layout} tensor")
        device = tensor.device if oracle is not None else operands[0][0].layout.device
        layout = Layout.make(tensor.dtype, device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        viewed = 0 if facts.view else sources.get(storage_identity(tensor.untyped_storage()))
        if not (facts.view or facts.written):
            viewed = None  # Some shape rules return an operand where the kernel returns a copy.
        return Result(layout, viewed, symbols.simplified(tensor.storage_offset()) if facts.view else 0)

    given, named = map_nest(args, Value, stand_in), map_nest(kwargs, Value, stand_in)
    if oracle is None:
        with below_autograd():
            result = facts.op(*given, **named)
    else:
        try:
            with fakes.consulting(oracle), python_kernels(oracle.shape_env is not None):
                result = fake_result(facts, given, named)
        except fakes.NO_FAKE_KERNEL as error:
            raise NoShapeRule("it has no fake kernel") from error
    bindings = symbols.take_new_symbols(oracle and oracle.shape_env, result)
    return Inference(map_nest(result, torch.Tensor, describe), True, facts.always_runs, bindings)


class _Probe(Shell):
    """What a composite's body sees in place of a tensor."""

    value: Value
    offset: Size


class _NotWhole(Exception):
    pass


class _Watcher(DispatchMode):
    """Runs a composite's body in private. It stays whole if it only makes new tensors from its operands."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.shapes = shapes
        self.given: set[Value] = set()
        self.effect = False

    def probe(self, layout: Layout, base: Value | None = None, offset: Size = 0) -> _Probe:
        probe = _Probe.make(layout, offset)
        probe.value, probe.offset = Value(layout, base), offset
        return probe

    def watch(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], symbolic: bool) -> Inference:
        def given(value: Value) -> _Probe:
            probe = self.probe(value.layout)
            self.given.add(probe.value)
            return probe

        def describe(probe: torch.Tensor) -> Result:
            if not isinstance(probe, _Probe):
                raise _NotWhole
            root = probe.value.base or probe.value
            if root in self.given or not symbols.surely_equal(probe.offset, 0) or not probe.value.layout.dense:
                raise _NotWhole
            self.given.add(root)  # Two results must not share memory either.
            return Result(probe.value.layout, None, 0)

        try:
            probes, named = map_nest(args, Value, given), map_nest(kwargs, Value, given)
            with below_autograd(), self:
                result = run_composite(facts.op, probes, named, symbolic)
            if not items_in(result, torch.Tensor):
                raise _NotWhole
            return Inference(map_nest(result, torch.Tensor, describe), True, self.effect)
        except (_NotWhole, NeedsValues, NoShapeRule):
            return Inference(whole=False)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(op), kwargs or {}
        probes: list[Any] = []

        def value_of(tensor: torch.Tensor) -> Value:
            probes.append(tensor if isinstance(tensor, _Probe) else self.probe(Layout.of(tensor)))
            value: Value = probes[-1].value
            return value

        values, named = map_nest(args, torch.Tensor, value_of), map_nest(kwargs, torch.Tensor, value_of)
        if facts.composite:
            with self, inside_composite(None):
                return run_composite(op, args, kwargs, self.shapes.has_symbols and _describe(values, [], False))
        written = items_in([facts.argument(name, values, named) for name in facts.written_in(values, named)], Value)
        if any((value.base or value) in self.given for value in written) or facts.name.startswith("as_strided"):
            raise _NotWhole
        if facts.draws(values, named):
            # Which element gets which number depends on strides, and a back end may choose its own.
            if "dropout_p" not in facts.positions and not all(probe.value.layout.contiguous for probe in probes):
                raise _NotWhole
            self.effect = True
        inference = self.shapes.infer(facts, values, named)
        self.effect |= inference.effect

        def probe_of(result: Result) -> torch.Tensor:
            if result.viewed is None:
                return self.probe(result.layout)
            source: _Probe = probes[result.viewed]
            if not facts.written:
                return self.probe(result.layout, source.value.base or source.value, source.offset + result.offset)
            if result.layout is not source.value.layout:
                source.take_layout(result.layout, source.offset)
                source.value = Value(result.layout, source.value.base or source.value)
            return source

        return map_nest(inference.result, Result, probe_of)
