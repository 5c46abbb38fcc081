"""What a trace knows beyond a plain graph: which tensors share memory, and what autograd makes of them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.symbols import Size
from torchpure.ir.graph import Graph, Node, Value
from torchpure.ir.origin import Origin
from torchpure.layout.layout import Layout
from torchpure.layout.windows import Window
from torchpure.ops.exceptions import HIDDEN_VIEWS, UNSEEN_WRITERS
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.inference import Shapes

DETACHING = (torch.ops.aten.detach.default, torch.ops.aten.view.dtype)


class Family:
    """Tensors that autograd treats as a base and its views. `detach` starts a new family in the same memory."""

    __slots__ = ("detached", "frozen", "leaf", "requires_grad", "tangents", "versioned")

    def __init__(self, requires_grad: bool = False, detached: bool = False, versioned: bool = True) -> None:
        self.requires_grad = requires_grad
        self.detached = detached
        self.tangents = self
        """The family that it is one with in forward mode, which sees through a view made under `no_grad`."""
        self.versioned = versioned
        """False under `.data`, whose writes leave the version counter alone."""
        self.leaf = False
        self.frozen: Handle | None = None
        """The handle that `requires_grad_(False)` replaced."""

    def for_view(self, op: Any, tracked: bool) -> Family:
        if op in DETACHING:
            return Family(False, True, self.versioned)
        if tracked:
            return self
        family = Family(self.requires_grad, self.detached, self.versioned)
        family.tangents = self.tangents
        return family


class Storage:
    """The memory of one new tensor, or of one input. Inputs that share memory are brought together later."""

    __slots__ = ("address", "capacity", "facts", "identity", "origin", "space")
    origin: Handle

    def __init__(self, space: Hashable = None, address: Size = 0, capacity: Size | None = None) -> None:
        self.space, self.address = space, address
        """For an input: where its storage starts, in bytes, among others of the same space."""
        self.capacity = capacity
        self.identity: Hashable = None
        """For an input: which storage object it has. NumPy can put several on one memory."""
        self.facts = _UNTOUCHED

    @property
    def place(self) -> tuple[Hashable, Size]:
        """Equal for inputs that lie in one storage."""
        return self.space, self.address

    def noting(self) -> StorageFacts:
        if self.facts is _UNTOUCHED:
            self.facts = StorageFacts()
        return self.facts


@dataclass(slots=True)
class StorageFacts:
    """Most storages are only read, and share one empty record."""

    written: list[Handle] = field(default_factory=list)
    first_write: int = -1
    last_write: int = -1
    """The position of the last write that would reach a tensor saved for backward."""
    last_hidden_write: int = -1
    """Likewise for the writes that a kernel hides, as to running statistics. They do not reach its own."""
    version_moves: list[int] = field(default_factory=list)
    """The positions of the writes that autograd would notice. It does not through `.data`."""
    recomputed: bool = False
    """Whether a checkpoint reads it from outside, and so again during backward."""
    tracked_write: bool = False
    """Whether a write became part of the first tensor's own history."""
    versioned_write: bool = False
    windows: list[Handle] = field(default_factory=list)
    """Handles made from strides and an offset, not from their parent's elements."""
    regraded: bool = False
    """Whether a gradient rule rewires some handle."""
    hooked: dict[Handle, bool] = field(default_factory=dict)
    """Handles that get a hook, each with whether autograd takes it for a base."""
    reshaped: dict[Handle, Any] = field(default_factory=dict)
    """Each handle made by an operator such as `t_`, which moves the version and writes nothing, with that operator."""
    restricted: bool = False
    """Whether there is a view that autograd forbids some writes to."""
    grown_from: Size | None = None
    """The capacity before `resize_` raised it."""
    offset_matters: bool = False
    strides_asked: bool = False
    """Whether the user's own code has asked for a handle's strides."""
    contiguous_at: list[int] = field(default_factory=list)
    """The positions at which `contiguous` has returned its operand."""
    forbids_leaf: bool = False
    """Whether metadata changes in a way that autograd forbids for a leaf that requires a gradient."""
    batched: Window | None = None
    """Under `vmap`, the window of the whole batch."""
    made_leaves: dict[Handle, bool] = field(default_factory=dict)
    """Handles that the program makes require a gradient, each with whether autograd takes it for a base."""
    detached_in_place: bool = False
    """For an input that had no history to lose in the example."""
    borrowed: bool = False
    """Whether the memory is a NumPy array's, which a frozen program cannot write."""

    @property
    def last_version_move(self) -> int:
        return self.version_moves[-1] if self.version_moves else -1

    @property
    def written_unseen(self) -> bool:
        """Whether the last write that would reach a saved tensor goes through `.data`."""
        return self.last_write > self.last_version_move

    @property
    def signed_write(self) -> bool:
        """Below autograd, a write through a conjugate or negative view is a clone, a write to that, and a copy back."""
        return self.tracked_write and any(handle.layout.has_sign for handle in self.written)


_UNTOUCHED = StorageFacts()


class Handle(Value):
    """A window on a storage. It never changes: an operator such as `t_` gives its tensor a new handle."""

    __slots__ = ("family", "offset", "parent", "restricted", "storage", "tangled", "view")

    def __init__(self, layout: Layout, offset: Size, storage: Storage, family: Family) -> None:
        self.layout, self.offset, self.storage, self.family = layout, offset, storage, family
        self.parent: Handle | None = None
        self.view: Call | None = None
        """The call that made this handle from its parent."""
        self.restricted = False
        """Whether it is a view whose history autograd cannot rewrite. See `purify.restrictions`."""
        self.tangled = False
        """Whether a view on the way here, such as `expand`, shows some element twice."""

    @staticmethod
    def new(layout: Layout, offset: Size = 0, storage: Storage | None = None, requires_grad: bool = False) -> Handle:
        storage = storage or Storage()
        storage.origin = Handle(layout, offset, storage, Family(requires_grad))
        return storage.origin

    @property
    def is_base(self) -> bool:
        """As autograd sees it, if an input is no view."""
        step = self
        while step.parent is not None and step in step.storage.facts.reshaped:
            step = step.parent
        if step.view is None or step.parent is None:
            return True
        return step.parent.family is not step.family or facts_of(step.view.op).name in HIDDEN_VIEWS

    @property
    def family_base(self) -> Handle:
        step = self
        while step.parent is not None and step.parent.family is step.family:
            step = step.parent
        return step

    @property
    def window(self) -> Window:
        return Window(self.layout, self.storage.address + self.offset * self.layout.dtype.itemsize)


class Call(Node):
    """A node of a trace."""

    __slots__ = ("tangents", "tracked", "written")

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], origin: Origin | None, tracked: bool
    ) -> None:
        self.op, self.args, self.kwargs, self.origin = op, args, kwargs, origin
        self.result, self.effect, self.bindings = None, False, None
        self.tracked = tracked
        """False where the program itself has turned gradients off."""
        self.tangents = True
        """False where forward mode does not see the call: in an `inference_mode` block or a custom Function."""
        self.written: Sequence[Handle] = ()

    @property
    def mutates(self) -> bool:
        """Such a call's result lists its new tensors. It may write nothing, if those arguments are None."""
        return bool(self.written or (isinstance(self.op, OpOverload) and facts_of(self.op).written))


@dataclass(eq=False)
class Trace(Graph):
    nodes: list[Call] = field(default_factory=list)  # type: ignore[assignment]
    shapes: Shapes = field(default_factory=Shapes)
    rebound: dict[Handle, Handle] = field(default_factory=dict)
    """Each input whose metadata changed, with its last handle."""
    successors: dict[Handle, Handle] = field(default_factory=dict)
    """Each handle whose tensor `.data =` gave other memory, with the handle that it then had."""
    differentiations: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """For each gradient that the program takes by inputs: the positions of the inputs that it reaches, and of those."""
    stride_readers: set[Handle] = field(default_factory=set)
    """Handles whose strides decided what was recorded."""
    reads_requires_grad: bool = False
    reads_grad_mode: bool = False
    reads_inference_mode: bool = False
    makes_leaves: bool = False
    writes_an_input: bool = False
    """Where autograd may see it."""
    hooks_an_input: bool = False
    has_restricted_views: bool = False
    has_subclasses: bool = False
    desugared: bool = False
    """Whether an operator or custom Function met a wrapper. Autograd sees that call, and the graph the inner ones."""
    numbers: list[Any] = field(default_factory=list)
    """Symbols for the arguments that are dynamic integers."""
    lost_gradient: str | None = None
    """Why gradients cannot be had from this trace, if so."""
    spent: bool = False
    """Whether the program ran `backward()` itself, which frees the history of its results."""
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def copy_shows(self, position: int) -> bool:
        """Whether that call copies for its source's strides, and a later write would tell the copy from a view."""
        call = self.nodes[position]
        if not (call.op is torch.ops.aten.clone.default and call.kwargs and call.args[0] in self.stride_readers):
            return False
        return bool(call.result.storage.facts.written) or call.args[0].storage.facts.last_write > position


def autograd_sees(facts: Facts, written: Sequence[Handle]) -> bool:
    """Whether an operator's writes may join a history. A kernel that writes a leaf must be hiding that."""
    if facts.builtin:
        return facts.name not in UNSEEN_WRITERS
    return facts.differentiated_inside and not any(handle.family.leaf for handle in written)


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
