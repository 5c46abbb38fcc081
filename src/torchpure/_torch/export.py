"""Fills an ExportedProgram."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._guards import GuardSource, Source
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export.graph_signature import ExportGraphSignature


def exported_program(
    module: torch.fx.GraphModule,
    signature: ExportGraphSignature,
    calls: list[ModuleCallEntry],
    guards: Sequence[str],
    **fields: Any,
) -> ExportedProgram:
    """The constructor would generate code for the graph and verify it, which takes longer than our whole export.

    So it is given an empty graph, and ours is put in afterwards. Tests call `validate()`.
    """
    empty = torch.fx.Graph()
    empty.output(())
    program = ExportedProgram(torch.nn.Module(), empty, ExportGraphSignature([], []), module_call_graph=[], **fields)
    program._graph_module, program._graph_signature, program._module_call_graph = module, signature, calls
    program._guards_code = list(guards)
    return program


def argument_code(position: int) -> str:
    """How a guard names one leaf of the arguments."""
    return f"L['flat_args'][{position}]"


@dataclass(frozen=True)
class _Code(Source):
    code: str

    @property
    def _name_template(self) -> str:
        return self.code

    @property
    def guard_source(self) -> GuardSource:  # type: ignore[override]
        return GuardSource.LOCAL


def name_symbols(environment: Any, code: dict[str, str]) -> None:
    """`run_decompositions` writes the guards anew from the environment, and drops those on nameless symbols."""
    for symbol in environment.var_to_sources:
        if str(symbol) in code:
            environment.var_to_sources[symbol] = [_Code(code[str(symbol)])]


def is_module_attribute(name: str) -> bool:
    """Whether the module that `.module()` returns needs the name for itself."""
    return name in _own_attributes()


@cache
def _own_attributes() -> frozenset[str]:
    blank = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
    return frozenset({*dir(blank), "range_constraints", "validate_inputs", "_guards_fn", "_in_spec", "_out_spec"})
