"""Tells whether two traces compute the same, by giving equal computations equal numbers."""

from collections.abc import Hashable, Sequence
from typing import Any

from torchpure._torch import OpOverload
from torchpure._torch.symbols import SYMBOLIC
from torchpure.ir.graph import Value
from torchpure.tracing.trace import Handle, Trace


class Fingerprints:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of(
        self, trace: Trace, results: Sequence[Any], given: dict[Handle, Hashable], settled: Sequence[Handle] = ()
    ) -> Hashable:
        """`given` names the handles that count as inputs. Writes to the `settled` ones are part of their making."""
        numbers: dict[Any, int] = {handle: self._number(("given", name)) for handle, name in given.items()}
        numbers |= {value: self._number(repr(tensor.tolist())) for value, tensor in trace.constants.items()}
        versions: dict[int, int] = {}
        ignored = {handle.storage for handle in settled}
        effects = []

        def key(item: Any) -> Hashable:
            if isinstance(item, Handle):
                return numbers[item], versions.get(numbers[item.storage.origin])
            if isinstance(item, Value):
                return numbers[item]
            if isinstance(item, list | tuple):
                return tuple(map(key, item))
            return str(item) if isinstance(item, SYMBOLIC) else getattr(item, "fingerprint", None) or repr(item)

        for call in trace.nodes:
            if not isinstance(call.op, OpOverload) and not call.results:
                continue
            view = bool(call.results) and call.results[0].view is call
            args = (numbers[call.args[0]], key(call.args[1:])) if view else key(call.args)
            number = self._number((call.op, args, key(list(call.kwargs.items())), call.effect and len(effects)))
            effects += [number] if call.effect else []
            for index, handle in enumerate(call.results):
                numbers.setdefault(handle, self._number((number, index)))
            for index, handle in enumerate(call.written):
                if handle.storage not in ignored:
                    versions[numbers[handle.storage.origin]] = self._number((number, "written", index))
        written = frozenset((numbers[h], versions[numbers[h]]) for h in given if numbers[h] in versions)
        return key(results), written, tuple(effects)
