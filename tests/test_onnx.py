"""`torchpure.to_onnx`, run in ONNX Runtime against eager."""

import sys

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torchpure
from benchmarks.models import ARCHITECTURES, build
from tests import stateful
from tests.stateful import Session, Stateful, assert_same_steps, example, twins


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize("builder", stateful.BUILDERS)
def test_state_over_several_steps(builder):
    module, eager = twins(builder)
    program = torchpure.to_onnx(module, example())
    onnx.checker.check_model(program.model_proto, full_check=True)
    session = Session(program)
    assert_same_steps(session, lambda x: pytree.tree_leaves(eager(x)))
    for name, buffer in eager.named_buffers():
        assert name not in session.state or torch.allclose(session.state[name], buffer, atol=1e-5)


def test_names(tmp_path):
    program = torchpure.to_onnx(stateful.writes_argument(), example())
    program.save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert names(session.get_inputs()) == ["x", "scale"]
    assert names(session.get_outputs()) == ["result", "x.next", "scale.next"]
    graph = torchpure.to_onnx(stateful.batch_norm(), example()).model.graph
    assert set(names(graph.inputs)) == {"input", "1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert {"0.weight", "1.bias"} <= graph.initializers.keys()


def test_names_that_collide():
    class Colliding(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3))
            self.register_buffer("add", torch.zeros(3))
            self.register_buffer("result", torch.zeros(3))

        def forward(self, weight, result):
            self.add.add_(weight)
            self.result.add_(result)
            return weight, self.weight, self.add + self.result, self.add

    module, eager = twins(Colliding)
    args = torch.randn(3), torch.randn(3)
    program = torchpure.to_onnx(module, args)
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert_close(Session(program)(*args), list(eager(*args)))


def test_arguments_that_are_no_tensors():
    def function(pair, scale, *, bias):
        return {"sum": (pair[0] + pair[1]) * scale + bias, "none": None}

    x, y, bias = torch.randn(3, 4)
    program = torchpure.to_onnx(function, ([x, y], 2), {"bias": bias})
    assert names(program.model.graph.inputs) == ["pair.0", "pair.1", "bias"]
    assert names(program.model.graph.outputs) == ["result.sum"]
    assert_close(program(x, y, bias)[0], (x + y) * 2 + bias)


def test_int8_weights_stay_int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    module = nn.Sequential(nn.Linear(64, 64))
    quantize_(module, Int8WeightOnlyConfig())
    program = torchpure.to_onnx(module, (torch.randn(2, 64),))
    large = [tensor for tensor in program.model_proto.graph.initializer if list(tensor.dims) == [64, 64]]
    assert [tensor.data_type for tensor in large] == [onnx.TensorProto.INT8]
    x = torch.randn(2, 64)
    assert_close(program(x)[0], module(x))


def windows(self, x):
    y = x.clone()
    y.diagonal(-1).mul_(2)
    y[:, 0].unfold(0, 2, 1)[0].add_(1)
    self.rows[: x.shape[0]] += y
    return y.unfold(0, 2, 1).sum(-1) * x.shape[0] + torch.arange(4) / 2


@pytest.mark.parametrize("size", [Dim("rows", min=5, max=12), "rows"])
def test_dynamic_sizes(size):
    module, eager = twins(lambda: Stateful(windows, rows=torch.zeros(13, 4)))
    program = torchpure.to_onnx(module, (torch.randn(6, 4),), dynamic_shapes={"x": {0: size}})
    assert str(program.model.graph.inputs[0].shape[0]) == "rows"
    session = Session(program)
    for length in (7, 12, 5):
        x = torch.randn(length, 4)
        assert_close(session(x), [eager(x)])
    assert_close(session.state["rows"], eager.rows)


def test_diagonal_keeps_other_elements_out():
    x = torch.eye(3).masked_fill(torch.eye(3) == 0, torch.nan)
    assert_close(torchpure.to_onnx(lambda x: x.diagonal() * 1, (x,))(x)[0], torch.ones(3))


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index, y: x.scatter_(1, index, y),
        lambda x, index, y: x.scatter_reduce_(1, index, y, "mean"),
        lambda x, index, y: x.scatter_reduce_(1, index, y, "mean", include_self=False),
        lambda x, index, y: x.view(2, 2, 4).diagonal(-1, -1, 1).mul_(2),
        lambda x, index, y: x.index_put_((y > 0,), y[y > 0]),
        lambda x, index, y: x.copy_(index[0, 0]).mul_(index[0, 1] / 2),
    ],
)
def test_awkward_writes(write):
    ours, eager = twins(lambda: (torch.randn(4, 4), torch.tensor([[3, 1]]), torch.randn(4, 4)))
    assert_close((Session(torchpure.to_onnx(write, ours))(*ours), ours), ([write(*eager)], eager))


def test_branch_with_a_write():
    def step(self, x):
        return torch.cond(x.sum() > 0, lambda x: x + self.total.add_(1), lambda x: x - self.total, (x,))

    module, eager = twins(lambda: Stateful(step, total=torch.zeros(4)))
    assert_same_steps(Session(torchpure.to_onnx(module, example())), lambda x: [eager(x)], steps=8)


QUICK = ("llama", "resnet")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in ARCHITECTURES])
def test_models(name, monkeypatch):
    monkeypatch.delattr(ExportedProgram, "run_decompositions")
    monkeypatch.delattr(torch.export, "export")
    model, inputs = build(name)
    if "moe" in name or name == "mixtral":
        model.set_experts_implementation("batched_mm")  # The default is an operator of transformers' own.
    program = torchpure.to_onnx(model, (), inputs(2, 7))
    other = inputs(2, 7)
    with torch.no_grad():
        assert_close(list(program(**other)), pytree.tree_leaves(model(**other)), atol=1e-4, rtol=1e-4)


def test_torch_onnx_export_takes_our_program():
    module = stateful.batch_norm().eval()
    program = torch.onnx.export(torchpure.export(module, example()), verbose=False)
    (x,) = example()
    assert_close(program(x)[0], module(x))


def test_operator_without_translation():
    with pytest.raises(torchpure.CaptureError, match=r"(?s)ONNX has no form of aten.*test_onnx.py:\d+"):
        torchpure.to_onnx(lambda x: torch.linalg.eigvalsh(x), (torch.eye(3),))


def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"torchpure\[onnx\]"):
        torchpure.to_onnx(nn.ReLU(), example())


def set_masked_columns(x):
    y = x.clone()
    y[:, x[0] > 0] = 1
    return y


def foreach_step(x):
    weights = [x * 2, x.sum(0)]
    roots = torch._foreach_sqrt(torch._foreach_abs(weights))
    torch._foreach_lerp_(weights, roots, 0.1)
    torch._foreach_addcmul_(weights, roots, roots, torch.tensor([1.0, 2.0]))
    torch._foreach_div_(weights, [2.0, 3.0])
    return weights[0] + weights[1] + sum(torch._foreach_norm(roots))


MISTRANSLATED = {
    "identity": lambda x: x,
    "negative quotient": lambda x: x * ((2 - x.shape[0]) // 3),
    "rounded size": lambda x: x * round(x.shape[0] / 3),
    "label smoothing": lambda x: nn.functional.cross_entropy(x, x.argmax(1), label_smoothing=0.1),
    "soft labels": lambda x: nn.functional.cross_entropy(x, x.softmax(1)),
    "sum of masks": lambda x: (x > 1) + (x > 0) * (x < 0.5),
    "idle squeeze": lambda x: x.squeeze(1),
    "mask in second place": set_masked_columns,
    "foreach": foreach_step,
}


@pytest.mark.filterwarnings("error:The ONNX model")
@pytest.mark.parametrize("name", MISTRANSLATED)
def test_what_the_translator_alone_gets_wrong(name):
    function = MISTRANSLATED[name]
    session = Session(torchpure.to_onnx(function, (torch.randn(4, 6),), dynamic_shapes=({0: "rows"},)))
    for x in (torch.randn(3, 6), torch.randn(7, 6)):
        assert_close(session(x)[0], function(x))


def test_an_argument_that_the_translator_ignores():
    with pytest.raises(torchpure.CaptureError, match="with `divisor_override`"):
        torchpure.to_onnx(nn.AvgPool2d(2, divisor_override=1), (torch.randn(1, 1, 4, 4),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] > 3 else x,
        lambda x: x + 1 if x.shape[0] % 2 else x,
        lambda x: x + 1 if x.shape[0] == 7 else x,
        lambda x: x + 1 if 2 * x.shape[0] >= 20 else x,
        lambda x: x[: int(x.shape[0] * 0.6)],
    ],
)
def test_a_branch_on_sizes_gets_a_warning(function):
    with pytest.warns(UserWarning, match=r"(?s)only for some sizes.*test_onnx\.py") as warnings:
        torchpure.to_onnx(function, (torch.randn(4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert __file__ in [warning.filename for warning in warnings]
