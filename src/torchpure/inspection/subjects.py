"""What the command works on: a model and its example, from `file.py:factory`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from torchpure.ir.origin import is_library


class BadInput(Exception):
    """The message names the cause, in one line."""


@dataclass
class Subject:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    caveat: str | None = None


def in_one_line(error: BaseException) -> str:
    """With the last line of the user's own code that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}{place}"


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{what}: {in_one_line(error)}") from error


def from_factory(path: Path, name: str) -> Subject:
    with blaming(f"{path} cannot be imported"):
        module = _import(path.resolve())
    factory = getattr(module, name, None)
    if not callable(factory):
        own = [key for key, item in vars(module).items() if getattr(item, "__globals__", None) is vars(module)]
        raise BadInput(f"{path} has no function {name}. Its functions are: {', '.join(own) or 'none'}")
    with blaming(f"{name}() failed"):
        made = factory()
    match made:
        case (model, tuple() | list() as args, *rest) if callable(model) and len(rest) <= 2:
            kwargs, dynamic_shapes, *_ = *rest, None, None
            if isinstance(kwargs, Mapping | None):
                return Subject(model, tuple(args), dict(kwargs or {}), dynamic_shapes)
    found = (
        f"({', '.join(type(item).__name__ for item in made[:5])})" if isinstance(made, tuple) else type(made).__name__
    )
    raise BadInput(
        f"{name}() must return (model, args), with args a tuple, and may add kwargs and dynamic_shapes, "
        f"but it returns {found}"
    )


def _import(path: Path) -> ModuleType:
    """As part of its package if it is in one, and otherwise as a script that finds its neighbours."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path[:0] = [str(root)]
    sys.path += [str(path.parent), str(Path.cwd())]
    package = ".".join(path.parent.relative_to(root).parts)
    if package:
        importlib.import_module(package)
    name = ".".join(filter(None, (package, path.stem.replace(".", "_"))))
    if (known := sys.modules.get(name)) is not None:
        if getattr(known, "__file__", None) == str(path):
            return known
        name += "_factory"  # A file called `copy.py` must not replace Python's.
    loader = SourceFileLoader(name, str(path))
    specification = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert specification is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    loader.exec_module(module)
    return module
