"""`nn.TransformerEncoder`, whose padded positions hold zeros only where eager needs no gradient."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchpure

PADDINGS = {
    "at the end": torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]]).bool(),
    "in the middle": torch.tensor([[0, 1, 0, 0], [0, 0, 1, 1]]).bool(),
    "as numbers": torch.tensor([[0, 0, 0, -2.0], [0, 0, -torch.inf, -torch.inf]]),
}
SUBJECTS = {
    "capture": torchpure.capture,
    "compile": lambda *given: torchpure.capture(*given).compile(lambda module, _: module),
    "functionalize": lambda function, *_: torchpure.functionalize(function),
}
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def encoder(**options):
    torch.manual_seed(0)
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm, **options).eval()


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("mask_check", [True, False])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("captured_with_gradients", [True, False])
def test_each_call_follows_its_own_gradient_mode(captured_with_gradients, padding, mask_check, subject):
    model, x, kwargs = encoder(mask_check=mask_check), torch.randn(2, 4, 8), {"src_key_padding_mask": PADDINGS[padding]}
    with torch.set_grad_enabled(captured_with_gradients):
        candidate = SUBJECTS[subject](model, (x,), kwargs)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            torch.testing.assert_close(candidate(x, **kwargs), model(x, **kwargs))


@pytest.mark.parametrize("gradients", [True, False])
def test_an_export_follows_the_mode_of_its_example(gradients):
    model, padding, sizes = encoder(), PADDINGS["at the end"], {1: Dim.AUTO}
    with torch.set_grad_enabled(gradients):
        program = torchpure.export(model, (torch.randn(2, 4, 8), None, padding), dynamic_shapes=(sizes, None, sizes))
        args = torch.randn(2, 3, 8), None, padding[:, 1:].contiguous()
        torch.testing.assert_close(program.module()(*args), model(*args))
