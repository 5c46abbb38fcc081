"""Fills an ExportedProgram."""

import copy
from collections.abc import Callable, Sequence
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

    So a blank program is copied and filled. Tests call `validate()`.
    """
    program = copy.copy(_blank_program())
    vars(program).update({f"_{name}": value for name, value in fields.items()})
    program._graph_module, program._graph_signature, program._module_call_graph = module, signature, calls
    program._guards_code = list(guards)
    return program


@cache
def _blank_program() -> ExportedProgram:
    empty = torch.fx.Graph()
    empty.output(())
    return ExportedProgram(torch.nn.Module(), empty, ExportGraphSignature([], []), {}, {}, [])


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
    def guard_source(self) -> GuardSource:
        return GuardSource.LOCAL


def name_symbols(environment: Any, code: dict[str, str]) -> None:
    """`run_decompositions` writes the guards anew from the environment, and drops those on nameless symbols."""
    for symbol in environment.var_to_sources:
        if str(symbol) in code:
            environment.var_to_sources[symbol] = [_Code(code[str(symbol)])]


def after_hooks(module: torch.nn.Module, function: Callable[[Any], Any]) -> None:
    """Passes each result of the module through a function. Unlike a hook, that can make it None."""
    module._compiled_call_impl = lambda *args, **kwargs: function(module._call_impl(*args, **kwargs))


def is_module_attribute(name: str) -> bool:
    """Whether the module that `.module()` returns needs the name for itself."""
    return name in _own_attributes()


@cache
def _own_attributes() -> frozenset[str]:
    blank = _blank_program().graph_module
    return frozenset({*dir(blank), "range_constraints", "validate_inputs", "_guards_fn", "_in_spec", "_out_spec"})
