"""Python objects that give another value each time that they are asked: iterators, files and random generators."""

import ctypes
import gc
import inspect
import io
import operator
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

MOVES_DATA = (
    "The program reads or writes `{}` in Python, and a graph cannot do that again on each call.",
    "Do that outside the function, or use torchpure.functionalize.",
)


class Stream(NamedTuple):
    name: Callable[[], str]
    position: Callable[[], Any]
    """Changes when the stream is advanced."""
    rewind: Callable[[], None] = lambda: None
    cause: str = "The program draws from `{}` in Python, and a graph would repeat the same value."
    remedy: str = "Pass the value in, draw it with torch, or use torchpure.functionalize."


def stream_of(value: Any, name: Callable[[], str]) -> Stream | None:
    numpy = sys.modules.get("numpy.random")
    if value is random or type(value) is random.Random:
        state = value.getstate()
        return Stream(name, value.getstate, lambda: value.setstate(state))
    if numpy is not None and (value is numpy or isinstance(value, numpy.RandomState | numpy.Generator)):
        bits = value.get_bit_generator() if value is numpy else getattr(value, "bit_generator", None)
        owner = value if bits is None else bits
        return _numpy_stream(name, owner)
    if isinstance(value, SimpleQueue):
        return Stream(name, value.qsize, lambda: None, *MOVES_DATA)
    if isinstance(value, io.IOBase):
        return _file_stream(name, value)
    if isinstance(value, Iterator):
        return Stream(name, lambda: _position_of(value))
    return None


def _file_stream(name: Callable[[], str], file: Any) -> Stream | None:
    def position() -> int | None:
        with suppress(OSError, ValueError):  # It is closed, a pipe, or in the middle of a loop over its lines.
            return int(file.tell())
        return None

    if file in (sys.stdout, sys.stderr):  # As `print`, which happens at capture only.
        return None
    start = position()
    if isinstance(file, io.StringIO | io.BytesIO) and start is not None:
        contents = file.__getstate__()
        return Stream(name, position, lambda: file.__setstate__(contents), *MOVES_DATA)  # type: ignore[union-attr]
    can_rewind = start is not None and not file.writable()
    return Stream(name, position, lambda: file.seek(start) if can_rewind else None, *MOVES_DATA)


def _numpy_stream(name: Callable[[], str], owner: Any) -> Stream:
    def position() -> Any:
        state = owner.get_state(legacy=False) if hasattr(owner, "get_state") else owner.state
        return [part.tobytes() if hasattr(part, "tobytes") else part for part in state["state"].values()]

    before = owner.__getstate__()
    return Stream(name, position, lambda: owner.__setstate__(before))


def _position_of(iterator: Any) -> Any:
    """As much as an iterator shows."""
    if inspect.isgenerator(iterator) and (frame := iterator.gi_frame) is not None:
        return frame.f_lasti, [id(value) for value in frame.f_locals.values()]
    if type(iterator) is tuple:
        return [_position_of(item) for item in iterator if isinstance(item, Iterator)]
    if type(iterator) in (enumerate, filter, map, zip) or type(iterator).__module__ == "itertools":
        # Their counts are in the C structure, after the object's header.
        fields = ctypes.string_at(id(iterator), type(iterator).__basicsize__)[object.__basicsize__ :]
        return fields, [_position_of(item) for item in gc.get_referents(iterator) if isinstance(item, Iterator | tuple)]
    return operator.length_hint(iterator, -1)
