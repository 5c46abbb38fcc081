"""Operators whose schemas, shape rules or pure twins need care. Eager is the oracle."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchpure
from tests.conformance import judge

aten = torch.ops.aten
SUBJECTS = ["functionalize", "capture", "pure-no-views", "export"]


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


def assert_exact(build, subject="capture", may_raise=False):
    """`build` returns a fresh callable and its arguments, which it is given twice."""

    def case():
        function, *args = build()
        return function, [tuple(args)] * 2

    verdict, why = judge.judge(case, subject, may_raise)
    assert verdict == "ok", why


def operators_in(program):
    nodes = program.graph_module.graph.nodes
    return [node.target for node in nodes if isinstance(node.target, torch._ops.OperatorBase)]


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


# Writes


def fused(name, states, **options):
    def step(parameters, gradients, moments, steps):
        extra = [[], steps] if "adam" in name else [steps] if "adagrad" in name else []
        getattr(torch, name)(parameters, gradients, *moments, *extra, **options, maximize=False)

    def pair():
        return [torch.rand(3, 2).t(), torch.rand(4)]

    return lambda: (step, pair(), pair(), [pair() for _ in range(states)], [torch.tensor(1.0), torch.tensor(2.0)])


def unscale(gradients, found):
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor(0.5))


def chained_foreach(a, b, c):
    torch._foreach_add_([a, b, c], [c, a, b])
    torch._foreach_mul_([a, b], [b, a])
    torch._foreach_copy_([b, c], [a, b])


def foreach_on_one_buffer(x, scalars):
    torch._foreach_addcmul_([x[:2], x[1:3]], [x[3:5], x[3:5]], [x[4:], x[4:]], scalars)


def running(norm, **options):
    return lambda: (lambda x, mean, var: norm(x, mean, var, **options), torch.randn(2, 3, 4), ramp(3), ramp(3))


def into(function, *shape, dtype=torch.float32):
    return lambda: (lambda x, out: function(x, out), ramp(2, 3, 4) / 7, torch.zeros(shape, dtype=dtype))


ADAM = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False}
SGD = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9, "dampening": 0.0, "nesterov": True, "is_first_step": False}
WRITES = {
    "fused_adam": fused("_fused_adam_", 2, **ADAM),
    "fused_adamw": fused("_fused_adamw_", 2, **ADAM),
    "fused_sgd": fused("_fused_sgd_", 1, **SGD),
    "fused_adagrad": fused("_fused_adagrad_", 1, lr=0.1, lr_decay=0.1, weight_decay=0.1, eps=1e-8),
    "unscale": lambda: (unscale, [ramp(2, 3).t(), torch.tensor([1.0, torch.inf])], torch.zeros(1)),
    "chained_foreach": lambda: (chained_foreach, ramp(1), ramp(1) + 1, ramp(1) + 2),
    "foreach_on_one_buffer": lambda: (foreach_on_one_buffer, ramp(6), ramp(2)),
    "foreach_with_a_tensor_of_scalars": lambda: (
        lambda x, y, scalars: torch._foreach_addcdiv_([x], [y], [y + 1], scalars),
        *(torch.rand(300, 300), torch.rand(300, 300), ramp(1)),
    ),
    "foreach_adds_a_parameter": lambda: (lambda x, y: torch._foreach_add([x], y), ramp(3), ramp().requires_grad_()),
    "embedding_renorm": lambda: (lambda w, i: F.embedding(i, w, max_norm=1.0), ramp(4, 3), torch.tensor([2, 0, 2])),
    "batch_norm": running(F.batch_norm, training=True),
    "instance_norm": running(F.instance_norm),
    "rrelu": lambda: (lambda x: F.rrelu(x, training=True), torch.randn(4, 5).t().requires_grad_()),
    "rrelu_in_place": lambda: (lambda x: F.rrelu_(x * 1, training=True), torch.randn(4, 5, requires_grad=True)),
    "lstm_cell": lambda: (nn.LSTMCell(3, 4), torch.randn(2, 3)),
    "lstm": lambda: (nn.LSTM(3, 4, 2, dropout=0.5, batch_first=True), torch.randn(2, 3, 3)),
    "gru": lambda: (nn.GRU(3, 4, 2, dropout=0.5), torch.randn(3, 2, 3)),
    "matmul_into": into(lambda x, out: torch.matmul(x, x[0].t(), out=out), 2, 3, 3),
    "sum_into_integers": into(lambda x, out: torch.sum(x, 0, out=out), 3, 4, dtype=torch.int64),
    "cat_into_doubles": into(lambda x, out: torch.cat([x[0], x[1]], out=out), 6, 4, dtype=torch.float64),
    "into_a_new_empty_tensor": into(lambda x, _: torch.add(x.mT, 1, out=torch.empty(0)), 1),
    "complex_zero": lambda: (lambda x: (x * 2)[0].zero_(), torch.randn(2, 2, dtype=torch.cfloat, requires_grad=True)),
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("name", WRITES)
def test_write(name, subject):
    assert_exact(WRITES[name], subject)


# Random numbers

DRAWS = {
    "dropout": lambda x: F.dropout(x.t()),
    "dropout_in_place": lambda x: F.dropout(x[:, ::2], inplace=True),
    "uniform": lambda x: x.t().uniform_(2, 3),
    "exponential": lambda x: x.t()[::2].exponential_(),
    "rand_like": lambda x: torch.rand_like(x.t()),
    "randint_like": lambda x: torch.randint_like(x.t(), 9) + torch.randint_like(x.t(), 20, 90),
    "unused": lambda x: (torch.rand_like(x[:, 1:]), torch.randn(3), F.dropout(x), torch.rand(2))[-1],
    "integers": lambda x: x.random_(3, 9) + x.t().clone().random_(5).t(),
    "overwritten": lambda x: x.normal_().zero_(),
}
DRAWS_ON_COPIES = {
    "normal": lambda x: x.t().normal_(),
    "unused_normal": lambda x: (torch.randn_like(x.t()), torch.rand(2))[-1],
    "no_upper_bound": lambda x: x.random_(3, None),
    "probabilities": lambda x: x.t().bernoulli_(x.t().sin().abs()),
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("name", DRAWS | DRAWS_ON_COPIES)
def test_random_stream(name, subject):
    assert_exact(lambda: ((DRAWS | DRAWS_ON_COPIES)[name], ramp(6, 8)), subject)


@pytest.mark.parametrize("function", [*DRAWS.values(), lambda x: torch.sum(x, 0, out=x.new_empty(8, dtype=int))])
def test_ordinary_operators_serve_where_they_are_exact(function):
    assert {op.namespace for op in operators_in(torchpure.capture(function, (ramp(6, 8),)))} == {"aten"}


@pytest.mark.parametrize("function", [*DRAWS_ON_COPIES.values(), lambda x: x[:, :6].copy_(x[:, 1:7]).cumsum_(0)])
def test_call_on_copies_survives_saving_and_decomposing(function):
    program = torchpure.export(judge.AsModule(function), (ramp(6, 8),))
    assert "torchpure" in {op.namespace for op in operators_in(program)}
    results = []
    # PyTorch's `run_decompositions` drops every unused draw.
    decomposed = program if function is DRAWS_ON_COPIES["unused_normal"] else program.run_decompositions({})
    for run in (function, saved_and_loaded(program).module(), decomposed.module()):
        torch.manual_seed(1)
        results.append((run(x := ramp(6, 8)), x, torch.rand(())))
    torch.testing.assert_close(results[1:], results[:1] * 2)


# Errors

REJECTED = {
    "unused_index": lambda x: (x[x[0].long() + 9], None)[1],
    "unused_gather": lambda x: (x.gather(0, x.long()).sum(), None)[1],
    "unused_division": lambda x: (x.long() // (x.long() - 1), None)[1],
    "unused_factorisation": lambda x: (torch.linalg.cholesky(-x), None)[1],
    "unused_in_the_wrong_dtype": lambda x: (torch.bucketize(x, x), None)[1],
    "overwritten_index_put": lambda x: x.index_put_((x[0].long() + 9,), x[0, 0] + 1).zero_(),
    "out_of_another_dtype": lambda x: torch.neg(x, out=x.double()),
    "complex_abs": lambda x: x.cfloat().abs_(),
    "integer_sigmoid": lambda x: x.long().sigmoid_(),
    "broadcast_target": lambda x: x[0].add_(x + 1),
    "partial_overlap": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "repeated_target": lambda x: x[:1].expand(3, 3).add_(1),
    "class_out_of_range": lambda x: F.one_hot(x.long(), 4),
    "leaf": lambda x: x.clone().requires_grad_()[0].add_(1),
}


@pytest.mark.parametrize("subject", ["functionalize", "capture"])
@pytest.mark.parametrize("name", REJECTED)
def test_rejects_what_eager_rejects(name, subject):
    with pytest.raises((RuntimeError, IndexError)):
        REJECTED[name](ramp(3, 3))
    assert_exact(lambda: (REJECTED[name], ramp(3, 3)), subject, may_raise=True)


@pytest.mark.parametrize("subject", ["functionalize", "capture"])
def test_a_rejected_write_leaves_no_trace(subject):
    def function(x):
        with pytest.raises(RuntimeError, match="leaf"):
            x.add_(1)
        return x * 2

    assert_exact(lambda: (function, ramp(3).requires_grad_()), subject)


def test_harmless_unused_calls_are_removed():
    program = torchpure.capture(lambda x: (x.sin().sum(), x.long() / 2, x + 1)[-1], (ramp(3),))
    assert operators_in(program) == [aten.add.Tensor]


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        (torch.Tensor.to_sparse, "sparse"),
        (torch.Tensor.to_sparse_csr, "sparse"),
        (torch.Tensor.to_mkldnn, "mkldnn"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8), "quantized"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_of_tensor_are_declined_by_name(convert, kind):
    for function, argument in [(convert, ramp(2, 2)), (torch.clone, convert(ramp(2, 2)))]:
        with pytest.raises(torchpure.CaptureError, match=f"(?i){kind}"):
            torchpure.capture(function, (argument,))


# Shape rules

LAYOUTS = {
    "batch_norm": lambda x: F.batch_norm(x[0, 0].t(), None, None, training=True),
    "log_sigmoid": lambda x: F.logsigmoid(x.mT),
    "floor_division": lambda x: torch.div(x.mT, x[0, 0].t().contiguous(), rounding_mode="floor"),
    "max_pool1d": lambda x: F.max_pool1d(x[0].mT, 2),
    "pad": lambda x: F.pad(x.contiguous(memory_format=torch.channels_last), (1,) * 6, mode="reflect"),
}


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("name", LAYOUTS)
def test_traced_strides_are_the_kernels(name, size):
    assert_exact(lambda: (lambda x: LAYOUTS[name](x).stride(), torch.rand(2, 3, size, size)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_corrections_keep_sizes_dynamic(name):
    sizes = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    program = torchpure.capture(LAYOUTS[name], (torch.rand(2, 3, 8, 6),), dynamic_shapes=(sizes,))
    other = torch.rand(2, 3, 6, 10)
    torch.testing.assert_close(program(other), LAYOUTS[name](other), check_stride=True)


def write_from(x, n):
    x[n.item() :] += 1
    x.narrow(0, n, 1).neg_()


VALUES = {
    "slices": lambda x, n: (x[: n.item()] + x[: n.item()], x[n.item() :: 2], x[1 : n.item()]),
    "select": lambda x, n: x.select(0, n.item()) * 2,
    "narrow": lambda x, n: x.narrow(0, n, 2).view(6),
    "write": write_from,
    "tensor_split": lambda x, n: [piece.sum() for piece in x.tensor_split(torch.stack([n, n + 1]))],
    "one_hot": lambda x, n: F.one_hot(n.abs()[None]),
    "comparisons": lambda x, n: (torch.equal(x[0] - 1, x[0] - n), x.allclose(x * n)),
    "larger_mask": lambda x, n: x[0].masked_select(x > n),
    "into_a_new_empty_tensor": lambda x, n: torch.nonzero(x > n, out=n.new_empty(0)),
}


@pytest.mark.parametrize("name", VALUES)
def test_one_capture_serves_other_values(name):
    program = torchpure.capture(VALUES[name], (ramp(6, 3), torch.tensor(2)))
    for n in map(torch.tensor, (0, 1, 4, -3)):
        ours, eagers = ramp(6, 3), ramp(6, 3)
        torch.testing.assert_close((program(ours, n), ours), (VALUES[name](eagers, n), eagers))


# Autocast


def mixed(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, w).add_(x)
        with torch.autocast("cpu", enabled=False):
            z = x @ w
        torch.mm(x, w, out=z.t().clone())
        return y, z, torch.einsum("ij,jk", y, z), F.mse_loss(y, z), torch.cat([y, z]).mul_(y[0])


@pytest.mark.parametrize("subject", SUBJECTS)
def test_autocast_inside(subject):
    assert_exact(lambda: (mixed, torch.randn(4, 4), torch.randn(4, 4)), subject)


@pytest.mark.parametrize("subject", ["functionalize", "capture"])
def test_autocast_around(subject):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_exact(lambda: (nn.TransformerEncoderLayer(4, 2, 8), torch.randn(3, 2, 4)), subject)


# Custom operators


@torch.library.custom_op("operator_tests::shift", mutates_args=["x", "y"])
def shift(x: torch.Tensor, y: torch.Tensor | None, z: torch.Tensor) -> None:
    x.add_(1)
    if y is not None:
        y.mul_(z.sum())


@torch.library.custom_op("operator_tests::scale_all", mutates_args=["items"])
def scale_all(items: list[torch.Tensor], factor: float) -> tuple[torch.Tensor, torch.Tensor]:
    for item in items:
        item.mul_(factor).add_(1)
    return items[0].sum(), items[-1].clone()


scale_all.register_fake(lambda items, factor: (items[0].new_empty(()), torch.empty_like(items[-1])))
library = torch.library.Library("operator_tests", "FRAGMENT")
library.define("double_(Tensor(a!) x) -> Tensor(a!)")
library.impl("double_", lambda x: x.mul_(2), "CPU")
library.define("bump_some(Tensor(a!)?[] items) -> ()")
library.impl("bump_some", lambda items: [item.add_(1) for item in items if item is not None] and None, "CPU")
library.define("count(Tensor(a!) x) -> Tensor")
library.impl("count", lambda x: x.add_(1).sum(), "CPU")
ours = torch.ops.operator_tests

CUSTOM = {
    "separate": lambda x, y: shift(x, y, x.cos()),
    "absent": lambda x, y: shift(x.t(), None, y),
    "views_of_one_base": lambda x, y: shift(x[0], x[:, 1], y),
    "same_tensor_twice": lambda x, y: shift(x, x, y),
    "reads_what_it_writes": lambda x, y: shift(x[0], y, x),
    "list": lambda x, y: scale_all([x[1:], y.t(), x[:2]], 2.0),
    "intermediate": lambda x, y: scale_all([z := x * y], 3.0)[0] + z,
    "returns_its_argument": lambda x, y: ours.double_(x[1]).add_(1),
    "optionals": lambda x, y: ours.bump_some([x, None, y[0]]),
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("name", CUSTOM)
def test_custom_operator(name, subject):
    assert_exact(lambda: (CUSTOM[name], ramp(3, 3), ramp(3, 3) / 4), subject)


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_operator_survives_saving_and_decomposing(name):
    program = torchpure.export(judge.AsModule(CUSTOM[name]), (ramp(3, 3), ramp(3, 3)))
    if name not in ("reads_what_it_writes", "returns_its_argument", "optionals"):
        assert torch.ops.higher_order.auto_functionalized_v2 in operators_in(program)
    runs = CUSTOM[name], saved_and_loaded(program).module(), program.run_decompositions({}).module()
    results = [(run(x := ramp(3, 3), y := ramp(3, 3) / 4), x, y) for run in runs]
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_a_result_without_a_fake_kernel_is_declined():
    with pytest.raises(torchpure.CaptureError, match="register_fake"):
        torchpure.capture(ours.count.default, (ramp(3),))
    assert_exact(lambda: (lambda x: ours.count(x), ramp(3)), "functionalize")


# Decompositions


def many_writes(x, y, rows):
    x[1] = y[0]
    x.diagonal().zero_()
    x.t()[2].add_(1).clamp_(0, 9)
    x.index_copy_(0, rows, y[:2]).masked_fill_(y > 9, 1)
    x[rows] += 1
    z = torch.empty_like(x.t()).copy_(y)
    z.unfold(0, 2, 2).add_(1)
    z.as_strided((2, 2), (1, 5), 1).neg_()
    return z.tril_().lerp_(y, 0.5).reshape(-1), F.batch_norm(z, x[0], y[0]).roll((1, 1), (0, 1))


@pytest.fixture(scope="module")
def core():
    return torch.export.default_decompositions()


def assert_core(program):
    assert [op for op in operators_in(program) if torch.Tag.core not in op.tags] == []


def test_writes_decompose_to_core_aten(core):
    def arguments():
        return ramp(4, 4), ramp(4, 4), torch.tensor([0, 2])

    program = torchpure.capture(many_writes, arguments(), decompositions=core)
    assert_core(program)
    given, expected = arguments(), arguments()
    torch.testing.assert_close((program(*given), given), (many_writes(*expected), expected))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "swin", "resnet", "convnext", "whisper"])
def test_models_decompose_to_core_aten(name, core):
    from benchmarks.models import build

    model, inputs = build(name)
    program, given = torchpure.export(model, (), inputs(2, 7), decompositions=core), inputs(2, 7)
    assert_core(program)
    with torch.no_grad():
        torch.testing.assert_close(dict(program.module()(**given)), dict(model(**given)), atol=1e-4, rtol=1e-4)


def test_an_operator_taken_out_of_the_table_stays():
    table = torch.export.default_decompositions()
    del table[aten.linear.default]
    program = torchpure.export(nn.Sequential(nn.Linear(3, 3), nn.Hardswish()), (ramp(2, 3),), decompositions=table)
    assert aten.linear.default in operators_in(program)
    assert aten.hardswish.default not in operators_in(program)


def test_own_rules_may_write_and_may_call_their_operator():
    def shift_rule(x, y, z):
        x.add_(1)
        y.mul_(z.sum())

    table = {
        aten.silu.default: lambda x: x.clone().sigmoid_().mul_(x),
        aten.exp.default: lambda x: x.clamp(max=50).exp(),
        ours.shift.default: shift_rule,
    }

    def function(x, y):
        shift(x[0], y, x[1])
        return F.silu(x).exp()

    program = torchpure.capture(function, (ramp(2, 2), ramp(2)), decompositions=table)
    assert {aten.sigmoid.default, aten.exp.default} <= set(operators_in(program))
    assert operators_in(program).count(aten.clamp.default) == 1
    assert {op.namespace for op in operators_in(program)} == {"aten"}
    given, expected = (ramp(2, 2), ramp(2)), (ramp(2, 2), ramp(2))
    torch.testing.assert_close((program(*given), given), (function(*expected), expected))


def test_a_rule_with_a_wrong_result_is_reported():
    with pytest.raises(torchpure.CaptureError, match=r"decomposition of aten.sin.default returns float64\[3\]"):
        torchpure.capture(torch.sin, (ramp(3),), decompositions={aten.sin.default: lambda x: x.double().cos()})


def product(first, second):
    return first @ second


@torch.library.custom_op("autocast_test::square", mutates_args=())
def matrix_square(matrix: torch.Tensor) -> torch.Tensor:
    return product(matrix, matrix)


matrix_square.register_fake(torch.empty_like)


def test_autocast_inside_a_custom_operator_is_followed_or_declined():
    function, matrix = torch.autocast("cpu")(lambda matrix: matrix_square(matrix)), torch.full((1, 1), 1.001)
    torch.testing.assert_close(torchpure.functionalize(function)(matrix), function(matrix))
    with pytest.raises(torchpure.CaptureError, match="register_autocast"):
        torchpure.capture(function, (matrix,))
    assert torchpure.check(function, (matrix.bfloat16(),)).ok


def test_the_first_call_of_an_observer_sizes_its_statistics():
    def function(x, low, high, scale, zero_point):
        on = torch.ones(1, dtype=torch.int64)
        return torch.fused_moving_avg_obs_fake_quant(x, on, on, low, high, scale, zero_point, 0.1, -128, 127, 0, True)

    state = torch.empty(0), torch.empty(0), torch.ones(1), torch.zeros(1, dtype=torch.int32)
    report = torchpure.check(function, (torch.randn(3, 2), *state))
    assert report.ok, report


def test_a_packed_sequence_runs_under_functionalize_alone():
    layer, x = nn.GRU(3, 4), torch.randn(3, 2, 3)

    def function(x):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[1]

    torch.testing.assert_close(torchpure.functionalize(function)(x), function(x))
    with pytest.raises(torchpure.CaptureError, match="packed sequence"):
        torchpure.capture(function, (x,))


def test_an_operator_stays_whole_if_its_decomposition_changes_a_used_result():
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    args, table = (torch.randn(2, 2, 3, 8),), torch.export.default_decompositions()
    for count, stays in ((2, True), (1, False)):
        program = torchpure.capture(lambda x, count=count: attention(x, x, x)[:count], args, decompositions=table)
        torch.testing.assert_close(program(*args), attention(*args * 3)[:count])
        assert any(node.target is attention for node in program.graph_module.graph.nodes) is stays
