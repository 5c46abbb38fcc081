"""What custom Functions and hooks keep for later, under second derivatives, forward mode and several calls."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchpure
from tests.test_backward_code import WithInnerGraph

WAYS = {
    "capture": torchpure.capture,
    "compile": lambda function, args: torchpure.capture(function, args).compile(lambda module, _: module),
    "functionalize": lambda function, args: torchpure.functionalize(function),
}


def leaf():
    return torch.tensor([0.5, 1.0], requires_grad=True)


class Exponential(Function):
    @staticmethod
    def forward(context, x):
        context.result = x.exp()
        return context.result

    @staticmethod
    def backward(context, gradient):
        return gradient * context.result


def with_a_hook_on_a_saved_result(x):
    y = x.exp()
    y.register_hook(lambda gradient: gradient * 2)
    z = (x * 1).tanh_()
    z.register_hook(lambda gradient: gradient * 3)
    return y * y * z


def with_a_hook_that_keeps_a_history(x):
    y, factor = x * 2, x.sin()
    y.register_hook(lambda gradient: gradient * factor)
    return y * y


@pytest.mark.parametrize("way", ["capture", "functionalize"])
@pytest.mark.parametrize(
    "function", [lambda x: Exponential.apply(x), with_a_hook_that_keeps_a_history, with_a_hook_on_a_saved_result]
)
def test_a_second_derivative_follows_what_backward_code_has_kept(function, way):
    def second_derivative(run):
        (first,) = torch.autograd.grad(run(x := leaf()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    assert_close(second_derivative(WAYS[way](function, (leaf(),))), second_derivative(function))


class DoubleInPlace(Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(context, inputs, output):
        context.mark_dirty(inputs[0])

    @staticmethod
    def jvp(context, tangent):
        return tangent.mul_(3)


@pytest.mark.parametrize("way", ["capture", "functionalize"])
def test_only_its_own_rule_gives_a_dirty_tensor_its_tangent(way):
    program = WAYS[way](lambda x: DoubleInPlace.apply(x.clone()), (torch.ones(1),))
    assert [item.item() for item in torch.func.jvp(program, (torch.ones(1),), (torch.ones(1),))] == [2, 3]


class Tap(Function):
    @staticmethod
    def forward(context, x, total):
        context.total = total
        return x * 2

    @staticmethod
    def backward(context, gradient):
        context.total.add_(gradient)
        return gradient * 2, None


@pytest.mark.parametrize("way", WAYS)
def test_two_backwards_write_one_attribute(way):
    x, total = leaf(), torch.zeros(2)
    WAYS[way](lambda x, total: Tap.apply(Tap.apply(x, total), total), (x, total))(x, total).sum().backward()
    assert (x.grad.tolist(), total.tolist()) == ([4, 4], [3, 3])


@pytest.mark.parametrize("way", WAYS)
def test_a_function_with_a_history_of_its_own_runs_where_no_gradient_is_needed(way):
    x = torch.ones(2)
    result = WAYS[way](lambda x: WithInnerGraph.apply(x), (x,))(x)
    assert result.equal(x.sin()) and not result.requires_grad


def test_such_a_program_is_guarded_against_a_call_that_needs_one():
    with pytest.raises(torchpure.GuardError, match="requires_grad"):
        torchpure.capture(lambda x: WithInnerGraph.apply(x), (torch.ones(2),))(leaf())


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_with_statistics_is_called_twice_before_its_backward_pass(way):
    def outcome(wrap):
        torch.manual_seed(0)
        block, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()), torch.randn(4, 3)
        run = wrap(lambda x: checkpoint(block, x, use_reentrant=False), (x,))
        (run(x) * run(x + 1)).sum().backward()
        return block[0].weight.grad, block.state_dict()

    assert_close(outcome(WAYS[way]), outcome(lambda function, _: function))


def test_a_later_call_reaches_the_state_that_an_earlier_one_has_saved():
    weight, noise = leaf(), torch.zeros(2)
    through_data = torchpure.capture(lambda: (noise.data.add_(1), weight * noise)[1], ())
    (through_data() + through_data()).sum().backward()
    assert weight.grad.tolist() == [4, 4]
    seen = torchpure.capture(lambda: weight * noise.add_(1), ())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (seen() + seen()).sum().backward()


@pytest.mark.parametrize("fill", [nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_, nn.init.constant_])
def test_an_initialiser_keeps_its_no_grad_block_in_a_capture_under_no_grad(fill):
    def function(x):
        y = (x * 2)[None]
        fill(y, 0.5)
        return y * x

    def gradient(run):
        torch.manual_seed(0)
        return torch.autograd.grad(run(x := leaf()).sum(), x)

    with torch.no_grad():
        program = torchpure.capture(function, (leaf(),))
    assert_close(gradient(program), gradient(function))


def test_a_sparse_embedding_bag_trains_without_its_compiler():
    bag, indices = nn.EmbeddingBag(3, 2, sparse=True, mode="sum"), torch.tensor([[0, 1]])
    with pytest.warns(UserWarning, match="sparse"):
        WAYS["compile"](bag, (indices,))(indices).sum().backward()
    assert bag.weight.grad.is_sparse and bag.weight.grad.to_dense().tolist() == [[1, 1], [1, 1], [0, 0]]


def test_a_loss_in_chunks_is_guarded_against_gradients_that_the_example_lacked():
    def loss(x, weight, target):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        return nn.functional.linear_cross_entropy(x, weight, target, options=options)

    args = torch.randn(4, 3, requires_grad=True), torch.randn(5, 3), torch.arange(4)
    with torch.no_grad():
        program, exported = torchpure.capture(loss, args), torchpure.export(loss, args)
    with pytest.raises(torchpure.GuardError, match="is_grad_enabled"):
        program(*args)
    with pytest.raises(RuntimeError, match="not implemented"):
        exported.module()(*args).backward()


class Reverse(Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize("way", ["capture", "functionalize"])
def test_a_capture_around_another_keeps_the_gradients_that_its_example_did_not_need(way):
    example = (torch.ones(2),)
    program = torchpure.capture(WAYS[way](lambda x: Reverse.apply(x) * x.detach(), example), example)
    assert torch.autograd.grad(program(x := leaf()).sum(), x)[0].tolist() == [-0.5, -1]


def test_a_capture_in_inference_mode_keeps_a_custom_backward_and_guards_its_own():
    with torch.inference_mode():
        custom = torchpure.capture(lambda x: Reverse.apply(x) + x * 3, (torch.ones(2),))
        own = torchpure.capture(torch.func.grad(lambda x: x.sin().sum()), (torch.ones(2),))
    assert torch.autograd.grad(custom(x := leaf()).sum(), x)[0].tolist() == [2, 2]
    with pytest.raises(torchpure.GuardError, match="inference"):
        own(leaf())


@pytest.mark.parametrize("differentiate", [lambda y, _: y.backward(), torch.autograd.grad])
def test_a_function_that_differentiates_is_guarded_against_one_leaf_for_two(differentiate):
    program = torchpure.capture(lambda a, b: differentiate((a * b * b).sum(), a), (leaf(), leaf()))
    with pytest.raises(torchpure.GuardError, match="since the function differentiates"):
        program(x := leaf(), x)


def test_a_backward_pass_is_guarded_against_an_argument_with_a_history():
    with pytest.raises(torchpure.GuardError, match="is_leaf"):
        torchpure.capture(lambda x: x.sum().backward(), (leaf(),))(leaf() * 2)
