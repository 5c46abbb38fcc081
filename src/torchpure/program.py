"""A captured function: a pure graph, and the guards and write-backs that make it a drop-in for eager."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Never

import torch

from torchpure._torch.higher_order import current_dispatch_mode
from torchpure._torch.tensors import no_subclass_functions
from torchpure.boundary.boundary import Boundary, Entry
from torchpure.boundary.example import Example
from torchpure.boundary.signature import Signature
from torchpure.passes.pipeline import Passes
from torchpure.runtime.execution import Compiler
from torchpure.runtime.runners import Runners
from torchpure.stages import Stages, record
from torchpure.tracing.facades import has_own_class
from torchpure.tracing.holders import StandsForFunction
from torchpure.tracing.recorder import Recorder


class Program(StandsForFunction):
    """Made by `torchpure.capture`."""

    def __init__(self, stages: Stages) -> None:
        self.stages, self.function = stages, stages.tracer.function
        self._is_plain = stages.passes == Passes() and not stages.tracer.assume_branches
        self._has_own_classes = any(has_own_class(tensor) for tensor in stages.recording.parts)
        self._boundary = Boundary(stages.recording, stages.accesses)
        self._runners = Runners(stages, self._boundary)
        self._example = Example(stages.recording)

    @property
    def graph_module(self) -> torch.fx.GraphModule:
        """Operator overloads on plain tensors. Nothing in it is mutated."""
        return self.stages.graph_module

    @cached_property
    def signature(self) -> Signature:
        """What the graph's inputs are, which outputs are written back where, and which alias what."""
        return self.stages.signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_plain and type(current_dispatch_mode()) is Recorder:
            return self.function(*args, **kwargs)  # The outer capture must see what a graph for this call leaves out.
        if self._has_own_classes:
            with no_subclass_functions():  # What their `__torch_function__` does is in the graph already.
                return self._runners.run(self._boundary.enter(args, kwargs))
        return self._runners.run(self._boundary.enter(args, kwargs))

    def compile(self, compiler: Compiler | str) -> Program:
        """The same program, with each pure graph run by `compiler(graph_module, example_inputs)` or "inductor".

        The graph for the example is compiled now, unless that needs a gradient. Others are when a call needs them.
        """
        compiled = copy.copy(self)
        compiled._is_plain = False
        compiled._runners = runners = Runners(self.stages, self._boundary, compiler)
        entry = self._enter_example()
        if entry is not None and not runners.needs_gradients(entry):
            runners.for_values(entry)
        return compiled

    def _enter_example(self) -> Entry | None:
        """None if a call with the example's arguments would be refused now, or would change something."""
        if self._boundary.state.setup:
            return None
        try:
            return self._boundary.enter(*self._example.call())
        except RuntimeError:
            return None

    def describe(self, stage: Literal["pure", "trace"] = "pure") -> str:
        """The pure graph as Python text, or with "trace" the calls as they were recorded, writes included."""
        from torchpure.inspection.text import describe

        return describe(self.stages, stage)

    def __copy__(self) -> Program:
        same = Program.__new__(Program)
        vars(same).update(vars(self))
        return same

    def __getstate__(self) -> Never:
        raise TypeError(
            "A program cannot be deep-copied or pickled, since it runs on its function's own objects. "
            "Copy the model and capture that, or save torchpure.export(...) with torch.export.save."
        )

    def __str__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        from torchpure.inspection.page import render

        return render(self.stages)


def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    remove: str = "mutations",
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    assume_branches: bool = False,
) -> Program:
    """Runs `fn` once on tensors without data, and returns a program that behaves as `fn` does on such arguments.

    `dynamic_shapes` and `decompositions` take what `torch.export` takes. With `assume_branches`, a Python branch on
    a tensor's value follows the example, and each call asserts that it would have gone the same way.
    """
    return Program(record(fn, args, kwargs, dynamic_shapes, remove, decompositions, assume_branches))
