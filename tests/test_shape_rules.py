"""The shortcuts that stand in for slow parts of PyTorch's fake tensors."""

import pytest
import torch

import torchpure
from torchpure._torch import fakes

SHAPES = [(2, 3), (1, 3), (2, 3, 4), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 1, 5), (1, 1, 1, 1), (2, 3, 1, 4, 1)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm_in_evaluation_has_the_layouts_of_eager(shape, channels_last):
    x = torch.randn(shape)
    if channels_last:
        x = x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    vectors = [torch.rand(shape[1]) + 1 for _ in range(4)]

    def function(x):
        results = torch.native_batch_norm(x, *vectors, False, 0.1, 1e-5)
        return results[0], [(tuple(result.shape), result.stride()) for result in results]

    (value, layouts), (expected, expected_layouts) = torchpure.capture(function, (x,))(x), function(x)
    torch.testing.assert_close(value, expected)
    assert layouts == expected_layouts


@pytest.mark.parametrize("bias", [(4,), (1,), (3,), (), (2, 4)])
@pytest.mark.parametrize("first", [torch.ones(2, 3), torch.ones(3, 2).t(), torch.ones(0, 3), torch.ones(2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_addmm_has_the_layout_or_the_error_of_eager(bias, first, dtype):
    def function(*operands):
        result = torch.addmm(*operands)
        return result, result.shape, result.stride()

    report = torchpure.check(function, (torch.ones(bias, dtype=dtype), first, torch.ones(4, 3).t()))
    assert report.ok, report


def test_a_fake_tensor_is_as_its_constructor_makes_it():
    mode, meta, device = fakes.new_fake_mode(), torch.empty(2, 3, device="meta").t(), torch.device("cpu")
    fakes.fake_of(mode, meta, device).constant = torch.ones(1)
    ours, theirs = fakes.fake_of(mode, meta, device), fakes.FakeTensor(mode, meta, device)
    assert (repr(ours), ours.stride(), vars(ours)) == (repr(theirs), theirs.stride(), vars(theirs))
    assert torch._C._dispatch_keys(ours) == torch._C._dispatch_keys(theirs)
