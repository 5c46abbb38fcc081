"""Jagged nested tensors, in and out, on batches other than the example."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torchpure

ENTRIES = {
    "capture": torchpure.capture,
    "functionalize": lambda fn, args, **_: torchpure.functionalize(fn),
    "export": lambda fn, args, **options: torchpure.export(fn, args, **options).module(),
}
each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


def batch(*lengths, cached=True):
    """`nested_tensor` caches the longest and the shortest length, and `nested_tensor_from_jagged` does not."""
    if cached:
        return torch.nested.nested_tensor([torch.randn(length, 8) for length in lengths], layout=torch.jagged)
    return torch.nested.nested_tensor_from_jagged(torch.randn(sum(lengths), 8), torch.tensor([0, *lengths]).cumsum(0))


def assert_same(found, expected):
    assert found.is_nested == expected.is_nested
    if expected.is_nested:
        assert found.shape == expected.shape  # The ragged size too, so the two can be added.
        found, expected = found.values(), expected.values()
    torch.testing.assert_close(found, expected)


WEIGHT = torch.linspace(-1, 1, 32).view(4, 8)
PROGRAMS = {
    "pointwise": lambda x: (x * 2).sin() + x,
    "linear": lambda x: F.linear(x, WEIGHT).relu(),
    "layer_norm": lambda x: F.layer_norm(x, (8,)),
    "values": lambda x: x.values().sum(0),
    "heads": lambda x: x.unflatten(-1, (2, 4)).transpose(1, 2) * 2,
    "last_sum": lambda x: x.sum(-1, keepdim=True),
    "ragged_sum": lambda x: x.sum(1),
    "softmax": lambda x: x.softmax(-1),
    "padded": lambda x: x.to_padded_tensor(0.0, (x.shape[0], 9, 8)),
    "chunk": lambda x: x.chunk(2, -1)[1],
    "rebuilt": lambda x: torch.nested.nested_tensor_from_jagged(x.values().cos(), x.offsets()),
}


@each_entry
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_lengths(name, cached, entry):
    program, given = entry(PROGRAMS[name], (batch(2, 5, 3, cached=cached),)), batch(7, 4, 3, cached=cached)
    assert_same(program(given), PROGRAMS[name](given))


@each_entry
@pytest.mark.parametrize("lengths", [(3, 2, 6, 4, 2), (1, 4), (0, 3, 1)])
def test_other_batch_sizes(entry, lengths):
    program, given = entry(PROGRAMS["linear"], (batch(2, 5, 3),), dynamic_shapes=({0: Dim.DYNAMIC},)), batch(*lengths)
    assert_same(program(given), PROGRAMS["linear"](given))


@each_entry
def test_made_from_plain_tensors(entry):
    def fn(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values * 2, offsets).relu()

    given = torch.randn(6, 8), torch.tensor([0, 5, 6])
    assert_same(entry(fn, (torch.randn(6, 8), torch.tensor([0, 2, 6])))(*given), fn(*given))


@each_entry
def test_two_that_share_their_offsets(entry):
    example, given = batch(2, 5, 3), batch(4, 4, 3)
    assert_same(entry(torch.add, (example, example.sin()))(given, given.cos()), given + given.cos())


@each_entry
def test_token_indices(entry):
    def indices(*lengths):
        return torch.nested.nested_tensor([torch.arange(length) for length in lengths], layout=torch.jagged)

    embedding, given = torch.nn.Embedding(9, 4).requires_grad_(False), indices(4, 1)
    assert_same(entry(embedding, (indices(2, 3),))(given), embedding(given))


def test_other_offsets_are_refused_where_the_example_shared_them():
    example = batch(2, 5, 3)
    with pytest.raises(torchpure.GuardError, match="_offsets"):
        torchpure.capture(torch.add, (example, example.sin()))(batch(2, 5, 3), batch(5, 2, 3))


@each_entry
def test_written_in_place(entry):
    given = batch(4, 2, 3)
    expected = given * 2
    assert entry(lambda x: x.mul_(2), (batch(2, 5, 3),))(given) is given
    assert_same(given, expected)


@pytest.mark.parametrize("entry", ["capture", "functionalize"])
def test_gradients(entry):
    layer, given = torch.nn.Linear(8, 4), batch(4, 2, 3).requires_grad_()
    program = ENTRIES[entry](layer, (batch(2, 5, 3).requires_grad_(),))
    found, expected = (
        torch.autograd.grad(run(given).values().square().sum(), (given, layer.weight)) for run in (program, layer)
    )
    for pair in zip(found, expected):
        assert_same(*pair)


def test_the_example_is_left_as_it_was():
    example = batch(2, 5, 3, cached=False)
    torchpure.capture(lambda x: x.to_padded_tensor(0.0), (example,))
    assert example.__tensor_flatten__()[0] == ["_values", "_offsets"]
