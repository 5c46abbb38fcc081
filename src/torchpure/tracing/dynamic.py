"""Records with symbols for the sizes that were declared dynamic."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, pairwise
from math import prod
from operator import mul, or_
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from torchpure._torch import expressions
from torchpure._torch.environment import GENERIC, Environment, bounds_of, kind_of_hint
from torchpure._torch.symbols import Size, expression_of, guarded, surely, surely_equal
from torchpure.errors import CaptureError
from torchpure.ir.origin import Origin, located
from torchpure.layout.layout import Layout
from torchpure.ops.inference import Shapes
from torchpure.tracing.record import Tracer
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.recording import Recording
from torchpure.tracing.small_sizes import why_not_served
from torchpure.tracing.subclasses import inner_sizes
from torchpure.tracing.trace import Trace

aten = torch.ops.aten


class Declared(NamedTuple):
    name: str
    size: torch.SymInt
    example: int
    low: int
    required: bool
    """False for `Dim.AUTO`, which may turn out static."""


class Symbols:
    """One environment, with a symbol for each dynamic size."""

    def __init__(self, declarations: dict[str, Any], names: list[str], enlarge: bool, small_auto: bool) -> None:
        self.declarations, self.names = declarations, names
        self.enlarge = enlarge
        """Whether an example of 0 or 1 is traced as if it were larger."""
        self.small_auto = small_auto
        """Whether `Dim.AUTO` makes such an example dynamic."""
        self.environment = Environment()
        self.shapes = Shapes(self.environment)
        self.sizes: dict[str, Declared] = {}
        self.integers: dict[str, Declared] = {}
        self.strides: dict[tuple[str, int], torch.SymInt] = {}

    def declare(self, recorder: Recorder, leaves: Sequence[Any]) -> list[Any]:
        declared = []
        for leaf, name in zip(leaves, self.names):
            if isinstance(leaf, torch.Tensor) and (name in self.declarations or leaf.is_nested):
                recorder.twins.declared.update(self._layouts(leaf, name))
            declared.append(leaf if isinstance(leaf, torch.Tensor) else self._integer(leaf, name))
        return declared

    def _integer(self, example: int, name: str) -> torch.SymInt:
        if name not in self.integers:
            declared = self.declarations[name]
            low, high = bounds_of(declared)
            size = self.environment.new_size(name, example, low if example >= 0 else -1, high, may_be_zero=True)
            self.integers[name] = Declared(name, size, example, low, kind_of_hint(declared) != "AUTO")
        return self.integers[name].size

    def _layouts(self, tensor: torch.Tensor, name: str) -> Iterator[tuple[int, tuple[Layout, Size]]]:
        shape: list[Size] = list(tensor.shape)
        for dim, declared in self.declarations.get(name, {}).items():
            if not isinstance(dim, int) or not -tensor.dim() <= dim < tensor.dim():
                raise ValueError(f"dynamic_shapes names dimension {dim!r} of `{name}`, which has {tensor.dim()}")
            if isinstance(shape[dim], int):
                shape[dim] = self._size(f"{name}.shape[{dim % tensor.dim()}]", declared, tensor.shape[dim])
        for part, path, own in inner_sizes(tensor, name, shape, lambda path, n: self._size(path, Dim.AUTO, n, True)):
            yield id(part), (Layout.of(part).reshaped(own, self._strides(part, own, path)), part.storage_offset())

    def _size(self, name: str, declared: Any, example: int, may_be_zero: bool = False) -> Size:
        hint = kind_of_hint(declared)
        if hint == "STATIC" or (hint == "AUTO" and example < GENERIC and not self.small_auto):
            return example
        low, high = (declared, declared) if isinstance(declared, int) else bounds_of(declared)
        if example < low or (high is not None and example > high):
            raise CaptureError(f"{name} is {example}, outside the range [{low}, {high}] declared for it. Widen that.")
        if low == high or (high is not None and high < GENERIC):
            return example
        if hasattr(declared, "root"):
            slope, constant = declared.fn(1) - declared.fn(0), declared.fn(0)
            if (example - constant) % slope:
                raise CaptureError(f"{name} is {example}, which {declared.__name__} cannot be. Change one of them.")
            size: Size = declared.fn(self._size(name, declared.root, (example - constant) // slope))
            return size
        key = name if hint else declared.__name__
        if key not in self.sizes:
            traced = max(example, GENERIC) if self.enlarge else example
            may_be_zero |= example == 0
            low = max(low, 0 if may_be_zero else 1)
            symbol = self.environment.new_size("size", traced, max(low, GENERIC), high, may_be_zero)
            self.sizes[key] = Declared(name, symbol, example, low, hint != "AUTO")
        if (first := self.sizes[key]).example != example:
            raise CaptureError(
                f"{name} and {first.name} share the Dim `{key}`, but that is {example} in one and {first.example} "
                "in the other. Give each its own Dim."
            )
        return first.size

    def _strides(self, tensor: torch.Tensor, shape: list[Size], name: str) -> list[Size]:
        """Products of sizes where the example is dense. A gap between rows gets a symbol of its own."""
        layout = Layout.of(tensor)
        strides: list[Size] = [0] * len(shape)
        reach: Size = 1
        example = 1
        for dim in reversed(range(len(shape)) if layout.contiguous else layout.order):
            stride = int(layout.strides[dim])
            if layout.contiguous or dim not in layout.long_dims or stride == example:
                strides[dim] = reach
            elif stride == 0:
                continue
            elif isinstance(reach, int):
                strides[dim], example = stride, stride
            else:
                if (name, dim) not in self.strides:
                    self.strides[name, dim] = self.environment.new_size("stride", stride, 1, None)
                    self.environment.strides.append(self.strides[name, dim])
                strides[dim], example = self.strides[name, dim], stride
            reach, example = strides[dim] * shape[dim], example * int(layout.shape[dim])
        return strides


@dataclass
class DynamicTracer(Tracer):
    declarations: dict[str, Any] = field(default_factory=dict)

    def record(self) -> Recording:
        return self.record_for(lambda recording: recording)

    def record_for[Lowered](self, lower: Callable[[Recording], Lowered]) -> Lowered:
        """An example of size 0 or 1 is tried as a larger one, then as it is, then, under `Dim.AUTO`, as static."""
        failures: list[Exception] = []
        for enlarge, small_auto in ((True, True), (False, True), (True, False)):
            symbols = Symbols(self.declarations, self.arguments.leaf_names, enlarge, small_auto)
            try:
                lowered = lower(self._record_with(symbols))
                _check_small_examples(symbols)
                return lowered
            except Exception as error:
                if all(declared.example >= GENERIC for declared in symbols.sizes.values()):
                    raise
                failures.append(error)
        raise failures[0]

    def notices_repeats(self, recording: Recording) -> bool:
        return True  # A run with one tensor for two would make their sizes equal.

    def _record_with(self, symbols: Symbols) -> Recording:
        fields = {name: getattr(self, name) for name in Tracer.__dataclass_fields__}
        tracer = replace(Tracer(**fields), declare_sizes=symbols.declare, shapes=lambda: symbols.shapes)
        recording = tracer.record()
        environment = symbols.environment
        _keep_copies(recording.trace)
        for declared in (*symbols.sizes.values(), *symbols.integers.values()):
            if declared.required and expression_of(declared.size).is_number:
                raise _pinned(environment, declared)
        _admit_small_sizes(tracer, recording, symbols)
        return recording


def _keep_copies(trace: Trace) -> None:
    """At sizes that close the gaps between rows, `reshape` would return a view."""
    for position, (copy, view) in enumerate(pairwise(trace.nodes)):
        if view.op is aten._unsafe_view.default and view.args[0] is copy.result and trace.copy_shows(position):
            layout, kept = copy.args[0].layout, list(accumulate(view.result.layout.shape, mul))
            gaps = [
                layout.strides[outer] != layout.strides[inner] * layout.shape[inner]
                for outer, inner in pairwise(layout.long_dims)
                if not any(surely_equal(prod(layout.shape[: outer + 1]), count) for count in kept)
            ]
            if not any(map(surely, gaps)):
                guarded(reduce(or_, gaps, False))


def _check_small_examples(symbols: Symbols) -> None:
    given = {_symbol(declared): declared.example for declared in symbols.sizes.values()}
    if all(example >= GENERIC for example in given.values()):
        return
    examples = symbols.environment.at(given) | given
    for condition, line in expressions.assumptions(symbols.environment, set(map(str, examples))):
        if not condition.xreplace(examples):
            cause = f"A dynamic size is 0 or 1 in the example, where {condition} fails."
            raise CaptureError(f"{cause}{line} Give a larger example.")


def _symbol(declared: Declared) -> Any:
    return expressions.forms_of(declared.size)[-1]


def _pinned(environment: Environment, declared: Declared) -> CaptureError:
    symbol = _symbol(declared)
    related = {symbol} | {
        s for guard in environment.guards if symbol in guard.expr.free_symbols for s in guard.expr.free_symbols
    }
    frames = [frame for guard, frame in environment.lines.items() if guard.free_symbols & related]
    cause = (
        f"{declared.name} is declared dynamic, but the program works only where it is {expression_of(declared.size)}."
    )
    return CaptureError(
        f"{located(cause, Origin(None, tuple(frames[-1:])))}\n"
        f"Declare it as Dim.STATIC or Dim.AUTO, or keep that line from turning the size into a Python number."
    )


def _admit_small_sizes(tracer: Tracer, recording: Recording, symbols: Symbols) -> None:
    """Sizes below the generic ones are served where the trace can be shown to hold for them too."""
    environment = symbols.environment
    for declared in symbols.sizes.values():
        symbol = _symbol(declared)
        if environment.var_to_range[symbol].lower > GENERIC:
            continue
        for size in reversed(range(declared.low, GENERIC)):
            reason = None if symbol in environment.replacements else why_not_served(tracer, recording, {symbol: size})
            if reason is not None and declared.example <= size:
                cause = f"{declared.name} is {declared.example} in the example, but at that size {reason[0]}."
                remedy = f"Declare it as Dim.STATIC, or give a larger example and declare Dim(..., min={size + 1})."
                raise CaptureError(f"{located(cause, reason[1])}\n{remedy}")
            if reason is not None:
                break
            environment.smallest[symbol] = size
    for symbol, equal in environment.replacements.items():
        if equal.is_Symbol and symbol in environment.smallest:  # A call may supply either of the two.
            environment.smallest[symbol] = max(environment.smallest[symbol], environment.smallest.get(equal, GENERIC))
