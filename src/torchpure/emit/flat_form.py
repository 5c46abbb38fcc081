"""Arguments and results as an ExportedProgram can state them: in containers that pytrees know.

An object or a subclass becomes a dictionary of its attributes that hold tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchpure._torch import node_definition, pytree
from torchpure.tracing.facades import Subclassed, without_own_class
from torchpure.tracing.holders import MISSING, OrderedHolder
from torchpure.tracing.recording import Recording, snapshot_of_arguments
from torchpure.tracing.refits import Refitted
from torchpure.tracing.structure import Constant, Flattener, Instance, Known, Leaf, Repeated, Structure, Tree
from torchpure.tracing.subclasses import Wrapper, take_apart


@dataclass(eq=False)
class Slot:
    """One leaf of a flat form."""

    name: str
    index: int | None = None
    """For an argument, its position among the graph's inputs; for a result, among the recording's leaves."""
    source: Any = None
    """The handle or symbol."""
    constant: Any = None
    """The value, where there is no index."""


class Flat(NamedTuple):
    slots: list[Slot]
    spec: pytree.TreeSpec
    differs: bool = False
    """Whether the user's form is another."""
    example: Sequence[Any] = ()
    """For arguments, a value for each slot."""


class _Container(NamedTuple):
    """Stands for a container of the user's, which may not accept slots for items."""

    kind: Any
    context: Any
    items: list[Any]


class _Former:
    """Turns structures into nests of slots."""

    constants: tuple[type, ...] = (type(None), bool, int, float, str)

    def __init__(self) -> None:
        self.differs = False

    def leaf(self, leaf: Leaf) -> Any:
        raise NotImplementedError

    def special(self, structure: Structure) -> Any:
        """What has no flat form is left empty."""
        return ()

    def of(self, structure: Structure) -> Any:
        match structure:
            case Leaf():
                return self.leaf(structure)
            case Repeated(inner=inner):
                return self.of(inner)
            case Refitted(result=result):
                self.differs = True
                return self.of(result)
            case Constant(name=name, value=value) if type(value) in self.constants:
                return Slot(name, constant=value)
            case Tree(definition=definition, context=context, children=children) if _is_registered(definition):
                return _Container(definition.type, context, [self.of(child) for child in children])
        self.differs = True
        match structure:
            case Tree(children=children):
                return tuple(map(self.of, children))
            case Constant(name=name, value=torch.Size() as size):
                return tuple(Slot(f"{name}.{dim}", constant=length) for dim, length in enumerate(size))
            case Subclassed(data=data, attributes=attributes):
                form, rest = self.of(data), {name: self.of(part) for name, part in attributes.items()}
                rest = {name: item for name, item in rest.items() if _variables_in(item)}
                return {"data": form} | rest if rest else form
            case Instance(attributes=parts) | Wrapper(parts=parts):
                forms = {name: self.of(part) for name, part in parts.items()}
                forms = {name: form for name, form in forms.items() if _variables_in(form)}
                return forms | self.geometry(structure.geometry) if isinstance(structure, Wrapper) else forms
        return self.special(structure)

    def geometry(self, structure: Structure) -> dict[str, Any]:
        """What a subclass adds to its inner tensors."""
        return {}


class _Arguments(_Former):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        trace = recording.trace
        self.tensors = iter(recording.inputs)
        names = (name for given in recording.inputs for name in given.part_names)
        self.parts = map(Slot, names, range(len(trace.inputs)), trace.inputs, strict=False)
        self.numbers = enumerate(trace.numbers, len(trace.inputs))
        self.inside = False
        """Whether a tensor argument is being taken apart."""

    def leaf(self, leaf: Leaf) -> Any:
        if leaf.kind is not torch.Tensor:
            return Slot(leaf.name, *next(self.numbers))
        if self.inside:
            return next(self.parts)
        self.inside = True
        form = self.of(next(self.tensors).structure)
        self.inside = False
        return form


def flat_arguments(recording: Recording) -> Flat:
    former, arguments = _Arguments(recording), recording.arguments
    flat = _flat(arguments.split([former.of(structure) for structure in arguments.structures]), former)
    return flat._replace(example=values_for(flat.slots, recording, arguments.values)[0])


def values_for(slots: list[Slot], recording: Recording, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A call's value for each slot, and its outer tensors. Raises `GuardError` if it has another structure."""
    leaves: list[Any] = []
    for structure, value in zip(recording.arguments.structures, arguments):
        structure.gather(value, leaves)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    parts: list[Any] = []
    for given, tensor in zip(recording.inputs, tensors):
        given.structure.gather(tensor, parts)
    values = dict(enumerate(without_own_class(part) for part in parts if isinstance(part, torch.Tensor)))
    numbers = (leaf for leaf in leaves if not isinstance(leaf, torch.Tensor))
    values.update(enumerate(numbers, len(recording.trace.inputs)))
    return [slot.constant if slot.index is None else values[slot.index] for slot in slots], tensors


@dataclass
class _Assigned(Structure):
    """Stands in an argument for what the program puts there."""

    structure: Structure
    first: int
    """The position of its first leaf in the recording."""


class _Results(_Former):
    constants = (type(None), bool, int, float)  # `torch.export.load` fails on a string among the results.

    def __init__(self, recording: Recording, owners: list[Any]) -> None:
        super().__init__()
        self.recording, self.owners = recording, owners
        self.positions = {id(part): index for index, part in enumerate(recording.parts)}
        self.position = 0
        self.open: set[int] = set()
        self.unchanged: list[Iterator[Any]] = []
        """While inside something that the caller passed in: the tensors that it still holds."""

    def leaf(self, leaf: Leaf) -> Any:
        recording = self.recording
        if self.unchanged:
            item = next(self.unchanged[-1])
            if id(item) not in self.positions:
                return Slot(leaf.name, constant=None)
            return Slot(f"{leaf.name}.next", -1, recording.trace.inputs[self.positions[id(item)]])
        self.position += 1
        name = leaf.name if self.position <= recording.result_count else f"{leaf.name}.next"
        return Slot(name, self.position - 1, recording.leaves[self.position - 1])

    def geometry(self, structure: Structure) -> dict[str, Any]:
        sizes = _variables_in(self.of(structure))
        return {"sizes": sizes} if sizes else {}

    def special(self, structure: Structure) -> Any:
        if isinstance(structure, _Assigned):
            outer = self.position, self.unchanged
            self.position, self.unchanged = structure.first, []
            form = self.of(structure.structure)
            self.position, self.unchanged = outer
            return form
        if not isinstance(structure, Known) or structure.index in self.open:
            return ()
        self.open.add(index := structure.index)
        if index >= 0:
            form = self.afterwards(self.recording.inputs[index].tensor, self.recording.inputs[index].name)
        else:
            form = self.afterwards(*self.owners[-1 - index])
        self.open.remove(index)
        return form

    def afterwards(self, given: Any, name: str) -> Any:
        """Something that the caller passed in, as the program leaves it."""

        def special(value: Any, path: str) -> Structure | None:
            if isinstance(value, torch.Tensor):
                return take_apart(value, path, flatten)
            return value if isinstance(value, _Assigned) else None

        flatten = Flattener(special)
        structure = flatten(given, name)
        self.unchanged.append(iter(flatten.leaves))
        form = self.of(structure)
        self.unchanged.pop()
        return form


def flat_results(recording: Recording) -> Flat:
    """If the program assigns into arguments and does not return them, they follow the result, by name."""
    arguments = recording.arguments
    snapshot = snapshot_of_arguments(arguments.names, arguments.values)
    former = _Results(recording, [(holder.owner, holder.name("")) for holder in snapshot.holders])
    position, assigned = recording.result_count, set[int]()
    try:
        for holder, key, structure, _ in recording.updates:
            if isinstance(holder, int) and key is not OrderedHolder.ORDER:
                former.differs = True
                snapshot.holders[holder].write({key: MISSING if structure is None else _Assigned(structure, position)})
                count = 0 if structure is None else _count_leaves(structure)
                assigned.update(range(position, position := position + count))
        form = former.of(recording.result)
        if not assigned <= {slot.index for slot in _variables_in(form)}:
            forms = {name: former.afterwards(value, name) for name, value in zip(arguments.names, arguments.values)}
            form = form, {n: f for n, f in forms.items() if any(slot.index in assigned for slot in _variables_in(f))}
    finally:
        snapshot.undo(snapshot.changes())
    return _flat(form, former)


def _is_registered(definition: pytree.NodeDef) -> bool:
    return pytree.SUPPORTED_NODES.get(definition.type) is definition


def _count_leaves(structure: Structure) -> int:
    match structure:
        case Tree(children=children):
            return sum(map(_count_leaves, children))
        case Instance(attributes=parts):
            return sum(map(_count_leaves, parts.values()))
        case Subclassed(data=data, attributes=parts):
            return sum(map(_count_leaves, [data, *parts.values()]))
        case Wrapper(parts=parts, geometry=geometry):
            return sum(map(_count_leaves, [*parts.values(), geometry]))
    return int(isinstance(structure, Leaf))


def _variables_in(form: Any) -> list[Slot]:
    slots: list[Slot] = []
    _specification(form, slots)
    return [slot for slot in slots if slot.index is not None]


def _flat(form: Any, former: _Former) -> Flat:
    slots: list[Slot] = []
    return Flat(slots, _specification(form, slots), former.differs)


def _specification(form: Any, slots: list[Slot]) -> pytree.TreeSpec:
    """Appends the form's slots."""
    if isinstance(form, Slot):
        slots.append(form)
        return pytree.tree_structure(0)
    if not isinstance(form, _Container):
        items, context = node_definition(form).flatten_fn(form)  # type: ignore[union-attr]
        form = _Container(type(form), context, items)
    return pytree.TreeSpec(form.kind, form.context, [_specification(item, slots) for item in form.items])
