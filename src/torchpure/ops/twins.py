"""Pairs an in-place or `out=` operator with the pure one that computes the same."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.operators import Argument
from torchpure.ir.graph import Value
from torchpure.ops import exceptions
from torchpure.ops.facts import Facts, facts_of

aten = torch.ops.aten
RANDOM_FROM = getattr(aten.random_, "from")
FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def overloads_named(name: str) -> list[OpOverload]:
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return [op for op in overloads if _is_dispatched(op)]


def _is_dispatched(op: OpOverload) -> bool:
    """TorchScript registers arithmetic on Python numbers and lists under the same names."""
    try:
        op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    except RuntimeError:
        return False
    return True


def signature(arguments: Iterable[Argument], without: Sequence[str] = ()) -> list[str]:
    return [str(argument.type) for argument in arguments if argument.name not in without]


def with_same_arguments(op: OpOverload, name: str) -> OpOverload | None:
    """The overload of `name` that takes what `op` takes, outs aside, and has no out itself."""
    facts = facts_of(op)
    options = [option for option in FACTORY_OPTIONS if facts.outs and option not in facts.positions]
    wanted = signature(facts.arguments, facts.outs)
    matches = [other for other in map(facts_of, overloads_named(name)) if not other.outs]
    exact = (other.op for other in matches if signature(other.arguments) == wanted)
    loose = (other.op for other in matches if signature(other.arguments, options) == wanted)
    return next(exact, None) or next(loose, None)


@cache
def without_outs(op: OpOverload) -> OpOverload | None:
    """The operator that returns what this one puts into its outs. It may still write other arguments."""
    return with_same_arguments(op, facts_of(op).name)


@cache
def pure_twin(op: OpOverload) -> OpOverload | None:
    """Returns the operator's own results, then the new value of each written argument."""
    facts = facts_of(op)
    name = "_native_batch_norm_legit" if facts.name == "native_batch_norm" else facts.name
    if op.namespace != "aten" or name in exceptions.NO_TWIN:
        return None
    stem = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    written = exceptions.STATISTICS if facts.may_hide_writes else facts.written
    count = len(written) + sum(result.alias_info is None for result in facts.returns)
    for candidate in (f"{stem}_functional", stem):
        twin = _match_hidden_writer(candidate) if facts.may_hide_writes else with_same_arguments(op, candidate)
        if twin is not None and not facts_of(twin).written and len(facts_of(twin).returns) == count:
            return twin
    return None


def _match_hidden_writer(name: str) -> OpOverload | None:
    return next(iter(overloads_named(name)), None) if name.endswith("_functional") else None


def twin_of(facts: Facts) -> OpOverload | None:
    return without_outs(facts.op) if facts.outs else pure_twin(facts.op)


def twin_arguments(facts: Facts, twin: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments under the twin's names, with the defaults that the twin lacks or has otherwise."""
    given = facts.named(args, kwargs)
    own = [argument for argument in facts.arguments if argument.name not in facts.outs]
    options = [option for option in FACTORY_OPTIONS if option not in facts.positions]
    others = [argument for argument in facts_of(twin).arguments if argument.name not in options]
    return {
        other.name: given.get(argument.name, argument.default_value)
        for argument, other in zip(own, others)
        if argument.name in given or not other.has_default_value() or other.default_value != argument.default_value
    }


def twin_call(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Facts, list[Any], dict[str, Any]]:
    """The twin's call for this one. An out gives its dtype and device to a call that can take them."""
    if facts.op is aten.zero_.default:  # `zero` is not a core operator, and has no complex derivative.
        return facts_of(aten.fill.Scalar), [args[0], 0], {}
    if facts.op is RANDOM_FROM:  # fx cannot print an overload named `from`.
        return facts_of(aten.randint_like.low_dtype), list(args[:3]), {}
    twin = twin_of(facts)
    assert twin is not None
    named, theirs = twin_arguments(facts, twin, args, kwargs), facts_of(twin)
    if facts.outs and not isinstance(out := kwargs[facts.outs[0]], list | tuple):
        described = out.layout if isinstance(out, Value) else out
        for option in ("dtype", "device"):
            if option in theirs.positions and option not in facts.positions:
                named[option] = getattr(described, option)
        if facts.name in exceptions.COMPUTE_IN_OUT_DTYPE and named.get("dtype") is None:
            named["dtype"] = described.dtype
    return theirs, *theirs.call_form(named)


@cache
def copying_view(op: OpOverload) -> OpOverload | None:
    """The operator that copies what a view operator would alias."""
    if op is aten.reshape.default:
        return aten.view_copy.default  # It takes any strides.
    return with_same_arguments(op, f"{facts_of(op).name.removeprefix('unsafe_').replace('_unsafe_view', 'view')}_copy")
