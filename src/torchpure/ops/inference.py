"""The layouts that a call returns. Asked of PyTorch once for each kind of call, then remembered."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch

from torchpure._torch import fakes, symbols
from torchpure._torch.dispatch import below_autograd, undisturbed
from torchpure._torch.operators import backend_settings, python_kernels
from torchpure._torch.symbols import SYMBOLIC, key_of
from torchpure._torch.tensors import storage_identity
from torchpure.ir.graph import Value, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops import generic_sizes
from torchpure.ops.composites import Watcher
from torchpure.ops.corrections import fake_result
from torchpure.ops.facts import Facts
from torchpure.ops.results import Inference, NeedsValues, NoShapeRule, Result

MEMO_LIMIT = 20_000


_static_memo: dict[Hashable, Inference] = {}


class Shapes:
    """Infers results for one capture. Symbols, and whatever was inferred about them, belong to it."""

    def __init__(self, environment: Any = None) -> None:
        self._environment = environment
        self._oracle: fakes.FakeTensorMode | None = None
        self._primes = generic_sizes.Primes()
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
            known = len(self.environment.replacements) if symbolic else 0
            with undisturbed(), torch.no_grad():
                inference = self._work_out(facts, args, kwargs, symbolic, new_symbols)
                if symbolic and facts.view and len(self.environment.replacements) > known:
                    # A symbol has turned out constant, and a later call like this one must get the same strides.
                    inference = self._work_out(facts, args, kwargs, symbolic, new_symbols)
            if not inference.bindings:
                if len(memo) >= MEMO_LIMIT:
                    memo.clear()
                memo[frozen] = inference
        return inference

    def _work_out(
        self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], symbolic: bool, new_symbols: bool
    ) -> Inference:
        if symbolic and generic_sizes.applies_to(facts):
            # Where this fails, the call may still hold for the example's sizes, and the oracle will guard on that.
            with suppress(generic_sizes.NotGeneric, RuntimeError, ValueError, IndexError):
                return self._primes.decoded(self.infer(facts, self._primes.encoded(args), self._primes.encoded(kwargs)))
        if facts.composite:
            return Watcher(self.infer, symbolic).watch(facts, args, kwargs)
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
            if facts.view and facts.builtin and isinstance(error.__context__, NotImplementedError):
                raise error.__context__ from None  # A view's shape rule is its kernel, which rejects this dtype.
            raise NoShapeRule("it has no fake kernel") from error
    bindings = symbols.take_new_symbols(oracle and oracle.shape_env, result)
    return Inference(map_nest(result, torch.Tensor, describe), True, facts.always_runs, bindings)
