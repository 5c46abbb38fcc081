"""Re-inplacing: the same results as the pure graph and eager, and no copy that eager does not make."""

import itertools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchpure
from benchmarks.runtime import peak_bytes
from benchmarks.workloads import WORKLOADS
from torchpure import reinplace
from torchpure.passes.reinplace import placement
from torchpure.runtime.inplace import remaining_copies, with_writes

aten = torch.ops.aten


class Allocations(TorchDispatchMode):
    """The sizes of the storages that calls allocate, in bytes."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {item.untyped_storage().data_ptr() for item in tree_leaves((args, kwargs)) if torch.is_tensor(item)}
        storages = [item.untyped_storage() for item in tree_leaves(result) if torch.is_tensor(item)]
        self.sizes += [storage.nbytes() for storage in storages if storage.data_ptr() not in given]
        return result


def allocations(function, *args):
    with Allocations() as mode:
        function(*args)
    return mode.sizes


def agrees(function, *args, **options):
    def candidate(*given):
        return torchpure.capture(function, given, **options)(*given)

    report = torchpure.check(function, args, candidate=candidate)
    assert report.ok and report.eager_error is None, report


@pytest.fixture
def storing_early(monkeypatch):
    """Treats small tensors as large ones are treated."""
    monkeypatch.setattr(placement, "LARGE", 0)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_allocate_no_more_than_eager(name, storing_early):
    function, args = WORKLOADS[name](40)
    agrees(function, *args)
    program = torchpure.capture(function, args)
    assert remaining_copies(program.stages) == []
    assert sum(allocations(program, *args)) <= sum(allocations(function, *args)) + 256


def one_row(x):
    x[1].add_(1)


def two_rows(x):
    x[0].add_(1)
    x[2].mul_(x[1])


def many_rows(x):
    for row in (0, 2, 3, 5):
        x[row].add_(row)


def columns(x):
    for column in range(1, 8):
        x[:, column] += x[:, column - 1]


def nested_boxes(x):
    x.mul_(2)
    for row, column in ((0, 0), (0, 3), (2, 1), (4, 4), (4, 6)):
        x[row : row + 2, column].neg_()
    x.add_(1)


def through_a_reshape(x):
    flat = x.view(-1)
    for start in (3, 17, 30):
        flat[start : start + 9].add_(1)


def through_a_chain(x):
    x.t()[1:].view(7, 2, 3)[:, 1].unsqueeze(0).clamp_(min=0)


def steps_and_diagonals(x):
    x[:, ::2].add_(1)
    x.diagonal().zero_()
    x[1::2].mul_(3)


def sweeps(x):
    for _ in range(3):
        for row in range(1, 6):
            x[row] -= x[row - 1]


def into_outs(x):
    torch.add(x[0], x[1], out=x[2])
    torch.mm(x[:2, :3], x[:3], out=x[4:6])
    torch.cumsum(x[0], 0, out=x[3])


def listed(x):
    torch._foreach_add_([x[0], x[1], x[3]], 2)


@torch.library.custom_op("test_reinplace::bump", mutates_args=("target",))
def bump(target: torch.Tensor, amount: float) -> None:
    target.add_(amount)


def custom(x):
    bump(x, 1.0)
    bump(x[2, 1:], 2.0)


WRITERS = [
    one_row,
    two_rows,
    many_rows,
    columns,
    nested_boxes,
    through_a_reshape,
    through_a_chain,
    steps_and_diagonals,
    sweeps,
    listed,
    custom,
]


@pytest.mark.parametrize("function", WRITERS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_allocate_nothing(function, dynamic):
    x = torch.randn(6, 8)
    options = {"dynamic_shapes": [{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}]} if dynamic else {}
    agrees(function, x, **options)
    assert allocations(torchpure.capture(function, (x,), **options), x) == []


@pytest.mark.parametrize("function", WRITERS)
def test_writes_to_a_temporary_allocate_only_that(function):
    def outer(x):
        y = x * 2
        function(y)
        return y

    x = torch.randn(6, 8)
    agrees(outer, x)
    assert allocations(torchpure.capture(outer, (x,)), x) == [x.nbytes]


def test_outs_allocate_nothing():
    x = torch.randn(6, 8)
    agrees(into_outs, x)
    assert allocations(torchpure.capture(into_outs, (x,), remove="mutations_and_views"), x) == []


def test_a_read_across_old_and_new_rows_is_a_view():
    def function(cache, row):
        for layer in range(4):
            cache[layer, 0, :, 20] = row
            row = cache[layer, 0, :, :21].sum(1)
        return row

    args = torch.randn(4, 2, 3, 32, 8), torch.randn(3, 8)
    agrees(function, *args)
    assert allocations(torchpure.capture(function, args), *args) == [args[1].nbytes] * 4


def test_dead_temporaries_are_used_again():
    x = torch.randn(8)
    assert allocations(torchpure.capture(lambda x: ((x * 2).sin() + 1).relu(), (x,)), x) == [x.nbytes]


def test_a_value_that_is_read_later_is_kept():
    def function(x):
        old = torch.empty_like(x[0]).copy_(x[0])
        x[0].add_(1)
        return old * 2

    agrees(function, torch.randn(3, 4))
    (copy,) = remaining_copies(torchpure.capture(function, (torch.randn(3, 4),)).stages)
    assert (copy.size, copy.reason, copy.input) == (16, "the old value is read later", 0)
    assert copy.origin.user_frame().text == "x[0].add_(1)"


def test_an_error_leaves_only_what_eager_had_written(storing_early):
    def function(x, y, z, index):
        new, joined = x + 1, torch.cat([z[1:], z[:1]])
        y.add_(1)
        picked = y[index]
        x.copy_(new)
        z.copy_(joined)
        y.add_(1)
        return picked

    x, y, z = torch.zeros(4), torch.zeros(4), torch.arange(4.0)
    program = torchpure.capture(function, (x, y, z, torch.tensor([0])))
    with pytest.raises(IndexError):
        program(x, y, z, torch.tensor([9]))
    assert (x.tolist(), z.tolist()) == ([0] * 4, [0, 1, 2, 3])
    assert y.tolist() in ([0] * 4, [1] * 4)


def test_an_assumed_branch_is_checked_before_any_write():
    def function(x):
        x.add_(1)
        return x * 2 if x.sum() > 0 else x

    program, x = torchpure.capture(function, (torch.ones(3),), assume_branches=True), torch.full((3,), -5.0)
    with pytest.raises(RuntimeError):
        program(x)
    assert x.tolist() == [-5] * 3


def test_a_write_moves_the_version_counter():
    def function(x):
        for _ in range(40):
            x[0].add_(1)

    x, weight = torch.ones(2, 2), torch.ones(2, requires_grad=True)
    program = torchpure.capture(function, (x,))
    program(x)
    loss = (x * weight).sum()
    program(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _statement(chance):
    def part(name, rows, columns):
        name = chance.choice(
            [name] * 4 + [f"{name}.t()", f"{name}.t().contiguous().t()", f"{name}.view(36).view(6, 6)"]
        )
        row, column = chance.randint(0, 6 - rows), chance.randint(0, 6 - columns)
        if chance.random() < 0.15 and columns <= 3:
            return f"{name}[{row}:{row + rows}, {column % 2}::2][:, :{columns}]"
        if chance.random() < 0.15 and "t()" not in name:
            start = chance.randint(0, 36 - rows * columns)
            return f"{name}.view(-1)[{start}:{start + rows * columns}].view({rows}, {columns})"
        return f"{name}[{row}:{row + rows}, {column}:{column + columns}]"

    size = chance.choice([(1, 6), (1, 6), (1, 6), (6, 1), (2, 2), (1, 1), (3, 6), (6, 6)])
    target, source = (part(chance.choice("xxxyzz"), *size) for _ in range(2))
    return chance.choice(
        [
            f"{target}.add_(1)",
            f"{target}.mul_({source} % 3)",
            f"{target}.copy_({source} + 1)",
            f"{target}.copy_(torch.empty{size}.copy_({source}))",
            f"kept.append(torch.empty{size}.copy_({source}))",
            f"kept.append({source} * 2)",
            f"kept.append({source} + 1); {target}.copy_(kept[-1])",
            f"{target}.copy_(torch.cat([{source}[:1], {source}[1:] + 1]))",
            f"bump({target}, 1.0)",
            f"torch.maximum({source} + 1, y[:1, :1] + 0, out={target})",
        ]
    )


def _random_program(seed):
    chance = random.Random(seed)
    start = chance.choice(["x + 1", "torch.zeros(6, 6)", "torch.empty(6, 6).copy_(y)", "x.t().contiguous()"])
    statements = [f"z, kept = {start}, []", *(_statement(chance) for _ in range(chance.randint(2, 12)))]
    returned = chance.choice(["z, kept", "z[1], [item + 1 for item in kept]", "kept"])
    return "\n    ".join(["def program(x, y):", *statements, f"return {returned}"])


def _check_random_programs(seeds, monkeypatch):
    for seed in seeds:
        monkeypatch.setattr(placement, "LARGE", seed % 2 * 1000)
        names, source = {"torch": torch, "bump": bump}, _random_program(seed)
        exec(source, names)
        ours, theirs = ([torch.arange(36.0).view(6, 6).clone(), torch.ones(6, 6).cumsum(0)] for _ in range(2))
        results, expected = torchpure.capture(names["program"], ours)(*ours), names["program"](*theirs)
        torch.testing.assert_close((results, ours), (expected, theirs), msg=f"seed {seed}\n{source}")
        storages = [item.untyped_storage().data_ptr() for item in tree_leaves((results, ours))]
        assert len(set(storages)) == len(storages), f"seed {seed}\n{source}"


def test_random_box_programs(monkeypatch):
    _check_random_programs(range(80), monkeypatch)


@pytest.mark.slow
def test_many_random_box_programs(monkeypatch):
    _check_random_programs(range(80, 1500), monkeypatch)


def branching(cache, row):
    def store(row):
        cache[3].copy_(row)
        return row + 1

    return torch.cond(row.sum() > 0, store, lambda row: row - 1, (row,))


def looping(cache, row):
    def body(index):
        cache.index_copy_(0, index.unsqueeze(0), (row * index).unsqueeze(0))
        return (index + 1,)

    return torch.while_loop(lambda index: index < 5, body, (torch.tensor(0),))


def carrying(cache, row):
    def body(index, rows):
        return index + 1, rows.index_copy(0, index.unsqueeze(0), (row * index).unsqueeze(0))

    return torch.while_loop(lambda index, _: index < 5, body, (torch.tensor(0), cache * 2))


@pytest.mark.parametrize(("function", "caches"), [(branching, 0), (looping, 0), (carrying, 1)])
@pytest.mark.parametrize("sign", [1, -1])
def test_bodies_write_in_place(function, caches, sign):
    cache, row = torch.randn(512, 16), torch.full((16,), float(sign))
    program = torchpure.capture(function, (cache, row))
    expected = cache.clone()
    outputs = program.graph_module(expected, row)
    results = tree_leaves(program(cache, row))
    torch.testing.assert_close(results, list(outputs[len(program.signature.written) :]))
    torch.testing.assert_close(cache, outputs[0] if program.signature.written else expected)
    assert peak_bytes(program, cache, row) < (caches + 0.5) * cache.nbytes


@pytest.mark.parametrize("function", WRITERS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_public_pass(function, dynamic):
    x = torch.randn(6, 8)
    options = {"dynamic_shapes": [{0: torch.export.Dim.AUTO}]} if dynamic else {}
    program = torchpure.capture(function, (x,), **options)
    (expected,) = program.graph_module(x)
    module = reinplace(program.graph_module, program.signature if dynamic else program)
    assert allocations(module, x) == []
    torch.testing.assert_close(x, expected)
    assert module(x)[0] is x


def test_the_public_pass_takes_a_rewritten_graph():
    def function(x, index):
        x[1].add_(torch.tensor([1.0, 2.0]))
        return x[index]

    x, index = torch.ones(3, 2), torch.tensor([1])
    module = torchpure.capture(function, (x, index)).graph_module
    (add,) = module.graph.find_nodes(op="call_function", target=aten.add.Tensor)
    with module.graph.inserting_after(add):
        doubled = module.graph.call_function(aten.mul.Tensor, (add, 2))
    add.replace_all_uses_with(doubled, lambda user: user is not doubled)
    module.recompile()
    rewritten = reinplace(module, {0: 0})
    assert rewritten(x, index)[1].tolist() == [[4, 6]] and x.tolist() == [[1, 1], [4, 6], [1, 1]]
    assert {aten.add_.Tensor, aten.mul_.Tensor} <= {node.target for node in rewritten.graph.nodes}
    assert reinplace(module)(x, index)[0].tolist() == [[1, 1], [10, 16], [1, 1]] and x[1].tolist() == [4, 6]
    with pytest.raises(ValueError, match="Output 1 cannot replace input 0"):
        reinplace(module, {1: 0})


def depends_on_values(x, row):
    x[row.argmax().item()] += row
    x[0].normal_()
    x.t()[1].uniform_()
    return x[x > 0], x.size(0), None


@pytest.mark.parametrize(
    ("function", "remove"),
    [(branching, "mutations"), (looping, "mutations_and_views"), (depends_on_values, "mutations")],
)
def test_the_public_pass_keeps_what_it_cannot_improve(function, remove):
    args = torch.randn(16, 16), torch.rand(16)
    program = torchpure.capture(function, args, remove=remove)
    outputs = []
    for module in (program.graph_module, reinplace(program.graph_module, program)):
        torch.manual_seed(1)
        outputs.append(module(*args))
    torch.testing.assert_close(*outputs)


def test_write_backs_that_swap_inputs():
    module = torchpure.capture(lambda x, y: (y, x), (torch.zeros(2), torch.ones(2))).graph_module
    output = module.graph.output_node()
    output.args = (tuple(module.graph.find_nodes(op="placeholder"))[::-1],)
    module.recompile()
    x, y = torch.zeros(2), torch.ones(2)
    reinplace(module, {0: 0, 1: 1})(x, y)
    assert (x.tolist(), y.tolist()) == ([1, 1], [0, 0])


@pytest.mark.slow
def test_every_elementwise_operator_on_a_dead_temporary():
    """Eager did not write there, so the in-place operator must give the very same bits."""
    from torch.testing._internal.common_methods_invocations import op_db

    reused = set()
    for info in op_db:
        if info.inplace_variant is None or "lambda" in repr(info.op):  # Those seed the generator.
            continue
        for dtype in (torch.float32, torch.bfloat16, torch.int32, torch.bool):
            if dtype not in info.supported_dtypes("cpu"):
                continue
            for sample in itertools.islice(info.sample_inputs("cpu", dtype), 0, 12, 3):

                def function(x, info=info, sample=sample):
                    return info.op(x.clone(), *sample.args, **sample.kwargs)

                if not torch.is_tensor(sample.input):
                    continue
                program = torchpure.capture(function, (sample.input,))
                operators = {node.op for node in with_writes(program.stages, True)[0].nodes}
                if operators - {node.op for node in program.stages.graph.nodes}:
                    reused.add(info.name)
                    results = program(sample.input), function(sample.input)
                    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg=f"{info.name} {dtype}")
    assert len(reused) > 70


def test_an_out_that_is_also_an_operand_needs_no_copy():
    def function(best, new):
        torch.maximum(best, new, out=best)
        torch.minimum(new[0], best[1], out=best[1])

    args = torch.randn(3, 4), torch.randn(3, 4)
    agrees(function, *args)
    assert allocations(torchpure.capture(function, args), *args) == []
