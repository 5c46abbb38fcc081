"""What Python 3.14 and 3.15 have added or compile otherwise."""

import builtins
import types
from typing import TYPE_CHECKING

import pytest
import torch
from torch import nn

import torchpure
from torchpure.tracing import bytecode

if TYPE_CHECKING:
    from torch import Tensor

FROZEN = [types.MappingProxyType, *filter(None, [getattr(builtins, "frozendict", None)])]


class Annotated(nn.Module):
    scale: float = 2.0

    def forward(self, x: Tensor, shift: Tensor) -> Tensor:
        return x.mul_(self.scale) + shift


@pytest.mark.parametrize(
    "prepare",
    [
        torchpure.capture,
        lambda module, args: torchpure.export(module, args).module(),
        lambda module, args: torchpure.functionalize(module),
        lambda module, args: torchpure.functionalize(module.forward),
    ],
)
def test_an_annotation_may_name_what_is_not_imported(prepare):
    run = prepare(Annotated(), (torch.ones(2), torch.ones(2)))
    assert run(torch.ones(2), torch.ones(2)).tolist() == [3, 3]


def test_reading_a_class_s_annotations_changes_no_state():
    class Scaled(nn.Module):
        scale: float = 2.0

        def forward(self, x):
            return x * len(type(self).__annotations__)

    assert torchpure.check(Scaled(), (torch.ones(2),))


def in_a_comprehension(x, **parts):
    return torch.cat([parts[name] for name in parts])


def in_a_generator(x, **parts):
    return torch.cat(list(parts[name] for name in parts))  # noqa: C400


def after_another_variable(x, **parts):
    return joined(x, parts.values())


def joined(x, parts):
    return torch.cat([x, *parts])


@pytest.mark.parametrize("function", [in_a_comprehension, in_a_generator, after_another_variable])
def test_the_order_of_keywords_is_guarded(function):
    x, a, b = torch.eye(3)
    program = torchpure.capture(function, (x,), {"a": a, "b": b})
    with pytest.raises(torchpure.GuardError):
        program(x, b=b, a=a)


def test_the_compiler_s_own_identity_tests_do_not_count():
    assert not bytecode.read((lambda x: x is None or all(size for size in x)).__code__).compares_identities
    assert bytecode.read((lambda x, y: x is y).__code__).compares_identities


@pytest.mark.parametrize("frozen", FROZEN)
def test_a_frozen_mapping_carries_tensors(frozen):
    def function(given):
        return frozen({"sum": given["a"].add_(1) + given["b"]})

    program = torchpure.capture(function, (frozen({"a": torch.ones(1), "b": 2}),))
    for run in (program, torchpure.functionalize(function)):
        result = run(frozen({"a": (a := torch.ones(1)), "b": 2}))
        assert type(result) is frozen and type(result["sum"]) is torch.Tensor
        assert (result["sum"].item(), a.item()) == (4, 2)
    with pytest.raises(torchpure.GuardError):
        program(frozen({"a": a, "b": 3}))


@pytest.mark.parametrize("frozen", FROZEN)
def test_state_inside_a_frozen_mapping_is_watched(frozen):
    state = frozen({"scales": [2], "log": [], "total": torch.zeros(1)})
    program = torchpure.capture(lambda x: state["total"].add_(x * state["scales"][0]), (torch.ones(1),))
    program(torch.ones(1))
    assert state["total"].item() == 2
    state["scales"][0] = 3
    with pytest.raises(torchpure.GuardError, match="scales"):
        program(torch.ones(1))
    with pytest.raises(torchpure.CaptureError, match="log"):
        torchpure.capture(lambda x: state["log"].append(1), (torch.ones(1),))
    assert state["log"] == []


def test_a_proxy_follows_its_dictionary():
    settings = {"scale": 2, "shift": torch.zeros(1)}
    proxy = types.MappingProxyType(settings)
    program = torchpure.capture(lambda x: x * proxy["scale"] + proxy["shift"], (torch.ones(1),))
    settings["shift"] = torch.ones(1)
    assert program(torch.ones(1)).item() == 3
    settings["scale"] = 5
    with pytest.raises(torchpure.GuardError, match="scale"):
        program(torch.ones(1))
