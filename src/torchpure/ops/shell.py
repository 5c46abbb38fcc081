"""A tensor with a layout and no data."""

from typing import Any, Self

import torch

from torchpure._torch import tensors
from torchpure._torch.dispatch import no_dispatch, no_function_modes
from torchpure._torch.symbols import Size
from torchpure.layout.layout import Layout

# Nothing is allocated. A stated size spares computing one, which is slow for symbols.
_STORAGE_BYTES = 1 << 60


class Shell(torch.Tensor):
    """Only a dispatch mode gives meaning to operators on it."""

    __torch_function__ = tensors.disabled_torch_function

    @classmethod
    def make(cls, layout: Layout, offset: Size) -> Self:
        shell: Self = tensors.make_wrapper(
            cls,
            layout.shape,
            layout.strides,
            offset,
            dtype=layout.dtype,
            device=layout.device,
            storage_size=_STORAGE_BYTES,
        )
        tensors.forbid_data_pointer(shell)  # C++ that no mode sees must raise, and not read a null pointer.
        if layout.has_sign:
            layout.marked(shell)
        return shell

    def take_layout(self, layout: Layout, offset: Size, like: torch.Tensor | None = None) -> None:
        """It becomes an inference tensor if `like` is one."""
        with no_function_modes(), torch.inference_mode((self if like is None else like).is_inference()):
            shell = Shell.make(layout, offset)
            with no_dispatch():
                tensors.set_data(self, shell)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was called on a tensor that has no data")
