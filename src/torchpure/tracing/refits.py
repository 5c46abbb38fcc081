"""What a program does to the outside of a wrapper subclass that it was given, apart from the data inside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchpure._torch import tensors
from torchpure.errors import CaptureError
from torchpure.tracing.structure import Constant, Flattener, Known, Structure
from torchpure.tracing.subclasses import (
    Wrapper,
    fit,
    flatten_geometry,
    geometry_of,
    is_wrapper,
    same_geometry,
    same_metadata,
    take_apart,
)
from torchpure.tracing.twins import Twins


@dataclass(slots=True)
class Refit:
    """The changes to one wrapper, and to the wrappers in it."""

    written: bool = False
    geometry: Structure | None = None
    assigned: dict[str, Structure] = field(default_factory=dict)
    inner: dict[str, Refit] = field(default_factory=dict)

    @property
    def reshapes(self) -> bool:
        return self.geometry is not None or bool(self.assigned) or any(part.reshapes for part in self.inner.values())

    def apply(self, wrapper: torch.Tensor, leaves: Iterator[Any], known: Sequence[Any]) -> None:
        for name, part in self.assigned.items():
            setattr(wrapper, name, part.build(leaves, known))
        for name, refit in self.inner.items():
            refit.apply(getattr(wrapper, name), leaves, known)
        if self.geometry is not None:
            fit(wrapper, self.geometry.build(leaves, known))
        if self.written:
            torch.autograd.graph.increment_version(wrapper)


@dataclass(slots=True)
class Refitted(Structure):
    """A result, and the changes to make to inputs once it is built."""

    result: Structure
    refits: list[tuple[Structure, Refit]]

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        result = self.result.build(leaves, known)
        for wrapper, refit in self.refits:
            refit.apply(wrapper.build(leaves, known), leaves, known)
        return result


def with_refits(result: Structure, twins: Twins, flatten: Flattener) -> Structure:
    """`flatten` is the one that found the result's structure."""
    refits: list[tuple[Structure, Refit]] = []
    for position, lifted in enumerate(list(twins.lifted)):
        if isinstance(lifted.structure, Wrapper):
            refit = _changes(lifted.tensor, lifted.twin, lifted.structure, twins, flatten)
            if refit.written or refit.reshapes:
                refits.append((Constant("", lifted.tensor) if twins.recorder.live else Known(position), refit))
    return Refitted(result, refits) if refits else result


def _changes(real: Any, twin: Any, before: Wrapper, twins: Twins, flatten: Flattener) -> Refit:
    names, context = twin.__tensor_flatten__()
    first = twins.outsides[id(twin)]
    # An assignment to an attribute lands on the real wrapper, and operators never see it.
    untouched = all(getattr(real, name) is part for name, part in twins.outsides[id(real)].parts.items())
    contexts = context, real.__tensor_flatten__()[1]
    if not (untouched and set(before.parts) <= set(names) and all(same_metadata(first.context, c) for c in contexts)):
        raise CaptureError(
            f"The program changes the metadata of {f'`{before.name}`, ' if before.name else ''}a "
            f"{type(real).__name__} that it was given, or assigns a tensor inside it.\n"
            "Write into it with `copy_`, or build a new one and return that."
        )
    refit, inner = Refit(written=tensors.version_of(twin) != first.version), []
    for name in names:
        part = getattr(twin, name)
        if part is first.parts.get(name):
            inner += [name] if is_wrapper(type(part)) else []
        elif not isinstance(part, torch.Tensor):
            refit.assigned[name] = Constant(name, part)
        elif name in first.parts or 0 not in [size for size in part.shape if type(size) is int]:
            # A new part without elements only caches a size.
            refit.assigned[name] = take_apart(twins.swap(part), f"{before.name}.{name}", flatten)
    for name in inner:
        structure = before.parts[name]
        assert isinstance(structure, Wrapper)
        refit.inner[name] = _changes(getattr(real, name), getattr(twin, name), structure, twins, flatten)
    if not same_geometry(geometry_of(twin), first.geometry):
        refit.geometry = flatten_geometry(twin, before.name, flatten)
    return refit
