"""Puts off full garbage collections while a graph is built."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_waiting: list[tuple[int, int, int]] = []


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Every node survives, so a full collection frees nothing, and in a large process takes longer than a capture."""
    with _lock:
        _waiting.append(_waiting[0] if _waiting else gc.get_threshold())
        gc.set_threshold(_waiting[0][0], _waiting[0][1], 1 << 30)
    try:
        yield
    finally:
        with _lock:
            thresholds = _waiting.pop()
            if not _waiting:
                gc.set_threshold(*thresholds)
