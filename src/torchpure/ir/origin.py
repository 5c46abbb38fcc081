"""Where in the user's program a node came from."""

import linecache
import os
import sysconfig
from functools import lru_cache
from typing import NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


@lru_cache(maxsize=4096)
def is_machinery(filename: str) -> bool:
    """Whether a file is ours or torch's, other than torch's layers."""
    if filename.startswith(_TORCH):
        return not filename.startswith(f"{_TORCH}nn{os.sep}modules") or filename.endswith(f"{os.sep}module.py")
    return filename.startswith(_OURS) or filename.endswith("contextlib.py")


@lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    return filename.startswith((_TORCH, _OURS, "<frozen", *_INSTALLED))


class Frame(NamedTuple):
    filename: str
    line: int
    function: str

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    def __str__(self) -> str:
        return f'  File "{self.filename}", line {self.line}, in {self.function}\n    {self.text}\n'


class Scope:
    """One call of a module."""

    __slots__ = ("frames", "kind", "module", "parent")

    def __init__(self, parent: Scope | None, frames: tuple[Frame, ...], module: torch.nn.Module) -> None:
        self.parent = parent
        self.frames = frames
        """From the parent's `forward` to this call, outermost first."""
        self.module, self.kind = id(module), type(module)


class Origin(NamedTuple):
    scope: Scope | None
    frames: tuple[Frame, ...]

    def stack(self) -> list[Frame]:
        """Outermost first."""
        frames, scope = list(self.frames), self.scope
        while scope is not None:
            frames[:0] = scope.frames
            scope = scope.parent
        return frames

    def user_frame(self) -> Frame | None:
        """The innermost line outside torch."""
        frames = self.stack()
        return next((frame for frame in reversed(frames) if not frame.filename.startswith(_TORCH)), None) or (
            frames[-1] if frames else None
        )


def located(message: str, origin: Origin | None) -> str:
    """Adds the user's line to a message, and the line that led there if that one is in a library."""
    if origin is None or (inner := origin.user_frame()) is None:
        return message
    own = next((frame for frame in reversed(origin.stack()) if not is_library(frame.filename)), inner)
    lines = (f"  at {frame.filename}:{frame.line}, in {frame.function}: {frame.text}" for frame in {own: 0, inner: 0})
    return "\n".join([message, *lines])
