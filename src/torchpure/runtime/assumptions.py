"""Checks what a compiler or a backward pass assumes of sizes, beyond what the program's own guards know."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure.boundary.sizes import SizeGuard
from torchpure.emit.python import Function
from torchpure.errors import GuardError
from torchpure.stages import Stages


def where_sizes_allow(stages: Stages, build: Callable[[], Function], general: Callable[[], Function]) -> Function:
    """Both make a function of the graph's inputs. The general one serves the calls that break a new assumption."""
    if not stages.shapes.has_symbols:
        return build()
    otherwise, guards = general(), stages.shapes.environment.guards
    before = len(guards)
    function = build()
    if len(guards) == before:
        return function
    guard = SizeGuard(stages.trace, [given.name for given in stages.signature.inputs])

    def run(*inputs: Any) -> Sequence[Any]:
        try:
            guard.check(inputs, [item for item in inputs if not isinstance(item, torch.Tensor)])
        except GuardError:
            return otherwise(*inputs)
        return function(*inputs)

    return run
