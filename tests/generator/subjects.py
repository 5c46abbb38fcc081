"""Runs a generated program through one of torchpure's interfaces, and compares all that a caller can observe."""

from functools import partial

import torch
from torch.export import Dim

import torchpure
from tests.conformance.judge import StrictBackEnd, require_pure, tensors
from tests.generator.verdicts import SAME, Verdict, of_report
from torchpure.ir.verifier import verify

OTHER_SIZES = ((5, 3), (4, 7), (1, 3), (3, 1), (0, 2))
OTHER_VERSIONS = (".set_(", ".data = ", "fused_", "unscale")
"""A program's `set_` moves no version. Eager's fused kernels write without moving one, and a program's do move it."""


class Guarded(BaseException):
    """Passes through `check`, which would take an exception for a difference."""


class WithState(torch.nn.Module):
    """Holds a function's last arguments as buffers and parameters."""

    def __init__(self, function, state):
        super().__init__()
        self.function, self.names = function, [f"state{index}" for index in range(len(state))]
        for name, tensor in zip(self.names, state):
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.function(*args, *(getattr(self, name) for name in self.names))


def captured(function, args, views=True, dynamic_shapes=None):
    """Without views, the graph runs on a back end that forgets strides."""
    remove = "mutations" if views else "mutations_and_views"
    program = torchpure.capture(function, args, dynamic_shapes=dynamic_shapes, remove=remove)
    verify(program.stages.graph, views=views)
    require_pure(program.graph_module, views)
    return program if views else program.compile(lambda module, _: StrictBackEnd(module, False).run)


def _exported(function, args):
    program = torchpure.export(function, args)
    program.validate()
    return program.module()


def _with_versions(function):
    """Also returns which arguments' version counters have moved."""

    def run(*args):
        before = [tensor._version for tensor in args]
        result = function(*args)
        return result, [tensor._version != version for tensor, version in zip(args, before)]

    return run


def _compare(sample, function, args, candidate, ignore=(), versions=True):
    if versions and not (sample.features.subclasses or any(text in sample.source for text in OTHER_VERSIONS)):
        function, candidate = _with_versions(function), _with_versions(candidate)
    tolerance = {"rtol": 1e-3, "atol": 1e-3} if sample.rounds else {}
    return torchpure.check(function, args, candidate=candidate, ignore=ignore, **tolerance)


def _call(sample, state=0):
    """The function and its arguments. So many of the last ones become state."""
    pools, windows, function = sample.load()
    args = windows(*pools(*sample.sizes))
    cut = max(len(args) - state, 0)
    return WithState(function, args[cut:]) if state else function, args[:cut]


def _guarded(program, *args):
    try:
        return program(*args)
    except torchpure.GuardError as error:
        raise Guarded(error) from error


def capture(sample, views=True, state=0):
    function, args = _call(sample, state)
    dynamic = sample.features.dynamic and not state
    shapes = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in args] if dynamic else None
    kept = []

    def first(*args):
        kept.append(captured(function, args, views, shapes))
        return kept[0](*args)

    verdict = of_report(_compare(sample, function, args, first))
    pools, windows, _ = sample.load()
    for sizes in OTHER_SIZES if dynamic and kept else ():
        try:
            args = windows(*pools(*sizes))
        except IndexError, RuntimeError:
            continue
        try:
            if verdict is SAME:
                verdict = of_report(_compare(sample, function, args, partial(_guarded, kept[0])))
                verdict = (
                    Verdict("failed", f"At sizes {sizes}: {verdict.detail}") if verdict.kind == "failed" else verdict
                )
        except Guarded:
            continue
    return verdict


def functionalize(sample, state=0, times=1, remove="mutations"):
    function, args = _call(sample, state)
    candidate = function
    for _ in range(times):
        candidate = torchpure.functionalize(candidate, remove=remove)
    return of_report(_compare(sample, function, args, candidate))


def other_sharing(sample, captured_apart):
    """A call whose arguments share other memory than the example's matches eager, or is refused for a write."""
    pools, windows, function = sample.load()
    shared = windows(*pools(*sample.sizes))
    apart = [windows(*pools(*sample.sizes))[index] for index in range(len(shared))]
    example, args = (apart, shared) if captured_apart else (shared, apart)
    try:
        program = captured(function, example)
    except Exception:
        return capture(sample)
    try:
        return of_report(_compare(sample, function, args, partial(_guarded, program)))
    except Guarded as error:
        stages = program.stages.training or program.stages
        changes = stages.lowered.writes or stages.trace.rebound or stages.recording.identical
        changes = changes or any(given.storage.facts.reshaped for given in stages.trace.inputs)
        return Verdict("declined", "other sharing") if changes else Verdict("failed", f"A needless {error!r}")


def _with_new_results(function):
    """`check` weighs a tensor once, however often it is returned."""
    return lambda *args: [result * 1 for result in tensors(function(*args))]


def _hooks_an_input(function, args):
    try:
        return torchpure.capture(function, args).stages.trace.hooks_an_input
    except Exception:
        return True


def export(sample, state=0):
    """An exported program has values only. Its backward pass is right, or raises."""
    function, args = _call(sample, state)

    def candidate(*args, gradients=False):
        module = _exported(function, args)
        with torch.set_grad_enabled(gradients):
            return module(*args)

    ignore = ("aliasing", "strides", "gradient")
    verdict = of_report(_compare(sample, function, args, candidate, ignore, versions=False))
    if verdict is not SAME or not sample.features.gradients or state:
        return verdict
    if "hook(" in sample.source and _hooks_an_input(function, args):
        return verdict  # The caller's own use of that input is no backward pass through the exported program.
    eager, exported = map(_with_new_results, (function, partial(candidate, gradients=True)))
    report = _compare(sample, eager, args, exported, ignore[:2], versions=False)
    wrong = [str(item) for item in report.differences if item.name.startswith("the gradient of")]
    wrong = [text for text in wrong if "the candidate nothing new" not in text]  # With no history, backward raises.
    return Verdict("failed", "\n".join(wrong)) if wrong else SAME


SUBJECTS = {
    "capture": capture,
    "strideless": partial(capture, views=False),
    "functionalize": functionalize,
    "export": export,
    "capture with state": partial(capture, state=1),
    "strideless with state": partial(capture, views=False, state=2),
    "functionalize with state": partial(functionalize, state=2),
    "export of state": partial(export, state=3),
    "functionalize without views": partial(functionalize, remove="mutations_and_views"),
    "functionalize twice": partial(functionalize, times=2),
    "captured apart": partial(other_sharing, captured_apart=True),
    "called apart": partial(other_sharing, captured_apart=False),
}
