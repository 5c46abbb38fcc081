"""A program beside the objects and settings that its function can reach."""

import copy
import itertools
import pickle
from contextvars import ContextVar
from functools import cached_property

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import torchpure


class Trainer:
    scale = 2

    def __init__(self):
        self.model, self.prepared = nn.Linear(2, 2), None

    def loss(self, x):
        return self.model(x).sum() * self.scale

    @cached_property
    def summary(self):
        return str(self.model)


@pytest.mark.parametrize("attribute", ["program", "prepared", "loss"])
def test_a_program_is_kept_on_its_function_s_owner(attribute):
    trainer, x = Trainer(), torch.ones(2)
    expected = trainer.loss(x)
    setattr(trainer, attribute, torchpure.capture(trainer.loss, (x,)))
    trainer.report, _ = print, trainer.summary
    assert_close(getattr(trainer, attribute)(x), expected)


def test_a_program_takes_the_place_of_forward():
    model, x = nn.Linear(2, 2), torch.ones(2)
    expected = model(x)
    model.forward = torchpure.capture(model.forward, (x,))
    assert_close(model(x), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: setattr(trainer, "scale", 3),
        lambda trainer: setattr(trainer.model, "forward", torch.sin),
        lambda trainer: setattr(trainer.model, "__class__", nn.Tanh),
    ],
)
def test_what_hides_or_replaces_a_class_is_guarded(change):
    trainer, x = Trainer(), torch.ones(2)
    program = torchpure.capture(trainer.loss, (x,))
    change(trainer)
    with pytest.raises(torchpure.GuardError, match=r"scale|forward|__class__"):
        program(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_deep_copy_of_a_program_is_refused(duplicate):
    with pytest.raises(TypeError, match="Copy the model and capture that"):
        duplicate(torchpure.capture(nn.Linear(1, 1), (torch.ones(1),)))


@pytest.mark.parametrize("wrap", [torchpure.capture, lambda *given: torchpure.export(*given).module()])
@pytest.mark.parametrize(
    "reparametrize", [parametrizations.weight_norm, lambda *given: prune.l1_unstructured(*given, amount=0.5)]
)
def test_a_recurrent_layer_with_a_computed_weight(reparametrize, wrap):
    model, x = reparametrize(nn.GRU(2, 2), "weight_hh_l0"), torch.ones(3, 2)
    program = wrap(model, (x,))
    for _ in range(2):
        assert_close(program(x), model(x))


def test_a_program_follows_a_recurrent_layer_s_new_weight():
    model, x = nn.LSTM(2, 2), torch.ones(3, 2)
    program = torchpure.capture(model, (x,))
    model.weight_hh_l0 = nn.Parameter(torch.ones(8, 2))
    assert_close(program(x), model(x))


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (lambda: torch.use_deterministic_algorithms(True), torch.are_deterministic_algorithms_enabled),
        (lambda: torch.set_float32_matmul_precision("medium"), torch.get_float32_matmul_precision),
        (lambda: setattr(torch.backends.cudnn, "benchmark", True), lambda: torch.backends.cudnn.benchmark),
    ],
)
def test_a_lasting_change_of_a_setting_is_declined_and_undone(change, read):
    before = read()
    with pytest.raises(torchpure.CaptureError, match=r"leaves .* changed"):
        torchpure.capture(lambda x: change() or x * 2, (torch.ones(1),))
    assert read() == before


def test_hidden_counters_are_declined():
    following, variable = itertools.count().__next__, ContextVar("calls", default=0)
    with pytest.raises(torchpure.CaptureError, match="following"):
        torchpure.capture(lambda x: x * following(), (torch.ones(1),))
    with pytest.raises(torchpure.CaptureError, match="variable"):
        torchpure.capture(lambda x: variable.set(variable.get() + 1) and x, (torch.ones(1),))
