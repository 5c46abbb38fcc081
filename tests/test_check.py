"""`torchpure.check` finds each kind of difference, reports none that is not there, and leaves no trace."""

import collections
import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import torchpure


def found(fn, args, candidate, **options):
    return {(item.kind, item.name) for item in torchpure.check(fn, args, candidate=candidate, **options).differences}


def matrix():
    return torch.arange(1.0, 7.0).view(2, 3).clone()


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.register_buffer("total", torch.zeros(2, 3))
        self.register_buffer("row", self.total[1])
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.total.add_(x)
        self.steps = self.steps + 1
        return self.row * self.weight


class Cache:
    def __init__(self):
        self.layers = [(torch.zeros(2, 3), torch.zeros(2, 3))]


def nudge_the_other_row(x):
    x[0].add_(1)
    x[1].add_(1e-6)


def write_beyond(x):
    x.as_strided((1,), (1,), 0).zero_()


def scaled_gradient(x):
    return x * 2 - x.detach()


def raises(kind):
    def fn(x):
        raise kind("no")

    return fn


WRONG = {
    "value": (torch.neg, torch.abs, matrix, ("value", "result")),
    "dtype": (torch.clone, lambda x: x.double(), matrix, ("value", "result")),
    "nan": (torch.clone, lambda x: x * torch.nan, matrix, ("value", "result")),
    "number": (lambda x: (x, 1), lambda x: (x, 2), matrix, ("value", "result.1")),
    "named constant": (lambda x: x.dtype, lambda x: torch.int8, matrix, ("value", "result")),
    "float": (lambda x: 1.0, lambda x: 1.1, matrix, ("value", "result")),
    "container": (lambda x: [x], lambda x: (x,), matrix, ("value", "result")),
    "extra result": (lambda x: [x], lambda x: [x, 1], matrix, ("value", "result.1")),
    "lost write": (lambda x: x.add_(1).sum(), lambda x: (x + 1).sum(), matrix, ("input", "x")),
    "tiny stray write": (
        lambda x: [x[0].add_(1), None][1],
        nudge_the_other_row,
        matrix,
        ("memory", "the storage of x"),
    ),
    "write beyond": (lambda x: None, write_beyond, lambda: matrix()[1], ("memory", "the storage of x")),
    "lost alias": (lambda x: x[0], lambda x: x[0].clone(), matrix, ("aliasing", "result")),
    "lost identity": (lambda x: x, lambda x: x[:], matrix, ("aliasing", "result")),
    "other offset": (lambda x: x[0], lambda x: x[1], lambda: torch.ones(2, 3), ("aliasing", "result")),
    "strides": (lambda x: x.t() + 1, lambda x: (x.t() + 1).contiguous(), matrix, ("strides", "result")),
    "gradient": (
        lambda x: x + 0,
        scaled_gradient,
        lambda: matrix().requires_grad_(),
        ("gradient", "the gradient of x"),
    ),
    "non-leaf": (
        lambda x: x + 0,
        scaled_gradient,
        lambda: matrix().requires_grad_() * 2,
        ("gradient", "the gradient of x"),
    ),
    "detached": (
        lambda x: x + 0,
        lambda x: (x + 0).detach().requires_grad_(),
        lambda: matrix().requires_grad_(),
        ("gradient", "the gradient of x"),
    ),
    "random": (lambda x: None, lambda x: [torch.rand(1), None][1], matrix, ("random", "the default generator")),
    "new error": (torch.neg, raises(ValueError), matrix, ("error", "the call")),
    "lost error": (raises(ValueError), torch.neg, matrix, ("error", "the call")),
    "other error": (raises(ValueError), raises(KeyError), matrix, ("error", "the call")),
    "subclass part": (
        lambda x: x + 0,
        lambda x: TwoTensor(x.a + 0, x.a + 0),
        lambda: TwoTensor(matrix(), -matrix()),
        ("value", "result.b"),
    ),
    "sparse": (lambda x: x * 2, lambda x: x * 3, lambda: matrix().to_sparse(), ("value", "result")),
    "float8": (torch.clone, torch.zeros_like, lambda: matrix().to(torch.float8_e4m3fn), ("value", "result")),
}


@pytest.mark.parametrize("name", WRONG)
def test_finds_exactly_the_difference(name):
    fn, candidate, make, expected = WRONG[name]
    assert found(fn, (make(),), candidate) == {expected}
    assert found(fn, (make(),), candidate, ignore=[expected[0]]) == set()
    assert found(fn, (make(),), fn) == set()


def test_report_reads_well():
    report = torchpure.check(lambda x: x.add_(1), (matrix(),), candidate=lambda x: x + 1)
    assert not report and not report.ok
    assert str(report) == (
        "The candidate differs from eager in 2 ways:\n"
        "  input: x: 6 of 6 elements differ; at [0, 0], eager gives 2.0, the candidate 1.0\n"
        "  aliasing: result: eager gives x itself, the candidate a tensor of its own"
    )
    assert str(torchpure.check(torch.neg, (matrix(),))) == "The candidate matches eager."


def test_a_declined_capture_is_a_difference():
    report = torchpure.check(lambda x: x if x.sum() > 0 else -x, (matrix(),))
    assert not report.ok and isinstance(report.candidate_error, torchpure.CaptureError)


def test_tolerances():
    assert found(torch.clone, (matrix(),), lambda x: x + 0.01)
    assert not found(torch.clone, (matrix(),), lambda x: x + 0.01, atol=0.1)
    assert found(torch.clone, (matrix(),), lambda x: x + 1e-6, atol=0, rtol=0)


def shared_views():
    base = matrix()
    return base[0], base[:, 1]


def shared_array():
    array = np.arange(6.0)
    return torch.from_numpy(array[:3]), torch.from_numpy(array[1:3])


def shared_history():
    base = matrix().requires_grad_() * 2
    return base[0], base[:, 1]


def shared_subclass():
    base = TwoTensor(matrix(), -matrix())
    return base[0], base[:, 1]


def shared_dtypes():
    base = matrix()
    return base, base.view(torch.int32)


@pytest.mark.parametrize("make", [shared_views, shared_array, shared_history, shared_subclass, shared_dtypes])
def test_copies_share_memory_as_the_arguments_do(make):
    def fn(a, b):
        a.mul_(2)
        return b + 0

    def reads_first(a, b):
        result = b + 0
        a.mul_(2)
        return result

    args = make()
    before = [(tensor.detach().clone(), tensor.grad_fn, tensor._version) for tensor in args]
    assert "value" in {kind for kind, _ in found(fn, args, reads_first)}
    assert torchpure.check(fn, args, candidate=fn).ok
    for tensor, (values, history, version) in zip(args, before):
        assert torch.equal(tensor, values) and tensor.grad_fn is history and tensor._version == version


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: None,
        copy.deepcopy,
        lambda model: torchpure.capture(model, (matrix(),)),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_state_is_compared_and_restored(wrap):
    model = Counter()
    tensors, stream = dict(model.named_buffers()), torch.get_rng_state()
    candidate = wrap(model)
    for _ in range(2):
        report = torchpure.check(model, (matrix(),), candidate=candidate)
        assert report.ok, report
    for name, buffer in model.named_buffers():
        assert buffer is tensors[name] and not buffer.any() and not buffer.requires_grad and buffer._version == 0
    assert model.weight.grad is None and torch.equal(stream, torch.get_rng_state())


def test_history_is_taken_back_from_state():
    model, x = Counter(), matrix().requires_grad_()
    assert torchpure.check(model, (x,)).ok
    assert not model.total.requires_grad and not model.row.requires_grad and x.grad is None


def test_finds_lost_state():
    model = Counter()
    with torch.no_grad():
        assert found(model, (matrix(),), lambda x: x[1] * 1) == {("state", name) for name in ("total", "row", "steps")}


def test_a_loaded_module_is_compared_by_its_own_buffers(tmp_path):
    model = torch.nn.BatchNorm1d(3)
    torch.export.save(torch.export.export(model, (matrix(),)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert found(model, (matrix(),), loaded) == set()
    loaded.running_mean += 1
    assert found(model, (matrix(),), loaded) == {("state", "running_mean")}


def test_a_candidate_may_hold_the_state_out_of_sight():
    model = torch.nn.BatchNorm1d(3)
    hidden = iter(functools.partial(lambda: model), None)
    assert found(model, (matrix(),), lambda x: next(hidden)(x)) == set()
    assert not model.running_mean.any()


def test_python_state_is_compared_and_restored():
    log, cache, total = [], Cache(), torch.zeros(())
    layers = cache.layers[0]

    def fn(x, cache):
        log.append(len(log))
        total.add_(random.random() + np.random.rand())
        cache.layers[0][1].add_(x)

    stream = random.getstate()
    assert found(fn, (matrix(), cache), fn) == set()
    expected = {("state", "log.0"), ("state", "total"), ("input", "cache.layers.0.1")}
    assert found(fn, (matrix(), cache), lambda x, cache: None) == expected
    assert not log and total == 0 and cache.layers == [layers] and not layers[1].any() and random.getstate() == stream


def test_arrays_and_generators():
    def fn(array, generator):
        array += torch.rand(3, generator=generator).numpy()

    array, generator = np.zeros(3), torch.Generator().manual_seed(1)
    stream = generator.get_state()
    assert found(fn, (array, generator), fn) == set()
    assert found(fn, (array, generator), lambda *_: None) == {("input", "array"), ("random", "generator")}
    assert not array.any() and torch.equal(stream, generator.get_state())


def test_a_training_step_is_undone():
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, rate=1.0):
        model.weight.register_hook(lambda gradient: gradient * rate)
        model(x).sum().backward()
        optimizer.step()

    step(matrix())
    before = copy.deepcopy((model.state_dict(), model.weight.grad, optimizer.state_dict()["state"]))
    assert found(step, (matrix(),), step) == set()
    assert ("gradient", "model.weight.grad") in found(step, (matrix(),), functools.partial(step, rate=2.0))
    torch.testing.assert_close((model.state_dict(), model.weight.grad, optimizer.state_dict()["state"]), before)
    assert len(model.weight._backward_hooks) == 1


def test_metadata_changes_are_undone_even_after_an_interrupt():
    x, state = matrix(), matrix()
    address = x.data_ptr()

    def fn(x):
        x.resize_(100).zero_()
        state.t_().resize_(100).zero_()
        torch.set_grad_enabled(False)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        torchpure.check(fn, (x,))
    assert torch.equal(x, matrix()) and torch.equal(state, matrix()) and x.data_ptr() == address
    assert state.untyped_storage().nbytes() == 24 and torch.is_grad_enabled()


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pair(matrix(), {"key": matrix().t()}),
        lambda: matrix().max(0),
        lambda: torch.complex(matrix(), matrix()).conj(),
        lambda: torch.empty(0, 3),
        lambda: torch.ones(1).expand(4),
        lambda: torch.empty(3, device="meta"),
        lambda: torch.nn.Parameter(matrix()),
        lambda: torch.inference_mode()(matrix)(),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    ],
)
def test_copies_are_like_the_arguments(make):
    def traits(value):
        leaves = torch.utils._pytree.tree_leaves(value)
        return type(value), [(type(t), t.stride(), t.is_conj(), t.requires_grad, t.is_inference()) for t in leaves]

    value, seen = make(), []
    report = torchpure.check(lambda value: value, (value,), candidate=lambda value: [seen.append(value), value][1])
    assert report.ok, report
    assert seen[0] is not value and traits(seen[0]) == traits(value)


def test_a_bound_method_of_a_tensor():
    x = matrix()
    assert found(x.add_, (1,), x.add_) == set()
    assert ("state", "self") in found(x.add_, (1,), x.add)
    assert torch.equal(x, matrix())


def test_marks_that_dynamo_leaves_are_no_state():
    model = Counter()
    model.total.note = "gives the tensor a dictionary"
    assert found(model, (matrix(),), torch.compile(model, backend="aot_eager")) == set()


def test_wrong_use():
    with pytest.raises(ValueError, match="weight belongs to a lazy module"):
        torchpure.check(torch.nn.LazyLinear(2), (matrix(),))
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        torchpure.check(torch.neg, matrix())
    with pytest.raises(TypeError, match=r"pass its `.module\(\)`"):
        torchpure.check(torch.neg, (matrix(),), candidate=type("Exported", (), {"module": None})())
    with pytest.raises(ValueError, match="strides"):
        torchpure.check(torch.neg, (matrix(),), ignore=["stride"])


def test_a_history_that_autograd_refuses_to_give():
    def fn(x, half=lambda y: y.chunk(2)[0]):
        y = x * 1
        first = half(y)
        y.mul_(2)
        return first

    x = matrix().requires_grad_()
    assert found(fn, (x,), fn) == set()
    assert ("gradient", "result") in found(fn, (x,), lambda x: fn(x, lambda y: y[:1]))
    assert found(torch.Tensor.detach, (fn(x),), torch.Tensor.detach) == set()


def test_a_tensor_attached_to_an_argument():
    x = matrix()
    x.total = torch.zeros(())
    assert found(lambda x: [x.total.add_(1), None][1], (x,), lambda x: None) == {("input", "x.total")}
    assert x.total == 0


def test_a_detached_argument_shares_its_version_counter():
    def function(x, alias):
        before = x._version
        alias.add_(1)
        return x._version - before

    x = torch.ones(3)
    assert torchpure.check(function, (x, x.detach()), candidate=lambda x, alias: [alias.add_(1), 1][1]).ok
