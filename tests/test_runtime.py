"""Calling a program: generated code, guards, strides, threads and compilers."""

import gc
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim

import torchpure
from tests.test_functionalize import AddIsMultiply
from tests.test_reinplace import allocations
from torchpure import GuardError, capture
from torchpure.runtime import replay


def agrees(function, program, *args):
    report = torchpure.check(function, args, candidate=program)
    assert report.ok and report.eager_error is None, report


def look_up(table, index):
    doubled = table * 2
    return doubled[index]


def test_a_traceback_leads_to_the_users_line():
    program = capture(look_up, (torch.ones(3), torch.tensor([0])))
    with pytest.raises(IndexError) as caught:
        program(torch.ones(3), torch.tensor([7]))
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.name, last.line) == (__file__, "look_up", "return doubled[index]")
    assert "return doubled[index]" in "".join(traceback.format_exception(caught.value))


def test_text_in_arguments_stays_text():
    message = "'); raise SystemExit(\"\n"
    program = capture(lambda x: torch._assert_async(x, message), (torch.tensor(True),))
    with pytest.raises(RuntimeError, match="raise SystemExit"):
        program(torch.tensor(False))


def test_temporaries_are_freed_after_their_last_use():
    from benchmarks.runtime import peak_bytes

    def chain(x):
        for _ in range(20):
            x = x.flip(0)
        return x

    x = torch.rand(1000)
    assert peak_bytes(capture(chain, (x,)), x) == 2 * x.nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize("shape", [(), (67,)])
def test_numbers_give_the_same_bits_as_in_eager(dtype, shape):
    def function(x):
        numbers = (0.1, 3, -1e-8, 1 / 3, 16777217)
        return [y for n in numbers for y in (x + n, x - n, n - x, x * n, x / n, x.add(n, alpha=3))]

    x = (torch.randn(shape) * 9).to(dtype)
    torch.testing.assert_close(capture(function, (x,))(x), function(x), rtol=0, atol=0, equal_nan=True)


def test_a_program_lets_go_of_its_example():
    x, cache = torch.ones(3), {"rows": [torch.ones(2, 3)]}
    references = weakref.ref(x), weakref.ref(cache["rows"][0])
    program = capture(lambda x, cache: cache["rows"][0].add_(x) * 2, (x, cache))
    program(x, cache)
    del x, cache
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    examples = []
    compiled = program.compile(lambda module, example: examples.append(example) or module)
    assert [tuple(item.shape) for item in examples[0]] == [(3,), (2, 3)]
    assert compiled(torch.ones(3), {"rows": [torch.ones(2, 3)]}).tolist() == [[4] * 3] * 2
    assert len(examples) == 1


def test_a_graph_for_gradients_is_compiled_when_it_is_needed():
    graphs, layer, x = [], torch.nn.Linear(2, 2), torch.ones(2)
    compiled = capture(layer, (x,)).compile(lambda module, _: graphs.append(module) or module)
    assert graphs == []
    compiled(x).sum().backward()
    assert len(graphs) == 2


def test_threads_share_a_program():
    def function(x, y):
        x[0].add_(y)
        return (x * 2).sum(0)

    program = capture(function, (torch.zeros(4, 3), torch.ones(3)), dynamic_shapes=({0: Dim.DYNAMIC}, None))

    def work(rows):
        for step in range(60):
            x, y = torch.zeros(rows + step % 11, 3), torch.full((3,), float(rows), requires_grad=rows % 2 == 0)
            result = program(x, y)
            assert result.tolist() == [2 * rows] * 3 and result.requires_grad == y.requires_grad
            with pytest.raises(GuardError):
                program(x, torch.ones(4))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2, 6)))


def test_guards_still_hold_after_a_call_has_passed():
    x, y = torch.ones(3), torch.ones(3)
    program = capture(lambda x, y: x.add_(1) + y + torch.ones(3), (x, y))
    program(x, y)
    for context in (torch.autocast("cpu"), torch.device("meta"), AddIsMultiply()):
        with context, pytest.raises(GuardError):
            program(x, y)
    for args in ((x, x), (x, y.double()), (x, 1.0), (x[:2], y)):
        with pytest.raises(GuardError):
            program(*args)
    assert x.tolist() == [2] * 3
    assert program(x, y.requires_grad_()).requires_grad
    with torch.no_grad():
        assert not program(x, y).requires_grad


def test_an_inference_tensor_is_written_only_in_inference_mode():
    def function(x):
        for _ in range(20):
            x.add_(1)

    program = capture(function, (torch.zeros(2),))
    with torch.inference_mode():
        x = torch.zeros(2)
        program(x)
    with pytest.raises(RuntimeError, match="inference tensor"):
        program(x)
    assert x.tolist() == [20, 20]


OTHER_STRIDES = [lambda x: x.t().contiguous().t(), lambda x: x.repeat(1, 2)[:, ::2], lambda x: x[:1].expand_as(x)]
INDIFFERENT = [
    lambda x: x * 2,
    lambda x: (x.sin().relu_().t(), x.sum(0), x),
    lambda x: torch.nn.functional.linear(x + 1, torch.ones(2, 3)).view(-1),
    lambda x: torch.nn.functional.embedding((x > 0.5).long(), torch.eye(2)),
]


@pytest.mark.parametrize("function", INDIFFERENT)
@pytest.mark.parametrize("restride", OTHER_STRIDES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_other_strides_are_served(function, restride, dynamic):
    program = capture(function, (torch.rand(4, 3),), dynamic_shapes=({0: Dim.DYNAMIC},) if dynamic else None)
    for _ in range(2):
        agrees(function, program, restride(torch.rand(5 if dynamic else 4, 3)))
    agrees(function, program, restride(torch.rand(4, 3, requires_grad=True)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1),
        lambda x: x[0],
        lambda x: x.contiguous().add_(1) * 1,
        lambda x: (x * 2).view(-1) + 1,
        lambda x: (x * 2).as_strided((2,), (1,)) + 1,
        lambda x: torch.rand_like(x),
        lambda x: x * x.stride(0),
    ],
)
def test_other_strides_are_refused_where_they_matter(function):
    with pytest.raises(GuardError, match="strides"):
        capture(function, (torch.rand(4, 3),))(torch.rand(3, 4).t())


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(64, 4))

    def forward(self, x, position):
        self.cache.index_copy_(0, position, self.layer(x))
        with torch.no_grad():
            self.cache[-1] += 1
        return self.cache[:4].sum(0) * x


def test_a_cache_is_not_copied_in_grad_mode(monkeypatch):
    monkeypatch.setattr(replay, "LARGE", 0)
    model, args = Cached(), (torch.rand(1, 4), torch.tensor([2]))
    agrees(model, None, *args)
    assert max(allocations(capture(model, args), *args)) == 16


def test_batch_norm_and_in_place_layers_in_grad_mode():
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU(True))
    x = torch.randn(4, 4, 32, 32, requires_grad=True)
    agrees(model, None, x)
    assert allocations(capture(model, (x,)), x) == allocations(model, x)


def test_a_program_runs_inside_a_capture_and_on_fake_tensors():
    def function(x):
        for row in range(20):
            x[row % 3] += 0.5
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.rand(3, 2)
    program = capture(function, (x,))
    program(x.clone())
    ours, theirs = x.clone(), x.clone()
    torch.testing.assert_close((capture(lambda x: program(x), (x,))(ours), ours), (program(theirs), theirs))
    with torch._subclasses.FakeTensorMode():
        assert program(torch.empty(3, 2)).shape == (3, 2)


def rows_of_one_cache():
    cache = torch.zeros(4, 64, 256)
    rows = list(cache)

    def step(key):
        for row in rows:
            row[3].add_(key)
        return cache[:, 3].sum()

    return step, (torch.rand(256),)


def real_parts():
    return lambda x: x.real[:2].mul_(2).sum(), (torch.randn(128, 128, dtype=torch.cfloat),)


def drawn_column():
    return lambda x: x[:, 3].uniform_().sum(), (torch.zeros(256, 256),)


def running_average():
    average = torch.nn.Parameter(torch.rand(256, 256))
    return lambda new: average.data.mul_(0.9).add_(new, alpha=0.1).sum(), (torch.rand(256, 256),)


def narrower_target():
    return lambda x, y: x.add_(y).mul_(y).sum(), (torch.rand(256, 256).half(), torch.rand(256, 256))


@pytest.mark.parametrize("build", [rows_of_one_cache, real_parts, drawn_column, running_average, narrower_target])
def test_large_copies_that_re_inplacing_leaves_are_not_made(build):
    function, args = build()
    program = capture(function, args)
    agrees(function, program, *args)
    assert allocations(program, *args) == allocations(function, *args)


@pytest.mark.parametrize("write", [lambda x: x.copy_(x), lambda x: x[:0].add_(1), lambda x: x[0].copy_(x[0])])
def test_a_write_that_changes_nothing_moves_the_version(write):
    x, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (x * weight).sum()
    capture(write, (x,))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_forward_derivative_inside_a_program_writes_no_zero_tensor():
    def function(x):
        return torch.func.jvp(lambda y: (y * 2).sin(), (x,), (x * 0.5,))

    x = torch.rand(3)
    torch.testing.assert_close(capture(function, (x,))(x), function(x))


def test_a_remembered_overlap_does_not_excuse_another():
    def function(target, other):
        return target.add_(1) + other

    pool = torch.zeros(10)
    program = capture(function, (pool[:8:2], pool[1:8:2]))
    for _ in range(2):
        agrees(function, program, pool[:8:2], pool[1:8:2])
        program(pool[:8:2], pool[1:8:2])
    with pytest.raises(GuardError, match="overlap"):
        program(pool[:8:2], pool[2::2])


def test_runs_of_selects_and_slices_keep_their_meaning():
    def function(x, y):
        x[1, :, -1] = y
        x[0].narrow(1, 1, 2)[:, 1:][::2] = y[:2, None]
        x.select(-1, 0).select(0, 1)[2] = y[0]
        return x[..., 1:3][1][-2], x[:][:, :], x[1, 2, 3]

    agrees(function, None, torch.rand(2, 3, 4), torch.rand(3))


def test_an_input_whose_metadata_changes_is_not_taken_under_two_names():
    def function(first, second):
        first.unsqueeze_(0)
        return second * 2

    same = torch.ones(3)
    with pytest.raises(GuardError, match="whose metadata the program changes"):
        capture(function, (torch.ones(3), torch.ones(3)))(same, same)
    assert capture(function, (same, same))(same, same).shape == (1, 3)


def test_results_descend_from_the_written_input():
    def function(x):
        return x.mul_(2) * x

    x = torch.ones(3, requires_grad=True) * 1
    result = capture(function, (x,))(x)
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [4, 4, 4]
