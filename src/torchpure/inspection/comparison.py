"""What differs between two runs, in words."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchpure._torch.fakes import FakeTensor
from torchpure.inspection.copies import bytes_of, has_memory, same_bytes
from torchpure.inspection.observation import Contents, Facts, Kind, Observation, Phrase
from torchpure.tracing.holders import MISSING
from torchpure.tracing.structure import same_constant


class Difference(NamedTuple):
    kind: Kind
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.name}: {self.detail}"


class Tolerance(NamedTuple):
    """For floating-point values. None stands for the default of `torch.testing.assert_close`."""

    relative: float | None
    absolute: float | None

    def close(self, eager: torch.Tensor, candidate: torch.Tensor) -> torch.Tensor:
        if not (eager.is_floating_point() or eager.is_complex()):
            return eager == candidate
        relative, absolute = _DEFAULT_TOLERANCES.get(eager.dtype.to_real(), (0.0, 0.0))
        relative = relative if self.relative is None else self.relative
        absolute = absolute if self.absolute is None else self.absolute
        return torch.isclose(_widened(candidate), _widened(eager), relative, absolute, equal_nan=True)


_SINGLETONS = (type, enum.Enum, torch.dtype, torch.layout, torch.memory_format)
_DEFAULT_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Narrow dtypes lack kernels."""
    if tensor.dtype.to_real().itemsize >= 4:
        return tensor
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def differences(eager: Observation, candidate: Observation, tolerance: Tolerance) -> Iterator[Difference]:
    if eager.error is not None or candidate.error is not None:
        if eager.error is None or not isinstance(candidate.error, type(eager.error)):
            ends = ("returns" if run.error is None else f"raises {summary_of(run.error)}" for run in (eager, candidate))
            yield Difference("error", "the call", "eager {}, the candidate {}".format(*ends))
        return
    found = list(_among(eager.facts, candidate.facts, tolerance))
    yield from found
    reported = {difference.name for difference in found}
    for key, contents in eager.memory.items():
        if key in candidate.memory and contents.name not in reported:
            if (detail := _compare_memory(contents, candidate.memory[key], tolerance)) is not None:
                yield Difference("memory", f"the storage of {contents.name}", detail)
    for subject, trait in eager.traits.items():
        if (other := candidate.traits.get(subject, trait)) != trait:
            yield Difference(*subject, f"eager gives {trait}, the candidate {other}")
    if eager.backward_error is None and (error := candidate.backward_error) is not None:
        yield Difference("gradient", "the backward pass", f"the candidate raises {summary_of(error)}")
    elif eager.backward_error is None:
        yield from _among(eager.gradients, candidate.gradients, tolerance)


def _among(eager: Facts, candidate: Facts, tolerance: Tolerance) -> Iterator[Difference]:
    for kind, name in eager | candidate:
        first, second = eager.get((kind, name), MISSING), candidate.get((kind, name), MISSING)
        if kind == "random":
            detail = None if torch.equal(first, second) else "the candidate leaves it at another point than eager"
        else:
            detail = _compare(first, second, tolerance)
        if detail is not None:
            yield Difference(kind, name, detail)


def _compare(eager: Any, candidate: Any, tolerance: Tolerance) -> str | None:
    if type(eager) is type(candidate):
        if isinstance(eager, float | complex):
            wide = torch.complex128 if isinstance(eager, complex) else torch.float64
            # A float is often an `item()`, so it gets the tolerance of float32.
            relative, absolute = (d if t is None else t for t, d in zip(tolerance, _DEFAULT_TOLERANCES[torch.float32]))
            if Tolerance(relative, absolute).close(
                torch.tensor(eager, dtype=wide), torch.tensor(candidate, dtype=wide)
            ):
                return None
        elif hasattr(eager, "__array_interface__") and eager.dtype.kind in "fc":
            eager, candidate = torch.tensor(eager.copy()), torch.tensor(candidate.copy())
        elif _has_no_equality(type(eager)) or same_constant(eager, candidate):
            return None
    if isinstance(eager, torch.Tensor) and isinstance(candidate, torch.Tensor):
        return _compare_tensors(eager, candidate, tolerance)
    return f"eager gives {_show(eager)}, the candidate {_show(candidate)}"


def _has_no_equality(kind: type) -> bool:
    """Each run makes such an object anew, and nothing can be said about it. Classes and the like are not made anew."""
    return not any("__eq__" in vars(base) for base in kind.__mro__[:-1]) and not issubclass(kind, _SINGLETONS)


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        shape = "nested" if value.is_nested else list(value.shape)
        return f"a {str(value.dtype).removeprefix('torch.')} tensor {shape} on {value.device}"
    return value.text if isinstance(value, Phrase) else "nothing new" if value is MISSING else repr(value)[:80]


def _compare_tensors(eager: torch.Tensor, candidate: torch.Tensor, tolerance: Tolerance) -> str | None:
    def facts(tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensor.dtype, tensor.device, tensor.layout, tensor.is_nested or tensor.shape

    if facts(eager) != facts(candidate):
        return f"eager gives {_show(eager)}, the candidate {_show(candidate)}"
    if eager.is_meta or isinstance(eager, FakeTensor):
        return None
    eager, candidate = _dense(eager), _dense(candidate)
    if (
        has_memory(eager)
        and has_memory(candidate)
        and (eager.is_set_to(candidate) and eager.is_conj() == candidate.is_conj())
    ):
        return None
    return None if torch.equal(eager, candidate) else _mismatch(~tolerance.close(eager, candidate), eager, candidate)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return torch.cat([item.flatten() for item in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def _mismatch(wrong: torch.Tensor, eager: torch.Tensor, candidate: torch.Tensor) -> str | None:
    if not (count := int(wrong.sum())):
        return None
    index = tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    return (
        f"{count} of {wrong.numel()} elements differ; at {list(index)}, "
        f"eager gives {eager[index].item()!r}, the candidate {candidate[index].item()!r}"
    )


def _compare_memory(eager: Contents, candidate: Contents, tolerance: Tolerance) -> str | None:
    """Elements that eager leaves alone must keep their bits."""
    if eager.after is candidate.after or same_bytes(eager.after, candidate.after):
        return None
    if eager.after.nbytes() != candidate.after.nbytes():
        return f"eager leaves it {eager.after.nbytes()} bytes long, the candidate {candidate.after.nbytes()}"
    size = eager.dtype.itemsize
    count = min(eager.before.nbytes(), eager.after.nbytes()) // size  # What `resize_` adds is not initialised.
    before, first, second = (
        bytes_of(s)[: count * size].view(count, size) for s in (eager.before, eager.after, candidate.after)
    )
    stray = (first == before).all(1) & (second != before).any(1)
    first, second = first.view(eager.dtype).flatten(), second.view(eager.dtype).flatten()
    if (detail := _mismatch(stray & ~(first.isnan() & second.isnan()), first, second)) is not None:
        return f"the candidate changes what eager leaves alone: {detail}"
    return _mismatch(~tolerance.close(first, second), first, second)
