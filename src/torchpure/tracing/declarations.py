"""Reads `dynamic_shapes`, in every form that `torch.export` takes, into one declaration for each leaf."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection

from torchpure._torch import pytree
from torchpure._torch.environment import IntegerWrapper, kind_of_hint
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.facades import Subclassed
from torchpure.tracing.structure import Constant, Instance, Leaf, Structure, Tree


def declarations_of(function: Any, arguments: Arguments, dynamic_shapes: Any) -> dict[str, Any]:
    """By the leaf's name: for a tensor a dictionary by dimension, for an integer its one declaration."""
    if isinstance(dynamic_shapes, ShapesCollection):
        return _from_collection(arguments, dynamic_shapes)
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(_AsModule(function), *arguments.split(arguments.values))
    found: dict[str, Any] = {}
    for structure, declared in zip(arguments.structures, _by_argument(arguments, dynamic_shapes)):
        found.update(_match(structure, declared))
    return found


class _AsModule(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function.forward if isinstance(function, torch.nn.Module) else function


def _from_collection(arguments: Arguments, collection: ShapesCollection) -> dict[str, Any]:
    found, count = {}, len(collection)
    wrapped = [(name, value) for name, value in _wrapped_integers(arguments)]
    for name, leaf in [*zip(arguments.leaf_names, arguments.leaves), *wrapped]:
        found[name] = _by_dimension(name, collection[leaf]) if isinstance(leaf, torch.Tensor) else collection[leaf]
    if len(collection) > len({id(leaf) for leaf in arguments.leaves}) + len(wrapped) or count > len(collection):
        raise ValueError("dynamic_shapes gives a shape to a tensor that is not among the arguments")
    arguments.values = (
        pytree.tree_map_only(IntegerWrapper, lambda wrapper: wrapper.val, arguments.values)
        if wrapped
        else arguments.values
    )
    return {name: declared for name, declared in found.items() if declared != {}}


def _wrapped_integers(arguments: Arguments) -> Iterator[tuple[str, Any]]:
    """A collection goes by identity, which integers lack, so they come in wrappers."""
    for name, value in zip(arguments.names, arguments.values):
        for path, leaf in pytree.tree_leaves_with_path(value) if not isinstance(value, torch.Tensor) else ():
            if isinstance(leaf, IntegerWrapper):
                keys = (getattr(key, "key", getattr(key, "name", getattr(key, "idx", ""))) for key in path)
                yield ".".join(map(str, (name, *keys))), leaf


def _by_argument(arguments: Arguments, dynamic_shapes: Any) -> list[Any]:
    parameters = arguments.signature.parameters
    rest = {p.kind: name for name, p in parameters.items() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    star, stars = rest.get(inspect.Parameter.VAR_POSITIONAL), rest.get(inspect.Parameter.VAR_KEYWORD)
    if isinstance(dynamic_shapes, tuple | list):
        # One entry for each parameter that was given, or else one for each argument.
        bound = list(arguments.signature.bind(*(pair := arguments.split(arguments.values))[0], **pair[1]).arguments)
        if len(dynamic_shapes) == len(bound) and (
            len(bound) != len(arguments.names) or _is_nested(dynamic_shapes, bound, star, stars)
        ):
            dynamic_shapes = dict(zip(bound, dynamic_shapes))
        elif len(dynamic_shapes) == len(arguments.names):
            return list(dynamic_shapes)
        else:
            raise ValueError(f"dynamic_shapes has {len(dynamic_shapes)} entries, for the arguments {arguments.names}")
    if not isinstance(dynamic_shapes, dict):
        raise TypeError(
            f"dynamic_shapes must be a dict, tuple or ShapesCollection, not {type(dynamic_shapes).__name__}"
        )
    named = dict(dynamic_shapes)
    if stars not in arguments.names:
        named |= named.pop(stars, None) or {}
    named |= {f"{star}_{index}": declared for index, declared in enumerate(named.pop(star, None) or ())}
    if unknown := named.keys() - set(arguments.names):
        raise ValueError(f"dynamic_shapes names {sorted(map(str, unknown))}, but the arguments are {arguments.names}")
    return [named.get(name) for name in arguments.names]


def _is_nested(entries: Any, bound: list[str], star: str | None, stars: str | None) -> bool:
    """Tells the entry for `*args` or `**kwargs` with one tensor in it from that tensor's own entry."""
    if star in bound:
        entry = entries[bound.index(star)]
        return isinstance(entry, tuple | list) and len(entry) == 1 and isinstance(entry[0], dict | tuple | list)
    return stars in bound and any(isinstance(key, str) for key in entries[bound.index(stars)] or ())


def _match(structure: Structure, declared: Any) -> Iterator[tuple[str, Any]]:
    if declared is None:
        return
    match structure:
        case Subclassed(data=data):
            yield from _match(data, declared)
        case Leaf(name=name):
            yield name, _by_dimension(name, declared)
        case Constant(name=name, value=value):
            if type(value) is int and kind_of_hint(declared) != "STATIC" and not isinstance(declared, int):
                yield name, _checked(name, declared)
        case Tree(children=children, context=keys, name=name) if isinstance(declared, dict):
            names = [child.name.removeprefix(f"{name}.") for child in children]  # type: ignore[attr-defined]
            yield from _match_named(name, dict(zip(keys if structure.kind is dict else names, children)), declared)
        case Tree(children=children, name=name):
            if not isinstance(declared, tuple | list) or len(declared) != len(children):
                raise ValueError(f"dynamic_shapes for `{name}` must have {len(children)} entries, as `{name}` has")
            for child, entry in zip(children, declared):
                yield from _match(child, entry)
        case Instance(attributes=attributes, name=name) if isinstance(declared, dict):
            yield from _match_named(name, attributes, declared)
        case Instance(name=name):
            leaves, entries = list(_leaves(structure)), list(_entries(declared))
            if len(leaves) != len(entries):
                raise ValueError(
                    f"dynamic_shapes for `{name}` must have one entry for each of {[x.name for x in leaves]}"
                )
            for leaf, entry in zip(leaves, entries):
                yield from _match(leaf, entry)


def _match_named(name: str, children: dict[Any, Structure], declared: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, entry in declared.items():
        if key not in children:
            raise ValueError(f"dynamic_shapes for `{name}` names {key!r}, but `{name}` has {list(children)}")
        yield from _match(children[key], entry)


def _leaves(structure: Structure) -> Iterator[Leaf]:
    if isinstance(structure, Leaf):
        yield structure
    for child in structure.children if isinstance(structure, Tree) else getattr(structure, "attributes", {}).values():
        yield from _leaves(child)


def _entries(declared: Any) -> Iterator[Any]:
    """The entries for an object's tensors, however they are nested in lists."""
    if isinstance(declared, tuple | list) and any(isinstance(item, dict | tuple | list) for item in declared):
        for item in declared:
            yield from _entries(item)
    else:
        yield declared


def _by_dimension(name: str, declared: Any) -> dict[int, Any]:
    if declared is not None and not isinstance(declared, dict | tuple | list):
        raise ValueError(
            f"dynamic_shapes for the tensor `{name}` must be a dict or tuple by dimension, not {declared!r}"
        )
    pairs = declared.items() if isinstance(declared, dict) else enumerate(declared or ())
    return {dim: _checked(name, entry) for dim, entry in pairs if entry is not None}


def _checked(name: str, declared: Any) -> Any:
    if not isinstance(declared, Dim | int) and kind_of_hint(declared) is None:
        raise ValueError(f"dynamic_shapes for `{name}` has {declared!r}, where a Dim, an integer or None belongs")
    return declared
