"""Sorts what a comparison found. Only `failed` is a mismatch."""

import re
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
    "A reentrant checkpoint follows",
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
NEGATED_COMPLEX = re.compile(r"complex64.*_neg_view", re.DOTALL)


class Verdict(NamedTuple):
    kind: str
    """"same", "declined", "known", "failed", or "skipped" if eager cannot run the program under a transform."""
    detail: str = ""


SAME = Verdict("same")


def refusal_in(error):
    declined = isinstance(error, torchpure.CaptureError)
    return next((Verdict("declined", words) for words in REFUSALS if declined and words in str(error)), None)


def known_difference(sample, eager_error, error):
    """Those in docs/semantics.md. In each, one side raises."""
    ours = str(error)
    forbids_write = any(text in ours for text in ("a leaf Variable", "modified inplace", "automatic differentiation"))
    cases = {
        "two faults in one statement": eager_error is not None and (forbids_write or "single memory location" in ours),
        "a view older than a reshape": "not have been used in the graph" in ours
        and any(text in sample.source for text in ("squeeze_(", "transpose_(")),
        "a subclass in inference mode": sample.features.subclasses and sample.features.dynamic and "Cannot set" in ours,
        "size 1": sample.features.dynamic and isinstance(error, torchpure.GuardError) and "got 1" in ours,
    }
    return next((Verdict("known", name) for name, applies in cases.items() if applies), None)


def _is_sign_of_zero(difference):
    """Seen through an integer view, a negative zero is the lowest number."""
    found = re.search(r"eager gives ([-+()\d.j]+), the candidate ([-+()\d.j]+)$", difference.detail)
    return bool(found) and len({complex(text.replace("-2147483648", "0")) for text in found.groups()}) == 1


def of_report(report, sample):
    if report.ok:
        return SAME
    found = refusal_in(report.candidate_error) or known_difference(sample, report.eager_error, report.candidate_error)
    only_gradients = all(item.kind == "gradient" for item in report.differences)
    if only_gradients and "the candidate raises RuntimeError: Tensor must have a last dimension" in str(report):
        return Verdict("known", "the parts of an empty complex tensor")
    if NEGATED_COMPLEX.search(sample.source) and all(map(_is_sign_of_zero, report.differences)):
        return Verdict("known", "the sign of a complex zero")
    in_backward = [words for words in REFUSALS if only_gradients and words in str(report)]
    return found or (Verdict("declined", in_backward[0]) if in_backward else Verdict("failed", str(report)))
