import pytest
import torch

import torchpure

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
