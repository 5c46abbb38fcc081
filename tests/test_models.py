"""Unmodified Hugging Face models, against eager on inputs other than the example."""

import pytest
import torch
from torch.export import Dim

import torchpure
from benchmarks.models import ARCHITECTURES, build


def padded(inputs):
    if "attention_mask" in inputs:
        inputs["attention_mask"][0, -2:] = 0
    return inputs


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_export_matches_eager(name):
    model, inputs = build(name)
    program = torchpure.export(model, (), inputs(2, 7))
    program.validate()
    other = padded(inputs(2, 7))
    with torch.no_grad():
        torch.testing.assert_close(dict(program.module()(**other)), dict(model(**other)))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_batch_sizes_and_lengths(name):
    model, inputs = build(name)
    example = inputs(2, 7)
    dims = {
        key: {0: Dim.DYNAMIC} if value.dim() > 2 else {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for key, value in example.items()
    }
    program = torchpure.export(model, (), example, dynamic_shapes=dims)
    program.validate()
    module = program.module()
    for other in (padded(inputs(3, 5)), inputs(1, 9), inputs(4, 1)):
        with torch.no_grad():
            torch.testing.assert_close(dict(module(**other)), dict(model(**other)))


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "resnet"])
def test_training_matches_eager(name):
    model, inputs = build(name)
    report = torchpure.check(model.train(), (), inputs(3, 5))
    assert report.ok and report.eager_error is None, report
