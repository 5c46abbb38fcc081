"""The Python state that a program can reach: where its tensors live, what it changed, and how to undo that."""

import functools
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from itertools import chain
from operator import is_
from queue import Queue
from typing import Any, NamedTuple

import torch

from torchpure.ir.origin import is_library
from torchpure.tracing import bytecode
from torchpure.tracing.first_attributes import FirstAttributes
from torchpure.tracing.holders import (
    MISSING,
    AttributeHolder,
    Holder,
    OrderedHolder,
    SequenceHolder,
    SetHolder,
    StandsForFunction,
    ThreadHolder,
    VariableHolder,
    array_holder,
    container_holder,
    keeps_user_state,
    slot_names,
)
from torchpure.tracing.streams import Stream, stream_of
from torchpure.tracing.structure import ATOMS

# What a GraphModule keeps about its own code is no state of the program.
_GRAPH_MODULE_RECORDS = frozenset({"meta", "_graph", "_code", "_lineno_map", "_in_spec", "_out_spec"})
_PLAIN = frozenset({dict, OrderedDict, set, list})
_WEAK = (weakref.ref, *weakref.ProxyTypes)
_CACHED: Any = type(functools.lru_cache(abs))


class Slot(NamedTuple):
    """Where a tensor was found. `indices` lead into tuples, which are not holders because they cannot change."""

    holder: Holder
    key: Any
    indices: tuple[int, ...]

    @property
    def name(self) -> str:
        return ".".join([self.holder.name(self.key), *map(str, self.indices)])

    def get(self) -> Any:
        value = self.holder.get(self.key)
        for index in self.indices:
            value = value[index]
        return value


class Change(NamedTuple):
    holder: Holder
    key: Any
    value: Any

    @property
    def old(self) -> Any:
        return self.holder.before.get(self.key, MISSING)

    @property
    def name(self) -> str:
        return self.holder.name(self.key)


class Snapshot:
    """Walks breadth first, so a tensor's first slot has its shortest name."""

    def __init__(self, roots: Iterable[tuple[str, Any]], *, code: bool = True, skip: Iterable[int] = ()) -> None:
        """Without `code`, stays out of modules, functions and classes."""
        self.holders: list[Holder] = []
        self.slots: dict[int, list[Slot]] = {}
        """By the tensor's id."""
        self.subclasses: list[Slot] = []
        self.streams: list[tuple[Stream, Any]] = []
        self.names: set[str] = set()
        """The globals and attributes that the user's code names. No mode sees some of them being used."""
        self.probed: set[str] = set()
        """The attributes that it asks for by a string, and so may have found missing."""
        self.queues: dict[int, Slot] = {}
        self.caches: list[tuple[Any, int]] = []
        """Functions under `lru_cache`, with their misses."""
        self.compares_identities = self.tests_for_parameters = False
        self._code = code
        self._seen = set(skip)
        self._queue: deque[Holder] = deque()
        self._modules: list[tuple[types.ModuleType, str]] = []
        self._first = FirstAttributes()
        self.roots = Holder(None, dict(roots), None, "")
        self._queue.append(self.roots)
        self._walk()
        self._index()

    def extend(self, name: str, value: Any) -> None:
        """For code that turns out to run, before it does."""
        self._is_indexed = False
        self._visit(value, self.roots, name, ())
        self._walk()

    def _walk(self) -> None:
        while self._queue:
            while self._queue:
                holder = self._queue.popleft()
                for key, value in holder.before.items():
                    if type(value) not in ATOMS:
                        self._visit(value, holder, key, ())
            for module, name in self._modules:
                self._look_into(module, name)

    def _add(self, holder: Holder | None) -> None:
        if holder is not None:
            self.holders.append(holder)
            if holder.before:
                self._queue.append(holder)

    def _visit(self, value: Any, parent: Holder, key: Any, indices: tuple[int, ...]) -> None:
        kind: Any = type(value)
        if kind in _PLAIN and not indices:  # Each module has a dozen of these.
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self._add(container_holder(value, parent, key))
            return
        if kind in _WEAK and (value := _module_behind(value)) is not None:
            kind = type(value)
        if isinstance(value, tuple):
            for index, item in enumerate(value):
                if type(item) not in ATOMS:
                    self._visit(item, parent, key, (*indices, index))
            return
        if isinstance(value, torch.Tensor):
            self.slots.setdefault(id(value), []).append(Slot(parent, key, indices))
            if kind not in (torch.Tensor, torch.nn.Parameter):
                self.subclasses.append(self.slots[id(value)][0])
            if self._code and not value.__dict__:  # State has many tensors, and few with attributes.
                self._first.tensors.append((value, parent, key))
                return
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if indices:
            key = ".".join(map(str, (key, *indices)))
        self._add(container_holder(value, parent, key))
        if isinstance(value, threading.local):
            self._add(ThreadHolder(value, value, parent, key))
        elif keeps_user_state(kind):
            if self._code or not isinstance(value, torch.nn.Module):
                self._visit_object(value, parent, key)
        elif self._code and callable(value):
            self._visit_code(value, parent, key)
        if self._code and not isinstance(value, dict | list | set | torch.nn.Module):
            self._visit_machinery(value, parent, key)

    def _visit_machinery(self, value: Any, parent: Holder, key: Any) -> None:
        if isinstance(value, types.ModuleType):
            self._modules.append((value, parent.name(key)))
        elif isinstance(value, ContextVar):
            self._add(VariableHolder(value, ("",), parent, key))
        elif isinstance(value, Queue):
            self.queues[id(value)] = Slot(parent, key, ())
        else:
            self._add(array_holder(value, parent, key))
            self._add_stream(value, parent, key)

    def _look_into(self, module: types.ModuleType, name: str) -> None:
        """At what the user's code names, which is known only once that code has been found."""
        if _is_users_module(module):
            self._add_scope(vars(module), sorted(self.names & vars(module).keys() | self.probed), name)
            self._first.modules[module] = name, vars(module).keys() | self.probed
        elif "random" in self.names and self._is_new(module, "random"):
            self._add_stream(module, self.roots, name)
            self._add_stream(vars(module).get("random"), self.roots, f"{name}.random")

    def _is_new(self, scope: Any, name: str) -> bool:
        count = len(self._seen)
        self._seen.add(hash((id(scope), name)))
        return len(self._seen) > count

    def _add_scope(self, scope: dict[str, Any], names: Iterable[str], prefix: str) -> None:
        if new := [name for name in names if self._is_new(scope, name)]:
            self._add(AttributeHolder(scope, new, None, prefix))

    def _add_stream(self, value: Any, parent: Holder, key: Any) -> None:
        if (stream := stream_of(value, lambda: parent.name(key))) is not None:
            self.streams.append((stream, stream.position()))

    def advanced(self) -> list[Stream]:
        return [stream for stream, position in self.streams if stream.position() != position]

    def end_run(self) -> None:
        """A call may find streams at any position, and other attributes on a weight."""
        self.streams, self._first = [], FirstAttributes()
        self._seen.clear()
        if not self._is_indexed:
            self._index()

    def contents(self) -> list[Any]:
        return [value for holder in (self.roots, *self.holders) for value in holder.before.values()]

    def _visit_object(self, value: Any, parent: Holder, key: Any) -> None:
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, torch.fx.GraphModule):
            self._add(AttributeHolder(attributes, vars(value).keys() - _GRAPH_MODULE_RECORDS, parent, key))
            return
        if type(attributes) is dict:
            self._add(Holder(value, attributes, parent, key))
        if names := slot_names(value.__class__):
            self._add(AttributeHolder(value, names, parent, key))
        if self._code and id(type(value)) not in self._seen:
            self._visit(type(value), self.roots, type(value).__name__, ())

    def _visit_code(self, value: Any, parent: Holder, key: Any) -> None:
        if isinstance(value, types.MethodType):
            self._visit(value.__self__, parent, key, ())
            self._visit(value.__func__, parent, key, ())
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            self._visit(value.__self__, parent, key, ())
        elif isinstance(value, StandsForFunction):
            self._visit(value.function, parent, key, ())
        elif isinstance(value, functools.partial):
            self._add(AttributeHolder(value, ("func", "args", "keywords"), parent, key))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, parent, key)
        elif isinstance(value, type) and _is_users_class(value):
            names = [name for name in vars(value) if not name.startswith("_abc") and name not in _CLASS_RECORDS]
            self._add(AttributeHolder(value, names, None, value.__name__))
            for base in value.__bases__:
                self._visit(base, parent, key, ())
        elif isinstance(value, _CACHED):
            self.caches.append((value, value.cache_info().misses))
        elif isinstance(value, staticmethod):
            self._visit(value.__func__, parent, key, ())

    def _visit_function(self, function: types.FunctionType, parent: Holder, key: Any) -> None:
        code = function.__code__
        if is_library(code.co_filename) and "<locals>" not in code.co_qualname:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if id(cell) not in self._seen:
                self._seen.add(id(cell))
                self._add(AttributeHolder(cell, ("cell_contents",), None, name))
        if is_library(code.co_filename):
            return
        if function.__defaults__ or function.__kwdefaults__:
            self._add(AttributeHolder(function, ("__defaults__", "__kwdefaults__"), parent, key))
        self._add(Holder(function, function.__dict__, None, function.__name__))
        reading = bytecode.read(code)
        self.compares_identities |= reading.compares_identities
        self.tests_for_parameters |= code.co_name != "__init__" and {"isinstance", "Parameter"} <= set(reading.names)
        self.names.update(reading.names)
        self.probed.update(reading.probed)
        self._add_scope(function.__globals__, reading.global_names, "")
        for name in filter(sys.modules.__contains__, reading.imports):
            self._visit(sys.modules[name], self.roots, name, ())

    def _index(self) -> None:
        """Lays the contents out so that `unchanged` runs at the speed of C."""
        self._is_indexed = True
        whole = [holder for holder in self.holders if not isinstance(holder, AttributeHolder | ThreadHolder)]
        self._of_threads = [holder for holder in self.holders if type(holder) is ThreadHolder]
        self._empty = [holder.target for holder in whole if not holder.before]
        self._collections = [
            holder.target if isinstance(holder, SequenceHolder | SetHolder) else holder.target.values()
            for holder in whole
            if holder.before
        ]
        self._collections += [holder.target for holder in whole if holder.before and type(holder) is OrderedHolder]
        self._of_modules = [holder for holder in whole if isinstance(holder.owner, torch.nn.Module)]
        self._owners = [holder.owner for holder in self._of_modules]
        self._classes = list(map(type, self._owners))
        self._contents = list(chain.from_iterable(self._collections))
        self._lengths = list(map(len, self._collections))
        self._attributes = [
            (holder.get, name, holder.get(name))
            for holder in self.holders
            if isinstance(holder, AttributeHolder)
            for name in holder.names
        ]

    def unchanged(self) -> bool:
        if not self._is_indexed or any(self._empty) or list(map(len, self._collections)) != self._lengths:
            return False
        if list(map(type, self._owners)) != self._classes:
            return False
        if self._of_threads and any(holder.changes() for holder in self._of_threads):
            return False
        return all(map(is_, chain.from_iterable(self._collections), self._contents, strict=False)) and all(
            get(name) is value for get, name, value in self._attributes
        )

    def changes(self) -> list[Change]:
        holders = chain(() if self.unchanged() else (*self.holders, *self._with_other_classes()), self._first.holders())
        return [Change(holder, key, value) for holder in holders for key, value in holder.changes().items()]

    def _with_other_classes(self) -> Iterator[Holder]:
        for known, kind in zip(self._of_modules, self._classes):
            if type(known.owner) is not kind:
                holder = AttributeHolder(known.owner, ("__class__",), known.parent, known.key)
                holder.before = {"__class__": kind}
                yield holder

    def undo(self, changes: Iterable[Change]) -> None:
        by_holder: dict[Holder, dict[Any, Any]] = {}
        for change in changes:
            by_holder.setdefault(change.holder, {})[change.key] = change.old
        for holder, old in by_holder.items():
            if type(holder) in (Holder, OrderedHolder) and any(holder.get(key) is MISSING for key in old):
                holder.target.clear()  # Entries that were removed go back to their old places.
                old = holder.before
            holder.write(old)

    def watch_only(self, wanted: Callable[[Holder], bool]) -> None:
        self.holders = list(filter(wanted, self.holders))
        self.end_run()
        self._index()

    def undo_changes(self) -> list[str]:
        """Returns their names."""
        self.undo(changes := self.changes())
        return [change.name for change in changes]

    def accept(self, changes: Iterable[Change]) -> None:
        """Takes the present contents as the expected ones."""
        for holder in {change.holder for change in changes}:
            holder.before = holder.read()
        self._index()


_CLASS_RECORDS = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "_backward_cls"}
    | {"__annotations__", "__annotate_func__", "__annotations_cache__"}
)


def _module_behind(reference: Any) -> torch.nn.Module | None:
    """A module may refer weakly to its parent."""
    with suppress(ReferenceError):
        target = reference() if type(reference) is weakref.ref else getattr(reference.__repr__, "__self__", None)
        return target if isinstance(target, torch.nn.Module) else None
    return None


def _is_users_class(kind: type) -> bool:
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not is_library(filename) if filename else kind.__module__ not in sys.stdlib_module_names


def _is_users_module(module: types.ModuleType) -> bool:
    package = vars(sys.modules.get(module.__name__.partition(".")[0], module))
    filename = vars(module).get("__file__") or package.get("__file__")
    return not is_library(filename) if filename else package.get("__spec__") is None
