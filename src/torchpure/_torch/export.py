"""Fills an ExportedProgram."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature


def exported_program(
    kind: type[ExportedProgram], module: torch.fx.GraphModule, signature: ExportGraphSignature, **fields: Any
) -> ExportedProgram:
    """The constructor would generate code for the graph and verify it, which takes longer than our whole export.

    So it is given an empty graph, and ours is put in afterwards. Tests call `validate()`.
    """
    empty = torch.fx.Graph()
    empty.output(())
    calls = fields.pop("module_call_graph")
    program = kind(torch.nn.Module(), empty, ExportGraphSignature([], []), module_call_graph=[], **fields)
    program._graph_module, program._graph_signature, program._module_call_graph = module, signature, calls
    return program


def set_guard_code(program: ExportedProgram, code: list[str]) -> None:
    """Conditions on the arguments, which `.module()` checks on each call and a saved program keeps."""
    program._guards_code = code
