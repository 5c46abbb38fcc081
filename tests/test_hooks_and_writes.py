import pytest
import torch

import torchpure


def doubled(gradient):
    return gradient * 2


def gradient_of(function):
    x = torch.linspace(-2, 2, 6).reshape(2, 3).requires_grad_()
    function(x).square().sum().backward()
    return x.grad


@pytest.mark.parametrize("view", [lambda t: t.view(-1), lambda t: t[1], lambda t: t.t()])
def test_a_write_through_a_hooked_view_goes_past_the_hook(view):
    def function(x):
        base = x * 3
        part = view(base)
        part.register_hook(doubled)
        earlier = part.sum()
        part.masked_fill_(part.abs() > 5, -2)
        return base + earlier

    program = torchpure.capture(function, (torch.ones(2, 3, requires_grad=True),))
    torch.testing.assert_close(gradient_of(program), gradient_of(function))


def test_a_hook_after_a_write_without_gradients_is_declined():
    def function(x):
        y = x * 3
        earlier = y.sum()
        with torch.no_grad():
            y.clamp_(-1, 1)
        y.register_hook(doubled)
        return y + earlier

    with pytest.raises(torchpure.CaptureError, match="before the write"):
        gradient_of(torchpure.capture(function, (torch.ones(2, 3, requires_grad=True),)))


def test_a_hooked_view_that_is_written_from_itself_is_declined():
    def function(x):
        part = (x * 3)[1]
        part.register_hook(doubled)
        return part.add_(part)

    with pytest.raises(torchpure.CaptureError, match="Clone the operand"):
        gradient_of(torchpure.capture(function, (torch.ones(2, 3, requires_grad=True),)))


def test_a_window_outside_its_operand_that_is_added_to_itself_is_declined():
    def function(x):
        base = x * 3
        window = base[:, 1:].as_strided([3], [1])
        window.add_(window)
        return base

    with pytest.raises(torchpure.CaptureError, match="outside its operand"):
        gradient_of(torchpure.capture(function, (torch.ones(2, 3, requires_grad=True),)))
