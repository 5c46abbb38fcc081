"""Functions that run a backward pass of their own, and the state that backward code reads."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchpure

SUBJECTS = {
    "capture": torchpure.capture,
    "compile": lambda function, args: torchpure.capture(function, args).compile(lambda module, _: module),
    "functionalize": lambda function, args: torchpure.functionalize(function),
}
pytestmark = pytest.mark.filterwarnings("ignore:torchpure trains this program without its compiler")


def weight():
    return nn.Parameter(torch.tensor([1.0, 2.0]))


def a_new_loss_after_a_backward_pass(wrap):
    first, x = weight(), torch.ones(2)

    def loss(x):
        hidden, noise = first.exp(), torch.zeros(2, requires_grad=True)
        (hidden + noise).square().sum().backward(inputs=[noise])
        return (hidden * (x + noise.grad)).sum()

    (wrap(loss, (x,))(x) + first.sum()).backward()
    return first.grad


def a_probe_on_detached_features(wrap):
    first, probe = weight(), weight()

    def features(x):
        hidden = first * x
        probe.grad = None
        (probe * hidden.detach()).sum().backward()
        return hidden

    wrap(features, (torch.ones(2),))(torch.ones(2)).sum().backward()
    return first.grad, probe.grad


def a_backward_that_accumulates(wrap):
    factor, x = weight(), weight()

    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * factor

        @staticmethod
        def backward(context, given):
            x = context.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                (x * factor).backward(given)
            return x.grad

    wrap(lambda x: Recomputed.apply(x), (x,))(x).sum().backward()
    return x.grad, factor.grad


def hooked(x, hook):
    y = x * 2
    y.register_hook(hook)
    return y * 3


def a_hook_that_assigns_data(wrap):
    kept, x = torch.zeros(2), weight()
    wrap(lambda x: hooked(x, lambda given: setattr(kept, "data", given * 2)), (x,))(x).sum().backward()
    return kept


def a_hook_on_rebound_state(wrap):
    state, x = types.SimpleNamespace(scale=torch.ones(2)), weight()
    program = wrap(lambda x: hooked(x, lambda given: given * state.scale), (x,))
    for scale in (torch.ones(2), torch.full((2,), 5.0), torch.tensor([3.0]).expand(2)):
        state.scale = scale
        program(x).sum().backward()
    return x.grad


SETTINGS = types.SimpleNamespace(factor=1)


@torch.library.custom_op("own_backward::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda context, given: given * SETTINGS.factor)


def a_derivative_that_reads_a_setting(wrap):
    program = wrap(lambda x: twice(x), (x := weight(),))
    for SETTINGS.factor in (1, 10):
        program(x).sum().backward()
    return x.grad


def a_detached_input_with_a_history(wrap):
    critic, generator = weight(), weight()
    fake = generator.exp()
    wrap(lambda fake: (critic * fake.detach()).sum(), (fake,))(fake).backward()
    fake.sum().backward()
    return critic.grad, generator.grad


def an_optimizer_in_the_backward_pass(wrap):
    first, x = weight(), torch.ones(2)
    optimizers = {first: torch.optim.SGD([first], lr=0.5)}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    first.register_post_accumulate_grad_hook(step)
    wrap(lambda x: (first * x).sum().backward(), (x,))(x)
    return first.detach()


def a_weights_hook_on_rebound_state(wrap):
    first, state = weight(), types.SimpleNamespace(mask=torch.ones(2))
    first.register_hook(lambda given: given * state.mask)
    program = wrap(lambda x: (first * x).sum().backward(), (torch.ones(2),))
    state.mask = torch.tensor([0.0, 1.0])
    program(torch.ones(2))
    return first.grad


def an_attribute_of_a_saved_weight(wrap):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(context, given):
            return given * getattr(context.saved_tensors[0], "scale", 1)

    first = weight()
    first.scale = 3
    wrap(lambda x: Scaled.apply(first) * x, (torch.ones(2),))(torch.ones(2)).sum().backward()
    return first.grad


def anomaly_detection(wrap):
    program = wrap(lambda x: x.sin(), (x := weight(),))
    with torch.autograd.set_detect_anomaly(True):
        program(x).sum().backward()
    return x.grad


def a_sparse_gradient(wrap):
    table, index = nn.Embedding(3, 2, sparse=True), torch.tensor([1])
    wrap(table, (index,))(index).sum().backward()
    return table.weight.grad


def a_gradient_scaler(wrap):
    first, scaler = weight(), torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer = torch.optim.AdamW([first], fused=True)

    def step(x):
        optimizer.zero_grad()
        scaler.scale((first * x).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    step(torch.ones(2))
    program = wrap(step, (torch.ones(2),))
    for value in (1.0, 2.0, torch.inf, 3.0):
        program(torch.full((2,), value))
    return first.detach(), scaler.get_scale()


def a_method_of_an_argument_as_a_hook(wrap):
    program = wrap(lambda x, mask: hooked(x, mask.mul), (x := weight(), torch.ones(2)))
    program(x, torch.tensor([5.0, 7.0])).sum().backward()
    return x.grad


def a_state_that_is_detached_between_steps(wrap):
    first, state = weight(), types.SimpleNamespace(hidden=torch.zeros(2))

    def step(x):
        state.hidden = (first * x + state.hidden).tanh()
        return state.hidden * 2

    program = wrap(step, (torch.ones(2),))
    for _ in range(2):
        program(torch.ones(2)).sum().backward()
        state.hidden.detach_()
    return first.grad


STORIES = [item for name, item in list(globals().items()) if name.startswith(("a_", "an_", "anomaly"))]


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("story", STORIES)
def test_gradients_and_state_are_eagers(story, subject):
    torch.testing.assert_close(story(SUBJECTS[subject]), story(lambda function, _: function))


def test_the_hooks_that_a_step_runs_are_guarded():
    first = weight()
    step = torchpure.capture(lambda x: (first * x).sum().backward(), (torch.ones(2),))
    first.register_hook(lambda given: given * 3)
    with pytest.raises(torchpure.GuardError, match=r"first\.hooks"):
        step(torch.ones(2))


def test_a_side_effect_of_a_weights_hook_is_declined():
    first, log = weight(), []
    first.register_hook(lambda _: log.append(1))
    with pytest.raises(torchpure.CaptureError, match="changes `log"):
        torchpure.capture(lambda x: (first * x).sum().backward(), (torch.ones(2),))
    assert not log


def test_state_that_a_hook_keeps_must_stay_the_same_tensor():
    state = types.SimpleNamespace(scale=torch.ones(2))

    def function(x):
        scale = state.scale
        return hooked(x, lambda given: given * scale)

    program = torchpure.capture(function, (x := weight(),))
    state.scale.fill_(2)
    assert torch.autograd.grad(program(x).sum(), x)[0].tolist() == [12, 12]
    state.scale = torch.ones(2)
    with pytest.raises(torchpure.GuardError, match="a hook or a context keeps it"):
        program(x)


def test_a_returned_handle_of_a_hook_is_declined():
    with pytest.raises(torchpure.CaptureError, match="a hook's handle"):
        torchpure.capture(lambda x: (x * 2).register_hook(torch.neg), (weight(),))


def test_functionalize_returns_the_dictionary_that_a_hook_fills():
    def function(x):
        seen = {}
        return hooked(x, lambda given: seen.update(given=given)), seen

    result, seen = torchpure.functionalize(function)(weight())
    result.sum().backward()
    assert seen["given"].tolist() == [3, 3]


def test_threads_share_the_first_backward_passes_of_a_compiled_program():
    x = weight()
    for _ in range(5):
        program = SUBJECTS["compile"](lambda x: (x.sin(), x * 2), (x,))

        def gradient(index, program=program):
            return torch.autograd.grad(program(x)[index].sum(), x)[0]

        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(gradient, [0, 1] * 2))
        torch.testing.assert_close(found, [x.cos(), torch.full((2,), 2.0)] * 2)
