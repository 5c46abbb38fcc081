"""`functionalize`: under and around other transforms and tracers, and with Python that needs values."""

import gc
import weakref

import numpy
import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchpure
from torchpure import functionalize

aten = torch.ops.aten
REMOVALS = ["mutations", "mutations_and_views"]


def through_views(x):
    y = x.sin()
    y[0].mul_(x[1])
    y.t()[1:].add_(1)
    y.view(-1)[::2].exp_()
    return (y * y).sum()


def writes_its_input(x):
    x[1].add_(x[0])
    x.t()[0].mul_(2)
    return x.sum(0)


def agrees(function, *args, remove="mutations"):
    report = torchpure.check(function, args, candidate=functionalize(function, remove=remove))
    assert report.ok and report.eager_error is None, report


TRANSFORMS = {
    "grad": lambda f: func.grad(f),
    "vjp": lambda f: lambda x: func.vjp(f, x)[1](torch.tensor(2.0))[0],
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "vmap": lambda f: lambda x: func.vmap(f)(torch.stack([x, x * 2])),
    "vmap over the last dimension": lambda f: lambda x: func.vmap(f, in_dims=2)(torch.stack([x, x * 2], 2)),
    "per-sample gradients": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, x * 2])),
    "hessian": lambda f: func.hessian(f),
    "jacrev": lambda f: func.jacrev(f),
    "itself": functionalize,
}


@pytest.mark.parametrize("remove", REMOVALS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_inside_a_transform(name, remove):
    transform, x = TRANSFORMS[name], torch.rand(2, 3)
    torch.testing.assert_close(transform(functionalize(through_views, remove=remove))(x), transform(through_views)(x))


@pytest.mark.parametrize("remove", REMOVALS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_around_a_transform(name, remove):
    transformed, x = TRANSFORMS[name](through_views), torch.rand(2, 3)
    torch.testing.assert_close(functionalize(transformed, remove=remove)(x), transformed(x))


@pytest.mark.parametrize("order", ["inside", "around"])
def test_vmap_writes_each_sample(order):
    ours = torch.rand(4, 2, 3)
    theirs = ours.clone()
    mapped = (
        func.vmap(functionalize(writes_its_input)) if order == "inside" else functionalize(func.vmap(writes_its_input))
    )
    torch.testing.assert_close((mapped(ours), ours), (func.vmap(writes_its_input)(theirs), theirs))


def test_inside_a_capture():
    x = torch.rand(2, 3)
    program = torchpure.capture(functionalize(writes_its_input), (x,))
    report = torchpure.check(writes_its_input, (x,), candidate=program)
    assert report.ok, report


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("remove", REMOVALS)
@pytest.mark.parametrize("function", [through_views, writes_its_input])
def test_under_make_fx(function, remove, mode):
    module = make_fx(functionalize(function, remove=remove), tracing_mode=mode)(torch.rand(2, 3))
    calls = [node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    writes = [(node.target, node.args[0].op) for node in calls if node.target._schema.is_mutable]
    assert writes == [(aten.copy_.default, "placeholder")] * (function is writes_its_input)
    if remove == "mutations_and_views":
        assert [node.target for node in calls if node.target.is_view] == []
    ours = torch.rand(2, 3)
    theirs = ours.clone()
    torch.testing.assert_close((module(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("remove", REMOVALS)
def test_gradients(remove):
    agrees(through_views, torch.rand(2, 3, requires_grad=True), remove=remove)
    agrees(writes_its_input, torch.rand(2, 3, requires_grad=True) * 1, remove=remove)
    assert torch.autograd.gradgradcheck(
        functionalize(through_views, remove=remove), torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    )


@pytest.mark.parametrize("start", [-4.0, 4.0])
def test_python_branches_on_values(start):
    def function(x):
        row = x[0]
        while row.abs().sum() > 1:
            row.div_(2)
        if x.sum() > 0:
            x[1] = row.tolist()[0]
        return x[x != 0], row

    agrees(function, torch.full((2, 3), start))
    agrees(function, torch.full((2, 3), start, requires_grad=True) * 1)


def test_seeding_and_generators():
    def function(x):
        x.add_(torch.rand(3))
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(5)
        first = torch.randn(3, generator=generator)
        state = torch.get_rng_state()
        x.mul_(torch.rand(3))
        torch.set_rng_state(state)
        return first, torch.rand(3), x.uniform_(generator=generator) + 1, generator.get_state()

    agrees(function, torch.zeros(3))


def test_numpy_sees_and_makes_writes():
    def function(x):
        x.add_(1)
        array = x.numpy()
        total = float(numpy.sum(array))
        array[0] = 7
        return x * total + torch.from_numpy(numpy.ones(3, dtype=numpy.float32))

    agrees(function, torch.zeros(3))


def test_python_state_ends_up_with_real_tensors():
    kept, counter = [], {"calls": 0}

    def function(x):
        counter["calls"] += 1
        y = x * counter["calls"]
        kept.extend([y, y[0]])
        y.add_(1)

    pure = functionalize(function)
    for _ in range(2):
        pure(torch.ones(2, 2))
    assert [type(tensor) for tensor in kept] == [torch.Tensor] * 4
    kept[3].zero_()
    assert (kept[0].tolist(), kept[2].tolist()) == ([[2, 2], [2, 2]], [[0, 0], [3, 3]])


def test_a_module_keeps_its_state():
    agrees(torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.ReLU(True), torch.nn.Dropout()), torch.rand(4, 3))


def test_an_error_comes_after_the_writes_before_it():
    def function(x):
        x.add_(1)
        raise KeyError("late")

    x = torch.zeros(2)
    with pytest.raises(KeyError, match="late"):
        functionalize(function)(x)
    assert x.tolist() == [1, 1]


class AddIsMultiply(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        swapped = {torch.add: torch.mul, torch.mul: torch.sub, torch.Tensor.mul: torch.sub}
        return swapped.get(function, function)(*args, **(kwargs or {}))


@pytest.mark.parametrize("prepare", [functionalize, lambda f: torchpure.capture(f, (torch.ones(1),))])
def test_the_callers_function_mode_acts_once(prepare):
    x = torch.tensor([5.0])
    with AddIsMultiply():
        result = prepare(lambda x: torch.add(x, 3))(x)
    assert result.tolist() == [15]


def test_gradients_switched_on_under_no_grad():
    def function(x):
        untracked = x * 2
        with torch.enable_grad():
            return untracked, x * untracked

    x = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        untracked, tracked = functionalize(function)(x)
    assert not untracked.requires_grad
    assert torch.autograd.grad(tracked.sum(), x)[0].tolist() == [2, 2, 2]


def test_a_tangent_is_not_lost_where_values_are_needed():
    def tangent(use, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(use(forward_ad.make_dual(x * 3, x * 2))).tangent

    assert functionalize(tangent)(lambda dual: dual * 2, torch.ones(2)).tolist() == [4, 4]
    with pytest.raises(torchpure.CaptureError, match="would lose their tangents"):
        functionalize(tangent)(lambda dual: dual.share_memory_(), torch.ones(2))


class Writes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.targets = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.targets += [args[0]] if op._schema.is_mutable else []
        return op(*args, **(kwargs or {}))


def branching(x):
    y = x * 2
    row, found = y[0], x.nonzero()
    for _ in range(3):
        if y.sum() > 0:
            row.add_(y[1])
            found.mul_(2)
    x.add_(1)
    return y, row, found


def test_only_arguments_are_written_though_python_reads_values():
    agrees(branching, torch.ones(2, 3))
    agrees(branching, torch.ones(2, 3, requires_grad=True) * 1)
    x = torch.ones(2, 3)
    with Writes() as writes:
        functionalize(branching)(x)
    assert [target is x for target in writes.targets] == [True]


def test_an_array_sees_later_writes_to_a_temporary():
    def function(x):
        y = x * 2
        array = y.numpy()
        y.add_(1)
        return y.sum().item(), array.sum()

    assert functionalize(function)(torch.ones(3)) == (9, 9)


def test_backward_fails_as_in_eager_if_a_saved_tensor_is_written_after_a_branch():
    def function(x):
        y = x.exp()
        return y.add_(1) if y.sum() > 0 else y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        functionalize(function)(torch.ones(3, requires_grad=True)).sum().backward()


def test_a_draw_into_a_part_of_a_batch_is_declined():
    mapped = func.vmap(functionalize(lambda x: (x * 1)[0].normal_()), randomness="different")
    with pytest.raises(torchpure.CaptureError, match="part of a batch"):
        mapped(torch.ones(2, 3, 4))


def test_an_activation_that_is_kept_is_the_one_that_the_result_descends_from():
    kept, x = [], torch.ones(2, requires_grad=True)

    def function(x):
        kept.append(x * 2)
        return kept[0], (kept[0] * 5).sum()

    activation, loss = functionalize(function)(x)
    assert activation is kept[0] and type(activation) is torch.Tensor
    assert torch.autograd.grad(loss, activation)[0].tolist() == [5, 5]


def test_a_kept_tensor_retains_its_gradient():
    kept = []

    def function(x):
        kept.append(x * 2)
        kept[0].retain_grad()
        return (kept[0] * 5).sum()

    functionalize(function)(torch.ones(2, requires_grad=True)).backward()
    assert kept[0].grad.tolist() == [5, 5]


def test_a_module_that_is_made_inside_can_be_trained():
    layer = functionalize(lambda: torch.nn.Linear(2, 1))()
    layer(torch.ones(2)).backward()
    assert type(layer.weight) is torch.nn.Parameter and layer.weight.grad.tolist() == [[1, 1]]


def test_an_argument_that_autograd_has_saved_stays_itself():
    kept, x = [], torch.ones(2, requires_grad=True)
    functionalize(lambda x: kept.append((x * x).grad_fn._saved_self))(x)
    assert type(x) is torch.Tensor and x.is_leaf and kept[0].tolist() == [1, 1]


def test_a_checkpoint_updates_statistics_again_during_backward():
    norms = [torch.nn.BatchNorm1d(2) for _ in range(2)]
    for norm, wrap in zip(norms, (functionalize, lambda function: function)):
        wrap(checkpoint)(norm, torch.ones(3, 2, requires_grad=True), use_reentrant=False).sum().backward()
    torch.testing.assert_close(*(norm.state_dict() for norm in norms))


def test_forward_mode_inside_takes_a_mask():
    def function(x):
        return func.jvp(lambda x: x[x > 0] * 3, (x,), (x,)), func.jacfwd(lambda x: x.masked_fill(x > 0, 0)[x < 9])(x)

    x = torch.tensor([1.0, -1.0])
    torch.testing.assert_close(functionalize(function)(x), function(x))


def test_detach_has_its_gradient_without_views():
    agrees(lambda x: x.detach() * x, torch.ones(2, requires_grad=True), remove="mutations_and_views")


def test_an_error_for_values_reaches_the_functions_own_handler():
    def function(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return torch.linalg.cholesky(matrix + 10 * torch.eye(2))

    assert torchpure.functionalize(function)(-torch.eye(2)).tolist() == [[3, 0], [0, 3]]


def test_a_result_is_the_tensor_that_was_left_in_state():
    state = {}
    result = torchpure.functionalize(lambda x: state.setdefault("last", x * 2))(torch.ones(2))
    assert result is state["last"] and result.tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("captures", [False, True])
def test_vmap_over_the_last_dimension(captures):
    def function(x):
        y = (x * 2)[None, None]
        return torch.nn.functional.scaled_dot_product_attention(y, y, y)

    batch = torch.randn(5, 8, 3)
    candidate = torchpure.capture(function, (torch.ones(5, 8),)) if captures else torchpure.functionalize(function)
    torch.testing.assert_close(torch.vmap(candidate, 2)(batch), torch.stack([function(x) for x in batch.unbind(2)]))


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("function", [lambda x, index: x * index.item(), lambda x, index: x[index]])
def test_a_number_from_data_under_make_fx(function, mode):
    module, args = make_fx(functionalize(function), tracing_mode=mode), (torch.arange(3.0), torch.tensor(2))
    torch.testing.assert_close(module(torch.ones(3), torch.tensor(1))(*args), function(*args))


def assigning(rows, index):
    rows = rows * 1
    rows[1:, index] = 7
    rows[index, ...] += rows[0]
    rows[torch.tensor(0)].neg_()
    return rows


@pytest.mark.parametrize(
    "function",
    [
        lambda rows, index: rows[index],
        lambda rows, index: rows[None, ..., index],
        lambda rows, index: rows[1, index - 2],
        lambda rows, index: rows[[0, 2], index],
        lambda rows, index: rows[rows[:, 0].argmax()],
        assigning,
    ],
)
def test_each_sample_has_its_own_index(function):
    args = torch.rand(2, 3, 4), torch.tensor([2, 0])
    torch.testing.assert_close(torch.vmap(functionalize(function))(*args), torch.vmap(function)(*args))


def test_tolist_inside_its_own_transform():
    gradient = torch.func.grad(lambda x: (x * x.detach().sum().tolist()).sum())
    assert functionalize(gradient)(torch.ones(2)).tolist() == [2, 2]


def test_statistics_from_outside_are_updated_under_jvp():
    mean, x = torch.zeros(1), torch.tensor([[1.0], [3.0]])
    function = functionalize(lambda x: torch.nn.functional.batch_norm(x, mean, mean + 1, training=True, momentum=0.5))
    torch.func.jvp(function, (x,), (x,))
    assert mean.item() == 1


def test_a_kept_activation_is_freed():
    weight, state = torch.ones(3, requires_grad=True), {}

    def function(x):
        state["attention"] = (x * weight).softmax(-1)
        return state["attention"] * x

    functionalize(function)(torch.ones(3))
    reference = weakref.ref(state.pop("attention"))
    gc.collect()
    assert reference() is None


def test_an_input_that_comes_back_in_a_tuple_is_itself():
    state = {"scale": (scale := torch.ones(3))}

    def function(x):
        x, state["scale"] = torch.broadcast_tensors(x, state["scale"])
        return x * state["scale"]

    functionalize(function)(torch.ones(3))
    assert state["scale"] is scale
