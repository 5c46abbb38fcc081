"""Back ends for `torch.compile`. Dynamo finds the graphs; each is captured here, and never sees AOTAutograd."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchpure._torch import dynamo
from torchpure._torch.symbols import expression_of
from torchpure.errors import CaptureError, GuardError
from torchpure.passes.pipeline import Passes
from torchpure.program import Program, capture
from torchpure.runtime.execution import Compiler
from torchpure.tracing.original_lines import at_original_lines

PROGRAM_LIMIT = 8
"""For one of Dynamo's graphs. The one that was used longest ago makes room."""


class Backend:
    """Made by `torchpure.backend`."""

    def __init__(self, compiler: Compiler | str | None, passes: Passes, name: str) -> None:
        self.compiler, self.passes = compiler, passes
        self.__name__ = name

    def __call__(
        self, module: torch.fx.GraphModule, example_inputs: Sequence[Any], **options: Any
    ) -> Callable[..., Any]:
        if options:
            warnings.warn(f"The back end {self.__name__} takes no {' or '.join(options)}.", stacklevel=2)
        return _Programs(self, module).run


class _Programs:
    """The programs for one graph. Dynamo does not guard all that they depend on, such as which inputs share memory."""

    def __init__(self, backend: Backend, module: torch.fx.GraphModule) -> None:
        self.backend = backend
        self.ignored = dynamo.read_sizes_off_tensors(module.graph)
        self.symbols = _symbols_of(module)
        self.floats = dynamo.unwrap_floats(module.graph)
        _state_equal_sizes(module.graph, self.symbols)
        dynamo.restore_data_accesses(module)
        self.module = dynamo.with_code(module)
        self.first_floats: dict[int, float] = {}
        self.varying: set[int] = set()
        """The floats that have changed. They stay in Dynamo's tensors, and the rest are constants."""
        self.floats_may_vary = True
        self.programs: list[Program] = []
        self.declined = False

    def run(self, *given: Any) -> Any:
        args, programs = self._arguments(given) if self.floats or self.ignored else given, self.programs
        for program in programs:
            try:
                result = program(*args)
            except GuardError, CaptureError:  # Both come before any write.
                continue
            if program is not programs[0]:
                self._prefer(program)
            return result
        if self.declined:
            return self.module.forward(*args)
        try:
            program = self._capture(args)
            result = program(*args)
        except CaptureError as error:
            self._retreat(error)
        else:
            self._prefer(program)
            return result
        return self.run(*given)

    def _arguments(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        args = list(given)
        for position in self.ignored:
            args[position] = None
        for position in self.floats:
            number = given[position].item()
            if self.floats_may_vary and self.first_floats.setdefault(position, number) != number:
                self.varying.add(position)
            args[position] = given[position] if position in self.varying else number
        return tuple(args)

    def _retreat(self, error: CaptureError) -> None:
        if self.varying:
            self.varying, self.floats_may_vary = set(), False
        else:
            warnings.warn(f"torchpure leaves one of Dynamo's graphs to eager. {error}", stacklevel=3)
            self.declined = True

    def _prefer(self, program: Program) -> None:
        """Makes a new list, since another thread may be going through the old one."""
        self.programs = [program, *(other for other in self.programs if other is not program)][:PROGRAM_LIMIT]

    def _capture(self, args: tuple[Any, ...]) -> Program:
        passes, compiler = self.backend.passes, self.backend.compiler
        program = capture(
            at_original_lines(self.module),
            args,
            dynamic_shapes=_declarations(self.symbols, args) if self.symbols else None,
            remove=passes.remove,
            decompositions=passes.decompositions,
        )
        return program if compiler is None else program.compile(compiler)


_Place = tuple[int, int | None]
"""An input's position, and a dimension unless the input is an integer."""


def _symbols_of(module: torch.fx.GraphModule) -> dict[Any, list[_Place]]:
    """Where each of Dynamo's symbolic expressions appears among the inputs."""
    found: dict[Any, list[_Place]] = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        example = dynamo.example_of(node)
        is_tensor = isinstance(example, torch.Tensor)
        sizes = enumerate(example.shape) if is_tensor else [(None, example)] if node.users else []
        for dim, size in sizes:
            if dynamo.varies(size):
                found.setdefault(expression_of(size), []).append((position, dim))
    return found


def _declarations(symbols: dict[Any, list[_Place]], args: tuple[Any, ...]) -> list[Any]:
    """Our own symbols, so that the program checks whatever its trace assumes beyond Dynamo's."""
    from torch.export import Dim

    declared: list[Any] = [None] * len(args)
    for places in symbols.values():
        for position, dim in places:
            if dim is None:
                declared[position] = Dim.AUTO
            elif args[position].shape[dim] > 1:
                declared[position] = {**(declared[position] or {}), dim: Dim.AUTO(min=2)}
    return declared


def _state_equal_sizes(graph: torch.fx.Graph, symbols: dict[Any, list[_Place]]) -> None:
    """Says at the top of the graph which sizes Dynamo knows to be one and the same."""
    inputs = list(graph.find_nodes(op="placeholder"))
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for places in symbols.values():
            if len(places) > 1:
                graph.call_function(dynamo.assume_equal, tuple((inputs[position], dim) for position, dim in places))


def backend(
    compiler: Compiler | str | None,
    *,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    remove: str = "mutations",
) -> Backend:
    """A back end for `torch.compile` that hands each pure graph to `compiler(graph_module, example_inputs)`.

    In training the compiler gets a forward graph, and a backward graph when gradients first arrive.
    """
    if not (compiler is None or compiler == "inductor" or callable(compiler)):
        raise TypeError(f'Expected a function of a graph module and example inputs, or "inductor", not {compiler!r}')
    name = compiler if isinstance(compiler, str) else getattr(compiler, "__name__", type(compiler).__name__)
    return Backend(compiler, Passes(remove, decompositions), "torchpure" if compiler is None else f"torchpure_{name}")


torchpure = backend(None)
torchpure_inductor = backend("inductor")
