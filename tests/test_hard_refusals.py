"""Short programs at the edge of what can be had: each matches eager, or is declined in the listed words."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torchpure
from tests.generator.programs import Features
from tests.generator.trials import run
from tests.generator.verdicts import SAME, Verdict
from tests.test_hard_cases import COMPLEX, HISTORY, LEAF, NO_GRAD, POOL, case

DECLINED_CASES = {
    "asks about a history, after a write": case(
        POOL, ["", ".t()", ".clone()" + LEAF], "x0.add_(x2)", "y = x1 * 2", "hook(y)", "return y"
    ),
    "Autograd loses track of this view": case(
        HISTORY, [""], "y = x0 * 2", "t = y[0]", "y.unsqueeze_(0)", "return gradient_of(t + y, y, False)"
    ),
    "still holds a view that it took before": case(
        POOL, [""], "t = x0[1]", "x0.requires_grad_()", NO_GRAD + "x0.add_(1)", "return t * 2"
    ),
    "after a write through another input": case(
        HISTORY, ["[:2]", "[2:].data"], "t = x0.unbind()[0]", "x1.mul_(2)", "return t * 2"
    ),
    "overlaps an operand in another storage": case(
        "ramp(n * m)", ["[:-1]", ".numpy()[1:]; x1 = torch.from_numpy(x1)"], "x0.add_(x1)"
    ),
    "`resize_` of another input has added": case(POOL, ["[1:]", ""], "x0.resize_(40)", "x1.as_strided([20], [1])"),
    "a view other memory": case(HISTORY, ["[1:]"], "x0.data = x0.data * 2", "x0.mul_(2)"),
    "is a view with a hook": case(HISTORY, ["[1:]"], "x0.mul_(2)", "hook(x0)"),
    "after a write through another one": case(HISTORY, ["[1:]", ""], "x0.mul_(2)", "hook(x1)"),
    "writes windows that overlap each other": case(HISTORY, [""], "(x0 * 1).unfold(1, 2, 1).detach().add_(x0[0, 0])"),
    "A write meets a conjugate": case(
        f"{COMPLEX}.requires_grad_() * 1", [""], "t = x0.conj()[1]", "hook(t)", "t.neg_()"
    ),
    "Gradients flow through one memory both as": case(
        HISTORY, [""], "y = x0.repeat(1, 2)", "y.view(torch.float64)[0] = x0[0]", "return y"
    ),
}


@pytest.mark.parametrize("subject", ["strideless", "functionalize"])
@pytest.mark.parametrize("words", DECLINED_CASES)
def test_gradients_that_cannot_be_had_are_declined(words, subject):
    assert run(DECLINED_CASES[words], subject) == Verdict("declined", words)


@pytest.mark.parametrize("subject", ["strideless", "functionalize"])
def test_a_write_through_a_sign_is_declined_for_an_argument_that_gets_a_hook(subject):
    sample = case(HISTORY, ["[1]"], "hook(x0)", "torch._neg_view(x0).add_(1)")
    assert run(sample, subject) == Verdict("declined", "A write meets a conjugate")


def test_a_write_through_a_sign_is_declined_for_an_argument_that_has_a_hook():
    view = (torch.ones(2, 3, dtype=torch.complex64, requires_grad=True) * 1)[1]
    view.register_hook(lambda gradient: gradient * 2)
    with pytest.raises(torchpure.CaptureError, match="A write meets a conjugate"):
        torchpure.functionalize(lambda tensor: tensor.conj().add_(1))(view)


def test_export_declines_a_custom_function_that_dirties_a_subclass_argument():
    sample = case(f"TwoTensor({POOL}, {POOL}).requires_grad_() * 1", [""], "ScaleInPlace.apply(x0)")
    assert run(sample, "export") == Verdict("declined", "a subclass, by a write")


@pytest.mark.parametrize("window", [".conj()", ".conj().imag"])
def test_exported_buffers_that_share_memory_keep_their_signs(window):
    sample = case(COMPLEX, ["", window], "x0.add_(1j)", "return x1 * 2")
    assert run(replace(sample, features=Features()), "export of state") == SAME


@pytest.mark.parametrize("subject", ["capture", "functionalize"])
@pytest.mark.parametrize("line", ["x0.data = x0.data.double()", "x0.data = x0.data[1:]"])
def test_a_leaf_that_data_gives_another_kind_gets_no_wrong_gradient(line, subject):
    assert run(case(POOL + LEAF, [""], line, "return x0 * 2"), subject).kind == "declined"


@pytest.mark.parametrize("subject", [torchpure.functionalize, lambda f: torchpure.capture(f, (torch.ones(2),))])
def test_a_new_leaf_collects_the_gradient_of_its_view_and_of_other_results(subject):
    def function(x):
        leaf = (x * 2).requires_grad_()
        return leaf, leaf[0], leaf * 3

    leaf, view, product = subject(function)(torch.ones(2))
    (view + product.sum()).backward()
    assert leaf.grad.tolist() == [4, 3]


ONLY_FUNCTIONALIZE_CASES = {
    "detaches an input in place": case(HISTORY, [""], "y = x0 * 2", "x0.detach_()", "return y, x0 * 3"),
    "makes an input require a gradient, which": case(POOL, ["", "[1]"], "x0.requires_grad_()", "return x0 * x1"),
}


@pytest.mark.parametrize("words", ONLY_FUNCTIONALIZE_CASES)
def test_what_a_capture_declines_functionalize_gets_right(words):
    assert run(ONLY_FUNCTIONALIZE_CASES[words], "capture") == Verdict("declined", words)
    assert run(ONLY_FUNCTIONALIZE_CASES[words], "functionalize") == SAME


def test_a_call_is_refused_when_its_gradient_would_pass_through_another_argument():
    def function(first, second):
        return torch.autograd.grad((first * second).sum(), first)[0]

    first, second = torch.ones(2, requires_grad=True), torch.full((2,), 3.0, requires_grad=True)
    program = torchpure.capture(function, (first, second * 1))
    assert program(first, second * 1).tolist() == [3, 3]
    with pytest.raises(torchpure.GuardError, match="computed from it outside"):
        program(first, first * 3)
    with pytest.raises(torchpure.CaptureError, match="computed from it outside"):
        torchpure.capture(function, (first, first * 3))


@pytest.mark.parametrize("subject", ["capture", "strideless", "functionalize"])
def test_a_hook_after_data_is_assigned_gets_no_wrong_gradient(subject):
    sample = case(HISTORY, [""], "y = x0 * 2", "y.data = y.data * 2", "hook(y)", "return y * y")
    assert run(sample, subject) in (SAME, Verdict("declined", "after assigning that tensor's `.data`"))


def test_a_reentrant_checkpoint_is_declined_when_a_sibling_gives_its_operand_a_history():
    def function(written, sibling, weight):
        assert written.add_(weight).grad_fn is not None
        return checkpoint(torch.sin, sibling, use_reentrant=True)

    pool = torch.ones(3)
    with pytest.raises(torchpure.CaptureError, match="asks about a history"):
        torchpure.capture(function, (pool[1:], pool[:2], torch.ones(2, requires_grad=True)))


@pytest.mark.parametrize("subject", ["capture", "strideless", "functionalize"])
def test_an_empty_new_leaf_is_a_leaf(subject):
    sample = case(POOL, ["[:0]", LEAF], "return x0[:, 1:].clone().requires_grad_()")
    assert run(sample, subject) == SAME


@pytest.mark.parametrize("subject", ["capture", "strideless", "functionalize"])
@pytest.mark.parametrize("target", ["x0", "x1"])
def test_a_write_through_data_to_what_a_checkpoint_has_read_gives_no_wrong_gradient(target, subject):
    lines = "y = checkpoint(block, x0, use_reentrant=False)", f"{target}.data.add_(1)", "return y"
    verdict = run(case(POOL + LEAF, ["", "[1].detach()"], *lines), subject)
    assert verdict in (SAME, Verdict("declined", "what a checkpoint has read"))


def test_an_argument_becomes_a_leaf_in_a_call_that_writes_its_neighbour():
    def function(first, second):
        first.requires_grad_()
        second.add_(1)
        return first * first

    program, pool = torchpure.capture(function, (torch.ones(2), torch.ones(2))), torch.full((4,), 3.0)
    first, second = pool[:2].detach(), pool[2:].detach()
    program(first, second).sum().backward()
    assert (first.grad.tolist(), second.tolist()) == ([6, 6], [4, 4])
    with pytest.raises(torchpure.GuardError):
        program(second, second)


def test_a_write_outside_a_batched_view_is_declined_for_a_gradient():
    sample = case(POOL, ["[:, 1:]"], "x0.as_strided([2, 2], [2, 3], 1).neg_()")
    assert run(sample, "grad_of_vmap of functionalize") == Verdict(
        "declined", "reaches outside an argument that is a view"
    )


def test_a_recorded_backward_pass_declines_a_new_history_for_an_expanded_argument():
    lines = "y = gradient_of(checkpoint(block, x0, use_reentrant=False), x0, True)", "x0.t_()", "return y"
    verdict = run(case(HISTORY, ["[:1].expand(4, 3)"], *lines), "capture")
    assert verdict == Verdict("declined", "a forward and a backward graph cannot")


def test_a_write_to_the_base_of_an_argument_that_has_become_a_leaf_is_declined():
    sample = case(POOL, ["", "[1:]"], "x1.requires_grad_()", "x0.add_(1)")
    assert run(sample, "capture") == Verdict("declined", "makes an input require a gradient, which")


@pytest.mark.parametrize("subject", ["capture", "functionalize"])
@pytest.mark.parametrize("write", ["t.mul_(2)", "torch.cumsum(t + 1, 0, out=t)"])
def test_a_write_to_an_older_view_of_an_argument_that_has_become_a_leaf_is_declined(write, subject):
    sample = case(POOL, ["[1:]"], "t = x0[1]", "x0.requires_grad_()", write)
    assert run(sample, subject) == Verdict("declined", "still holds a view that it took before")


def test_a_history_for_an_argument_whose_flag_was_cleared_is_not_lost():
    sample = case(POOL, ["[0]", "[1].clone()" + LEAF], "x0.requires_grad_(False)", "x0.sub_(x1)")
    assert run(sample, "strideless") == Verdict("declined", "with requires_grad=False")


def test_a_write_to_a_piece_fails_in_a_call_with_more_gradients_than_the_example():
    program = torchpure.capture(lambda x: (x * 2).unbind()[0].add_(1), (torch.ones(2, 2),))
    with pytest.raises(RuntimeError, match="modified inplace"):
        program(torch.ones(2, 2, requires_grad=True))


@pytest.mark.parametrize("subject", ["capture", "functionalize"])
def test_a_piece_of_a_subclass_is_declined_after_a_write_through_another_argument(subject):
    pool, lines = (
        f"TwoTensor({POOL}, {POOL}).requires_grad_()",
        ("t = x0.chunk(2)[0]", NO_GRAD + "x1.neg_()", "return t"),
    )
    sample = replace(case(pool, ["", ".t()"], *lines), features=Features(True, subclasses=True))
    assert run(sample, subject) == Verdict("declined", "after a write through another input")


@pytest.mark.parametrize("subject", ["strideless", "functionalize"])
@pytest.mark.parametrize(
    "sample",
    [
        case(f"{COMPLEX}.requires_grad_() * 1", [".real"], "t = x0[0].as_strided([5], [2])", "x0.neg_()", "return t"),
        case(f"{COMPLEX}.requires_grad_() * 1", [".real"], "t = x0.as_strided([3], [3])", "hook(x0)", "t.copy_(2)"),
        case(POOL, [".view(-1).unfold(0, 3, 2)" + LEAF, ""], "t = torch._neg_view(x0)", "x1.add_(1)", "return t * 2"),
    ],
)
def test_a_stale_view_that_autograd_takes_again_by_its_calls_gets_no_wrong_gradient(sample, subject):
    assert run(sample, subject) == Verdict("declined", "A write meets a conjugate")


@pytest.mark.parametrize("subject", ["capture", "strideless", "functionalize"])
def test_an_inference_tensor_gets_no_history_that_eager_lacks(subject):
    lines = "with torch.inference_mode(): y = x0 * 2", "return y.data.add_(x0)[0] * 1"
    assert run(case(HISTORY, [""], *lines), subject) in (SAME, Verdict("declined", "it writes an inference tensor"))


@pytest.mark.parametrize("subject", ["second derivative of functionalize", "second derivative of a program"])
@pytest.mark.parametrize(
    ("write", "verdict"), [("t.mul_(t + 1)", Verdict("declined", "second derivative")), ("t.add_(t + 1)", SAME)]
)
def test_a_second_derivative_through_a_written_view_with_a_hook_is_right_or_raises(write, verdict, subject):
    assert run(case(HISTORY, [""], "t = (x0 * 1)[1:]", "hook(t)", f"return {write}"), subject) == verdict


def test_a_write_through_data_is_guarded_in_a_call_with_more_gradients_than_the_example():
    def function(written, read):
        result = read * read
        written.data.add_(1)
        return result

    program, x = torchpure.capture(function, (torch.ones(1), torch.ones(1))), torch.ones(1, requires_grad=True)
    with pytest.raises(torchpure.GuardError, match=r"through `\.data`"):
        program(x, x)
    assert x.item() == 1


def test_export_rejects_a_piece_of_a_subclass_that_a_write_without_gradients_has_spoilt():
    lines = "t = x0.unbind()[0][-1]", "with torch.inference_mode(): x0.zero_()", "return t * 1"
    sample = replace(case(f"TwoTensor({POOL}, {POOL}).requires_grad_()", [""], *lines), features=Features(True, True))
    assert run(sample, "export") == SAME


def test_a_window_sees_a_write_through_another_argument_under_vmap():
    sample = case(POOL, ["[:, 1]", "[:, ::2]"], "x1.zero_()", "return x0.as_strided([2, 2], [1, 4], 2) * 1")
    assert run(sample, "vmap of functionalize") == SAME


def test_a_hook_on_a_view_is_declined_when_that_is_reshaped_after_a_branch():
    sample = case(HISTORY, ["[0]"], "hook(x0)", "if x0.sum() > -99: pass", "x0.squeeze_()")
    assert run(sample, "functionalize") == Verdict("declined", "is a view with a hook")


def test_an_argument_that_is_reshaped_to_its_own_layout_does_not_lose_a_new_flag():
    verdict = run(case(POOL, ["[:, 1]"], "x0.transpose_(0, -1)", "x0.requires_grad_()"), "capture")
    assert verdict == Verdict("declined", "makes an input require a gradient, which")


def test_a_refusal_at_a_branch_reaches_the_caller():
    sample = case(HISTORY, [""], "x0.data = x0.data * 2", "hook(x0)", "if x0.sum() > -99: pass")
    assert run(sample, "functionalize") == Verdict("declined", "after assigning that tensor's `.data`")
