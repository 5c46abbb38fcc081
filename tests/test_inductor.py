"""The built-in compiler. Most checks replace Inductor's code generator, which is slow, by the graph it is given."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._inductor import config, exc
from torch.testing import assert_close

import torchpure
from benchmarks.workloads import WORKLOADS
from tests import test_training
from tests.conformance import judge
from tests.test_backends import DYNAMOS_MISSES
from tests.test_conformance import CASES
from tests.test_gradients import PROGRAMS, agree, leaves, outcome
from torchpure.emit import inductor

pytestmark = pytest.mark.filterwarnings("error:torchpure")
slow = pytest.mark.slow


def compiled(fn, args, **options):
    return torchpure.capture(fn, args, **options).compile("inductor")


def recompiled(fn):
    return lambda *args: compiled(fn, args)(*args)


@pytest.fixture
def graphs(monkeypatch):
    """What Inductor would be given."""
    seen = []
    monkeypatch.setattr("torchpure._torch.inductor.compile_module", lambda module, *_: seen.append(module) or module)
    return seen


@pytest.mark.parametrize("large", [0, inductor.LARGE], ids=["stretches", "whole"])
@pytest.mark.parametrize("name", CASES)
def test_graphs_for_inductor(name, large, graphs, monkeypatch):
    monkeypatch.setattr(inductor, "LARGE", large)
    monkeypatch.setitem(judge.SUBJECTS, "built-in", (recompiled, True, True))
    verdict, why = judge.judge(CASES[name], "built-in", may_raise=name.endswith("_raises"))
    assert verdict == "ok", why


def test_equal_layers_on_a_packed_cache_are_compiled_once(graphs):
    (fn, args), (_, others) = (WORKLOADS["packed cache"](64) for _ in range(2))
    for mine, theirs in zip(judge.tensors(args), judge.tensors(others)):
        theirs.copy_(mine)
    assert_close((compiled(fn, args)(*args), args), (fn(*others), others))
    assert len(graphs) == 2  # Attention with the next layer's projection, and the last attention alone.


def test_steps_of_a_recurrence_into_an_input_are_compiled_once(graphs):
    def fn(states, inputs):
        for step in range(1, len(inputs)):
            states[step] = states[step - 1] * 0.5 + inputs[step]

    states, inputs = torch.randn(64, 512), torch.randn(64, 512)
    report = torchpure.check(fn, (states, inputs), candidate=compiled(fn, (states, inputs)))
    assert report.ok and len(graphs) == 1, report


@config.patch({"cpp.cxx": ("no-such-compiler",)})
def test_missing_compiler_is_named():
    with pytest.raises(RuntimeError, match=r"no-such-compiler.*Install g\+\+"):
        compiled(torch.sin, (torch.ones(2),))(torch.ones(2))


def test_a_graph_that_inductor_fails_on_runs_uncompiled_with_a_warning(monkeypatch):
    def failing(*args):
        raise exc.InductorError(KeyError("op7"), None)

    monkeypatch.setattr("torchpure._torch.inductor.compile_module", failing)
    with pytest.warns(UserWarning, match="uncompiled.*op7"):
        assert_close(compiled(torch.sin, (torch.ones(2),))(torch.ones(2)), torch.ones(2).sin())


def test_writes_and_draws_are_eagers_without_dynamo_or_aot_autograd(monkeypatch):
    def forbidden(*args, **kwargs):
        raise AssertionError("A stage that we replace has run")

    def fn(first, second):
        torch.rand(5)
        late, early = torch.randn(3, 4), torch.rand_like(first.T)
        kept = first.clone()
        first.copy_(second)
        second.copy_(kept)
        return (early.T * first).T, nn.functional.dropout(second) + late

    monkeypatch.setattr("torch._functorch.aot_autograd.create_aot_state", forbidden)
    monkeypatch.setattr("torch._dynamo.convert_frame.compile_frame", forbidden)
    report = torchpure.check(fn, (torch.randn(3, 4), torch.randn(3, 4)), candidate=recompiled(fn))
    assert report.ok and report.eager_error is None, report


@slow
@pytest.mark.parametrize("name", sorted(CASES.keys() - DYNAMOS_MISSES))
def test_case(name):
    verdict, why = judge.judge(CASES[name], "inductor", may_raise=name.endswith("_raises"))
    assert verdict == "ok", why


@slow
@pytest.mark.parametrize("name", ["custom function", "nested checkpoints", "forked_stream"])
def test_gradients(name):
    agree(compiled, PROGRAMS[name])


@slow
def test_dynamic_sizes_in_training():
    def fn(x, y):
        y[1:] *= 2
        return nn.functional.dropout(x.reshape(-1)).view(x.shape).softmax(0) * y.mean(0)

    torch.compiler.reset()
    program = torch.compile(fn, backend="torchpure_inductor", dynamic=True)
    for rows in (3, 40):
        assert_close(outcome(program, leaves(1, shape=(rows, 5))), outcome(fn, leaves(1, shape=(rows, 5))))


@slow
def test_cache_written_at_a_dynamic_position():
    def fn(cache, new, position):
        cache[1, position] = (new * 2).sin()
        return cache[1, : position + 1].exp().sum(0)

    cache, new = torch.zeros(2, 256, 64), torch.randn(64)
    program = compiled(fn, (cache, new, 3), dynamic_shapes=(None, None, torch.export.Dim.DYNAMIC))
    reference = cache.clone()
    for position in (3, 4, 90):
        assert_close((program(cache, new, position), cache), (fn(reference, new, position), reference))


@slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[mask := x > 0] * x.sin()[mask],
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))[x > 0] * 2,
        lambda x: torch.cond(x.sum() > 0, lambda x: x + torch.rand(6), torch.cos, (x,)) * torch.rand(6),
    ],
    ids=["mask", "branch", "draw in a branch"],
)
def test_sizes_and_branches_that_depend_on_data(fn):
    program = compiled(fn, (torch.randn(6),))
    for x in (torch.arange(6.0) - 1, torch.arange(6.0) - 4):
        report = torchpure.check(fn, (x,), candidate=program)
        assert report.ok and report.eager_error is None, report


@slow
@pytest.mark.parametrize("kind", test_training.KINDS)
def test_whole_training_step(kind):
    optimizer_for = partial(test_training.OPTIMIZERS["AdamW"], **test_training.KINDS[kind])
    run = partial(test_training.train, test_training.network(), optimizer_for)
    ours = run(lambda step: test_training.captured(step).compile("inductor"))
    assert_close(ours, run(), rtol=1e-4, atol=1e-5)


@slow
def test_a_result_that_inductor_finds_equal_to_another_tensor_is_apart_from_it():
    def fn(x):
        y = x.sin()
        return x * 1, (x + 0).t(), y, y / 1, y.max(0).values - 0

    report = torchpure.check(fn, (torch.randn(3, 4),), candidate=recompiled(fn))
    assert report.ok and report.eager_error is None, report
