"""Wrapper subclasses, `__torch_function__` subclasses and modes, against eager."""

import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import Dim
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import torchpure
from tests.subclass_kinds import (
    Boxed,
    Careless,
    Metres,
    Rebinding,
    Tagged,
    assert_like_eager,
    cases_in,
    metres,
    outside_of,
    pair,
    ramp,
)

aten = torch.ops.aten
LIBRARY = torch.library.Library("subclass_tests", "DEF")
ENTRIES = {
    "capture": torchpure.capture,
    "functionalize": lambda fn, args: torchpure.functionalize(fn),
    "export": lambda fn, args: torchpure.export(fn, args).module(),
}
each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


class Scaled(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight).relu()


def case_parameter():
    return Scaled(pair(2, 3)), [(ramp(4, 3),), (ramp(4, 3) - 5,)]


def case_nested_parameter():
    return Scaled(Boxed(pair(2, 3))), [(ramp(4, 3),)]


def case_inner_tensor_of_state_is_read():
    class Reader(Scaled):
        def forward(self, x):
            return x + self.weight.b

    return Reader(pair(3)), [(ramp(3),)]


def case_made_inside():
    def fn(x):
        made = TwoTensor(x * 2, x + 1)
        made[1].mul_(3)
        return made, made.a

    return fn, [(ramp(2, 3),), (ramp(2, 3) * 2,)]


def case_made_around_inputs():
    def fn(x, y):
        made = Boxed(TwoTensor(x, y))
        made.t()[0].add_(1)
        return made * 2

    return fn, [(ramp(2, 3), ramp(2, 3)), (ramp(2, 3) * 2, ramp(2, 3) * 5)]


def case_made_around_state():
    weight = ramp(3)
    return (lambda x: Boxed(weight) * x), [(ramp(3),)]


def case_output_views_an_input():
    return (lambda x: (x[1:, ::2].t(), x, x.a[0])), [(pair(4, 6),), (pair(4, 6),)]


def case_careless_subclass_is_written_through_a_view():
    def fn(x):
        x[:, 1].mul_(2)
        return x + 1

    return fn, [(Careless(ramp(4, 6)[1:, ::2]),)]


def case_both_parts_are_one_tensor():
    shared = ramp(3)
    return (lambda x: x.add_(1) * 2), [(TwoTensor(shared, shared),), (pair(3),)]


def case_parts_overlap():
    pool = ramp(6)
    return (lambda x: x.mul_(2) + 1), [(TwoTensor(pool.view(2, 3), pool.view(2, 3)),), (pair(2, 3),)]


def case_out_argument():
    return (lambda x, out: torch.mul(x, 2, out=out)), [(pair(2, 3), pair(3, 2, view=torch.t))]


def case_list_of_subclasses():
    def fn(x, y):
        torch._foreach_mul_([x, y], 2)
        return torch.cat([x, y]).split(1)

    return fn, [(pair(2, 3), pair(2, 3))]


def case_gradient_of_an_input():
    return (lambda x, y: (x.sin() * y).sum(0)), [(pair(2, 3).requires_grad_(), ramp(3))]


def case_gradient_of_a_plain_input_through_a_subclass():
    return (lambda x, y: (x * y).cos()), [(pair(2, 3), ramp(3).requires_grad_())]


def case_requires_grad_is_read():
    return (lambda x: x * (2 if (x + 1).requires_grad else 3)), [(pair(3).requires_grad_(),), (pair(3),)]


def case_leaf_is_written_raises():
    return (lambda x: x.add_(1)), [(pair(3).requires_grad_(),)]


def case_transposed_in_place():
    return (lambda x: x.t_() + 1), [(pair(2, 3),), (pair(2, 3),)]


def case_nested_unsqueezed_in_place():
    return (lambda x: x.unsqueeze_(0)[0, 1].add_(1)), [(Boxed(pair(2, 3)),)]


def case_intermediate_transposed_in_place():
    def fn(x):
        y = (x + 1).t_()
        return y, y.shape, y.stride()

    return fn, [(pair(2, 3),)]


def case_inner_tensor_is_replaced():
    return (lambda x, y: x.copy_(y / 2) + 1), [(Rebinding(ramp(3)), ramp(3) * 3)]


def case_function_subclass_input():
    return (lambda x, y: (x + y, x, x[0], type(x * 2).__name__)), [(metres(ramp(2, 3)), ramp(3))] * 2


def case_function_subclass_is_written():
    def fn(x):
        same = x.mul_(2) is x
        y = x * 1
        return same, y.mul_(3) is y, y

    return fn, [(ramp(3).as_subclass(Tagged),), (ramp(3),)]


def case_function_subclass_is_made_inside():
    def fn(x):
        made = [x.as_subclass(Metres), Metres(x * 2), torch.Tensor._make_subclass(Metres, x), Metres([1.0, 2, 3])]
        made[0].mul_(2)
        return [item + 1 for item in made], made[1].as_subclass(torch.Tensor) + 1, made[0]

    return fn, [(ramp(3),), (ramp(3) * 5,)]


def case_function_subclass_buffer():
    class Ruler(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("marks", metres(ramp(3)))

        def forward(self, x):
            self.marks.mul_(2)
            return self.marks + x

    return Ruler(), [(ramp(3),), (ramp(3),)]


def case_function_subclass_gradient():
    return (lambda x: (x.as_subclass(Metres) + x.sin()).square()), [(ramp(3).requires_grad_(),)]


def case_function_subclass_input_gradient():
    return (lambda x: (x + x.sin()).square()), [(metres(ramp(3)).requires_grad_(),)]


def case_function_subclass_through_a_custom_function():
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x + 1

        @staticmethod
        def backward(context, gradient):
            return gradient * 3

    return (lambda x: Shift.apply(x.as_subclass(Metres)) * 2), [(ramp(3).requires_grad_(),)]


def case_custom_function_in_a_composite_operator():
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

    if not hasattr(torch.ops.subclass_tests, "halve"):
        LIBRARY.define("halve(Tensor x) -> Tensor")
        LIBRARY.impl("halve", lambda x: Round.apply(x / 2), "CompositeImplicitAutograd")
    return (lambda x: torch.ops.subclass_tests.halve(x)), [(ramp(5),), (ramp(5) * 3,)]


def case_plain_operand_comes_first():
    def fn(x, y):
        torch._foreach_add_([y], [y * 2])
        return y * x

    return fn, [(pair(3), ramp(3))]


def case_parameter_is_made_inside():
    def fn(x):
        weight = torch.nn.Parameter(x, requires_grad=False)
        return weight * 2, isinstance(weight, torch.nn.Parameter)

    return fn, [(ramp(3),), (ramp(3) * 2,)]


class Rehearsing(Boxed):
    """Tries each call on fake tensors first, as DTensor does."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        with FakeTensorMode():
            assert isinstance(op(torch.empty(args[0].shape), *args[1:], **kwargs), FakeTensor)
        return super().__torch_dispatch__(op, types, args, kwargs)


def case_the_programs_own_fake_calls_are_not_recorded():
    return (lambda x: torch.rand_like(x).inner), [(Rehearsing(ramp(3)),)]


class AddSubtracts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.sub if function is torch.add else function)(*args, **kwargs or {})


class ProductsDouble(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result * 2 if op is aten.mm.default else result


def case_modes_inside():
    def fn(x):
        with AddSubtracts(), ProductsDouble():
            return torch.add(x @ x, x)

    return fn, [(ramp(2, 2),), (ramp(2, 2) * 3,)]


def case_default_device_inside():
    def fn(x):
        with torch.device("meta"):
            template = torch.ones(2, 3)
        return x + torch.ones(template.shape), str(template.device)

    return fn, [(ramp(2, 3),)]


CASES = cases_in(globals())
EXPORT_DECLINES = {
    "parts_overlap",
    "transposed_in_place",
    "nested_unsqueezed_in_place",
    "inner_tensor_is_replaced",
}


@pytest.mark.parametrize("subject", ["functionalize", "capture", "pure-no-views", "export"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, subject):
    assert_like_eager(CASES[name], subject, "declined" if subject == "export" and name in EXPORT_DECLINES else "ok")


@each_entry
@pytest.mark.parametrize("make", [lambda: pair(4, 6), lambda: Boxed(ramp(5, 6)[1:], "own"), lambda: Boxed(pair(4, 6))])
def test_outer_geometry_of_a_view_is_eagers(entry, make):
    def fn(x):
        return x[1:, ::2].t()

    assert outside_of(entry(fn, (make(),))(make())) == outside_of(fn(make()))


@pytest.mark.parametrize("entry", ["capture", "functionalize"])
def test_metadata_mutation_reaches_each_layer(entry):
    given = Boxed(pair(2, 3))
    assert ENTRIES[entry](lambda x: x.t_(), (Boxed(pair(2, 3)),))(given) is given
    layers = given, given.inner, given.inner.a, given.inner.b
    assert {(layer.shape, layer.stride()) for layer in layers} == {((3, 2), (1, 3))}


@each_entry
def test_a_write_spoils_a_saved_wrapper(entry):
    given = pair(3)
    loss = (ramp(3).requires_grad_() * given).sum()
    entry(lambda x: x.add_(1).sum(), (pair(3),))(given)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("entry", ["capture", "functionalize"])
def test_gradient_of_an_inner_tensor(entry):
    def fn(x, y):
        return x.inner.square() * y

    inner, y = ramp(3).requires_grad_(), ramp(3).requires_grad_()
    ENTRIES[entry](fn, (Boxed(inner), y))(Boxed(inner), y).sum().backward()
    torch.testing.assert_close((inner.grad, y.grad), (2 * ramp(3) ** 2, ramp(3) ** 2))


@pytest.mark.parametrize("sign", [1, -1])
def test_functionalize_has_gradients_across_a_branch_on_values(sign):
    def fn(x, y):
        early = y.exp() * sign
        made = (x * early).sin()
        early.detach().mul(2).sum().item()
        late = made * y if early.sum() > 0 else made.cos()
        return late * early[early != 0], early

    assert_like_eager(lambda: (fn, [(pair(2, 3).requires_grad_(), ramp(3).requires_grad_())]), "functionalize")


def test_exported_gradient_through_a_wrapper_raises():
    given = pair(3).requires_grad_()
    with pytest.raises(RuntimeError, match="gradient"):
        result = torchpure.export(lambda x, y: x * y, (given, ramp(3))).module()(given, ramp(3).requires_grad_())
        result.sum().backward()


@pytest.mark.parametrize("entry", ["capture", "export"])
@pytest.mark.parametrize(
    ("example", "other", "message"),
    [
        (Boxed(ramp(3)), ramp(3), "x: expected a Boxed, but got a Tensor"),
        (Boxed(ramp(3)), Careless(ramp(3)), "x: expected a Boxed, but got a Careless"),
        (Boxed(ramp(3), 1), Boxed(ramp(3), True), "x: expected the metadata"),
        (Boxed(ramp(3)), Boxed(ramp(4)), r"x.shape\[0\]: expected 3, but got 4"),
        (Boxed(pair(3)), Boxed(Boxed(ramp(3))), "x.inner: expected a TwoTensor"),
        (metres(ramp(3), unit="m"), metres(ramp(3), unit="km"), "x.unit: expected 'm', but got 'km'"),
        (metres(ramp(3)), ramp(3).as_subclass(Tagged), "x: expected a Metres, but got a Tagged"),
    ],
)
def test_type_and_metadata_are_guarded(entry, example, other, message):
    with pytest.raises(torchpure.GuardError, match=message):
        ENTRIES[entry](lambda x: x + 1, (example,))(other)


@pytest.mark.parametrize("other", [Boxed(ramp(3)), metres(ramp(3))])
def test_a_plain_program_takes_no_subclass(other):
    with pytest.raises(torchpure.GuardError, match="expected a Tensor"):
        torchpure.capture(lambda x: x + 1, (ramp(3),))(other)


def test_replaced_weights_are_found_through_their_wrapper():
    module, _ = case_inner_tensor_of_state_is_read()
    program = torchpure.capture(module, (ramp(3),))
    module.weight = torch.nn.Parameter(TwoTensor(ramp(3), ramp(3) * 7))
    with torch.no_grad():
        torch.testing.assert_close(program(ramp(3)), ramp(3) * 8)
    assert program.signature.state == ("weight.a", "weight.b")


@pytest.mark.parametrize(
    "index",
    [lambda n: n, lambda n: (..., n), lambda n: (None, slice(n), [0, 2], n), lambda n: (ramp(4) > 2, slice(n, None))],
)
def test_indexing_by_a_symbol(index):
    def fn(x, position, sized):
        x[index(position.item())] += 1
        return x[index(sized.shape[0])]

    example = ramp(4, 5, 6), torch.tensor(1), ramp(2)
    program = torchpure.capture(fn, example, dynamic_shapes=(None, None, {0: Dim("n", max=3)}))
    report = torchpure.check(fn, (ramp(4, 5, 6), torch.tensor(2), ramp(3)), candidate=program)
    assert report.ok and report.eager_error is None, report


@pytest.mark.parametrize("position", [2, -1])
def test_indexing_by_a_tensor_of_one_integer(position):
    def fn(x, n):
        x[n] = x[0, n] * 2
        x[:, n].add_(1)
        return x[n], x[:n] + 1

    program = torchpure.capture(fn, (ramp(4, 3), torch.tensor(1)))
    report = torchpure.check(fn, (ramp(4, 3), torch.tensor(position)), candidate=program)
    assert report.ok and report.eager_error is None, report


@each_entry
def test_attributes_come_back(entry):
    def fn(x):
        result = x + x.scale
        result.scale = x.scale * 2
        return result

    result = entry(fn, (metres(ramp(3), unit="m", scale=ramp(3)),))(metres(ramp(3), unit="m", scale=ramp(3) * 2))
    assert type(result) is Metres and result.unit == "m"
    torch.testing.assert_close((result.as_subclass(torch.Tensor), result.scale), (ramp(3) * 3 + 1, ramp(3) * 4))


def test_functionalize_leaves_real_subclasses_in_state():
    kept = []
    torchpure.functionalize(lambda x: kept.append(x + 1))(metres(ramp(3), unit="m"))
    assert (type(kept[0]), kept[0].unit, kept[0].tolist()) == (Metres, "m", [3, 4, 5])


@pytest.mark.parametrize("entry", ["capture", "functionalize"])
def test_a_function_mode_around_the_program(entry):
    with AddSubtracts():
        result = ENTRIES[entry](lambda x: torch.add(x * 3, x) + x, (ramp(3),))(ramp(3))
    torch.testing.assert_close(result, ramp(3) * 3)


class OwnData(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return op(*args, **kwargs or {})


@each_entry
def test_a_subclass_that_cannot_be_flattened(entry):
    given = torch.Tensor._make_subclass(OwnData, ramp(3))
    for fn, argument in ((lambda x: x + 1, given), (lambda x: torch.Tensor._make_subclass(OwnData, x), ramp(3))):
        with pytest.raises(torchpure.CaptureError, match=r"(?s)OwnData.*implement __tensor_flatten__"):
            entry(fn, (argument,))(argument)


@each_entry
def test_a_subclass_that_contains_itself(entry):
    given = Boxed(ramp(3))
    given.inner = given
    with pytest.raises(torchpure.CaptureError, match=r"(?s)contains itself.*Boxed.__tensor_flatten__"):
        entry(lambda x: x + 1, (given,))(given)


@each_entry
def test_a_function_subclass_inside_a_wrapper_is_declined(entry):
    given = Boxed(metres(ramp(3)))
    with pytest.raises(torchpure.CaptureError, match="Metres, which has its own __torch_function__"):
        entry(lambda x: x + 1, (given,))(given)


def test_replaced_state_keeps_its_attributes():
    module = torch.nn.Module()
    module.marks = metres(ramp(3), scale=2)
    program = torchpure.capture(lambda: module.marks * module.marks.scale, ())
    module.marks = metres(ramp(3), scale=3)
    with pytest.raises(torchpure.GuardError, match="marks"):
        program()


def test_assigning_inside_a_wrapper_is_declined_and_undone():
    def fn(x):
        x.inner = x.inner * 2
        return x + 1

    given = Boxed(inner := ramp(3))
    with pytest.raises(torchpure.CaptureError, match="assigns a tensor inside it"):
        torchpure.capture(fn, (given,))
    assert given.inner is inner


@pytest.mark.parametrize("make", [pair, lambda *shape: Boxed(pair(*shape)), lambda *shape: metres(ramp(*shape))])
@pytest.mark.parametrize("entry", [torchpure.capture, lambda *a, **k: torchpure.export(*a, **k).module()])
def test_dynamic_shapes(entry, make):
    def fn(x):
        x[:, 1].mul_(x.shape[0])
        return (x + 1)[1:].t()

    program = entry(fn, (make(4, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))
    report = torchpure.check(fn, (make(7, 3),), candidate=program, ignore=["gradient", "aliasing"])
    assert report.ok and report.eager_error is None, report
    assert outside_of(program(make(5, 3)))[:2] == outside_of(fn(make(5, 3)))[:2]


def test_a_saved_program_has_the_flat_signature():
    file = io.BytesIO()
    torch.export.save(torchpure.export(Scaled(pair(2, 3)), (pair(4, 3),)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert list(loaded.state_dict) == ["weight.a", "weight.b"]
    given = pair(4, 3)
    expected = Scaled(pair(2, 3))(given)
    torch.testing.assert_close(loaded.module()({"a": given.a, "b": given.b}), {"a": expected.a, "b": expected.b})


class Wrap(torch.autograd.Function):
    forward = staticmethod(lambda context, x: TwoTensor(x * 2, x * 2))
    backward = staticmethod(lambda context, gradient: gradient.a * 2)


class Unwrap(torch.autograd.Function):
    forward = staticmethod(lambda context, pair: pair.a + 0)
    backward = staticmethod(lambda context, gradient: TwoTensor(gradient, gradient))


def test_gradient_through_a_wrapper_that_only_custom_functions_meet():
    def fn(x):
        return Unwrap.apply(Wrap.apply(x)) + x

    x = torch.randn(3, requires_grad=True)
    for candidate in (torchpure.capture(fn, (x,)), torchpure.functionalize(fn)):
        assert torch.autograd.grad(candidate(x).sum(), x)[0].tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="derivative"):
        torchpure.export(fn, (x,)).module()(x).sum().backward()
