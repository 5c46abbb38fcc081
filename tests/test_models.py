"""Unmodified Hugging Face models, against eager on inputs other than the example."""

import pytest
import torch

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
