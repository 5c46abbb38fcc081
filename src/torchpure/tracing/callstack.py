"""Reads the user's frames and modules off the Python stack."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType

import torch

from torchpure._torch.modules import MODULE_CALL
from torchpure.ir.origin import Frame, Origin, Scope, is_library, is_machinery


class CallStack:
    def __init__(self, top: FrameType) -> None:
        self.top = top
        self.open_scopes: dict[FrameType, Scope | None] = {top: None}
        """The module calls that the last operator was in, outermost first. A walk ends at the first that it meets."""
        self.hidden: dict[CodeType, bool] = {}

    def origin(self) -> Origin:
        frame: FrameType | None = sys._getframe(2)
        scopes, hidden = self.open_scopes, self.hidden
        frames: list[Frame] = []
        entered: list[tuple[FrameType, list[Frame]]] = []
        while frame is not None and frame not in scopes:
            code = frame.f_code
            if code is MODULE_CALL:
                entered.append((frame, frames))
                frames = []
            else:
                skip = hidden.get(code)
                if skip is None:
                    skip = hidden[code] = is_machinery(code.co_filename)
                if not skip:
                    frames.append(Frame(code.co_filename, frame.f_lineno, code.co_name))
            frame = frame.f_back
        scope = None
        if frame is not None:
            scope = scopes[frame]
            while next(reversed(scopes)) is not frame:
                scopes.popitem()
        for call, inner in reversed(entered):
            module: torch.nn.Module = call.f_locals["self"]
            scope = scopes[call] = Scope(scope, tuple(reversed(frames)), module)
            frames = inner
        return Origin(scope, tuple(reversed(frames)))

    def users_code(self) -> Iterator[CodeType]:
        """What is running inside the recorded function, apart from libraries."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.top:
            if not is_library(frame.f_code.co_filename):
                yield frame.f_code
            frame = frame.f_back


def origin_of_error(traceback: TracebackType | None) -> Origin:
    frames = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not is_machinery(code.co_filename):
            frames.append(Frame(code.co_filename, traceback.tb_lineno, code.co_name))
        traceback = traceback.tb_next
    return Origin(None, tuple(frames))
