"""A program beside the objects and settings that its function can reach."""

import copy
import itertools
import pickle
import threading
import warnings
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


def tune_convolutions():
    torch.backends.cudnn.benchmark = True


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (lambda: torch.use_deterministic_algorithms(True), torch.are_deterministic_algorithms_enabled),
        (lambda: torch.set_float32_matmul_precision("medium"), torch.get_float32_matmul_precision),
        (tune_convolutions, lambda: torch.backends.cudnn.benchmark),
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


def test_a_context_variable_is_guarded():
    variable = ContextVar("scale")
    variable.set(2)
    program = torchpure.capture(lambda x: x * variable.get(), (torch.ones(1),))
    variable.set(3)
    with pytest.raises(torchpure.GuardError, match="variable"):
        program(torch.ones(1))


def test_a_capture_leaves_another_thread_s_setting_alone():
    asked, done = threading.Event(), threading.Event()

    def other():
        asked.wait()
        torch.set_anomaly_enabled(True)
        done.set()
        finished.wait()

    finished, thread = threading.Event(), threading.Thread(target=other)
    thread.start()
    try:
        torchpure.capture(lambda x: (asked.set(), done.wait(), x * 2)[-1], (torch.ones(1),))
        assert torch.is_anomaly_enabled()
    finally:
        finished.set()
        thread.join()
        torch.set_anomaly_enabled(False)


def test_a_first_call_leaves_the_warning_filters_alone(monkeypatch):
    program = torchpure.capture(lambda x: torch.ops.aten.sub.Scalar(x.erfinv(), 1, 2), (torch.zeros(1),))
    with warnings.catch_warnings(action="error"):
        monkeypatch.setattr(warnings, "simplefilter", None)
        assert program(torch.zeros(1)).item() == -2
        monkeypatch.undo()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_program_inside_a_capture_brings_its_state(compiled):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0)), torch.ones(2)
    inner = torchpure.capture(model, (x,))
    inner = inner.compile(lambda module, _: module) if compiled else inner
    outer = torchpure.capture(lambda x: inner(x) + 1, (x,))
    model[0].weight = nn.Parameter(torch.ones(2, 2))
    assert_close(outer(x), model(x) + 1)
    model.eval()
    with pytest.raises(torchpure.GuardError, match="training"):
        outer(x)


def test_weights_that_are_tied_later_are_guarded():
    model = nn.Sequential(nn.Linear(1, 1, False), nn.Linear(1, 1, False))
    program = torchpure.capture(lambda: sum(weight.sum() for weight in model.parameters()), ())
    model[1].weight = model[0].weight
    with pytest.raises(torchpure.GuardError, match="tied"):
        program()


def test_the_attributes_of_a_replaced_weight_are_guarded():
    model = nn.Linear(1, 1)
    model.weight.scale = 2
    program = torchpure.capture(lambda: model.weight * model.weight.scale, ())
    model.weight = nn.Parameter(torch.ones(1, 1))
    model.weight.scale = 2
    assert program().item() == 2
    model.weight = nn.Parameter(torch.ones(1, 1))
    model.weight.scale = 3
    with pytest.raises(torchpure.GuardError, match="scale"):
        program()


def test_containers_must_be_shared_as_in_the_example():
    own = [torch.ones(1)]

    def function(written, read):
        written[0] = written[0] + 1
        return read[0] * own[0]

    program, given = torchpure.capture(function, ([torch.ones(1)], [torch.ones(1)])), [torch.ones(1)]
    for args in ((given, given), (own, given)):
        with pytest.raises(torchpure.GuardError, match="share lists"):
            program(*args)
    assert (own[0].item(), given[0].item()) == (1, 1)


def test_an_assignment_finds_its_container_in_a_call_that_passes_a_tensor_twice():
    def function(first, second, results):
        results["sum"] = first + second

    program = torchpure.capture(function, (torch.ones(1), torch.ones(1), {"sum": torch.zeros(1)}))
    program(x := torch.ones(1), x, results := {"sum": torch.zeros(1)})
    assert results["sum"].item() == 2


def test_containers_that_are_only_read_may_be_shared():
    def function(mean, deviation, batch):
        batch["x"] = (batch["x"] - mean[0]) / deviation[0]
        return batch

    program = torchpure.capture(function, ([0.5], [0.5], {"x": torch.ones(1)}))
    assert program(half := [0.5], half, batch := {"x": torch.full((1,), 2.0)}) is batch
    assert batch["x"].item() == 3


def test_changes_that_a_forward_pass_cannot_notice_are_served():
    class Model(nn.Sequential):
        best_loss = None

    model, x = Model(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2)
    program = torchpure.capture(model, (x,))
    model.best_loss, model[1].weight = 0.3, model[0].weight
    assert_close(program(x), model(x))
