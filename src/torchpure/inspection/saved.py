"""Opens a `.pt2` file for the command. Unless it is trusted, nothing in it runs as code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from torchpure._torch import archive, pytree
from torchpure._torch.symbols import expression_of
from torchpure.inspection.subjects import BadInput, Subject, blaming
from torchpure.inspection.vetting import Unregistered, Untrusted, vet

_WRONG_KIND = "was not saved by torch.export.save"


def from_saved(path: Path, trust: bool) -> Subject:
    with blaming(f"{path} cannot be loaded"), path.open("rb") as file:
        _check_container(path, file)
        try:
            program = _load(path, archive.Archive(file), trust)
        except Untrusted as part:
            raise BadInput(f"{path} holds {part}, which could run code. If you trust the file, pass --trust") from None
        except Unregistered as kind:
            raise BadInput(f"{path} uses the container {kind}. Name the module that defines it with --import") from None
        # torch turns guards, and the names and keys in them, into Python source.
        model = program.module(check_guards=trust)
        model.validate_inputs = trust  # type: ignore[assignment]
        # Autograd forbids the loaded graph's writes to leaves, and the file turns every example input into one.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, program.example_inputs)
        for name in program.graph_signature.parameters_to_mutate.values():
            model.get_parameter(name).requires_grad_(False)
        subject = Subject(model, args, kwargs, _dynamic_shapes(program))
    if subject.dynamic_shapes is not None and archive.has_guard_code(program) and not trust:
        subject.dynamic_shapes = None
        subject.caveat = "Sizes are fixed at the example's: the file limits them with code, which only --trust runs."
    return subject


def _check_container(path: Path, file: BinaryIO) -> None:
    start = file.read(64)
    if not start.startswith(b"PK\x03\x04"):
        kind = "is a Git LFS pointer: run `git lfs pull`" if b"git-lfs" in start else _WRONG_KIND
        raise BadInput(f"{path} {kind if start else 'is empty'}")
    if not zipfile.is_zipfile(file):
        raise BadInput(f"{path} is cut off: the archive has no end. Copy or save it again")
    try:
        with zipfile.ZipFile(file) as container:
            if not any(name.endswith("/archive_format") for name in container.namelist()):
                raise BadInput(f"{path} {_WRONG_KIND} in torch 2.8 or later. It may come from torch.save")
            for member in container.infolist():  # torch's reader takes damaged weights as they are.
                with container.open(member) as stream:
                    while member.CRC and stream.read(1 << 22):
                        pass
    except zipfile.BadZipFile as error:
        raise BadInput(f"{path} is damaged: {error}. Copy or save it again") from error
    file.seek(0)


def _load(path: Path, saved: archive.Archive, trust: bool) -> ExportedProgram:
    if not saved.has_graph:
        found = "a model compiled by AOTInductor" if saved.has_binaries else "no program"
        raise BadInput(f"{path} holds {found}. Pass a file saved by torch.export.save")
    graph, samples = saved.graph(), saved.sample_inputs()
    if not trust:
        for name in saved.pickled():
            raise Untrusted(f"the pickled object {name[:80]!r}")
        vet(graph)
    try:
        inputs = torch.load(io.BytesIO(samples), weights_only=not trust) if samples else None
    except pickle.UnpicklingError as error:
        raise error if trust else Untrusted("pickled objects among its example inputs") from None
    # torch would take bytes for one more pickle, and open it with no restriction.
    if not (isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], dict)):
        raise BadInput(f"{path} holds no example inputs. Save it again with `example_inputs` set")
    return saved.program(graph, inputs)


def _dynamic_shapes(program: ExportedProgram) -> Any:
    """The sizes that vary in the saved program, or None if none does."""
    dims: dict[Any, Any] = {}

    def dim_of(size: Any) -> Any:
        symbol = expression_of(size)
        if symbol not in dims and symbol.is_Symbol and (bounds := program.range_constraints.get(symbol)):
            most = int(bounds.upper) if bounds.upper.is_Integer else None
            dims[symbol] = Dim(str(symbol), min=int(bounds.lower), max=most)
        return dims.get(symbol, Dim.AUTO)

    def declared(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return Dim.DYNAMIC if isinstance(value, torch.SymInt) else None
        return {dim: dim_of(size) for dim, size in enumerate(value.shape) if isinstance(size, torch.SymInt)} or None

    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    leaves = [declared(node.meta.get("val")) for node, spec in inputs if spec.kind is InputKind.USER_INPUT]
    if not any(leaves):
        return None
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return (*args, *(kwargs[name] for name in program.example_inputs[1]))
