"""An accelerator's generators and streams, which Python drives without calling an operator."""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch

_SEEDING = ("manual_seed", "manual_seed_all", "seed", "seed_all", "initial_seed")
_OTHER_STREAM = (
    "The program switches streams or uses an event, and a graph runs on its caller's stream.",
    "Do that outside the function, or use torchpure.functionalize.",
)


def entry_points() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each one's owner and name, and what serves it, given the listener first."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return
    module = torch.get_device_module(accelerator)
    handlers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_SEEDING, _seed),
        "get_rng_state": partial(_get_state, accelerator.type),
        "set_rng_state": partial(_set_state, accelerator.type),
        "set_stream": _order,
    }
    owners = {module: handlers, getattr(module, "random", module): handlers}
    owners[getattr(module, "Event", None)] = dict.fromkeys(("record", "wait"), _order)
    for owner, served in owners.items():
        for name, handler in served.items():
            if isinstance(original := getattr(owner, name, None), FunctionType):
                yield owner, name, partial(handler, original)


def _indexed(kind: str, device: Any) -> torch.device:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.device(kind, torch.accelerator.current_device_index() if index is None else index)


def _seed(original: Any, listener: Any, /, *args: Any, **kwargs: Any) -> Any:
    return listener.use_generator("seed", partial(original, **kwargs), args)


def _get_state(kind: str, original: Any, listener: Any, /, device: Any = None) -> Any:
    device = _indexed(kind, device)
    return listener.use_generator("get_state", partial(original, device=device), (), device)


def _set_state(kind: str, original: Any, listener: Any, /, new_state: Any, device: Any = None) -> None:
    device = _indexed(kind, device)
    listener.use_generator("set_state", partial(original, device=device), (new_state,), device)


def _order(original: Any, listener: Any, /, *args: Any, **kwargs: Any) -> Any:
    return listener.without_trace(original, args, kwargs, *_OTHER_STREAM)
