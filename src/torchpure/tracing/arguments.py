"""A call's arguments, under the names that the function gives them."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure.errors import GuardError
from torchpure.ir.origin import is_library
from torchpure.tracing import bytecode
from torchpure.tracing.facades import argument_of_own_class
from torchpure.tracing.structure import Flattener


class Arguments:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        names: list[str] | None = None,
        numbers: bool = False,
    ) -> None:
        """With `numbers`, every integer and float is a leaf that can vary, and no constant."""
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple of the example's arguments, not a {type(args).__name__}: write (x,)")
        self.signature = _signature_of(function)
        self.count, self.keywords = len(args), list(kwargs)
        self.names = names or _positional_names(self.signature, len(args)) + self.keywords
        self.ordered = _in_order(function, self.signature, self.keywords)
        """The keywords whose order the function sees."""
        self.values = [*args, *kwargs.values()]
        self.flatten(lambda name: numbers)

    def flatten(self, varies: Callable[[str], bool]) -> None:
        """`varies` says of a number, by its name, whether it is a leaf."""
        flatten: Flattener = Flattener(lambda value, name: argument_of_own_class(value, name, flatten), varies)
        self.structures = [flatten(value, name) for value, name in zip(self.values, self.names)]
        self.leaves, self.leaf_names, self.opaque = flatten.leaves, flatten.names, flatten.opaque
        self.cyclic = flatten.cyclic

    def with_leaves(self, leaves: Sequence[Any]) -> list[Any]:
        """The example's own objects, except those that hold a leaf that is replaced."""
        values, start = [], 0
        for value, structure in zip(self.values, self.structures):
            own: list[Any] = []
            structure.gather(value, own)
            new = leaves[start : start + len(own)]
            values.append(value if all(a is b for a, b in zip(own, new)) else structure.build(iter(new), ()))
            start += len(own)
        return values

    def split(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(values[: self.count]), dict(zip(self.keywords, values[self.count :]))

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Another call's values in the example's order, however it passes them."""
        if self.ordered and (order := [name for name in kwargs if name in self.ordered]) != self.ordered:
            raise GuardError(f"Expected the keywords {self.ordered} in that order, but got {order}. Pass them so.")
        if len(args) == self.count and len(kwargs) == len(self.keywords):
            if not kwargs:
                return args
            if all(name in kwargs for name in self.keywords):
                return [*args, *(kwargs[name] for name in self.keywords)]
        names = _positional_names(self.signature, len(args)) + list(kwargs)
        given = dict(zip(names, (*args, *kwargs.values())))
        if len(given) != len(names) or given.keys() != set(self.names):
            raise GuardError(f"Expected the arguments {self.names}, but got {names}. Capture again with those.")
        return [given[name] for name in self.names]


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """An annotation may name what only a type checker imports."""
    called = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        return inspect.signature(called, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:  # Most of torch's own functions have none.
        return inspect.signature(lambda *args, **kwargs: None)


def _in_order(function: Any, signature: inspect.Signature, keywords: list[str]) -> list[str]:
    """Those that go to `**kwargs`, if the function loops over that."""
    rest = next((p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD), None)
    extra = [name for name in keywords if name not in signature.parameters]
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None) if extra[1:] else None
    return extra if code and not is_library(code.co_filename) and rest in bytecode.read(code).looped else []


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return names + [f"{rest}_{index}" for index in range(count - len(names))]
