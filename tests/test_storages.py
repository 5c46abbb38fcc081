"""Programs that reach below a tensor: its storage, deep copies, and memory from other libraries."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torchpure


def pool():
    return torch.arange(12.0).view(3, 4)


def copies_that_share(x):
    first, second = copy.deepcopy([x, x[1:, ::2]])
    second.add_(1)
    return first, second


@pytest.mark.parametrize("function", [copies_that_share, lambda x: copy.deepcopy(x.t()[1:])])
def test_deep_copies_keep_their_strides_and_sharing(function):
    for candidate in (None, torchpure.functionalize(function)):
        report = torchpure.check(function, (pool(),), candidate=candidate)
        assert report.ok, report


def test_a_deep_copy_of_a_tensor_with_a_history_fails_as_in_eager():
    with pytest.raises(RuntimeError, match="graph leaves"):
        torchpure.capture(lambda x: copy.deepcopy(x * 2), (pool().requires_grad_(),))


def filled_storage(x):
    y = x * 2
    y.untyped_storage().fill_(0)
    return y + x


def mapped(x):
    return (x * 2).map_(x, lambda first, second: first + second)


@pytest.mark.parametrize("function", [filled_storage, mapped])
def test_methods_that_need_data_work_under_functionalize_alone(function):
    torch.testing.assert_close(torchpure.functionalize(function)(pool()), function(pool()))
    with pytest.raises(torchpure.CaptureError, match=r"torchpure\.functionalize"):
        torchpure.capture(function, (pool(),))


BUFFER = bytearray(8)
DECLINED = {
    "resizes a storage": lambda x: (x * 2).untyped_storage().resize_(0),
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, torch.zeros(3, 4)),
    "a NumPy array or a buffer": lambda x: torch.frombuffer(BUFFER, dtype=torch.uint8).add_(1),
    "reads its seed": lambda x: x + torch.initial_seed() % 2,
}


@pytest.mark.parametrize("words", DECLINED)
def test_what_a_graph_cannot_hold_is_declined(words):
    with pytest.raises(torchpure.CaptureError, match=words):
        torchpure.capture(DECLINED[words], (x := pool(),))
    assert torch.equal(x, pool()) and not any(BUFFER)


def test_the_order_of_an_argument_changes_as_in_eager():
    def function(cache):
        cache.move_to_end("first")

    cache = OrderedDict(first=pool(), second=pool())
    torchpure.capture(function, (cache.copy(),))(cache)
    assert list(cache) == ["second", "first"]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_a_tracer_with_fake_tensors_takes_constants(mode):
    def function(x):
        return (x * 2).add_(torch.tensor([1.0, 2.0, 3.0, 4.0]))

    module = make_fx(torchpure.functionalize(function), tracing_mode=mode)(pool())
    torch.testing.assert_close(module(pool()), function(pool()))


def test_a_saved_sampler_with_default_bounds_loads():
    def function(x):
        return (x * 2).uniform_()

    file = io.BytesIO()
    torch.export.save(torchpure.export(function, (pool(),)), file)
    file.seek(0)
    assert torchpure.check(function, (pool(),), candidate=torch.export.load(file).module()).ok


def test_a_window_outside_its_storage_can_be_caught():
    def function(x):
        try:
            return x.as_strided([20], [1])
        except RuntimeError:
            return x.add_(1)

    for candidate in (None, torchpure.functionalize(function)):
        assert torchpure.check(function, (pool(),), candidate=candidate).ok


def test_a_symbolic_tracer_sees_how_sizes_are_worked_out():
    def function(x):
        y = x * 1
        y[:, 1:] *= 2
        y.as_strided([2], [4], 0).zero_()
        return y

    module = make_fx(torchpure.functionalize(function), tracing_mode="symbolic")(torch.ones(4, 2))
    torch.testing.assert_close(module(torch.ones(5, 2)), function(torch.ones(5, 2)))
