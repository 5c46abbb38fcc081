"""What the trace assumed of the arguments, as Python conditions that `.module()` checks and a saved program keeps.

PyTorch itself checks static sizes and constants.
"""

import re
from collections.abc import Iterator
from typing import Any

from torchpure._torch import expressions
from torchpure._torch.export import argument_code, name_symbols
from torchpure._torch.symbols import SYMBOLIC
from torchpure.emit.flat_form import Slot
from torchpure.exporting.strides import with_strides_that_matter
from torchpure.tracing.recording import Recording
from torchpure.tracing.trace import Handle


def guard_code(recording: Recording, slots: list[Slot]) -> list[str]:
    trace = recording.trace
    given = [(argument_code(position), slot.source) for position, slot in enumerate(slots) if slot.index is not None]
    tensors = [(code, source) for code, source in given if isinstance(source, Handle)]
    conditions = [f"{code}.dtype == {handle.layout.dtype}" for code, handle in tensors]
    codes = {handle: code for code, handle in tensors}
    for first, second in ((trace.inputs[one], trace.inputs[other]) for one, other in recording.identical):
        if first in codes:  # A consumer's own trace passes two tensors.
            conditions.append(f"{codes[first]} is {codes[second]} or torch.compiler.is_exporting()")
    supplied = [(code, source) for code, source in given if not isinstance(source, Handle)]
    supplied += [(f"{code}.size()[{dim}]", n) for code, handle in tensors for dim, n in enumerate(handle.layout.shape)]
    supplied = [(code, number) for code, number in supplied if isinstance(number, SYMBOLIC)]
    sensitive = with_strides_that_matter(recording)
    for code, handle in tensors:
        layout, facts = handle.layout, handle.storage.facts
        if layout.dtype.is_complex and handle.storage in sensitive:
            conditions.append(f"{code}.is_conj() == {layout.conjugate}")
        if facts.offset_matters:
            supplied.append((f"{code}.storage_offset()", handle.offset))
        if handle.storage in sensitive and layout.contiguous:
            conditions.append(f"{code}.is_contiguous()")
        elif handle.storage in sensitive:
            supplied += [(f"{code}.stride()[{dim}]", layout.strides[dim]) for dim in layout.long_dims]
    conditions += [f"{code} == {number}" for code, number in supplied if not isinstance(number, SYMBOLIC)]
    symbolic = [(code, expressions.forms_of(number)[-1]) for code, number in supplied if isinstance(number, SYMBOLIC)]
    return conditions + (list(_size_conditions(trace.shapes.environment, symbolic)) if symbolic else [])


def _size_conditions(environment: Any, supplied: list[tuple[str, Any]]) -> Iterator[str]:
    """`supplied` has the code for each number that a call gives, and the expression that the number must equal."""
    sources: dict[str, str] = {}
    for code, expression in sorted(supplied, key=lambda pair: not pair[1].is_Symbol):
        if (line := expressions.as_line(expression)) is not None:
            sources.setdefault(str(line[0]), code if expression.is_Symbol else f"(({code} - {line[2]}) // {line[1]})")
    name_symbols(environment, sources)

    def in_arguments(expression: Any) -> str:
        return re.sub(r"\w+", lambda word: sources.get(word[0], word[0]), expressions.as_python(expression))

    for code, expression in supplied:
        if {str(symbol) for symbol in expression.free_symbols} <= sources.keys() and code != in_arguments(expression):
            yield f"{code} == {in_arguments(expression)}"
    yield from (in_arguments(condition) for condition, _ in expressions.assumptions(environment, set(sources)))
