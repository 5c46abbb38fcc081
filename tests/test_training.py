"""A whole training step, with a stock optimizer, is one pure graph."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchpure
from tests.conformance.judge import StrictBackEnd, require_pure

OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "Adam": partial(torch.optim.Adam, lr=0.01, amsgrad=True),
    "AdamW": partial(torch.optim.AdamW, lr=0.01),
}
KINDS = {"for-loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def network():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(16, 4, generator=generator), torch.randint(3, (16,), generator=generator)


def step_of(model, optimizer, clear_first=False, set_to_none=True, autocast=False, forward=None):
    def step(x, target):
        if clear_first:
            optimizer.zero_grad(set_to_none)
        with torch.autocast("cpu", enabled=autocast):
            loss = functional.cross_entropy(forward(model, x) if forward else model(x), target)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if not clear_first:
            optimizer.zero_grad(set_to_none)
        return loss.detach()

    return step


def train(model, optimizer_for, wrap=None, steps=3, warm_up=1, batch=batch, **options):
    model = copy.deepcopy(model)
    optimizer = optimizer_for(model.parameters())
    step = step_of(model, optimizer, **options)
    torch.manual_seed(1)
    losses = [step(*batch(seed)) for seed in range(warm_up)]
    run = wrap(step) if wrap else step
    losses += [run(*batch(seed)) for seed in range(warm_up, warm_up + steps)]
    return losses, model.state_dict(), optimizer.state_dict()["state"], [p.grad for p in model.parameters()]


def captured(step, example=None):
    program = torchpure.capture(step, example or batch(0))
    require_pure(program.graph_module)
    return program


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers(name, kind):
    model, optimizer_for = network(), partial(OPTIMIZERS[name], **KINDS[kind])
    assert_close(train(model, optimizer_for, captured), train(model, optimizer_for), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"clear_first": True},
        {"clear_first": True, "set_to_none": False},
        {"set_to_none": False},
        {"autocast": True},
        {"forward": partial(checkpoint, use_reentrant=False)},
        {"forward": lambda model, x: checkpoint(model[2:], model[:2](x), use_reentrant=True)},
    ],
    ids=["clear first", "zero first", "zero last", "autocast", "checkpoint", "reentrant checkpoint"],
)
def test_variants_of_a_step(options):
    model, optimizer_for = network(), OPTIMIZERS["AdamW"]
    expected = train(model, optimizer_for, **options)
    assert_close(train(model, optimizer_for, captured, **options), expected)

    def compiled(step):
        return captured(step).compile(lambda module, _: StrictBackEnd(module, views=True).run)

    assert_close(train(model, optimizer_for, compiled, **options), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_that_does_not_exist_yet_says_to_run_one_step(name):
    with pytest.raises(torchpure.CaptureError, match="run one step first"):
        train(network(), OPTIMIZERS[name], captured, warm_up=0)


def test_gradients_cleared_first_may_be_missing_at_capture():
    model, optimizer_for, options = network(), partial(torch.optim.SGD, lr=0.1), {"warm_up": 0, "clear_first": True}
    assert_close(train(model, optimizer_for, captured, **options), train(model, optimizer_for, **options))


def test_gradients_that_accumulate_must_be_as_at_capture():
    model = nn.Linear(4, 3)
    program = captured(lambda x, target: functional.cross_entropy(model(x), target).backward())
    program(*batch(0))
    with pytest.raises(torchpure.GuardError, match="grad: expected None"):
        program(*batch(1))


def scheduled(model, rate, wrap):
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step = step_of(model, optimizer)
    torch.manual_seed(1)
    step(*batch(0))
    run = wrap(step)
    for seed in range(3):
        run(*batch(seed))
        scheduler.step()
    return model.state_dict()


def test_scheduler_takes_effect_through_a_tensor_rate():
    model = network()
    assert_close(scheduled(model, torch.tensor(0.01), captured), scheduled(model, torch.tensor(0.01), lambda f: f))


def test_scheduler_that_changes_a_float_fails_the_guard():
    with pytest.raises(torchpure.GuardError, match=r"lr.*0\.01.*0\.005"):
        scheduled(network(), 0.01, captured)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(16, 16), nn.Parameter(torch.zeros(8, 16))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2))

    def forward(self, tokens):
        hidden, mask = self.embed(tokens) + self.position, nn.Transformer.generate_square_subsequent_mask(8)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return functional.linear(hidden, self.embed.weight).transpose(1, 2)


def counting(seed):
    tokens = (torch.randint(16, (4, 1), generator=torch.Generator().manual_seed(seed)) + torch.arange(9)) % 16
    return tokens[:, :-1], tokens[:, 1:]


def test_hundred_steps_of_a_small_gpt_follow_eager():
    run = partial(train, Transformer(), OPTIMIZERS["AdamW"], steps=100, batch=counting)
    losses, expected = run(partial(captured, example=counting(0)))[0], run()[0]
    assert_close(losses, expected)
    assert losses[-1] < losses[0] / 10
