"""Branches and loops. Eager's own operators refuse most writes, so the oracle is the same program in plain Python."""

import copy
import functools
import io
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan, hints_wrapper, scan
from torch._higher_order_ops import map as map_rows
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

import torchpure
from torchpure import CaptureError

higher_order = torch.ops.higher_order


def python_while(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return tuple(carried)


def python_scan(body, carry, xs):
    ys = []
    for index in range(len(pytree.tree_leaves(xs)[0])):
        carry, y = body(carry, pytree.tree_map(lambda x, index=index: x[index], xs))
        ys.append(pytree.tree_map(torch.clone, y))
    return carry, pytree.tree_map(lambda *rows: torch.stack(rows), *ys)


PYTHON = SimpleNamespace(
    cond=lambda flag, first, second, operands=(): (first if flag else second)(*operands),
    while_loop=python_while,
    scan=python_scan,
    map=lambda body, xs, *args: python_scan(lambda _, x: ((), body(x, *args)), (), xs)[1],
)
TORCH = SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, scan=scan, map=map_rows)


class Model(nn.Module):
    """Runs `program(flow, model, x, n)`, where `x` is a matrix of three columns and `n` a count."""

    def __init__(self, program, flow):
        super().__init__()
        self.program, self.flow = program, flow
        self.weight = nn.Parameter(torch.linspace(-1, 1, 9).reshape(3, 3))
        self.register_buffer("total", torch.ones(2, 3))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, n):
        return self.program(self.flow, self, x, n)


def arguments(count, rows=4):
    return torch.linspace(-1, 2, rows * 3).reshape(rows, 3) + count, torch.tensor(count)


def zero():
    return torch.zeros((), dtype=torch.int64)


def cond_with_closures(flow, model, x, n):
    y = x * 2
    return flow.cond(n > 0, lambda t: (t @ model.weight + y).tanh(), lambda t: t * torch.tensor([1.0, 2, 3]), (x,))


def cond_on_stale_view(flow, model, x, n):
    y = x.clone()
    column = y.t()[1]
    y.mul_(3)
    return flow.cond(
        n, lambda d: {"a": d["c"].sin(), "b": None}, lambda d: {"a": d["c"] + 1, "b": None}, ({"c": column},)
    )


def cond_writing_its_own(flow, model, x, n):
    def up(t):
        u = t @ model.weight
        u[0].add_(5)
        return u.t()

    return flow.cond(n > 0, up, lambda t: t.t() - 1, (x,))


def cond_writing_overlapping_operands(flow, model, x, n):
    y = x @ model.weight

    def first(row, column):
        row.add_(1)
        return column * 2

    def second(row, column):
        column.mul_(3)
        return column + row.sum()

    return flow.cond(n > 0, first, second, (y[0], y[:, 1])), y


def cond_nested(flow, model, x, n):
    def outer(t):
        u = t + 1
        flow.cond(n > 1, lambda: (u[1:].mul_(2), None)[1], lambda: None, ())
        return u.cos()

    return flow.cond(n > 0, outer, torch.exp, (x,))


def cond_with_values_inside(flow, model, x, n):
    return flow.cond(n > 0, lambda: x[x > 1.5].sum() * n.item(), x.sum, ())


def cond_with_numbers(flow, model, x, n):
    scale = (n / 4).item()
    y, factor = flow.cond(n > 0, lambda: (x * scale, 2), lambda: (x.sin(), 3), ())
    return y * factor


def while_with_closures(flow, model, x, n):
    return flow.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, (h @ model.weight + x).tanh()), (zero(), x * 2))


def while_carrying_an_integer(flow, model, x, n):
    i, h = flow.while_loop(lambda i, h: n > i, lambda i, h: (i + 1, h.sin() + i), (0, x + 1))
    return h * i


def while_with_cond_inside(flow, model, x, n):
    def body(i, h):
        return i + 1, flow.cond(i % 2 == 0, lambda: h @ model.weight, h.sin, ())

    return flow.while_loop(lambda i, h: i < n, body, (zero(), x + 1))


def while_filling_rows(flow, model, x, n):
    out = torch.zeros(3, 3)

    def body(i):
        out.index_copy_(0, i[None], x[:1] * i)
        return (i + 1,)

    flow.while_loop(lambda i: i < n, body, (zero(),))
    return out


def while_indexing_by_its_counter(flow, model, x, n):
    out = torch.zeros(3, 3)

    def body(i, h):
        out[i] = x[i] * 2 + h
        return i + 1, h + x[i]

    return flow.while_loop(lambda i, h: i < n, body, (zero(), x[0] + 1)), out


def scan_of_a_cell(flow, model, x, n):
    def cell(h, row):
        h = (h @ model.weight + row).tanh()
        return h, {"twice": h * 2, "row": row + 1}

    return flow.scan(cell, x[0] * n, x)


def map_with_scan_inside(flow, model, x, n):
    return flow.map(lambda row, k: flow.scan(lambda c, w: (c * w + k, c.sum()), row * 1, model.weight), x, n)


def cond_writing_buffers_and_input(flow, model, x, n):
    def first():
        model.total[0].add_(x[0])
        model.calls += 1
        return model.total.sum(0)

    def second():
        x[1:].mul_(2)
        return x[1] + model.total[0]

    return flow.cond(n > 0, first, second, ()) + model.total[0] + x[1]


def cond_returning_its_operand(flow, model, x, n):
    flow.cond(n > 0, lambda t: t.add_(1), lambda t: t.neg_(), (x,)).mul_(2)
    return x + 1


def cond_writing_a_window(flow, model, x, n):
    y = x.clone()
    row = y[0]
    flow.cond(n > 0, lambda: row.as_strided((3,), (4,)).zero_().sum(), lambda: row.as_strided((2,), (5,)).sum(), ())
    return y


def cond_drawing(flow, model, x, n):
    flow.cond(n > 0, lambda: torch.rand(5).sum(), lambda: torch.rand(1).sum(), ())
    return x + torch.rand(3)


def while_testing_a_buffer(flow, model, x, n):
    model.calls.zero_()

    def body(h):
        model.calls.add_(1)
        model.total[1].add_(h[0])
        return (h + model.total[1],)

    return flow.while_loop(lambda h: model.calls < n, body, (x + 1,))


def while_writing_what_it_carries(flow, model, x, n):
    return flow.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h.add_(1) * 2), (zero(), x))[1] + 0


def while_updating_in_place(flow, model, x, n):
    i, h = flow.while_loop(lambda i, h: i < n, lambda i, h: (i.add_(1), h.mul_(2)), (zero(), x))
    return h + i


def while_carrying_a_view_of_what_it_writes(flow, model, x, n):
    def body(i, h):
        model.total.add_(1)
        return i + 1, h * 2

    return flow.while_loop(lambda i, h: i < n, body, (zero(), model.total[0]))[1] + x


def while_after_a_constant(flow, model, x, n):
    count = torch.zeros((), dtype=torch.int64)

    def body(h):
        h = h + count.item()
        count.add_(1)
        return (h,)

    return flow.while_loop(lambda h: count < n, body, (x + 1,))[0] * count.item()


def scan_writing_rows_and_a_buffer(flow, model, x, n):
    def step(carry, row):
        row.mul_(2)
        model.total.add_(row)
        return carry + row, model.total[0] * n

    return flow.scan(step, torch.zeros(3), x)


def scan_writing_what_it_carries(flow, model, x, n):
    return flow.scan(lambda carry, row: (carry.add_(row) * 2, carry.sum()), model.total[0], x)


def scan_writing_later_rows(flow, model, x, n):
    return flow.scan(lambda carry, row: (carry + row, x.add_(1)[0] * row), torch.zeros(3), x)


def map_writing_a_buffer(flow, model, x, n):
    return flow.map(lambda row: row + model.calls.add_(n), x)


DIFFERENTIABLE = [
    cond_with_closures,
    cond_on_stale_view,
    cond_writing_its_own,
    cond_writing_overlapping_operands,
    cond_nested,
    cond_with_values_inside,
    cond_with_numbers,
    while_with_closures,
    while_carrying_an_integer,
    while_with_cond_inside,
    while_filling_rows,
    scan_of_a_cell,
    map_with_scan_inside,
]
PROGRAMS = [
    *DIFFERENTIABLE,
    cond_writing_buffers_and_input,
    cond_returning_its_operand,
    cond_writing_a_window,
    cond_drawing,
    while_testing_a_buffer,
    while_writing_what_it_carries,
    while_updating_in_place,
    while_carrying_a_view_of_what_it_writes,
    while_after_a_constant,
    scan_writing_rows_and_a_buffer,
    scan_writing_what_it_carries,
    scan_writing_later_rows,
    map_writing_a_buffer,
]
UNROLLED = [scan_writing_later_rows]


def graphs_of(module):
    return [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]


def targets_of(module):
    return [node.target for graph in graphs_of(module) for node in graph.nodes if node.op == "call_function"]


def pure_compiler(module, examples):
    assert not any(target._schema.is_mutable for target in targets_of(module) if hasattr(target, "_schema"))
    return module


def captured(model, args, **options):
    program = torchpure.capture(model, args, **options)
    pure_compiler(program.graph_module, ())
    return program, model


def without_views(model, args, **options):
    program, _ = captured(model, args, remove="mutations_and_views", **options)
    assert not any(getattr(target, "is_view", False) for target in targets_of(program.graph_module))
    return program.compile(pure_compiler), model


def decomposed(model, args, **options):
    return captured(model, args, decompositions=torch.export.default_decompositions().materialize(), **options)


def compiled(model, args, **options):
    return torchpure.capture(model, args, **options).compile(pure_compiler), model


def functionalized(model, args):
    return torchpure.functionalize(model), model


def exported(model, args, **options):
    program = torchpure.export(model, args, **options)
    program.validate()
    module = program.module()
    return module, module


def reloaded(model, args, **options):
    torch.export.save(torchpure.export(model, args, **options), file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).run_decompositions().module()
    return module, module


def compare_values(program, subject, calls=((2, 4), (0, 4), (1, 4), (3, 4)), **options):
    oracle = Model(program, PYTHON)
    with torch.no_grad():
        function, owner = subject(Model(program, TORCH), arguments(1), **options)
        for call in calls:
            outcomes = []
            for run, module in ((oracle, oracle), (function, owner)):
                torch.manual_seed(0)
                args = arguments(*call)
                outcomes.append((run(*args), args, module.total, module.calls, torch.rand(1)))
            assert_close(outcomes[1], outcomes[0])


def compare_gradients(program, subject, calls=((2, 4), (0, 4), (3, 4)), **options):
    oracle, example = Model(program, PYTHON), arguments(1)
    function, owner = subject(Model(program, TORCH), (example[0].requires_grad_(), example[1]), **options)
    for call in calls:
        outcomes = []
        for run, module in ((oracle, oracle), (function, owner)):
            x, n = arguments(*call)
            results = [item for item in pytree.tree_leaves(run(x.requires_grad_(), n)) if item is not None]
            loss = x.sum() + sum((result * result).sum() for result in results)
            outcomes.append((results, torch.autograd.grad(loss, [x, module.weight], materialize_grads=True)))
        assert_close(outcomes[1], outcomes[0])


def name_of(function):
    return function.__name__


def slow(subject):
    return pytest.param(subject, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "subject", [captured, without_views, functionalized, exported, slow(decomposed), slow(reloaded)], ids=name_of
)
@pytest.mark.parametrize("program", PROGRAMS, ids=name_of)
def test_values_and_writes(program, subject):
    compare_values(program, subject)


@pytest.mark.parametrize("subject", [captured, compiled, functionalized, slow(exported)], ids=name_of)
@pytest.mark.parametrize("program", DIFFERENTIABLE, ids=name_of)
def test_gradients(program, subject):
    # An exported program runs PyTorch's own backward, which is wrong for a while_loop whose body never ran.
    if subject is exported and program is cond_with_numbers:
        pytest.skip("PyTorch's backward for cond fails on an integer result")
    skips_zero = subject is exported and name_of(program).startswith("while")
    compare_gradients(program, subject, calls=((2, 4), (1 if skips_zero else 0, 4), (3, 4)))


DYNAMIC = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC}, None)}


@pytest.mark.parametrize("subject", [captured, slow(reloaded)], ids=name_of)
@pytest.mark.parametrize("program", [item for item in PROGRAMS if item not in UNROLLED], ids=name_of)
def test_other_sizes(program, subject):
    compare_values(program, subject, calls=((2, 6), (0, 5), (1, 4)), **DYNAMIC)


@pytest.mark.parametrize("program", [cond_with_closures, while_with_closures, scan_of_a_cell], ids=name_of)
def test_compiled_gradients_at_other_sizes(program):
    compare_gradients(program, compiled, calls=((2, 6), (0, 5)), **DYNAMIC)


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (cond_writing_buffers_and_input, higher_order.cond),
        (while_testing_a_buffer, higher_order.while_loop),
        (scan_writing_rows_and_a_buffer, higher_order.scan),
        (map_with_scan_inside, higher_order.map_impl),
    ],
)
def test_graph_holds_the_standard_operator(program, op):
    with torch.no_grad():
        assert op in targets_of(torchpure.export(Model(program, TORCH), arguments(1)).graph_module)


def cond_on_a_size(flow, model, x, n):
    rows = x.shape[0]
    return flow.cond(rows > 4, lambda: torch.arange(rows) * 2.0, lambda: torch.ones(rows), ())


def cond_with_two_shapes(flow, model, x, n):
    y, k = flow.cond(n > 0, lambda: (x[1:] * 2, 1), lambda: (x + 1, x.shape[0]), ())
    return y.sum(0) * k, y


@pytest.mark.parametrize("subject", [captured, exported, slow(reloaded)], ids=name_of)
@pytest.mark.parametrize("program", [cond_on_a_size, cond_with_two_shapes], ids=name_of)
def test_symbols_as_predicates_and_results(program, subject):
    compare_values(program, subject, calls=((2, 6), (0, 5), (1, 3)), **DYNAMIC)


@pytest.mark.parametrize("program", [cond_with_closures, while_with_cond_inside, scan_of_a_cell], ids=name_of)
def test_backward_inside_the_program(program):
    def step(flow, model, x, n):
        with torch.enable_grad():
            loss = model.weight.sum() + pytree.tree_leaves(program(flow, model, x @ model.weight, n))[-1].sum()
            return torch.autograd.grad(loss, model.weight)

    compare_values(step, captured)


@pytest.mark.parametrize("subject", [captured, compiled], ids=name_of)
def test_gradient_of_branches_with_two_shapes(subject):
    compare_gradients(lambda flow, model, x, n: cond_with_two_shapes(flow, model, x @ model.weight, n), subject)


@pytest.mark.parametrize("program", [cond_nested, while_with_cond_inside, scan_of_a_cell], ids=name_of)
def test_functionalize_keeps_the_operator_under_a_tracer(program):
    def under_capture(model, args):
        return torchpure.capture(torchpure.functionalize(model), args), model

    def under_make_fx(model, args):
        return make_fx(torchpure.functionalize(model))(*args), model

    compare_values(program, under_capture)
    compare_values(program, under_make_fx)


def test_vmap_gives_each_sample_its_own_branch():
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.tensor([[1.0, 2], [-1, -2]])
    subjects = torchpure.capture(torch.vmap(fn), (x,)), torch.vmap(torchpure.capture(fn, (x[0],)))
    for subject in (*subjects, torch.vmap(torchpure.functionalize(fn)), torchpure.functionalize(torch.vmap(fn))):
        assert_close(subject(x), torch.stack([x[0].sin(), x[1].cos()]))


def test_counter_as_an_index():
    for subject in (captured, exported):
        compare_values(while_indexing_by_its_counter, subject)
    compare_gradients(while_indexing_by_its_counter, compiled)


def test_untracked_write_in_a_loop_leaves_the_gradient():
    def program(flow, model, x, n):
        def body(i, h):
            with torch.no_grad():
                model.total.add_(h[0])
            return i + 1, h @ model.weight + model.total[0]

        return flow.while_loop(lambda i, h: i < n, body, (zero(), x * 2))

    for subject in (captured, compiled):
        compare_gradients(program, subject)


def test_unused_operand_gets_zeros_as_in_eager():
    def fn(flag, a, b):
        return torch.cond(flag, lambda: a * 2, lambda: b * 3, ())

    args = torch.tensor(True), torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    expected = torch.autograd.grad(fn(*args).sum(), args[1:])
    assert_close(torch.autograd.grad(torchpure.capture(fn, args)(*args).sum(), args[1:]), expected)


@pytest.mark.parametrize(
    "program",
    [
        cond_writing_its_own,
        cond_returning_its_operand,
        while_with_cond_inside,
        while_writing_what_it_carries,
        scan_of_a_cell,
    ],
    ids=name_of,
)
def test_subclass_operands(program):
    def paired(count):
        x, n = arguments(count)
        return TwoTensor(x, x.clone()), n

    with torch.no_grad():
        function = torchpure.capture(Model(program, TORCH), paired(1))
        for count in (0, 2):
            outcomes = [(run(*(args := paired(count))), args) for run in (function, Model(program, PYTHON))]
            assert_close(*(pytree.tree_map_only(TwoTensor, lambda t: {"a": t.a, "b": t.b}, o) for o in outcomes))


def test_inputs_that_overlap_only_later_are_not_served_wrongly():
    def fn(flag, a, b):
        return torch.cond(flag, lambda: a.add_(1) + b, lambda: a + b, ())

    flag, pool = torch.tensor(True), torch.zeros(3)
    with pytest.raises(torchpure.GuardError):
        torchpure.capture(fn, (flag, torch.zeros(2), torch.zeros(2)))(flag, pool[:2], pool[1:])
    assert torchpure.capture(fn, (flag, pool[:2], pool[1:]))(flag, pool[:2], pool[1:]).tolist() == [2, 1]


VIEWS = [
    lambda t: t[0],
    lambda t: t[1],
    lambda t: t.t()[:, 1],
    lambda t: t.reshape(-1)[2:5],
    lambda t: t.reshape(-1)[:6:2],
    lambda t: t.detach()[-1],
]
STEPS = [
    lambda a, b: a.add_(b * 0.5),
    lambda a, b: a.copy_(b.flip(0)),
    lambda a, b: a[1:].mul_(-0.5).sum() + b,
    lambda a, b: a.sin() + b,
    lambda a, b: (a * 0.5).sub_(b),
]


def random_block(chance, flow, n, rows, depth):
    """Writes and reads random rows, some in branches and loops, and returns a new one."""
    rows = list(rows)
    for _ in range(3):
        a, b = chance.choice(rows), chance.choice(rows)
        seeds, kind = (chance.random(), chance.random()), chance.randrange(7 if depth else 3)

        def body(*given, seed=seeds[0]):
            return random_block(random.Random(seed), flow, n, [*given, *rows], depth - 1)

        if kind < 3:
            new = chance.choice(STEPS)(a, b)
        elif kind == 3:
            new = flow.cond(n > chance.randrange(3), body, functools.partial(body, seed=seeds[1]), (a, b))
        elif kind == 4:
            new = flow.while_loop(lambda i, h: i < n, lambda i, h, body=body: (i + 1, body(h)), (zero(), a))[1] + 0
        elif kind == 5:
            new = flow.scan(lambda h, row, body=body: (body(h, row), row * h), a, torch.stack([b, a]))[1].sum(0)
        else:
            new = flow.map(body, b.expand(2, 3).clone())[1]
        rows.append(new)
    return (rows[-1] + chance.choice(rows)).tanh()


@pytest.mark.parametrize("seed", [*range(12), *map(slow, range(12, 60))])
def test_random_nests_of_writes(seed):
    def program(flow, model, x, n):
        chance, y = random.Random(seed), x * 0.5
        rows = [chance.choice(VIEWS)(base) for base in (x, x, y, y, model.total)]
        return random_block(chance, flow, n, rows, depth=2), y

    compare_values(program, exported if seed % 3 == 0 else captured)


def assigns_state(flow, model, x, n):
    def first():
        model.total = model.total + 1
        return x + 1

    return flow.cond(n > 0, first, x.sin, ())


def transposes_a_closure(flow, model, x, n):
    return flow.cond(n > 0, lambda: model.total.t_().sum(), x.sum, ())


def writes_a_possible_alias(flow, model, x, n):
    return flow.cond(n > 0, lambda: x, x.sin, ()).add_(1)


def writes_in_the_test(flow, model, x, n):
    return flow.while_loop(lambda h: model.calls.add_(1) < n, lambda h: (h + 1,), (x,))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (assigns_state, "assigns `.*total`"),
        (transposes_a_closure, "changes the shape"),
        (writes_a_possible_alias, "may share memory"),
        (writes_in_the_test, "test of a while_loop writes"),
        (lambda flow, model, x, n: flow.cond(n > 0, lambda: (x + 1, x + 2), x.sin, ()), "different things"),
        (lambda flow, model, x, n: flow.cond(n > 0, x.double, x.sin, ()), "float64.* where the other"),
        (lambda flow, model, x, n: flow.while_loop(lambda h: n > 0, lambda h: (h[1:] + 1,), (x,)), "The loop carries"),
        (lambda flow, model, x, n: flow.map(lambda row: row[row > 0], x), "cannot be stacked"),
        (lambda flow, model, x, n: higher_order.print("{}", x), "print is not supported"),
    ],
)
def test_refusals_name_the_line_and_change_nothing(program, message):
    model = Model(program, TORCH)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CaptureError, match=message) as caught:
        torchpure.capture(model, arguments(1))
    assert "test_control_flow.py" in str(caught.value)
    assert_close(model.state_dict(), before)


def test_tensor_that_a_cache_carries_out_of_a_body_is_refused():
    table = functools.cache(lambda: torch.arange(2.0))
    with pytest.raises(CaptureError):
        torchpure.capture(lambda x: torch.cond(x.sum() > 0, lambda: x + table(), x.sin, ()) + table(), (torch.ones(2),))


def test_autocast_casts_a_weight_again_in_each_body():
    def program(flow, model, x, n):
        with torch.autocast("cpu"):
            return flow.cond(n > 0, lambda: x @ model.weight, lambda: x.sin() @ model.weight, ()) @ model.weight

    def step(flow, model, x, n):
        with torch.enable_grad():
            return torch.autograd.grad(model.weight.sum(), model.weight), program(flow, model, x, n).detach()

    compare_values(step, captured)


def test_compiled_backward_through_random_body_is_refused():
    def fn(flag, x):
        return torch.cond(flag, lambda: x * torch.rand(2), x.sin, ())

    args = torch.tensor(True), torch.ones(2, requires_grad=True)
    result = torchpure.capture(fn, args).compile(pure_compiler)(*args)
    with pytest.raises(CaptureError, match="random"):
        result.sum().backward()


def test_one_tensor_passed_twice_is_told_apart_in_a_body():
    def fn(flag, a, b):
        return torch.cond(flag, lambda: a - 2 * b, lambda: a * b, ())

    flag, x = torch.tensor(True), torch.ones(2)
    assert torchpure.capture(fn, (flag, x, x))(flag, x, x + 1).tolist() == [-3, -3]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slopes", torch.tensor([0.5, 0.25]))
        self.mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, device="cpu")

    def forward(self, x):
        self.slopes.mul_(2)
        x = x.transpose(1, 2)
        return flex_attention(x, x * 2, x + 1, lambda s, b, h, q, k: s + self.slopes[h] * (k - q), self.mask)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("subject", [captured, functionalized, exported], ids=name_of)
def test_flex_attention(subject):
    x = torch.randn(1, 8, 2, 16)
    expected, (function, _) = Attention()(x), subject(Attention(), (x,))
    assert_close(function(x), expected, check_stride=True)
    assert subject is functionalized or higher_order.flex_attention in targets_of(
        getattr(function, "graph_module", function)
    )


def test_associative_scan():
    def fn(x):
        return associative_scan(torch.add, x, 0, combine_mode="generic")

    x = torch.randn(5, 2)
    assert_close(torchpure.capture(fn, (x,))(x), x.cumsum(0))


@pytest.mark.parametrize(
    "call",
    [
        lambda body, x: hints_wrapper(body, (x,), {}, hints={"outer": True}),
        lambda body, x: higher_order.invoke_subgraph(body, "name", x),
        lambda body, x: torch.compiler.nested_compile_region(lambda y: body(y))(x),
        lambda body, x: higher_order.wrap(body, x),
        lambda body, x: higher_order.wrap_with_set_grad_enabled(False, body, x),
        lambda body, x: higher_order.tag_activation_checkpoint(body, x, use_reentrant=False),
        lambda body, x: torch._higher_order_ops.InvokeQuant()(body, x),
    ],
)
def test_operators_that_only_call_their_body_run_inline(call):
    body, x = torch.fx.symbolic_trace(lambda x: (x.sin().add_(1),)), torch.randn(3)
    program = torchpure.capture(lambda x: call(body, x), (x,))
    assert_close(program(x), (x.sin() + 1,))
    assert targets_of(program.graph_module) == [torch.ops.aten.sin.default, torch.ops.aten.add.Tensor]


@torch.library.custom_op("torchpure_control::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_pure_graph_can_be_captured_again():
    def program(flow, model, x, n):
        flow.cond(n > 0, lambda: double_(x[1]), lambda: None, ())
        return while_testing_a_buffer(flow, model, x, n)

    def twice(model, args):
        module, _ = exported(model, args)
        return torchpure.capture(module, args), module

    compare_values(program, twice)
