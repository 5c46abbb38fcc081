"""Every operator and module in PyTorch's test databases, against eager. A slice runs by default."""

import re

import pytest

from tests import opinfo

SLICE = [
    *("add", "abs", "neg", "cumsum", "sort", "index_add", "scatter", "diagonal", "reshape", "nonzero", "unique"),
    *("uniform", "linalg.cholesky", "nn.functional.batch_norm", "_foreach_addcdiv", "nn.GRU", "addbmm"),
]
SHARDS = 16
ATTENTION = ["nn.functional.scaled_dot_product_attention", "nn.functional.multi_head_attention_forward"]

# By name: the trials that miss, and the start of each one's verdict.
KNOWN = {
    # Eager has no derivative for the in-place form, and the program has the right one.
    **dict.fromkeys(["acosh", "asinh", "atanh"], ("in place gradients", "WRONG: call 0: eager raises")),
    # No symbol stands for a complex number, nor for a rank.
    "item": (".* torch.complex64", "declined"),
    **dict.fromkeys(["linalg.lstsq", "linalg.lstsq.grad_oriented"], ("", "declined")),
    # It would resize an argument by the values of another.
    "masked_select": ("out resized", "declined"),
    # It resizes its target beyond the argument, which an export cannot state and eager's backward pass rejects.
    "addbmm": ("in place (2|gradients)", ("declined", "WRONG: call 0: eager raises")),
    # Attention picks its kernel by strides, and the kernels round differently.
    **dict.fromkeys(ATTENTION, ("pure-no-views|decomposed", "WRONG: call 0: output 0")),
    # Eager fails where it should not: to resize an out, and on a strided gradient.
    "nn.NLLLoss": ("train pure-no-views", "WRONG: call 0: eager raises"),
    "normal.number_mean": ("out resized", "WRONG: call 0: eager raises"),
    # Eager's derivative fails `gradcheck`, and the program has the right one.
    "as_strided_scatter": ("autocast", "WRONG: call 0: gradient"),
    # Their kernels call other operators, on which autocast acts in eager. A program keeps the higher precision.
    **dict.fromkeys(
        ["nn.functional.bilinear", "linalg.pinv", "linalg.pinv.hermitian"], ("autocast", "WRONG: call 0: output")
    ),
    "linalg.polar": ("autocast", "WRONG: call 0: "),
    "_foreach_mm": ("autocast", "WRONG: call 0: eager raises"),
    # An unused call that would raise for the value of a floating-point tensor.
    "masked_fill": ("unused error", "WRONG: call 0: eager raises"),
}


def unexpected(name, count):
    label, verdict = KNOWN.get(name, ("never", ""))
    misses = opinfo.misses(name, count).items()
    return [
        f"{name}, {trial}: {why}" for trial, why in misses if not (re.match(label, trial) and why.startswith(verdict))
    ]


def names_in(shard):
    return [*opinfo.operators(), *opinfo.modules()][shard::SHARDS]


@pytest.mark.parametrize("name", SLICE)
def test_slice(name):
    assert unexpected(name, 2) == []


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_operator_and_module(shard):
    assert [miss for name in names_in(shard) for miss in unexpected(name, 3)] == []


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_inferred_layouts_are_the_kernels(shard):
    assert [miss for name in names_in(shard) for miss in opinfo.wrong_inferences(name, 8).items()] == []
