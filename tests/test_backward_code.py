"""Hooks and custom backwards that keep more than tensors: numbers that vary, and histories of their own."""

import pytest
import torch
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import torchpure

SUBJECTS = {
    "capture": lambda function, x, **options: torchpure.capture(function, (x,), **options),
    "compile": lambda function, x, **options: torchpure.capture(function, (x,), **options).compile(lambda g, _: g),
    "functionalize": lambda function, x, **options: torchpure.functionalize(function),
}


def leaf(count=3):
    return torch.linspace(0.5, count, count, requires_grad=True)


def gradient(function, x):
    torch.manual_seed(0)
    return torch.autograd.grad(function(x).sum(), x)[0]


class Mean(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.count, context.shape = x.shape[0], x.shape
        return x.sum() / context.count

    @staticmethod
    def backward(context, given):
        return (given / context.count).expand(context.shape)


class Normalized(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.largest = x.abs().max().item()
        return x / context.largest

    @staticmethod
    def backward(context, given):
        return given / context.largest


class WithInnerGraph(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        with torch.enable_grad():
            context.source = x.detach().requires_grad_()
            context.result = context.source.sin()
        return context.result.detach()

    @staticmethod
    def backward(context, given):
        return torch.autograd.grad(context.result, context.source, given)[0]


def hook_with_a_size(x):
    count, y = x.shape[0], x * 2
    y.register_hook(lambda given: given / count)
    return y * 1


def hook_with_a_value(x):
    largest, y = x.max().item(), x * 2
    y.register_hook(lambda given: given / largest)
    return y * 1


def equilibrium(x):
    state = x * 2
    source = state.detach().clone().requires_grad_()
    step = source.tanh()
    state.register_hook(lambda given: torch.autograd.grad(step, source, given, retain_graph=True)[0] + given)
    return state


FUNCTIONS = {
    "sizes on a context": lambda x: Mean.apply(x),
    "value on a context": lambda x: Normalized.apply(x),
    "history on a context": lambda x: WithInnerGraph.apply(x),
    "size in a hook": hook_with_a_size,
    "value in a hook": hook_with_a_value,
    "history in a hook": equilibrium,
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_call_has_its_own(name, subject):
    candidate = SUBJECTS[subject](FUNCTIONS[name], leaf(), dynamic_shapes=({0: Dim.AUTO},))
    for count in (3, 5):
        torch.testing.assert_close(gradient(candidate, leaf(count)), gradient(FUNCTIONS[name], leaf(count)))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_hook_on_several_gradients_is_declined(subject):
    total = torch.zeros(3)

    def function(x):
        first, second = x * 2, x.sin()
        torch.autograd.graph.register_multi_grad_hook((first, second), lambda given: total.add_(given[0]).sum().item())
        return first * second

    with pytest.raises(torchpure.CaptureError, match="A hook or a custom backward"):
        gradient(SUBJECTS[subject](function, leaf()), leaf())


def dropped(x):
    return torch.nn.functional.dropout(x * 2, 0.5, inplace=True) * x


def branching(x):
    y = x * 2
    if x.sum() > 0:
        y[0].mul_(3)
    return y.sin()


@pytest.mark.parametrize("block", [dropped, branching])
def test_functionalize_differentiates_a_checkpoint_that_needs_values(block):
    def function(x):
        return gradient(lambda x: checkpoint(block, x, use_reentrant=False), x)

    torch.testing.assert_close(torchpure.functionalize(function)(leaf()), function(leaf()))


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_a_transform_inside_the_function_uses_weights(transform, subject):
    module, x = torch.nn.Linear(3, 2), torch.randn(2, 3)
    candidate = SUBJECTS[subject](transform(module), x)
    found, expected = (
        torch.autograd.grad(run(x).square().sum(), module.weight) for run in (candidate, transform(module))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_batched_gradients_inside_the_function(subject):
    def function(x):
        return torch.autograd.functional.jacobian(torch.sin, x, vectorize=True)

    x = leaf().detach()
    torch.testing.assert_close(SUBJECTS[subject](function, x * 2)(x), x.cos().diag())


def test_backward_through_an_export_raises_where_hooks_change_what_is_saved():
    def function(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.sign, lambda saved: saved):
            return x * x

    with pytest.raises(RuntimeError, match="not implemented"):
        gradient(torchpure.export(function, (leaf(),)).module(), leaf())


def with_hooks(block, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        return block(x)


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("around", [with_hooks, lambda block, x: checkpoint(block, x, use_reentrant=False)])
def test_a_gradient_penalty_through_packed_tensors(around, subject):
    def function(x):
        y = around(lambda x: (x * x).sin(), x)
        return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    torch.testing.assert_close(gradient(SUBJECTS[subject](function, leaf()), leaf()), gradient(function, leaf()))


def nested_checkpoints(x):
    def outer(x):
        return checkpoint(torch.nn.functional.dropout, x * x, use_reentrant=False).sin()

    return checkpoint(outer, x, use_reentrant=False)


def hook_on_a_later_tensor(x):
    y = x * 2
    y.register_hook(lambda given: given * scale)
    scale = x.detach().cos()
    return y * 1


def checkpoint_with_a_rebound_closure(x):
    for scale in (x.detach() + 1, x.detach() + 2):
        x = checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=False)  # noqa: B023
    return x


class SavedInnerGraph(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        with torch.enable_grad():
            source = x.detach().requires_grad_()
            result = source.sin()
        context.save_for_backward(source, result)
        return result.detach()

    @staticmethod
    def backward(context, given):
        source, result = context.saved_tensors
        return torch.autograd.grad(result, source, given)[0]


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        y = x * 2
        return y, y

    @staticmethod
    def backward(context, first, second):
        return first * 3 + second * 5


def scripted_product(x):
    return (x * x).sin() * x


SCRIPTED = torch.jit.script(scripted_product) if hasattr(torch.jit, "script") else scripted_product

LATE_CASES = {
    "nested checkpoints that draw": nested_checkpoints,
    "hook on a later tensor": hook_on_a_later_tensor,
    "checkpoint with a rebound closure": checkpoint_with_a_rebound_closure,
    "saved inner graph": lambda x: SavedInnerGraph.apply(x),
    "one result twice": lambda x: torch.mul(*Twice.apply(x)),
    "optimised TorchScript": lambda x: SCRIPTED(SCRIPTED(SCRIPTED(x))),
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("name", LATE_CASES)
def test_code_that_runs_during_backward_gives_eagers_gradient(name, subject):
    expected = gradient(LATE_CASES[name], leaf())
    candidate = SUBJECTS[subject](LATE_CASES[name], leaf() * 2)
    for _ in range(2):
        torch.testing.assert_close(gradient(candidate, leaf()), expected)


@pytest.mark.parametrize("subject", ["capture", "functionalize"])
def test_a_hook_that_removes_itself_runs_once_in_each_call(subject):
    def function(x):
        def hook(given):
            handle.remove()
            return given * 3

        y = x * 2
        handle = y.register_hook(hook)
        return y * 1

    candidate = SUBJECTS[subject](function, leaf())
    for _ in range(2):
        loss = candidate(x := leaf()).sum()
        assert [torch.autograd.grad(loss, x, retain_graph=True)[0][0].item() for _ in range(2)] == [6, 2]


def test_a_hook_that_changes_an_object_of_its_call_is_declined():
    def function(x):
        seen, y = [], x * 2

        def hook(given):
            seen.append(1)
            return given * len(seen)

        y.register_hook(hook)
        return y * 1

    with pytest.raises(torchpure.CaptureError, match=r"changes `.*seen"):
        gradient(torchpure.capture(function, (leaf(),)), leaf())


def test_a_reentrant_checkpoint_that_asks_for_the_gradient_mode_is_declined():
    def function(x):
        return checkpoint(lambda x: x * (2 + torch.is_grad_enabled()), x, use_reentrant=True)

    with pytest.raises(torchpure.CaptureError, match="asks whether gradients are on"):
        torchpure.capture(function, (leaf(),))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_factor_that_its_product_overwrites_fails_as_in_eager(subject):
    def function(x):
        y = x * 2
        return y.mul_(y)

    for run in (function, SUBJECTS[subject](function, leaf())):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(run, leaf())


LIBRARY = torch.library.Library("backward_code", "DEF")
LIBRARY.define("scale_(Tensor(a!) target, Tensor factor) -> ()")
LIBRARY.impl("scale_", lambda target, factor: target.add_(factor * factor) is None or None, "CompositeExplicitAutograd")
LIBRARY.impl("scale_", lambda target, factor: None, "Meta")


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize("subject", SUBJECTS)
def test_autograd_sees_inside_an_operator_without_a_kernel_for_it(subject):
    def function(x):
        torch.ops.backward_code.scale_(y := x * 2, x)
        return y

    torch.testing.assert_close(gradient(SUBJECTS[subject](function, leaf()), leaf()), gradient(function, leaf()))


def test_batched_gradients_through_a_compiled_program_name_a_remedy():
    result = SUBJECTS["compile"](torch.sin, leaf())(x := leaf())
    with pytest.raises(RuntimeError, match="without `compile`"):
        torch.autograd.grad(result, x, torch.eye(3), is_grads_batched=True)


def test_a_compiled_program_can_be_captured_again():
    inner = SUBJECTS["compile"](torch.sin, leaf())
    torch.testing.assert_close(gradient(torchpure.capture(lambda x: inner(x), (leaf(),)), leaf()), leaf().cos())


def test_a_checkpoint_that_writes_state_is_not_trained_from_a_capture_without_gradients():
    norm, x = torch.nn.BatchNorm1d(2), torch.randn(3, 2)
    with torch.no_grad():
        program = torchpure.capture(lambda x: checkpoint(norm, x, use_reentrant=False), (x,))
        program(x)
    with pytest.raises((torchpure.CaptureError, torchpure.GuardError), match="grad"):
        program(x)
    assert norm.num_batches_tracked == 1
