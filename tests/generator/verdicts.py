"""Sorts what a comparison found. Only `failed` is a mismatch."""

from typing import NamedTuple

import torchpure

# What torchpure may decline, in the words of its errors. The docs list each.
REFUSALS = (
    "share memory that the program relies on",
    "changes the metadata of",
    "writes memory outside",
    "which is expanded",
    "are one tensor",
    "is a view with a hook",
    "asks about a history, after a write",
    "it writes an inference tensor",
    "after changing that input's metadata",
    "share memory that the program writes",
    "when Python reads a value and an input's history",
    "Gradients flow through one memory both as",
    "after a write through another one",
    "a subclass, by a write",
    "fills a part of a batch",
    "An expanded buffer shares memory",
    "writes windows that overlap each other",
    "A write meets a conjugate",
    "that it used before Python read a value",
    "transposes a tensor in place under no_grad",
    "conjugate or negative bit",
    "a forward and a backward graph cannot",
    "a view other memory",
    "with requires_grad=False",
    "detaches an input in place",
    "makes an input require a gradient, which",
    "after assigning that tensor's `.data`",
    "calls `retain_grad` on an argument",
    "Autograd loses track of this view",
    "computed from it outside the function",
    "what a checkpoint has read",
    "reaches outside an argument that is a view",
    "`.data =` changes the shape or dtype",
    "after a write through another input",
    "autograd refuses such a view",
    "its base has stopped requiring",
    "still holds a view that it took before",
    "overlaps an operand in another storage",
    "`resize_` of another input has added",
)


class Verdict(NamedTuple):
    kind: str
    """"same", "declined", "failed", or "skipped" if eager cannot run the program under a transform."""
    detail: str = ""


SAME = Verdict("same")


def refusal_in(error):
    declined = isinstance(error, torchpure.CaptureError)
    return next((Verdict("declined", words) for words in REFUSALS if declined and words in str(error)), None)


def of_report(report):
    if report.ok:
        return SAME
    only_gradients = all(item.kind == "gradient" for item in report.differences)
    in_backward = (Verdict("declined", words) for words in REFUSALS if only_gradients and words in str(report))
    return refusal_in(report.candidate_error) or next(in_backward, Verdict("failed", str(report)))
