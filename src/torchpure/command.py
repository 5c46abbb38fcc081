"""The `torchpure` command."""

import sys
from collections.abc import Callable
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import torchpure
from torchpure.inspection.check import KINDS
from torchpure.inspection.job import Job, Status, save_program
from torchpure.inspection.page import document
from torchpure.inspection.subjects import Subject, in_one_line


class Remove(StrEnum):
    mutations = "mutations"
    mutations_and_views = "mutations_and_views"


class Candidate(StrEnum):
    program = "program"
    inductor = "inductor"
    export = "export"
    torch_compile = "torch.compile"


Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="FILE.py:FACTORY, where FACTORY() returns (model, args), or a FILE.pt2 saved by torch.export.",
    ),
]
Trust = Annotated[bool, typer.Option("--trust", help="Let a .pt2 file run its pickles and other code.")]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import a module first, for its operators or containers."),
]
Removal = Annotated[Remove, typer.Option(help="What to take out of the graph.")]
Progress = Annotated[
    bool | None,
    typer.Option("--progress/--no-progress", help="Report each step on stderr. On by default in a terminal."),
]
Debug = Annotated[bool, typer.Option("--traceback", help="Show the whole traceback of a failure.")]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 success, 1 differs from eager, 2 bad arguments or files, 3 cannot be captured or converted.",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"torchpure {metadata.version('torchpure')} (torch {torch.__version__})")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turns PyTorch programs with in-place writes, views and subclasses into pure graphs."""


@app.command()
def show(
    source: Source,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write to a file: a page if it ends in .html, else text.")
    ] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Show the calls as recorded, with their writes.")] = False,
    remove: Removal = Remove.mutations,
    trust: Trust = False,
    imports: Imports = None,
    progress: Progress = None,
    debug: Debug = False,
) -> None:
    """Print the pure graph, or save it as a page."""
    job = Job(progress, debug, output)
    subject = job.open(source, trust, imports)
    with job.step("Capturing"):
        program = _captured(subject, remove)
        is_page = output is not None and output.suffix.lower() in (".html", ".htm")
        text = document(program.stages) if is_page else program.describe("trace" if trace else "pure") + "\n"
    if output is None:
        typer.echo(text.encode(sys.stdout.encoding, "backslashreplace"), nl=False)
    else:
        job.write(output, lambda path: path.write_text(text, "utf-8"))


@app.command()
def check(
    source: Source,
    candidate: Annotated[Candidate, typer.Option(help="What to compare with eager.")] = Candidate.program,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="Leave out a kind of difference, such as strides.")
    ] = None,
    rtol: Annotated[float | None, typer.Option(min=0, help="Relative tolerance.")] = None,
    atol: Annotated[float | None, typer.Option(min=0, help="Absolute tolerance.")] = None,
    remove: Removal = Remove.mutations,
    trust: Trust = False,
    imports: Imports = None,
    progress: Progress = None,
    debug: Debug = False,
) -> None:
    """Compare with eager in all that a caller can observe."""
    job = Job(progress, debug)
    subject = job.open(source, trust, imports)
    ignored: list[Any] = ignore or []
    if unknown := set(ignored) - set(KINDS):
        job.fail(f"--ignore takes one of {', '.join(KINDS)}, but got {min(unknown)}")
    with job.step("Capturing"):
        run = _candidate_for(subject, candidate, remove)
    if candidate is Candidate.export:
        ignored += ["aliasing", "strides", "gradient"]  # An ExportedProgram promises none of these.
    with job.step("Running eager and the candidate"), torch.set_grad_enabled(candidate is not Candidate.export):
        report = torchpure.check(
            subject.model, subject.args, subject.kwargs, candidate=run, ignore=ignored, rtol=rtol, atol=atol
        )
    if report.eager_error is not None:
        job.fail(f"the model fails on its own example: {in_one_line(report.eager_error)}", cause=report.eager_error)
    typer.echo(str(report))
    raise typer.Exit(0 if report.ok else Status.DIFFERS)


@app.command()
def export(
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write: .pt2 or .onnx.")],
    remove: Removal = Remove.mutations,
    trust: Trust = False,
    imports: Imports = None,
    progress: Progress = None,
    debug: Debug = False,
) -> None:
    """Save the pure graph as an ExportedProgram or as an ONNX model."""
    job = Job(progress, debug, output)
    if output.suffix.lower() not in (".pt2", ".onnx"):
        job.fail(f"{output} must end in .pt2 or .onnx")
    subject = job.open(source, trust, imports)
    if output.suffix.lower() == ".onnx":
        with job.step("Converting to ONNX"):
            model = torchpure.to_onnx(
                subject.model, subject.args, subject.kwargs, dynamic_shapes=subject.dynamic_shapes
            )
        job.write(output, model.save)
    else:
        with job.step("Exporting"):
            program = _exported(subject, remove)
        job.write(output, lambda path: save_program(program, path))


def _captured(subject: Subject, remove: Remove) -> torchpure.Program:
    model, args, kwargs = subject.model, subject.args, subject.kwargs
    return torchpure.capture(model, args, kwargs, dynamic_shapes=subject.dynamic_shapes, remove=remove.value)


def _exported(subject: Subject, remove: Remove) -> torch.export.ExportedProgram:
    model: Any = subject.model
    return torchpure.export(
        model, subject.args, subject.kwargs, dynamic_shapes=subject.dynamic_shapes, remove=remove.value
    )


def _candidate_for(subject: Subject, candidate: Candidate, remove: Remove) -> Callable[..., Any]:
    match candidate:
        case Candidate.program:
            return _captured(subject, remove)
        case Candidate.inductor:
            return _captured(subject, remove).compile("inductor")
        case Candidate.export:
            return _exported(subject, remove).module()
        case Candidate.torch_compile:
            return torch.compile(subject.model)


def main() -> None:
    app(prog_name="torchpure")
