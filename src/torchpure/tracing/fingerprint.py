"""Tells whether two traces compute the same, by giving equal computations equal numbers."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

from torchpure._torch import HigherOrderOperator, OpOverload
from torchpure._torch.higher_order import flex_attention
from torchpure._torch.symbols import SYMBOLIC
from torchpure.ir.graph import Value, variables_in
from torchpure.ops.exceptions import INDEX_ARGUMENTS
from torchpure.ops.facts import facts_of
from torchpure.tracing.control.bodies import Body
from torchpure.tracing.trace import Call, Handle, Trace

_DATA_DEPENDENT_SYMBOL = re.compile(r"\bz?uf?\d+\b")


class Fingerprints:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of(
        self, trace: Trace, results: Sequence[Any], given: dict[Handle, Hashable], settled: Sequence[Handle] = ()
    ) -> Hashable:
        """`given` names the handles that count as inputs. Writes to the `settled` ones are part of their making."""
        walk = _Walk(self, {handle.storage for handle in settled})
        numbers, versions = walk.numbers, walk.versions
        numbers |= {handle: self.number(("given", name)) for handle, name in given.items()}
        numbers |= {value: self.number(repr(tensor.tolist())) for value, tensor in trace.constants.items()}
        for call in trace.nodes:
            walk.visit(call)
        written = frozenset((numbers[h], versions[numbers[h]]) for h in given if numbers[h] in versions)
        return walk.key(results), written, tuple(walk.effects)


class _Walk:
    def __init__(self, prints: Fingerprints, ignored: set[Any]) -> None:
        self.number, self.ignored = prints.number, ignored
        self.numbers: dict[Any, int] = {}
        self.versions: dict[int, int] = {}
        """The last write to each memory, by the number of its first tensor."""
        self.effects: list[int] = []
        self.symbols: dict[str, str] = {}
        """Each run makes its own data-dependent symbols, so they are named by order of appearance."""
        self.depth = 0

    def key(self, item: Any) -> Hashable:
        if isinstance(item, Handle):
            return self.numbers[item], self.versions.get(self.numbers[item.storage.origin])
        if isinstance(item, Value):
            return self.numbers[item]
        if isinstance(item, list | tuple):
            return tuple(map(self.key, item))
        if isinstance(item, Body):
            return self._of_body(item)
        if isinstance(item, SYMBOLIC):
            return _DATA_DEPENDENT_SYMBOL.sub(lambda match: self._renamed(match[0]), str(item))
        return getattr(item, "fingerprint", None) or repr(item)

    def _renamed(self, name: str) -> str:
        return self.symbols.setdefault(name, f"u{len(self.symbols)}")

    def _of_body(self, body: Body) -> int:
        """What a body returns, writes and does. Its writes reach the rest of the trace through its operator."""
        versions, effects = dict(self.versions), self.effects
        self.effects, self.depth = [], self.depth + 1
        parameters = body.inputs[: body.carried + body.rows]
        for index, parameter in enumerate(variables_in(parameters)):
            self.numbers[parameter] = self.number(("parameter", self.depth, index))
        start = self.key(parameters)
        for call in body.nodes:
            self.visit(call)
        number = self.number((start, self.key(body.outputs), self.key(body.written), tuple(self.effects)))
        self.versions.clear()
        self.versions.update(versions)
        self.effects, self.depth = effects, self.depth - 1
        return number

    def visit(self, call: Call) -> None:
        results, numbers = call.results, self.numbers
        if not results and not isinstance(call.op, OpOverload | HigherOrderOperator):
            return
        view = bool(results) and results[0].view is call
        if view and len(results) == 1 and _shows_the_same(results[0], call.args[0]):
            # Indexing emits or skips such a view by what is known of the symbols.
            numbers[results[0]] = numbers[call.args[0]]
            return
        args = (numbers[call.args[0]], self.key(call.args[1:])) if view else self.key(_own_arguments(call))
        number = self.number((call.op, args, self.key(list(call.kwargs.items())), call.effect and len(self.effects)))
        self.effects += [number] if call.effect or _may_fail_at_some_size(call) else []
        for index, symbol in enumerate(call.bindings or ()):
            self.symbols[str(symbol)] = f"u{number}_{index}"
        for index, handle in enumerate(results):
            numbers.setdefault(handle, self.number((number, index)))
        for index, handle in enumerate(call.written):
            if handle.storage not in self.ignored:
                self.versions[numbers[handle.storage.origin]] = self.number((number, "written", index))


def _may_fail_at_some_size(call: Call) -> bool:
    """A graph keeps a call that takes indices, even if nothing uses it."""
    indexes = isinstance(call.op, OpOverload) and not facts_of(call.op).positions.keys().isdisjoint(INDEX_ARGUMENTS)
    return indexes and not facts_of(call.op).view and any(operand.layout.symbolic for operand in call.operands)


def _own_arguments(call: Call) -> Sequence[Any]:
    """Without what the bodies use from outside, which their numbers already tell."""
    if not isinstance(call.op, HigherOrderOperator):
        return call.args
    return call.args[: -2 if call.op is flex_attention else -1]


def _shows_the_same(view: Handle, parent: Handle) -> bool:
    """Equal layouts and offsets put each element in the same place. `detach` still differs, by its gradient."""
    own, other = view.layout, parent.layout
    same_signs = (own.conjugate, own.negative) == (other.conjugate, other.negative)
    return view.family is parent.family and same_signs and view.window.same_elements(parent.window)
