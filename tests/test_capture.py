"""`capture` and its programs: structure, state, guards, and what capturing leaves alone."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchpure
from torchpure import CaptureError, GuardError
from torchpure.tracing import recorder

aten = torch.ops.aten


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape).clone()


def targets(program):
    return [node.target for node in program.graph_module.graph.nodes if node.op == "call_function"]


def assert_matches(function, *args, candidate=None, **kwargs):
    report = torchpure.check(function, args, kwargs, candidate=candidate)
    assert report.ok and report.eager_error is None, report


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    scale: float


def test_containers_and_objects_go_in_and_out():
    def function(pair, *rest, options, batch):
        pair.left.add_(options["bias"][0])
        return {"pair": Pair(pair.right, rest[0] * 2), "batch": Batch(batch.rows * batch.scale, 1.0), "none": None}

    assert_matches(function, Pair(ramp(2), ramp(2)), ramp(3), options={"bias": [ramp(2)]}, batch=Batch(ramp(2), 3.0))


def test_arguments_may_be_passed_by_name_or_position():
    program = torchpure.capture(lambda x, y: x - y, (ramp(2),), {"y": ramp(2)})
    assert program(y=ramp(2), x=ramp(2) * 3).tolist() == program(ramp(2) * 3, ramp(2)).tolist() == [2, 4]


def test_changes_to_an_argument_container_are_repeated():
    def function(rows, table):
        rows.append(rows[0] + 1)
        table["count"] += 1
        del table["old"]
        return rows

    rows, table = [ramp(2)], {"count": 0, "old": ramp(1)}
    program = torchpure.capture(function, (rows, table))
    assert len(rows) == 1 and list(table) == ["count", "old"] and table["count"] == 0
    assert program(rows, table) is rows
    assert rows[1].tolist() == [2, 3] and table == {"count": 1}


def test_an_object_returned_twice_is_one_object():
    def function(x):
        rows = [x + 1]
        return rows, rows

    first, second = torchpure.capture(function, (ramp(2),))(ramp(2))
    assert first is second


def test_composites_stay_whole_where_they_are_pure():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Dropout(), nn.LayerNorm(3), nn.Linear(3, 3)).eval()
    expected = [aten.conv2d.default, aten.batch_norm.default, aten.layer_norm.default, aten.linear.default]
    assert targets(torchpure.capture(model, (ramp(1, 2, 3, 3),))) == expected


def test_signature_names_writes_state_and_aliases():
    norm = nn.BatchNorm1d(3)

    def function(x, out):
        out[0] = norm(x).sum(0)
        return out[1]

    signature = torchpure.capture(function, (ramp(2, 3), ramp(2, 3))).signature
    assert set(signature.written) == {"out", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}
    assert "norm.weight" in signature.state
    assert [(output.kind, output.aliases) for output in signature.outputs][-1] == ("result", "out")


def test_filling_rows_costs_one_cat():
    def function(y):
        for t in range(1, len(y)):
            y[t] += 0.5 * y[t - 1]

    found = collections.Counter(targets(torchpure.capture(function, (ramp(50, 2),))))
    assert found[aten.cat.default] == 1 and not found[aten.select_scatter.default]
    assert_matches(function, ramp(50, 2))


def test_filling_elements_and_interlocking_blocks():
    def elements(y):
        for i in range(4):
            for j in range(4):
                y[i, j] = y[i - 1, j] + y[i, j - 1]

    def pinwheel(y):
        y[:1, :3], y[:3, 3:], y[3:, 1:], y[1:, :1] = 1, 2, 3, 4

    assert_matches(elements, ramp(4, 4))
    assert_matches(pinwheel, ramp(4, 4))


@pytest.mark.parametrize("fails", [False, True])
def test_capture_leaves_everything_as_it_was(fails):
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.level = nn.BatchNorm1d(3), nn.Buffer(ramp(3))

        def forward(self, x):
            self.level = self.level + self.norm(x.add_(torch.rand(3)).t_().t_()).sum(0)
            if fails:
                torch.set_grad_enabled(False)
                raise KeyError("mine")

    model, x = Busy(), ramp(2, 3)
    tensors = {**model.state_dict(keep_vars=True), "x": x}
    before = {name: (tensor.clone(), tensor._version) for name, tensor in tensors.items()}
    stream = torch.get_rng_state()
    with pytest.raises(KeyError, match="mine") if fails else torch.enable_grad():
        torchpure.capture(model, (x,))
    assert model.level is tensors["level"] and torch.equal(torch.get_rng_state(), stream) and torch.is_grad_enabled()
    for name, (values, version) in before.items():
        assert torch.equal(tensors[name], values) and tensors[name]._version == version


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((ramp(3, 3), [1, "a"]), r"x: expected shape \(2, 3\), but got \(3, 3\)"),
        ((ramp(2, 3).double(), [1, "a"]), "expected dtype torch.float32, but got torch.float64"),
        ((ramp(2, 3).to("meta"), [1, "a"]), "expected device cpu, but got meta"),
        ((ramp(2, 3), [2, "a"]), "options.0: expected 1, but got 2"),
        ((ramp(2, 3), [1.0, "a"]), "expected 1, but got 1.0"),
        ((ramp(2, 3), (1, "a")), "expected a list, but got a tuple"),
        ((ramp(2, 3), [1]), "expected 2 items, but got 1"),
        ((3, [1, "a"]), "expected a tensor, but got 3"),
        ((ramp(2, 3),), "Expected the arguments"),
    ],
)
def test_other_arguments_raise_before_any_write(args, message):
    total = torch.zeros(())
    program = torchpure.capture(lambda x, options: total.add_(x.sum() * options[0]), (ramp(2, 3), [1, "a"]))
    with pytest.raises(GuardError, match=message):
        program(*args)
    assert total == 0


def test_python_state_is_guarded_and_tensors_are_found_again():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    program = torchpure.capture(model.eval(), (ramp(2),))
    model[0].weight = nn.Parameter(ramp(2, 2))
    assert torch.equal(program(ramp(2)), model(ramp(2)))
    with pytest.raises(GuardError, match="training: expected False, but got True"):
        model.train(), program(ramp(2))
    model.eval()
    with model[0].register_forward_hook(lambda *_: ramp(2)), pytest.raises(GuardError, match="_forward_hooks"):
        program(ramp(2))
    assert torch.equal(program(ramp(2)), model(ramp(2)))


def test_sharing_is_guarded_only_where_it_matters():
    def reads_first(target, other):
        doubled = other * 2
        target.add_(1)
        return doubled

    def reads_last(target, other):
        target[:2].add_(1)
        return other * 2

    pool = ramp(8)
    assert_matches(reads_first, pool[:4], pool[1:5], candidate=torchpure.capture(reads_first, (ramp(4), ramp(4))))
    assert_matches(reads_first, ramp(4), ramp(4), candidate=torchpure.capture(reads_first, (pool[:4], pool[1:5])))
    program = torchpure.capture(reads_last, (ramp(4), ramp(4)))
    assert_matches(reads_last, pool[:4], pool[2:6], candidate=program)
    with pytest.raises(GuardError, match="overlap"):
        program(pool[:4], pool[1:5])


def test_one_tensor_passed_twice():
    x = ramp(2)
    assert torchpure.capture(torch.sub, (x, x))(x, x * 3).tolist() == [-2, -4]
    program = torchpure.capture(lambda a, b: a + 1 if a is b else b, (x, x))
    assert program(x, x).tolist() == [2, 3]
    with pytest.raises(GuardError, match="the same tensor"):
        program(x, x.clone())


def is_same(first, second):
    return first is second


@pytest.mark.parametrize("shapes", [None, [{0: torch.export.Dim.DYNAMIC}] * 2])
@pytest.mark.parametrize("same", [is_same, lambda a, b: id(a) == id(b)])
def test_a_function_that_tells_two_arguments_apart_is_not_given_one_for_both(same, shapes):
    x, y = ramp(2), ramp(2) * 3
    program = torchpure.capture(lambda a, b: a + 1 if same(a, b) else b * 1, (x, y), dynamic_shapes=shapes)
    assert program(x, x[:]).tolist() == [1, 2]
    with pytest.raises(GuardError, match="compares identities"):
        program(x, x)


def test_a_function_that_tells_an_argument_from_its_state_is_not_given_that():
    weight = ramp(2)
    program = torchpure.capture(lambda x: x if x is weight else x + weight, (ramp(2),))
    with pytest.raises(GuardError, match="compares identities"):
        program(weight)


def test_other_comparisons_of_identity_need_no_distinct_arguments():
    x = ramp(2)
    program = torchpure.capture(lambda a, b: a + b if a.dtype is b.dtype else a, (x, x * 3))
    assert program(x, x).tolist() == [2, 4]
    program = torchpure.capture(lambda a, b, c: a + 1 if a is b is c else b, (x, x, x))
    assert program(x, x, x).tolist() == [2, 3]


def test_numpy_arrays_that_overlap():
    def function(first, second):
        first.mul_(2)
        return second + 1

    array = np.arange(6, dtype=np.float32)
    assert_matches(function, torch.from_numpy(array[:4]), torch.from_numpy(array[2:]))


CALLS = 0


def count_in_a_global(x):
    global CALLS
    CALLS += 1
    return x


class Keeper(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.seen, self.table, self.last = step, 0, [], None, None
        self.pair = (ramp(2), ramp(2))

    def forward(self, x):
        return self.step(self, x)


def count(self, x):
    self.count += 1
    return x


@pytest.mark.parametrize(
    ("function", "name"),
    [(count_in_a_global, "CALLS"), (Keeper(count), "count"), (Keeper(lambda self, x: self.seen.append(x)), "seen")],
)
def test_side_effects_are_declined_by_name(function, name):
    with pytest.raises(CaptureError, match=f"changes `{name}"):
        torchpure.capture(function, (ramp(2),))
    assert getattr(function, "count", CALLS) == 0 and not getattr(function, "seen", [])


def make_table(self, x):
    if self.table is None:
        self.table = torch.arange(2.0).mul_(3)
    return x + self.table


def make_total(self, x):
    if self.table is None:
        self.table = torch.zeros(2)
    return self.table.add_(x) * 2


def keep_last(self, x):
    self.last = x * 2
    return self.last + 1


def rebind_pair(self, x):
    self.pair = (self.pair[1] + x, self.pair[0])
    return self.pair[0] * 2


@pytest.mark.parametrize("step", [make_table, make_total, keep_last, rebind_pair])
def test_lazy_state_and_rebinding_follow_eager(step):
    model, reference = Keeper(step), Keeper(step)
    program = torchpure.capture(model, (ramp(2),))
    assert model.table is None and model.last is None
    for scale in (1, 2, 3):
        assert torch.equal(program(ramp(2) * scale), reference(ramp(2) * scale))
    for name in ("table", "last", "pair"):
        torch.testing.assert_close(getattr(model, name), getattr(reference, name))


def test_a_cache_of_the_first_input_is_declined():
    def remember(self, x):
        self.table = x * 2 if self.table is None else self.table
        return self.table + x

    with pytest.raises(CaptureError, match="`table`"):
        torchpure.capture(Keeper(remember), (ramp(2),))


def test_an_endless_loop_ends_at_the_limit(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    assert recorder.OPERATOR_LIMIT > 2_000_000
    monkeypatch.setattr(recorder, "OPERATOR_LIMIT", 500)
    with pytest.raises(CaptureError, match=r"(?s)over 500 operators.*x = x \+ 1"):
        torchpure.capture(endless, (ramp(2),))


def test_wrong_options_are_named():
    with pytest.raises(ValueError, match="remove must be"):
        torchpure.capture(torch.neg, (ramp(2),), remove="views")
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        torchpure.capture(torch.neg, ramp(2))


def numbers():
    yield from range(1000, 1010)


@pytest.mark.parametrize("source", [iter(range(9)), itertools.count(), numbers()])
def test_drawing_from_an_iterator_is_declined(source):
    with pytest.raises(CaptureError, match="draws from `source`"):
        torchpure.capture(lambda x: x * next(source), (ramp(2),))


def test_drawing_python_random_numbers_is_declined_and_undone():
    generator = np.random.default_rng(0)
    random.seed(0), np.random.seed(0)
    for function in (lambda x: x * random.random(), lambda x: x * np.random.rand(), lambda x: x * generator.random()):
        with pytest.raises(CaptureError, match=r"draws from `(random|np.random|generator)`"):
            torchpure.capture(function, (ramp(2),))
    assert random.random() == random.Random(0).random() and np.random.rand() == np.random.RandomState(0).rand()
    assert generator.random() == np.random.default_rng(0).random()


def test_numpy_arrays_in_the_state_are_watched():
    array = np.ones(2, dtype=np.float32)
    program = torchpure.capture(lambda x: x * torch.from_numpy(array), (ramp(2),))
    array += 1
    with pytest.raises(GuardError, match="array"):
        program(ramp(2))
    with pytest.raises(CaptureError, match="changes `array`"):
        torchpure.capture(lambda x: x * float(np.add(array, 1, out=array)[0]), (ramp(2),))
    assert array.tolist() == [2, 2]


def test_a_global_that_only_shares_an_attribute_s_name_is_no_state(monkeypatch):
    monkeypatch.setitem(globals(), "shape", 1)
    program = torchpure.capture(lambda x: x * x.shape[0], (ramp(2),))
    monkeypatch.setitem(globals(), "shape", 2)
    assert program(ramp(2)).tolist() == [2, 4]


def test_a_branch_on_the_gradient_mode_is_guarded():
    program = torchpure.capture(lambda x: x * 2 if torch.is_grad_enabled() else x * 3, (ramp(2),))
    assert program(ramp(2)).tolist() == [2, 4]
    with torch.no_grad(), pytest.raises(GuardError, match="is_grad_enabled"):
        program(ramp(2))


def test_detaching_an_argument_in_place_is_declined():
    with pytest.raises(CaptureError, match=r"detaches an input in place.*\n.*x\.detach_\(\)"):
        torchpure.capture(lambda x: x.detach_() * 2, (ramp(2).requires_grad_() * 1,))


def test_a_parameter_that_the_function_makes_is_returned_as_one():
    def function(x):
        return torch.nn.Parameter(x * 2)

    for candidate in (torchpure.capture(function, (torch.ones(2),)), torchpure.functionalize(function)):
        result = candidate(torch.ones(2))
        assert (type(result), result.is_leaf, result.requires_grad) == (torch.nn.Parameter, True, True)


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("draw", [torch.nn.functional.dropout, torch.rand_like, torch.bernoulli, torch.Tensor.normal_])
def test_draws_do_not_follow_a_back_end_s_strides(draw, remove):
    class ColumnMajor(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = target(*args, **kwargs)
            return result.t().contiguous().t() if target is torch.ops.aten.sin.default else result

    def function(x):
        return draw(x.sin())

    x = torch.rand(4, 5)
    program = torchpure.capture(function, (x,), remove=remove).compile(lambda module, _: ColumnMajor(module).run)
    report = torchpure.check(function, (x,), candidate=program)
    assert report.ok, report
