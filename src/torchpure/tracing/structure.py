"""The shape of arguments and results around their tensors: containers, objects, subclasses and constants."""

import copy
import enum
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchpure._torch import node_definition, pytree
from torchpure._torch.symbols import SYMBOLIC
from torchpure.errors import GuardError
from torchpure.tracing.holders import FROZEN_MAPPINGS, attributes_of, is_plain_object

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})


class Structure:
    def gather(self, value: Any, leaves: list[Any]) -> None:
        """Appends the leaves of a value that has this structure. Raises `GuardError` if it has another."""
        raise NotImplementedError

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        raise NotImplementedError


def mismatch(name: str, expected: object, found: object) -> GuardError:
    return GuardError(f"{name}: expected {expected}, but got {found}. Capture again with such arguments.")


def _brief(value: Any) -> str:
    text = repr(value) if type(value) in ATOMS or isinstance(value, enum.Enum) else f"a {type(value).__name__}"
    return text if len(text) <= 80 else f"{text[:77]}..."


def same_constant(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or isinstance(first, torch.Tensor):
        return False
    if isinstance(first, float | complex):
        return repr(first) == repr(second)  # NaN is itself, and the two zeros differ.
    if hasattr(first, "__array_interface__"):
        return bool((first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes()))
    return (first == second) is True


@dataclass(slots=True)
class Leaf(Structure):
    name: str
    kind: type | tuple[type, ...] = torch.Tensor

    def gather(self, value: Any, leaves: list[Any]) -> None:
        if not isinstance(value, self.kind):
            raise mismatch(self.name, "a tensor" if self.kind is torch.Tensor else "a number", _brief(value))
        leaves.append(value)

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        return next(leaves)


@dataclass(slots=True)
class Constant(Structure):
    name: str
    value: Any
    mutable: bool = False

    def gather(self, value: Any, leaves: list[Any]) -> None:
        if not same_constant(self.value, value):
            raise mismatch(
                self.name, _brief(self.value), _brief(value).replace("a ", "another ", type(value) is type(self.value))
            )

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        return copy.copy(self.value) if self.mutable else self.value


@dataclass(slots=True)
class Known(Structure):
    """An object that the caller passed in, returned as it is."""

    index: int

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        return known[self.index]


@dataclass(slots=True)
class Root(Structure):
    """A result that a backward pass can start from. It is built once, and left where `known` can find it."""

    index: int
    inner: Structure

    def build(self, leaves: Iterator[Any], known: Any) -> Any:
        tensor = self.inner.build(leaves, known)
        # Autograd forbids writes to a view that a custom Function returns.
        return known.roots.setdefault(self.index, tensor.detach() if isinstance(self.inner, Leaf) else tensor)


class KnownObjects(list[Any]):
    """A call's input tensors, then from the end the caller's containers."""

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        super().__init__(objects)
        self.roots: dict[int, torch.Tensor] = {}


@dataclass(slots=True)
class Repeated(Structure):
    """One of the places in a result that hold the same object. They are built in order, and the first one counts."""

    inner: Structure
    built: threading.local = field(repr=False)
    last: bool

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        kept = vars(self.built)
        value = kept.setdefault("value", self.inner.build(leaves, known))
        return kept.pop("value") if self.last else value


@dataclass(slots=True)
class Tree(Structure):
    """A container that `torch.utils._pytree` knows."""

    name: str
    kind: type
    context: Any
    children: list[Structure]
    definition: Any = field(repr=False)

    def gather(self, value: Any, leaves: list[Any]) -> None:
        if type(value) is not self.kind:
            raise mismatch(self.name, f"a {self.kind.__name__}", _brief(value))
        items, context = self.definition.flatten_fn(value)
        if len(items) != len(self.children):
            raise mismatch(self.name, f"{len(self.children)} items", len(items))
        if context != self.context:
            raise mismatch(self.name, f"the keys {self.context}", context)
        for child, item in zip(self.children, items):
            child.gather(item, leaves)

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        return self.definition.unflatten_fn([child.build(leaves, known) for child in self.children], self.context)


@dataclass(slots=True)
class Instance(Structure):
    """Any other object, by its attributes. That is how a cache carries its tensors."""

    name: str
    kind: type
    attributes: dict[str, Structure]

    def gather(self, value: Any, leaves: list[Any]) -> None:
        if type(value) is not self.kind:
            raise mismatch(self.name, f"a {self.kind.__name__}", _brief(value))
        found = attributes_of(value)
        if found.keys() != self.attributes.keys():
            raise mismatch(self.name, f"the attributes {sorted(self.attributes)}", sorted(found))
        for name, child in self.attributes.items():
            child.gather(found[name], leaves)

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        return make_instance(self.kind, {name: child.build(leaves, known) for name, child in self.attributes.items()})


def make_instance(kind: Any, attributes: dict[str, Any]) -> Any:
    instance = kind.__new__(kind) if kind.__module__ == "types" else object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


@dataclass(slots=True)
class Cycle(Structure):
    """An attribute that leads back to an object around it."""

    def gather(self, value: Any, leaves: list[Any]) -> None:
        """The object is checked where it was first met."""


@dataclass
class Flattener:
    """Finds a value's structure and leaves."""

    special: Callable[[Any, str], Structure | None] = lambda value, name: None
    """Asked first about each value that is no atom."""
    varies: Callable[[str], bool] = lambda name: False
    """Asked about each number, by its name: whether it is a leaf and no constant."""
    leaves: list[Any] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    opaque: list[tuple[str, Any]] = field(default_factory=list)
    """Modules, functions and the like: constants that have state of their own."""
    texts: dict[str, str] = field(default_factory=dict)
    """The strings among the constants, by their names."""
    cyclic: str | None = None
    _open: set[int] = field(default_factory=set)
    _counts: Counter[int] | None = None
    _remaining: Counter[int] = field(default_factory=Counter)
    _built: dict[int, threading.local] = field(default_factory=dict)
    _seen: list[Any] = field(default_factory=list)

    def leaf(self, value: Any, name: str) -> Structure:
        self.leaves.append(value)
        self.names.append(name)
        return Leaf(name) if isinstance(value, torch.Tensor) else Leaf(name, (int, float, *SYMBOLIC))

    def result(self, value: Any, name: str) -> Structure:
        """As a call, but an object that occurs twice will be built once. Plain tensors are so by their handles."""
        self._counts = Counter()
        structure = self(value, name)
        if max(self._counts.values(), default=0) > 1:
            self._remaining = Counter({key: count for key, count in self._counts.items() if count > 1})
            self._built = {key: threading.local() for key in self._remaining}
            del self.leaves[:], self.names[:]
            structure = self(value, name)
        self._counts, self._built = None, {}
        self._seen.clear()
        return structure

    def __call__(self, value: Any, name: str) -> Structure:
        structure = self._structure(value, name)
        if self._counts is None or isinstance(structure, Leaf | Constant | Known) or isinstance(value, tuple):
            return structure
        self._counts[key := id(value)] += 1
        self._seen.append(value)  # Else a temporary's id could be used again.
        if key not in self._built:
            return structure
        self._remaining[key] -= 1
        return Repeated(structure, self._built[key], last=not self._remaining[key])

    def _structure(self, value: Any, name: str) -> Structure:
        if type(value) in ATOMS and not (type(value) is torch.Size and any(isinstance(n, SYMBOLIC) for n in value)):
            if type(value) is str:
                self.texts[name] = value
            return (
                self.leaf(value, name) if type(value) in (int, float) and self.varies(name) else Constant(name, value)
            )
        if (structure := self.special(value, name)) is not None:
            return structure
        if isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return self.leaf(value, name)
        if id(value) in self._open:
            self.cyclic = name
            return Cycle()
        self._open.add(id(value))
        try:
            return self._container(value, name)
        finally:
            self._open.remove(id(value))

    def _container(self, value: Any, name: str) -> Structure:
        kind = type(value)
        definition = _SIZE if kind is torch.Size else node_definition(value)
        if definition is not None:
            items, context = definition.flatten_fn(value)
            keys = _keys(definition, value, len(items))
            children = [self(item, f"{name}.{key}" if name else key) for key, item in zip(keys, items)]
            return Tree(name, kind, copy.copy(context), children, definition)
        if isinstance(value, (dict, list, tuple, *FROZEN_MAPPINGS)):
            return self._container_subclass(value, name)
        if is_plain_object(value):
            return Instance(
                name, kind, {key: self(item, f"{name}.{key}") for key, item in attributes_of(value).items()}
            )
        if isinstance(value, set | bytearray) or hasattr(value, "__array_interface__"):
            return Constant(name, copy.copy(value), mutable=True)
        self.opaque.append((name, value))
        return Constant(name, value)

    def _container_subclass(self, value: Any, name: str) -> Structure:
        items, context = _flatten_subclass(value)
        children = [self(item, f"{name}.{index}") for index, item in enumerate(items)]
        return Tree(name, type(value), context, children, _CONTAINER_SUBCLASS)


def _keys(definition: Any, value: Any, count: int) -> list[str]:
    if definition.flatten_with_keys_fn is None or type(value) in (list, tuple):
        return [str(index) for index in range(count)]
    entries = [entry for entry, _ in definition.flatten_with_keys_fn(value)[0]]
    return [str(getattr(entry, "key", getattr(entry, "name", index))) for index, entry in enumerate(entries)]


def _flatten_subclass(value: Any) -> tuple[list[Any], Any]:
    """An unregistered frozen mapping or subclass of dict, list or tuple: its items, then its attributes."""
    attributes = {} if getattr(value, "__dict__", None) is value else attributes_of(value)
    keys = None if isinstance(value, list | tuple) else list(value)
    items = list(value if keys is None else value.values())
    return [*items, *attributes.values()], (type(value), keys, len(items), list(attributes))


def _unflatten_subclass(children: Any, context: Any) -> Any:
    kind, keys, count, attributes = context
    items = children[:count]
    if frozen := next((base for base in FROZEN_MAPPINGS if issubclass(kind, base)), None):
        value = frozen.__new__(kind, dict(zip(keys, items)))
    else:
        value = tuple.__new__(kind, items) if issubclass(kind, tuple) else kind.__new__(kind)
    if isinstance(value, dict):
        for key, item in zip(keys, items):
            value[key] = item
    elif isinstance(value, list):
        list.extend(value, items)
    for name, item in zip(attributes, children[count:]):
        object.__setattr__(value, name, item)
    return value


_CONTAINER_SUBCLASS = pytree.NodeDef(object, _flatten_subclass, _unflatten_subclass, None)
_SIZE = pytree.NodeDef(torch.Size, lambda size: (list(size), None), lambda items, _: torch.Size(items), None)
