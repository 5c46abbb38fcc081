"""One way to read and write every kind of mutable Python container."""

import argparse
import array
import builtins
import enum
import sys
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch

from torchpure._torch.modules import BUFFER_TABLE, MEMBER_TABLES, is_derived
from torchpure._torch.symbols import SYMBOLIC

MISSING: Any = object()
FROZEN_MAPPINGS: tuple[Any, ...] = (types.MappingProxyType, getattr(builtins, "frozendict", types.MappingProxyType))
"""`frozendict` comes with Python 3.15."""
LARGEST_ARRAY = 1 << 16
"""In bytes. Each call compares the arrays up to this size that a program can reach."""
_CLOSED_PACKAGES = ("torch._", "torch.fx.", "torch.distributed.", "torch.export.", "torchpure.", "sympy.", "_pytest.")


class StandsForFunction:
    """A program. Its state is its function's, and it may take that function's place."""

    function: Any


class Holder:
    """A dictionary, with a copy of what it held when it was found."""

    __slots__ = ("before", "key", "owner", "parent", "target")

    def __init__(self, owner: Any, target: Any, parent: Holder | None, key: Any) -> None:
        self.owner, self.target = owner, target
        self.parent, self.key = parent, key
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        return dict.copy(self.target) if type(self.target) is dict else dict(self.target.items())

    def get(self, key: Any) -> Any:
        return dict.get(self.target, key, MISSING)

    def write(self, changes: dict[Any, Any]) -> None:
        """A key whose value is `MISSING` is removed."""
        for key, value in changes.items():
            if value is MISSING:
                self.remove(key)
            else:
                self.target[key] = value

    def remove(self, key: Any) -> Any:
        """A subclass may forbid that, as Hugging Face's outputs do."""
        if (value := dict.get(self.target, key, MISSING)) is not MISSING:
            (OrderedDict if isinstance(self.target, OrderedDict) else dict).__delitem__(self.target, key)
        return value

    def changes(self) -> dict[Any, Any]:
        now, before = self.read(), self.before
        found = {key: value for key, value in now.items() if before.get(key, MISSING) is not value}
        return found | {key: MISSING for key in before if key not in now}

    def is_derived(self, key: Any) -> bool:
        """Whether a module makes the entry, or this whole container, from its other attributes."""
        return is_derived(self.owner, key) or (self.parent is not None and is_derived(self.parent.owner, self.key))

    def name(self, key: Any) -> str:
        """The dotted path to an entry, with a module's members under their usual names."""
        keys, holder = [key], self
        while holder is not None:
            keys.append(holder.key)
            holder = holder.parent  # type: ignore[assignment]
        parts = (key if isinstance(key, str | int) else type(key).__name__.lower() for key in reversed(keys))
        return ".".join(str(part) for part in parts if part not in ("", "cell_contents", *MEMBER_TABLES))


class OrderedHolder(Holder):
    """If its entries have moved, that is one more change, with all the keys as its value."""

    __slots__ = ()
    ORDER = "<order>"

    def changes(self) -> dict[Any, Any]:
        found, keys = super().changes(), tuple(self.target)
        places = {key: place for place, key in enumerate(self.before | found)}  # `==` would fail on tensors.
        moved = any(places[first] > places[second] for first, second in pairwise(keys))
        return found | {self.ORDER: keys} if moved else found

    def write(self, changes: dict[Any, Any]) -> None:
        super().write({key: value for key, value in changes.items() if key is not self.ORDER})
        for key in changes.get(self.ORDER, ()):
            self.target[key] = self.remove(key)


class MappingHolder(Holder):
    """A frozen mapping. Its values may have state, and a proxy shows changes to the dictionary behind it."""

    __slots__ = ()

    def get(self, key: Any) -> Any:
        return self.target.get(key, MISSING)

    def write(self, changes: dict[Any, Any]) -> None:
        """Whoever changed it had the dictionary, which has a holder of its own."""


class SequenceHolder(Holder):
    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.target))

    def get(self, key: Any) -> Any:
        return self.target[key] if key < len(self.target) else MISSING

    def write(self, changes: dict[Any, Any]) -> None:
        items = [item for _, item in sorted((self.read() | changes).items()) if item is not MISSING]
        self.target.clear()
        self.target.extend(items)


class SetHolder(Holder):
    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return dict.fromkeys(self.target)

    def get(self, key: Any) -> Any:
        return None if key in self.target else MISSING

    def write(self, changes: dict[Any, Any]) -> None:
        for key, value in changes.items():
            (self.target.discard if value is MISSING else self.target.add)(key)


class ThreadHolder(Holder):
    """The attributes that a `threading.local` has in the thread that asks."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return dict(vars(self.target))

    def get(self, key: Any) -> Any:
        return vars(self.target).get(key, MISSING)

    def write(self, changes: dict[Any, Any]) -> None:
        Holder(self.target, vars(self.target), None, "").write(changes)


class AttributeHolder(Holder):
    """Some attributes of an object: its slots, a closure's cell, or the globals that a function names."""

    __slots__ = ("names",)

    def __init__(self, owner: Any, names: Iterable[str], parent: Holder | None, key: Any) -> None:
        self.names = tuple(names)
        super().__init__(owner, owner, parent, key)

    def read(self) -> dict[Any, Any]:
        return {name: value for name in self.names if (value := self.get(name)) is not MISSING}

    def get(self, key: Any) -> Any:
        if isinstance(self.target, dict):
            return self.target.get(key, MISSING)
        if isinstance(self.target, type):
            return vars(self.target).get(key, MISSING)
        try:
            return object.__getattribute__(self.target, key)
        except AttributeError, ValueError:  # An empty slot or cell.
            return MISSING

    def write(self, changes: dict[Any, Any]) -> None:
        if isinstance(self.target, dict):
            return super().write(changes)
        base: Any = type if isinstance(self.target, type) else object
        for name, value in changes.items():
            base.__delattr__(self.target, name) if value is MISSING else base.__setattr__(self.target, name, value)


@lru_cache(maxsize=1024)
def slot_names(kind: type) -> tuple[str, ...]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(name for items in members for name, member in items if isinstance(member, types.MemberDescriptorType))


@lru_cache(maxsize=1024)
def keeps_user_state(kind: type) -> bool:
    """False for loggers, locks, operators and other machinery, whose changes are no part of a program's result."""
    if issubclass(kind, torch.nn.Module | types.SimpleNamespace | argparse.Namespace | UserDict | UserList | ChainMap):
        return True
    module = f"{kind.__module__}."
    closed = module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_CLOSED_PACKAGES)
    return not closed and not issubclass(kind, (type, enum.Enum, types.ModuleType, *SYMBOLIC))


def attributes_of(value: Any) -> dict[str, Any]:
    names = slot_names(value.__class__)
    slots = AttributeHolder(value, names, None, "").before if names else {}
    return slots | getattr(value, "__dict__", {})


def is_plain_object(value: Any) -> bool:
    """Whether an object is no more than its attributes."""
    kind: Any = type(value)
    if isinstance(value, torch.nn.Module) or not keeps_user_state(kind):
        return False
    written_in_python = all(base.__module__ != "builtins" or base is object for base in kind.__mro__)
    return written_in_python and (hasattr(value, "__dict__") or bool(slot_names(kind)))


def container_holder(value: Any, parent: Holder | None, key: Any) -> Holder | None:
    if isinstance(value, dict):
        return (Holder if isinstance(key, str) and key == BUFFER_TABLE else OrderedHolder)(value, value, parent, key)
    if isinstance(value, list | deque):
        return SequenceHolder(value, value, parent, key)
    if isinstance(value, set):
        return SetHolder(value, value, parent, key)
    return MappingHolder(value, value, parent, key) if isinstance(value, FROZEN_MAPPINGS) else None


class VariableHolder(AttributeHolder):
    """The value of a `ContextVar`."""

    __slots__ = ()

    def get(self, key: Any) -> Any:
        try:
            return self.target.get()
        except LookupError:
            return MISSING

    def write(self, changes: dict[Any, Any]) -> None:
        for value in changes.values():
            if value is not MISSING:  # Only the token of its first assignment could empty it again.
                self.target.set(value)


class ArrayContents(bytes):
    pass


class BufferHolder(AttributeHolder):
    """The bytes in an object, as one entry that stays the same object while they are unchanged."""

    __slots__ = ("last",)

    def contents(self) -> bytes:
        return bytes(self.target)

    def fill(self, contents: bytes) -> None:
        is_array = isinstance(self.target, array.array)
        self.target[:] = array.array(self.target.typecode, contents) if is_array else contents

    def get(self, key: Any) -> Any:
        if (contents := self.contents()) != getattr(self, "last", None):
            self.last = ArrayContents(contents)
        return self.last

    def write(self, changes: dict[Any, Any]) -> None:
        for contents in changes.values():
            self.fill(contents)
            self.last = contents


class ArrayHolder(BufferHolder):
    """For a NumPy array."""

    __slots__ = ()

    def contents(self) -> bytes:
        return self.target.tobytes()  # type: ignore[no-any-return]

    def fill(self, contents: bytes) -> None:
        self.target.flat = sys.modules["numpy"].frombuffer(contents, self.target.dtype)

    def lies_in(self, storage: torch.UntypedStorage) -> bool:
        return bool(self.target.size and 0 <= self.target.ctypes.data - storage.data_ptr() < storage.nbytes())


def array_holder(value: Any, parent: Holder, key: Any) -> Holder | None:
    if isinstance(value, bytearray | array.array):
        return BufferHolder(value, ("",), parent, key) if memoryview(value).nbytes <= LARGEST_ARRAY else None
    is_array = "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray
    watched = is_array and value.nbytes <= LARGEST_ARRAY and not value.dtype.hasobject
    return ArrayHolder(value, ("",), parent, key) if watched else None
