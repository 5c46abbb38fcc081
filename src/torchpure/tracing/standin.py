"""The tensors that user code computes with during a capture."""

from annotationlib import Format, get_annotations
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import tensors
from torchpure.errors import CaptureError
from torchpure.ir.graph import map_nest
from torchpure.ops.shell import Shell
from torchpure.tracing.structure import ATOMS, Flattener
from torchpure.tracing.subclasses import is_wrapper, take_apart
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

TEXT_START = "StandIn(shape="
DATA_REMEDIES = "Use torch operators, wrap this code in a torch.library.custom_op, or use torchpure.functionalize."


class StandIn(Shell):
    handle: Handle | None
    """None once `functionalize` has computed the value, until the tensor is used again."""
    recorder: Recorder
    computed: torch.Tensor | None = None
    is_autograds: bool = False
    """Whether it is a copy that autograd has made, to save or restore a tensor."""
    was_bypassed: bool = False
    """Under `functionalize`: whether the gradients of its earlier uses do not pass through its computed value."""
    temporary: tuple[Any, Handle] | None = None
    """Under `functionalize`: its memory, if the function made that before the present trace, and its last handle."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(is_wrapper, types)):
            return NotImplemented  # Its turn comes next, though it is a later operand.
        return op(*map_nest(args, StandIn, computed_value), **map_nest(kwargs or {}, StandIn, computed_value))

    def users_attributes(self) -> dict[str, Any]:
        """What the program has assigned to this object, apart from the marks that PyTorch leaves."""
        return {name: item for name, item in vars(self).items() if name not in _OWN and not tensors.is_mark(name)}

    def _escape(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.closed:
            return getattr(computed_value(self), name)(*args, **kwargs)
        return self.recorder.without_trace(
            getattr(torch.Tensor, name),
            (self, *args),
            kwargs,
            f"`{name}` needs the data of a {self.dtype} tensor of shape {tuple(self.shape)}, and a capture has none.",
            DATA_REMEDIES,
        )

    def numpy(self, *, force: bool = False) -> Any:
        return self._escape("numpy", force=force)

    def data_ptr(self) -> Any:
        return self._escape("data_ptr")

    def const_data_ptr(self) -> Any:
        return self._escape("const_data_ptr")

    def untyped_storage(self) -> torch.UntypedStorage:
        return computed_value(self).untyped_storage() if self.recorder.closed else super().untyped_storage()

    def __array__(self, dtype: Any = None) -> Any:
        return self._escape("__array__", dtype)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._escape("__dlpack__", *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._escape("__reduce_ex__", protocol)

    def apply_(self, function: Any) -> Any:
        return self._escape("apply_", function)

    def map_(self, *args: Any) -> Any:
        return self._escape("map_", *args)

    def map2_(self, *args: Any) -> Any:
        return self._escape("map2_", *args)

    def share_memory_(self) -> Any:
        self._escape("share_memory_")
        return self

    def tolist(self) -> Any:
        if self.recorder.closed or self.recorder.knows_values(self):
            return self._escape("tolist")
        return self.item() if self.dim() == 0 else [row.tolist() for row in self.unbind()]

    def __copy__(self) -> torch.Tensor:
        """A new leaf on the same memory, with a version counter of its own."""
        same = self.data.requires_grad_(self.requires_grad)
        vars(same).update(self.users_attributes())
        return same

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if self.recorder.closed:
            return deepcopy(computed_value(self), memo)
        return torch.overrides.handle_torch_function(torch.Tensor.__deepcopy__, (), self, memo)  # type: ignore[no-any-return]

    def __format__(self, spec: str) -> str:
        return format(self.tolist(), spec) if self.dim() == 0 and self.recorder.knows_values(self) else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.computed is not None or (not self.recorder.closed and self.recorder.live):
            return str(self._escape("__repr__"))
        return f"{TEXT_START}{tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


_OWN = frozenset(get_annotations(StandIn, format=Format.STRING))
OWN_METHODS = {
    getattr(torch.Tensor, name): name
    for name in (
        *("numpy", "data_ptr", "__array__", "__dlpack__", "__reduce_ex__", "apply_", "map_"),
        *("share_memory_", "tolist", "__format__", "__repr__", "map2_", "const_data_ptr"),
    )
    if hasattr(torch.Tensor, name)
}


def computed_value(standin: StandIn) -> torch.Tensor:
    if standin.computed is None:
        raise CaptureError(
            f"A stand-in for a {standin.dtype} tensor of shape {tuple(standin.shape)} was used outside its capture, "
            "and it has no data. Return the tensor from the captured function instead of keeping it."
        )
    return standin.computed


def _refuse_as_data(target: torch.Tensor, source: torch.Tensor) -> None:
    """The target would get a null pointer."""
    if isinstance(source, StandIn) and not isinstance(target, Shell):
        raise CaptureError(
            "A stand-in was used outside its capture, as another tensor's `.data`, and it has no data. "
            "Return the tensor from the captured function instead of keeping it."
        )


_DATA_CHECK = tensors.check_data_assignments(_refuse_as_data)


def parts_of(tensor: torch.Tensor) -> list[StandIn]:
    flatten = Flattener()
    take_apart(tensor, "", flatten)
    return [leaf for leaf in flatten.leaves if isinstance(leaf, StandIn)]


def wrappers_in(items: Any) -> list[torch.Tensor]:
    found = []
    for item in items:
        kind = type(item)
        if kind is list or kind is tuple:
            found += wrappers_in(item)
        elif kind is not StandIn and kind not in ATOMS and is_wrapper(kind):
            found.append(item)
    return found
