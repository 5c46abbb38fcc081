"""Arguments and results as an ExportedProgram can state them: in containers that pytrees know.

An object or a subclass becomes a dictionary of its attributes that hold tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torchpure._torch import node_definition, pytree
from torchpure.tracing.structure import Constant, Instance, Known, Leaf, Structure, Tree
from torchpure.tracing.subclasses import Wrapper


class Slot:
    """Stands for a leaf in a flat form."""

    def __init__(self, name: str, index: int | None = None, constant: Any = None) -> None:
        self.name, self.index, self.constant = name, index, constant


class FlatForm:
    """Numbers the leaves of structures in order."""

    def __init__(self, expansions: Sequence[Structure] = (), known: Any = None) -> None:
        self.expansions = iter(expansions)
        """For arguments: the structure of each tensor in turn, which may be a subclass."""
        self.known = known
        """For results: gives the flat form of an object that the caller passed in."""
        self.count = 0
        self.differs = False
        """Whether the flat form is another than the user's."""

    def of(self, structure: Structure, expand: bool = True) -> Any:
        match structure:
            case Leaf(name=name, kind=kind):
                expansion = next(self.expansions, None) if expand and isinstance(kind, type) else None
                if isinstance(expansion, Wrapper):
                    return self.of(expansion)
                self.count += 1
                return Slot(name, self.count - 1)
            case Known(index=index):
                self.differs = True
                return self.known(index)
            case Wrapper(parts=parts, geometry=geometry):
                self.differs = True
                flat = {name: self.of(part, False) for name, part in parts.items() if not isinstance(part, Constant)}
                self.count += sum(1 for _ in leaves_of(geometry)) if self.known is not None else 0
                return flat
            case Instance(attributes=attributes):
                self.differs = True
                return {name: self.of(part) for name, part in attributes.items() if any(leaves_of(part))}
            case Tree(children=children, definition=definition, context=context):
                items = [self.of(child) for child in children]
                if pytree.SUPPORTED_NODES.get(definition.type) is not definition:
                    self.differs = True
                    return items
                return _Node(definition.type, context, items)
            case Constant(name=name, value=value) if type(value) in (type(None), bool, int, float, str):
                return Slot(name, None, value)
        self.differs = True
        return ()


class _Node:
    """A container of the user's, which may not accept slots for items."""

    def __init__(self, kind: Any, context: Any, items: list[Any]) -> None:
        self.kind, self.context, self.items = kind, context, items


def leaves_of(structure: Structure) -> Iterator[Structure]:
    if isinstance(structure, Leaf | Known):
        yield structure
    children = structure.children if isinstance(structure, Tree) else ()
    named = getattr(structure, "attributes", None) or getattr(structure, "parts", None) or {}
    for child in (*children, *named.values()):
        yield from leaves_of(child)


def specification(form: Any, slots: list[Slot]) -> pytree.TreeSpec:
    """The pytree specification of a flat form. Appends its slots."""
    if isinstance(form, Slot):
        slots.append(form)
        return pytree.tree_structure(0)
    if not isinstance(form, _Node):
        items, context = node_definition(form).flatten_fn(form)  # type: ignore[union-attr]
        form = _Node(type(form), context, items)
    return pytree.TreeSpec(form.kind, form.context, [specification(item, slots) for item in form.items])
