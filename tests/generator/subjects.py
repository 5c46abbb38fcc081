"""Runs a generated program through one of torchpure's interfaces, and compares it with eager."""

import warnings

import torch
from torch.export import Dim

import torchpure
from tests.conformance.judge import StrictBackEnd, require_pure
from torchpure.ir.verifier import verify

SUBJECTS = ("capture", "strideless", "functionalize", "export")
OTHER_SIZES = ((5, 3), (4, 7), (1, 3), (3, 1), (0, 2))
# What torchpure may refuse, in the words of its errors. The docs list each.
REFUSALS = (
    "cannot state that",
    "puts a hook on an argument whose memory it also writes",
    "hooks a tensor after a write under no_grad",
    "hooked view is both the target and an operand",
    "share memory that the program writes",
    "conjugate or negative bit",
    "a forward and a backward graph cannot",
    "reads elements outside its operand",
    "writes windows that overlap each other",
)
ACCEPTED = ("same", "refused", "known")
STALE_PIECE = "its base or another view of its base has been modified"


class Refused(BaseException):
    """Passes through `check`, which would take an exception for a difference."""


def _captured(function, args, subject, dynamic_shapes):
    views = subject != "strideless"
    remove = "mutations" if views else "mutations_and_views"
    program = torchpure.capture(function, args, dynamic_shapes=dynamic_shapes, remove=remove)
    verify(program.stages.graph, views=views)
    require_pure(program.graph_module, views)
    return program if views else program.compile(lambda module, _: StrictBackEnd(module, False).run)


def _exported(function, args):
    program = torchpure.export(function, args)
    program.validate()
    return torch.no_grad()(program.module())


def _is_known(report, sample):
    """The known differences in docs/semantics.md. In none of them do both sides give a value."""
    eager, ours = str(report.eager_error), str(report.candidate_error)
    if (STALE_PIECE in eager and report.candidate_error is None) or (
        STALE_PIECE in ours and report.eager_error is None
    ):
        return True
    if "single memory location" in ours and report.eager_error is not None:
        return True  # The statement has two faults, and eager names the other.
    if sample.features.dynamic and isinstance(report.candidate_error, torchpure.GuardError) and "got 1" in ours:
        return True
    if "from_numpy" in sample.source and "single memory location" in ours:
        return True
    if "resize_" in sample.source and "out of bounds for storage" in ours:
        return True
    return all("eager gives a history that autograd refuses" in item.detail for item in report.differences[:1]) and all(
        item.kind == "gradient" for item in report.differences
    )


def outcome(sample, subject):
    """ "same", "refused", "known", or else what differs from eager."""
    function, inputs = sample.load()
    example = inputs(*sample.sizes)
    dynamic = sample.features.dynamic and subject in ("capture", "strideless")
    dynamic_shapes = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in example] if dynamic else None
    kept = []

    def candidate(*args):
        if subject == "functionalize":
            return torchpure.functionalize(function)(*args)
        if subject == "export":
            return _exported(function, args)(*args)
        if not kept:
            kept.append(_captured(function, args, subject, dynamic_shapes))
            return kept[0](*args)
        try:
            return kept[0](*args)
        except torchpure.GuardError as error:
            raise Refused from error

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
        except Refused:
            continue
        if not report.ok:
            if any(refusal in str(report) or refusal in str(report.candidate_error) for refusal in REFUSALS):
                return "refused"
            return "known" if _is_known(report, sample) else f"{subject} at sizes {sizes}: {report}\n{sample.source}"
        if not kept:
            break
    return "same"
