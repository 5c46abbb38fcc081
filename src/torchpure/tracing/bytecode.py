"""What a function's code shows of the things that no mode sees it do."""

import dis
import functools
import types
from itertools import pairwise
from typing import NamedTuple


class Reading(NamedTuple):
    names: list[str]
    """Every global and attribute that the code names, and `@` if it has that operator."""
    global_names: list[str]
    compares_identities: bool
    """Whether it uses `id`, or `is` with something other than a constant."""
    catches: bool
    """Whether the code itself has an `except` clause that names a class."""
    imports: list[str]
    probed: list[str]
    """The attributes that it may ask for with `hasattr` or `getattr`, and so tell that they are missing."""
    looped: list[str]
    """The variables that the code itself loops over, or asks for their keys, values or items."""


@functools.lru_cache(maxsize=1024)
def read(code: types.CodeType) -> Reading:
    """Nested functions count too."""
    steps, names = list(dis.get_instructions(code)), list(code.co_names)
    names += ["@" for step in steps if step.opname == "BINARY_OP" and step.argrepr.startswith("@")]
    global_names = [step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))]
    compares = "id" in global_names or any(
        step.opname == "IS_OP" and "CONST" not in operand.opname for operand, step in pairwise(steps)
    )
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    probes = "hasattr" in global_names or "getattr" in global_names
    probed = [constant for constant in code.co_consts if probes and isinstance(constant, str)]
    for inner in (read(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        names, global_names = names + inner.names, global_names + inner.global_names
        imports, probed = imports + inner.imports, probed + inner.probed
        compares |= inner.compares_identities
    catches = any(step.opname == "CHECK_EXC_MATCH" for step in steps)
    names, global_names = list(dict.fromkeys(names)), list(dict.fromkeys(global_names))
    return Reading(names, global_names, compares, catches, imports, probed, _looped(steps))


def _looped(steps: list[dis.Instruction]) -> list[str]:
    """From Python 3.15, a comprehension or a generator takes the iterator only after other steps."""
    loads = [
        load.argval
        for before, load, after in zip(steps, steps[1:], steps[2:])
        if after.opname in ("GET_ITER", "LOAD_FAST_AND_CLEAR")
        or after.argval in ("keys", "values", "items")
        or (before.opname in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE") and after.opname == "CALL")
    ]
    return [name[-1] if type(name) is tuple and name else name for name in loads]  # One step may load two variables.
