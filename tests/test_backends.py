"""The back ends for torch.compile."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torchpure
from benchmarks import models
from tests.conformance import judge
from tests.test_conformance import CASES
from tests.test_gradients import PROGRAMS, leaves, outcome
from torchpure import backends

pytestmark = pytest.mark.filterwarnings("error:torchpure")
# Dynamo gets these wrong before any back end is called.
DYNAMOS_MISSES = {"restrided_in_place_then_written", "input_unsqueezed_through_contiguous"}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


class Recording:
    """A compiler that checks and keeps its graphs."""

    def __init__(self, views=True):
        self.graphs, self.views = [], views

    def __call__(self, module, example_inputs):
        self.graphs.append(module)
        return judge.StrictBackEnd(module, self.views).run

    def targets(self):
        return {node.target for module in self.graphs for node in module.graph.nodes}


@pytest.mark.parametrize("name", CASES)
def test_case(name, monkeypatch):
    monkeypatch.setitem(judge.SUBJECTS, "dynamo", (judge.compiled("eager"), True, True))
    verdict, why = judge.judge(CASES[name], "compile", may_raise=name.endswith("_raises"))
    if verdict != "ok" and name in DYNAMOS_MISSES:
        assert (verdict, why) == judge.judge(CASES[name], "dynamo")
    else:
        assert verdict == "ok", why


def test_import_pulls_in_neither_dynamo_nor_inductor():
    code = "import sys, torchpure; assert not {'torch._dynamo', 'torch._inductor'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["custom function", "checkpoint with dropout", "writes_a_view_of_an_input"])
def test_a_compiler_gets_a_forward_and_a_backward_graph_without_aot_autograd(name, monkeypatch):
    def forbidden(*args, **kwargs):
        raise AssertionError("AOTAutograd ran")

    monkeypatch.setattr("torch._functorch.aot_autograd.create_aot_state", forbidden)
    compiler = Recording()
    compiled = torch.compile(PROGRAMS[name], backend=torchpure.backend(compiler), fullgraph=True)
    for seed in (1, 2):
        assert_close(outcome(compiled, leaves(seed)), outcome(PROGRAMS[name], leaves(seed)))
    assert len(compiler.graphs) == 2


def test_decompositions_and_view_removal():
    compiler, aten = Recording(views=False), torch.ops.aten
    table = {aten.silu.default: lambda x: x * torch.sigmoid(x)}
    backend = torchpure.backend(compiler, decompositions=table, remove="mutations_and_views")

    def fn(x, y):
        return nn.functional.silu(x.t()[1:]) * y[0, 0]

    assert_close(outcome(torch.compile(fn, backend=backend), leaves(1)), outcome(fn, leaves(1)))
    assert aten.sigmoid.default in compiler.targets() and aten.silu.default not in compiler.targets()


@pytest.mark.parametrize("training", [False, True])
def test_nodes_name_the_users_line(training):
    compiler = Recording()
    torch.compile(lambda x: x.sin(), backend=torchpure.backend(compiler))(torch.ones(2, requires_grad=training))
    (node,) = compiler.graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    assert "lambda x: x.sin()" in node.stack_trace


def test_bad_options_are_reported_at_once():
    with pytest.raises(ValueError, match="remove must be"):
        torchpure.backend(Recording(), remove="views")
    with pytest.raises(TypeError, match="inductor"):
        torchpure.backend("xla")


def test_dynamic_sizes_integers_and_floats_share_graphs():
    def fn(x, y, count, factor):
        y[:count] *= factor
        return x.reshape(x.shape[0] * 2, -1).sum(0) * count, (x * y).softmax(0)

    compiler = Recording()
    compiled = torch.compile(fn, backend=torchpure.backend(compiler), dynamic=True)
    for rows, count, factor in [(5, 2, 0.5), (6, 3, 1.5), (9, 4, 2.5), (7, 2, 3.5)]:
        own, theirs = (
            outcome(lambda x, y: candidate(x, y, count, factor), leaves(1, shape=(rows, 8)))  # noqa: B023
            for candidate in (compiled, fn)
        )
        assert_close(own, theirs)
    assert len(compiler.graphs) == 4  # Forward and backward, with the first float as a constant and then for any.


def test_graph_breaks_and_a_backward_pass_inside():
    def fn(x, y):
        hidden = (x * y).sin_()
        torch._dynamo.graph_break()
        hidden[0] += 1
        (hidden * hidden).sum().backward()
        return x.grad * 2

    compiled = torch.compile(fn, backend=torchpure.backend(Recording()))
    for seed in (1, 2):
        assert_close(compiled(*leaves(seed)), fn(*leaves(seed)))


def test_subclass_trains():
    def gradient(fn):
        pair = TwoTensor(*(leaf.detach() for leaf in leaves(1))).requires_grad_()
        fn(pair).sum().backward()
        return pair.grad.a, pair.grad.b

    def fn(pair):
        return (pair * 2)[1:].relu_().sin()

    assert_close(gradient(torch.compile(fn, backend=torchpure.backend(Recording()))), gradient(fn))


def test_jagged_tensors_train():
    layer = nn.Linear(4, 4)

    def fn(rows):
        return layer(rows).relu().values().sum()

    compiled = torch.compile(fn, backend=torchpure.backend(Recording()))
    for lengths in ((2, 3), (4, 1, 5)):
        rows = torch.nested.nested_tensor([torch.randn(length, 4) for length in lengths], layout=torch.jagged)
        assert_close(*(torch.autograd.grad(candidate(rows), layer.weight) for candidate in (compiled, fn)))


@pytest.mark.parametrize("compiler", [None, lambda module, _: module])
def test_the_first_calls_tensors_are_not_kept(compiler):
    x = torch.ones(9, requires_grad=True) * 2
    memory = weakref.ref(x.untyped_storage())
    compiled = torch.compile(lambda x: x.sin().sum(), backend=torchpure.backend(compiler))
    compiled(x).backward()
    del x
    gc.collect()
    assert memory() is None


def test_dynamos_higher_order_operators():
    def fn(x, y):
        with torch.autocast("cpu"):
            product = x @ y.T
        with torch.no_grad():
            scale = y.abs()
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (checkpoint(torch.mul, x, y, use_reentrant=False),))
        return chosen * scale, product.float()

    compiled = torch.compile(fn, backend="torchpure", fullgraph=True)
    for seed in range(4):
        assert_close(outcome(compiled, leaves(seed)), outcome(fn, leaves(seed)))


def test_module_of_an_exported_program_with_constants():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.total = torch.arange(3.0), nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total * self.table + torch.tensor([1.0, 2.0, 3.0])

    model, x = Counter(), torch.randn(3)
    compiled = torch.compile(torch.export.export(copy.deepcopy(model), (x,)).module(), backend="torchpure")
    assert_close([compiled(x), compiled(x)], [model(x), model(x)])


def test_sharing_that_changes_is_captured_again_and_the_cache_is_bounded(monkeypatch):
    def fn(first, second):
        first.add_(1)
        return first * second

    monkeypatch.setattr(backends, "PROGRAM_LIMIT", 3)
    compiler = Recording()
    compiled = torch.compile(fn, backend=torchpure.backend(compiler))
    counts = []
    for shift in (8, 1, 2, 8, 3, 2, 1):
        pools = torch.arange(16.0), torch.arange(16.0)
        own, theirs = (candidate(pool[:8], pool[shift:][:8]) for candidate, pool in zip((compiled, fn), pools))
        assert_close((own, pools[0]), (theirs, pools[1]))
        counts.append(len(compiler.graphs))
    assert counts == [1, 2, 3, 3, 4, 4, 5]


def test_what_cannot_be_captured_runs_eagerly_with_a_warning():
    @torch.compiler.allow_in_graph
    def reseeded(x):
        torch.manual_seed(3)
        return x + torch.rand(2)

    compiled, x = torch.compile(lambda x: reseeded(x) * 2, backend="torchpure"), torch.ones(2)
    with pytest.warns(UserWarning, match=r"to eager. The program seeds(.|\n)*test_backends.py"):
        assert_close(compiled(x), reseeded(x) * 2)


@pytest.mark.parametrize("name", ["gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bert", "llama"))])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("compiler", [None, pytest.param(lambda module, _: module, marks=pytest.mark.slow)])
def test_models_train(name, dynamic, compiler):
    model, inputs = models.build(name, layers=1)
    compiled = torch.compile(model.train(), backend=torchpure.backend(compiler), dynamic=dynamic)

    def gradients(fn, given):
        torch.manual_seed(1)
        return torch.autograd.grad(fn(**given)[0].square().mean(), list(model.parameters()), allow_unused=True)

    for given in [inputs(2, 6), inputs(3, 9) if dynamic else inputs(2, 6)]:
        assert_close(gradients(compiled, given), gradients(model, given))
