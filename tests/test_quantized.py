"""torchao's int8 models, as plain graphs whose weights stay int8."""

import io

import pytest
import torch
from torch.export import Dim
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import torchpure
from benchmarks.models import build
from tests.conformance.judge import require_pure

each_scheme = pytest.mark.parametrize("scheme", [Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig])


def quantized(scheme):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16)).eval()
    quantize_(model, scheme())
    return model


@each_scheme
@pytest.mark.parametrize("entry", [torchpure.capture, lambda fn, args: torchpure.functionalize(fn)])
def test_matches_eager(scheme, entry):
    model = quantized(scheme)
    report = torchpure.check(model, (torch.randn(20, 32),), candidate=entry(model, (torch.randn(20, 32),)))
    assert report.ok and report.eager_error is None, report


@each_scheme
def test_weights_stay_int8_in_a_saved_program(scheme):
    model, file = quantized(scheme), io.BytesIO()
    torch.export.save(torchpure.export(model, (torch.randn(20, 32),), dynamic_shapes=({0: Dim.DYNAMIC},)), file)
    program, given = torch.export.load(io.BytesIO(file.getvalue())), torch.randn(33, 32)
    require_pure(program.graph_module)
    assert {type(weight) for weight in program.state_dict.values()} == {torch.nn.Parameter}
    assert {name: w.dtype for name, w in program.state_dict.items() if w.numel() > 64} == dict.fromkeys(
        ["0.weight.qdata", "2.weight.qdata"], torch.int8
    )
    torch.testing.assert_close(program.module()(given), model(given), rtol=0, atol=0)


@each_scheme
def test_weights_stay_int8_in_onnx(scheme):
    model, given = quantized(scheme), torch.randn(33, 32)
    program = torchpure.to_onnx(model, (torch.randn(20, 32),), dynamic_shapes=({0: "rows"},))
    weights = program.model.graph.initializers
    assert {name: str(w.dtype) for name, w in weights.items() if w.const_value.size > 64} == dict.fromkeys(
        ["0.weight.qdata", "2.weight.qdata"], "INT8"
    )
    torch.testing.assert_close(program(given)[0], model(given), rtol=0, atol=5e-3)


@each_scheme
def test_a_program_follows_new_weights(scheme):
    model, other, given = quantized(scheme), quantized(scheme), torch.randn(20, 32)
    program = torchpure.capture(model, (given,))
    model.load_state_dict(other.state_dict(), assign=True)
    torch.testing.assert_close(program(given), other(given), rtol=0, atol=0)


def test_another_scheme_is_refused():
    model, given = quantized(Int8WeightOnlyConfig), torch.randn(20, 32)
    program = torchpure.capture(model, (given,))
    model[0].weight = quantized(Int8DynamicActivationInt8WeightConfig)[0].weight
    with pytest.raises(torchpure.GuardError, match=r"0\.weight"):
        program(given)


@each_scheme
def test_llama(scheme):
    model, inputs = build("llama")
    quantize_(model, scheme())
    given = inputs(2, 9)
    torch.testing.assert_close(
        torchpure.export(model, (), inputs(2, 9)).module()(**given).logits, model(**given).logits
    )


def test_a_weight_that_never_dispatches_leaves_gradients_alone():
    model, given = quantized(Int8WeightOnlyConfig), torch.randn(20, 32, requires_grad=True)
    report = torchpure.check(model, (given,), candidate=torchpure.export(model, (given,)).module())
    assert report.ok and report.eager_error is None, report
