"""Ordinary Python around tensors and symbols, which reaches no operator by itself."""

import builtins
import math

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import torchpure
from tests.stateful import Session, saved_and_loaded

ROWS = ({0: Dim("rows", min=2, max=64)},)
ENTRIES = {
    "capture": torchpure.capture,
    "export": lambda *args, **options: torchpure.export(*args, **options).module(),
    "functionalize": lambda fn, args, **options: torchpure.functionalize(fn),
}
RUNNERS = ENTRIES | {
    "saved": lambda *args, **options: saved_and_loaded(torchpure.export(*args, **options)).module(),
    "onnx": lambda *args, **options: lambda x, s=Session(torchpure.to_onnx(*args, **options)): s(x)[0],  # noqa: B008
}
IDIOMS = {
    "tensor of tensors": lambda x: torch.tensor([[x[0, 0], 2], [x[1, :1], x.argmax()]]),
    "tensor of a size": lambda x: torch.tensor(x.shape[0]),
    "tensor of a shape": lambda x: torch.as_tensor(x.shape),
    "tensor of a ratio": lambda x: torch.tensor([x.shape[0] / 4, 1], dtype=torch.float64),
    "new_tensor": lambda x: x.new_tensor([x.shape[0], 3]),
    "tensor of items": lambda x: torch.tensor([x.argmax().item(), 0]),
    "tensor of a list": lambda x: torch.tensor(x[0].tolist()),
    "list index": lambda x: x[[0, x.shape[0] - 1]],
    "min": lambda x: x[: min(x.shape[0], 5)],
    "max": lambda x: x * max(x.shape),
    "max of an item": lambda x: x * max(x.argmax().item(), 2),
    "sqrt": lambda x: x / math.sqrt(x.shape[0]),
    "pow": lambda x: x * math.pow(x.shape[0], 2),
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", IDIOMS)
def test_idioms_keep_sizes_and_values_free(name, runner):
    run = RUNNERS[runner](IDIOMS[name], (torch.randn(4, 3),), dynamic_shapes=ROWS)
    for rows in (2, 4, 7):
        x = torch.randn(rows, 3)
        assert_close(run(x), IDIOMS[name](x))


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_a_tensor_of_tensors_is_a_new_leaf():
    def fn(x):
        leaf = torch.tensor([x[0], x[1]], requires_grad=True)
        return torch.tensor([x[1], x[0]]), torch.autograd.grad((leaf * leaf).sum(), leaf)

    report = torchpure.check(fn, (torch.randn(2, requires_grad=True),))
    assert report.ok, report
    assert report.eager_error is None


def test_a_tensor_of_rows_raises_as_in_eager():
    with pytest.raises(ValueError, match="only one element"):
        torchpure.capture(lambda x: torch.tensor([x[0], x[1]]), (torch.ones(2, 2),))


def test_python_gets_its_functions_back():
    before = builtins.max, builtins.min, math.pow, math.sqrt
    with pytest.raises(ValueError, match="empty"):
        torchpure.capture(lambda x: max([]), (torch.ones(2),))
    assert (builtins.max, builtins.min, math.pow, math.sqrt) == before


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_result_keeps_its_attributes(entry):
    def fn(x):
        y = x + 1
        y.unit, y.doubled = "kg", x * 2
        return y

    y = ENTRIES[entry](fn, (torch.zeros(2),))(torch.ones(2))
    assert (type(y), y.tolist(), y.unit, y.doubled.tolist()) == (torch.Tensor, [2, 2], "kg", [2, 2])
    assert vars(y).keys() == {"unit", "doubled"}


def test_a_result_that_refers_to_itself():
    def fn(x):
        y = x + 1
        y.again = y
        return y

    with pytest.raises(torchpure.CaptureError, match="`again` leads back"):
        torchpure.capture(fn, (torch.zeros(2),))


@pytest.mark.parametrize("entry", ["capture", "export"])
def test_a_lazy_module_must_have_run(entry):
    module = torch.nn.LazyLinear(3)
    with pytest.raises(torchpure.CaptureError, match="Call the module once"):
        ENTRIES[entry](module, (torch.ones(2, 4),))
    assert module.has_uninitialized_params()
    assert module(torch.ones(2, 5)).shape == (2, 3)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_scripted_submodule(entry):
    model = torch.nn.Sequential(torch.jit.script(torch.nn.Linear(4, 3)), torch.nn.ReLU(inplace=True))
    run = ENTRIES[entry](model, (torch.ones(2, 4),))
    for x in torch.randn(4, 2, 4):
        assert_close(run(x), model(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_scripted_method_that_is_called_directly(entry):
    scripted, x = torch.jit.script(torch.nn.Linear(4, 3)), torch.randn(2, 4)
    run = ENTRIES[entry](lambda x: scripted.forward(x).relu_(), (torch.ones(2, 4),))
    assert_close(run(x), scripted(x).relu())


def test_functionalize_initialises_a_lazy_module():
    def first_call(wrap):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d())
        result = wrap(module)(torch.randn(4, 5))
        result.square().sum().backward()
        return result, module.state_dict(), [weight.grad for weight in module.parameters()]

    assert_close(first_call(torchpure.functionalize), first_call(lambda module: module))


def test_a_question_about_history_is_guarded():
    program = torchpure.capture(lambda x: x + (x * 2).is_leaf, (torch.zeros(2),))
    assert program(torch.zeros(2)).tolist() == [1, 1]
    with pytest.raises(torchpure.GuardError, match="requires_grad"):
        program(torch.zeros(2, requires_grad=True))


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_attribute_of_an_argument_is_assigned_on_each_call(entry):
    def fn(x):
        x.unit = "kg"
        return x + 1

    example, given = torch.zeros(2), torch.ones(2)
    ENTRIES[entry](fn, (example,))(given)
    assert (vars(example), vars(given)) == ({}, {"unit": "kg"})
