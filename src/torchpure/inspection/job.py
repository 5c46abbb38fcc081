"""One run of the command: its steps, its output, and how it ends."""

import importlib
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

import torch
import typer

from torchpure.errors import CaptureError
from torchpure.inspection.listing import printable
from torchpure.inspection.subjects import BadInput, Subject, blaming, from_factory, in_one_line


class Status(IntEnum):
    DIFFERS = 1
    BAD_INPUT = 2
    FAILED = 3


class Job:
    def __init__(self, progress: bool | None, debug: bool, output: Path | None = None) -> None:
        self.progress, self.debug = sys.stderr.isatty() if progress is None else progress, debug
        if output is not None and (output.is_dir() or not output.parent.is_dir()):
            self.fail(f"{output} is a folder" if output.is_dir() else f"the folder {output.parent} does not exist")
        if output is not None and output.exists() and not output.is_file():
            self.fail(f"{output} is not a regular file")

    def fail(self, message: str, status: Status = Status.BAD_INPUT, cause: BaseException | None = None) -> NoReturn:
        if self.debug and cause is not None:
            sys.excepthook(type(cause), cause, cause.__traceback__)
        shown = "\n".join(map(printable, message.split("\n")))
        typer.echo(f"torchpure: {shown}", err=True)
        raise typer.Exit(status)

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        """What the user's code prints goes to stderr, so that stdout holds only the result."""
        start = time.perf_counter()
        if self.progress:
            typer.echo(f"{title}...", err=True)
        try:
            with redirect_stdout(sys.stderr):
                yield
        except BadInput as error:
            self.fail(str(error), cause=error)
        except CaptureError as error:
            self.fail(str(error), Status.FAILED, error)
        except Exception as error:
            self.fail(f"{title[0].lower()}{title[1:]} failed: {in_one_line(error)}", Status.FAILED, error)
        if self.progress:
            typer.echo(f"  done in {time.perf_counter() - start:.1f} s", err=True)

    def open(self, source: str, trust: bool, imports: list[str] | None) -> Subject:
        path, factory = split_source(source)
        if not path.is_file():
            self.fail(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        if factory is None and path.suffix.lower() == ".py":
            self.fail(f"name the function that returns the model and its arguments, as in {path}:factory")
        with self.step(f"Opening {source}"):
            for module in imports or ():
                sys.path.append(os.getcwd())
                with blaming(f"--import {module} failed"):
                    importlib.import_module(module)
            if factory is not None:
                return from_factory(path, factory)
            from torchpure.inspection.saved import from_saved  # torch's loader takes a second to import.

            subject = from_saved(path, trust)
        if subject.caveat:
            typer.echo(f"torchpure: {subject.caveat}", err=True)
        return subject

    def write(self, output: Path, save: Callable[[Path], object]) -> None:
        """The file appears whole or not at all. A large ONNX model's weights, in a second file, arrive before it."""
        with self.step(f"Writing {output}"):
            target = output.resolve()
            try:
                with tempfile.TemporaryDirectory(prefix=".torchpure-", dir=target.parent) as scratch:
                    save(Path(scratch, target.name))
                    for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name == target.name):
                        with path.open("rb+") as file:
                            os.fsync(file.fileno())
                        path.replace(target.with_name(path.name))
            except OSError as error:
                raise BadInput(f"{output} cannot be written: {error.strerror}") from error


class _PatientFile(io.FileIO):
    """Keeps a failed write to itself, because torch's writer answers one by aborting the process."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)


def save_program(program: torch.export.ExportedProgram, path: Path) -> None:
    with _PatientFile(path, "w") as file:
        torch.export.save(program, file)
    if file.error is not None:
        raise file.error


def split_source(source: str) -> tuple[Path, str | None]:
    """Only a colon after `.py` starts a factory's name, so a drive letter stays in the path."""
    head, _, name = source.rpartition(":")
    if head.lower().endswith(".py") and not source.lower().endswith(".pt2"):
        return Path(head).expanduser(), name or None
    return Path(source).expanduser(), None
