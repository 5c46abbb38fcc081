"""What a program may ask of an input besides its layout. Each call must give the example's answer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchpure.tracing.snapshot import Snapshot
from torchpure.tracing.subclasses import is_ordinary

Question = Callable[[torch.Tensor], Any]


class Answer(NamedTuple):
    position: int
    name: str
    ask: Question
    value: Any


def questions_in(code: Snapshot, argument: torch.Tensor) -> Iterator[tuple[str, Question]]:
    """Those that no mode sees being asked, by the names in the user's code."""
    if not is_ordinary(type(argument)):
        return
    for name in vars(argument).keys() & (code.names | code.probed):
        yield name, _attribute(name)
    if code.probed:
        yield "__dict__", lambda tensor: sorted(filter(code.probed.__contains__, vars(tensor)))
    if code.tests_for_parameters:
        yield "__class__", lambda tensor: isinstance(tensor, torch.nn.Parameter)


def _attribute(name: str) -> Question:
    return lambda tensor: getattr(tensor, name, None)
