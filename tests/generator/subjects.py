"""Runs a generated program through one of torchpure's interfaces, and compares it with eager."""

import warnings

import torch
from torch.export import Dim

import torchpure
from tests.conformance.judge import StrictBackEnd, require_pure
from torchpure.ir.verifier import verify

SUBJECTS = ("capture", "strideless", "functionalize", "export")
OTHER_SIZES = ((5, 3), (4, 7), (1, 3), (3, 1), (0, 2))
# Eager cannot differentiate a piece of `split` whose base was written later. A program can.
LENIENCY = "eager gives a history that autograd refuses"
REFUSALS = (
    "the candidate raises RuntimeError: Output ",  # A piece of `split`, on which eager raises once it is used.
    "puts a hook on an argument whose memory it also writes",
    "share memory that the program writes",
    "conjugate or negative bit",
    "a forward and a backward graph cannot",
    "reads elements outside its operand",
)


class Unserved(BaseException):
    """A refusal that the docs allow."""


def _captured(function, args, subject, dynamic_shapes):
    views = subject != "strideless"
    remove = "mutations" if views else "mutations_and_views"
    program = torchpure.capture(function, args, dynamic_shapes=dynamic_shapes, remove=remove)
    verify(program.stages.graph, views=views)
    require_pure(program.graph_module, views)
    return program if views else program.compile(lambda module, _: StrictBackEnd(module, False).run)


def _exported(function, args, dynamic_shapes):
    try:
        program = torchpure.export(function, args, dynamic_shapes=dynamic_shapes)
    except torchpure.CaptureError as error:
        if "cannot state that" in str(error):
            raise Unserved from error
        raise
    program.validate()
    return torch.no_grad()(program.module())


def _is_lenient(report):
    if "is a view and its base or another view of its base has been modified" in str(report.eager_error):
        return report.candidate_error is None
    return any(LENIENCY in item.detail for item in report.differences) and all(
        item.kind == "gradient" for item in report.differences
    )


def mismatch(sample, subject):
    """What differs from eager, or None."""
    function, inputs = sample.load()
    example = inputs(*sample.sizes)
    dynamic = sample.features.dynamic and subject in ("capture", "strideless")
    dynamic_shapes = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in example] if dynamic else None
    kept = []

    def candidate(*args):
        if subject == "functionalize":
            return torchpure.functionalize(function)(*args)
        if subject == "export":
            return _exported(function, args, None)(*args)
        if not kept:
            kept.append(_captured(function, args, subject, dynamic_shapes))
            return kept[0](*args)
        try:
            return kept[0](*args)
        except torchpure.GuardError as error:
            raise Unserved from error

    ignore = ("aliasing", "strides", "gradient") if subject == "export" else ()
    for sizes in (sample.sizes, *(OTHER_SIZES if dynamic else ())):
        try:
            args = inputs(*sizes)
        except (IndexError, RuntimeError):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                report = torchpure.check(function, args, candidate=candidate, ignore=ignore)
        except Unserved:
            continue
        if not report.ok and not any(refusal in str(report) for refusal in REFUSALS) and not _is_lenient(report):
            return f"{subject} at sizes {sizes}: {report}\n{sample.source}"
        if not kept:
            break
    return None
