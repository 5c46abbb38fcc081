"""Takes wrapper subclasses apart into plain tensors, and puts them together again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchpure._torch import node_definition, tensors
from torchpure._torch.dispatch import no_function_modes
from torchpure._torch.fakes import FakeTensor
from torchpure._torch.symbols import Size, key_of
from torchpure.errors import CaptureError
from torchpure.ops.shell import Shell
from torchpure.tracing.structure import Constant, Flattener, Structure, Tree, mismatch, same_constant

MAX_DEPTH = 64
_LIST = node_definition([])
_COMMON = (torch.Tensor, torch.nn.Parameter)


def is_ordinary(kind: type) -> bool:
    """Whether tensors of this type are plain ones, or stand for plain ones."""
    return kind in _COMMON or issubclass(kind, (Shell, FakeTensor, tensors.FunctionalTensor))


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this type do their work through other tensors."""
    return issubclass(kind, torch.Tensor) and not is_ordinary(kind) and tensors.has_own_dispatch(kind)


@dataclass(slots=True)
class Wrapper(Structure):
    name: str
    kind: Any
    context: Any
    parts: dict[str, Structure]
    geometry: Tree
    """The outer shape, strides and offset. Symbols among them are leaves."""
    ragged: tuple[Any, Any] | None = field(default=None, repr=False)
    """The example's shape and strides, for a nested tensor. Its inner tensors decide those, so it has no geometry."""

    def gather(self, value: Any, leaves: list[Any]) -> None:
        if type(value) is not self.kind:
            raise mismatch(self.name, f"a {self.kind.__name__}", f"a {type(value).__name__}")
        names, context = value.__tensor_flatten__()
        if list(names) != list(self.parts):
            raise mismatch(self.name, f"the inner tensors {list(self.parts)}", list(names))
        if not _same_context(self.kind, self.context, context):
            raise mismatch(self.name, f"the metadata {self.context}", context)
        for name, part in self.parts.items():
            part.gather(getattr(value, name), leaves)
        numbers = geometry_of(value)
        if len(numbers) != len(self.geometry.children):
            raise mismatch(self.name, f"{len(self.geometry.children) // 2} dimensions", len(numbers) // 2)
        self.geometry.gather(numbers, leaves)

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        parts = {name: part.build(leaves, known) for name, part in self.parts.items()}
        if self.ragged is not None:
            return self.kind.__tensor_unflatten__(parts, self.context, *self.ragged)
        numbers = self.geometry.build(leaves, known)
        wrapper = self.kind.__tensor_unflatten__(parts, self.context, *_split(numbers)[:2])
        fit(wrapper, numbers)
        return wrapper


@dataclass(slots=True)
class Varying(Structure):
    """An outer size or stride that was declared dynamic. The guards on the inner tensors cover it."""

    symbol: torch.SymInt

    def gather(self, value: Any, leaves: list[Any]) -> None:
        """Any number will do."""

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        return self.symbol


@dataclass(frozen=True, slots=True)
class Outside:
    """All of a wrapper at one moment, but for the data inside it."""

    parts: dict[str, Any]
    context: Any
    geometry: list[Any]
    version: int | None

    @staticmethod
    def of(wrapper: torch.Tensor, structure: Wrapper) -> Outside:
        parts = {name: getattr(wrapper, name) for name in structure.parts}
        return Outside(parts, structure.context, geometry_of(wrapper), tensors.version_of(wrapper))


def geometry_of(wrapper: torch.Tensor) -> list[Any]:
    """The sizes, then the strides, then the offset. Empty for a nested tensor."""
    with no_function_modes():
        return [] if wrapper.is_nested else [*wrapper.shape, *wrapper.stride(), wrapper.storage_offset()]


def same_geometry(first: list[Any], second: list[Any]) -> bool:
    return list(map(key_of, first)) == list(map(key_of, second))


def fit(wrapper: torch.Tensor, numbers: list[Any]) -> None:
    """Gives a wrapper this geometry. Many a `__tensor_unflatten__` ignores the strides, and none is told the offset."""
    if not same_geometry(geometry_of(wrapper), numbers):
        tensors.set_outer_geometry(wrapper, *_split(numbers))


def _split(numbers: list[Any]) -> tuple[torch.Size, tuple[Any, ...], Any]:
    count = len(numbers) // 2
    return torch.Size(numbers[:count]), tuple(numbers[count:-1]), numbers[-1]


def flatten_geometry(wrapper: torch.Tensor, name: str, flatten: Flattener) -> Tree:
    numbers = geometry_of(wrapper)
    dims = range(len(numbers) // 2)
    paths = [*(f"{name}.shape[{d}]" for d in dims), *(f"{name}.stride({d})" for d in dims), f"{name}.storage_offset()"]
    children = [Constant(path, n) if type(n) is int else flatten.leaf(n, path) for path, n in zip(paths, numbers)]
    return Tree(name, list, None, children, _LIST)


def _same_context(kind: Any, first: Any, second: Any) -> bool:
    if hasattr(kind, "__metadata_guard__"):
        return bool(kind.__metadata_guard__(first, second))
    return same_metadata(first, second)


def same_metadata(first: Any, second: Any) -> bool:
    """Stricter than `==`, for which 1 is True and 0.0 is -0.0."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same_metadata(item, second[key]) for key, item in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same_metadata, first, second, strict=True))
    return same_constant(first, second)


def frozen(context: Any) -> Any:
    """A copy of the containers, since a subclass may hand out its own and change them later."""
    if type(context) is dict:
        return {key: frozen(item) for key, item in context.items()}
    return type(context)(map(frozen, context)) if type(context) in (list, tuple) else context


def unflattenable(name: str, kind: type) -> tuple[str, str]:
    return (
        f"{name} is a {kind.__name__}, a subclass with __torch_dispatch__ that cannot be flattened.",
        "Keep its data in inner tensors, and implement __tensor_flatten__ and __tensor_unflatten__ on the class.",
    )


def take_apart(tensor: torch.Tensor, name: str, flatten: Flattener, around: tuple[int, ...] = ()) -> Structure:
    """Adds the plain tensors inside a tensor to the flattener's leaves."""
    kind: Any = type(tensor)
    if not is_wrapper(kind):
        if around and tensors.has_own_functions(kind):
            raise CaptureError(
                f"A {kind.__name__}, which has its own __torch_function__, lies inside a wrapper subclass as "
                f"`{name}`.\nWrap a plain tensor, or another wrapper subclass."
            )
        return flatten.leaf(tensor, name)
    title = f"`{name}`" if name and not name.startswith(".") else "A tensor"
    if not tensors.can_be_flattened(kind):
        raise CaptureError("\n".join(unflattenable(title, kind)))
    if id(tensor) in around or len(around) > MAX_DEPTH:
        raise CaptureError(
            f"{title} is a {kind.__name__} that contains itself, or is nested over {MAX_DEPTH} deep.\n"
            f"Fix {kind.__name__}.__tensor_flatten__ so that it names only the tensors inside it."
        )
    names, context = kind.__tensor_flatten__(tensor)
    parts = {
        part: take_apart(inner, f"{name}.{part}", flatten, (*around, id(tensor)))
        if isinstance(inner := getattr(tensor, part), torch.Tensor)
        else Constant(f"{name}.{part}", inner)
        for part in names
    }
    geometry = flatten_geometry(tensor, name, flatten)
    ragged = None if geometry.children else (tensor.shape, tensor.stride())
    return Wrapper(name, kind, frozen(context), parts, geometry, ragged)


def inner_sizes(
    wrapper: torch.Tensor, name: str, shape: Sequence[Size], new_size: Callable[[str, int], Size]
) -> Iterator[tuple[torch.Tensor, str, list[Size]]]:
    """A tensor and each one inside it, with its path and its sizes, given the outermost one's symbolic `shape`.

    An inner size varies where it is the wrapper's own. Those that a nested tensor marks get a `new_size`.
    """
    example = list(wrapper.shape)
    for inner, structure in layers_of(wrapper, take_apart(wrapper, name, Flattener())):
        if inner.is_nested:
            continue
        sizes: list[Size] = list(inner.shape)
        for dim, size in enumerate(inner.shape):
            if not wrapper.is_nested:
                sizes[dim] = shape[dim] if example[dim : dim + 1] == [size] else size
            elif dim in tensors.varying_dims(inner):
                sizes[dim] = new_size(f"{structure.name}.shape[{dim}]", size)
            elif inner.dim() == 1:
                sizes[dim] = shape[0] + (size - example[0])  # Offsets or lengths.
            elif example[dim + 1 : dim + 2] == [size]:
                sizes[dim] = shape[dim + 1]
        yield inner, structure.name, sizes


def rows_of(tensor: Any) -> dict[str, torch.Tensor]:
    """The inner tensors that say where a nested tensor's rows lie. Its ragged size goes by their identity."""
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]} if tensor.is_nested else {}
    return {name: part for name, part in parts.items() if not (part.is_floating_point() or part.is_complex())}


def with_rows(tensor: Any, rows: dict[str, torch.Tensor]) -> Any:
    if not rows:
        return tensor
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name).detach() for name in names if name not in rows} | rows
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def layers_of(tensor: torch.Tensor, structure: Structure) -> Iterator[tuple[torch.Tensor, Any]]:
    """A tensor and all those inside it, wrappers included, each with its part of the structure."""
    yield tensor, structure
    if isinstance(structure, Wrapper):
        for name, part in structure.parts.items():
            if not isinstance(part, Constant):
                yield from layers_of(getattr(tensor, name), part)
