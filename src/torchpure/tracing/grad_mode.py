"""Whether the program itself has turned gradients off."""

import sys
from types import FrameType

import torch


class NeedsAutograd(BaseException):
    """The program uses autograd itself, so the capture starts again with autograd running.

    It is no `Exception`, so that user code does not swallow it.
    """


class GradMode:
    """A capture under `no_grad` must still tell the program's own `no_grad` blocks from the rest."""

    def __init__(self) -> None:
        self.ambient = torch.is_grad_enabled()
        self.ambient_inference = torch.is_inference_mode_enabled()
        self.wanted = True
        """What the program last asked for."""
        self.inference_blocks: list[bool] = []
        """The setting of each one that the program is in."""
        self._before: dict[int, bool] = {}

    def tracks(self) -> bool:
        if torch.is_grad_enabled():
            return True
        return not self.ambient and self.wanted and not self.in_own_inference_mode()

    def in_own_inference_mode(self) -> bool:
        return torch.is_inference_mode_enabled() != self.ambient_inference or self.inference_blocks[-1:] == [True]

    def notice(self, enabled: bool) -> None:
        """Called for each change of the mode. Leaving a block restores what the program wanted before it."""
        frame: FrameType | None = sys._getframe(1)
        manager = None
        while frame is not None and (manager is None or frame.f_globals is _GRAD_MODE):
            manager = frame if frame.f_globals is _GRAD_MODE else manager
            frame = frame.f_back
        block = id(manager.f_locals.get("self")) if manager is not None else 0
        if manager is not None and manager.f_code.co_name in ("__exit__", "__call__"):
            self.wanted = self._before.pop(block, True)
        else:
            self._before.setdefault(block, self.wanted)
            self.wanted = enabled


_GRAD_MODE = vars(sys.modules["torch.autograd.grad_mode"])
