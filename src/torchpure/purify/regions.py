"""Lowers branches, loops and other operators that take graphs.

Memory that a body writes is its *state*: the whole of it goes in as an operand and comes out as a result. Each branch
returns the state of both, and a loop carries it.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchpure._torch import HigherOrderOperator, OpOverload, expressions, higher_order
from torchpure._torch.symbols import SYMBOLIC
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, Value, items_in, map_nest, map_variables, variables_in
from torchpure.ir.origin import located
from torchpure.layout.layout import Layout
from torchpure.ops import control
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.passes.dead_code import remove_dead_code
from torchpure.purify import writes
from torchpure.purify.log import Log
from torchpure.purify.memory import Memory
from torchpure.tracing.control.bodies import Body
from torchpure.tracing.trace import Call, Handle, is_differentiable

if TYPE_CHECKING:
    from torchpure.purify.lowering import Lowering

Slot = tuple[Memory, object]
"""One log of a memory, by its key."""


def lower(lowering: Lowering, call: Call) -> None:
    for body in items_in(call.args, Body):
        if any(len(storage.facts.written) > count for storage, count in body.unwritten.items()):
            cause = f"A result of {call.op} may share memory with another tensor, and one of the two is written later."
            raise CaptureError(f"{located(cause, call.origin)}\nReturn a clone from the body.")
    _LOWERINGS.get(call.op, type(lowering).lower_call)(lowering, call)


class Region:
    """What the bodies of one call take from the graph around them."""

    def __init__(self, lowering: Lowering, call: Call, free: Sequence[Any], bodies: Sequence[Body]) -> None:
        self.lowering, self.call, self.bodies = lowering, call, bodies
        memories = lowering.memories
        written = [handle for handle in call.written if handle.storage in memories]
        for handle in written:
            self._open_log(memories[handle.storage], handle)
        changing = dict.fromkeys(memories[handle.storage] for handle in written)
        on_memories = [value for value in free if isinstance(value, Handle) and value.storage in memories]
        # A view can be taken of a plain value, but a window may reach beyond it.
        windowed = dict.fromkeys(memories[h.storage] for h in on_memories if h.storage.facts.windows)
        self.state = self._slots(changing)
        self.slots = self.state + self._slots(memory for memory in windowed if memory not in changing)
        whole = {handle for handle in on_memories if memories[handle.storage] in changing | windowed}
        self.plain = [value for value in free if value not in whole]
        self.values = [memory.logs[key].read(memory.root) for memory, key in self.slots]
        self.values += [lowering.operand(call, value) for value in self.plain]
        self.symbols: list[Any] = []

    def _open_log(self, memory: Memory, handle: Handle) -> None:
        """A family that a body may give a history needs its log before the body runs."""
        lowering = self.lowering
        first = lowering.log_of(memory)
        if lowering.gradients and handle.family not in memory.logs:
            start = lowering.detach(first.read(memory.root))  # type: ignore[attr-defined]
            memory.logs[handle.family] = Log(lowering.builder, memory.root, start)

    def _slots(self, memories: Any) -> list[Slot]:
        return [(memory, key) for memory in memories if self.lowering.log_of(memory) for key in memory.logs]

    def arrange(self, carried: Sequence[Any] = (), rows: Sequence[Any] = ()) -> tuple[list[Any], list[Any], list[Any]]:
        """The operands: those that a loop carries, state included; those that it runs over; and the rest."""
        lowering, count = self.lowering, len(self.state)
        carried, rows = (
            map_variables(list(nest), lambda h: lowering.operand(self.call, h)) for nest in (carried, rows)
        )
        seen: set[Value] = set()
        return (
            _separate(lowering.builder, [*carried, *self.values[:count]], seen, packed=self.is_loop),
            _separate(lowering.builder, rows, seen, packed=False),
            _separate(lowering.builder, self.values[count:], seen, packed=False),
        )

    @property
    def is_loop(self) -> bool:
        return self.call.op is not higher_order.cond

    def lower_body(self, body: Body, likes: Sequence[Any], with_state: bool = True) -> Graph:
        """`likes` describe the inputs, in the order of `arrange`. The state follows the carried outputs."""
        inner = _nested(self.lowering)
        graph, count = inner.graph, len(self.state)
        graph.inputs = list(map_variables(list(likes), _like))
        carried, state = graph.inputs[: body.carried], graph.inputs[body.carried : body.carried + count]
        rows, rest = (graph.inputs[body.carried + count :][part] for part in (slice(body.rows), slice(body.rows, None)))
        outside = [*state, *rest]
        memories = self._fork(inner, outside)
        inner.values.update(zip(self.plain, outside[len(self.slots) :]))
        for parameter, value in zip(body.inputs, [*carried, *rows]):
            if isinstance(parameter, Handle):
                inner.define(parameter, value)
        for call in body.nodes:
            _lower_one(inner, call)
        outputs = map_variables(body.outputs, inner.read)
        new_state = [memories[memory].logs[key].read(memory.root) for memory, key in self.state] if with_state else []
        cut = body.carried if self.is_loop else len(outputs)
        outputs[cut:cut] = new_state
        graph.outputs = _separate(inner.builder, outputs, {*variables_in(graph.inputs)}, packed=True)
        if getattr(inner, "doubtful", None):
            self.lowering.doubtful += [v for v in self.values if v.differentiable]  # type: ignore[attr-defined]
        return remove_dead_code(graph)

    def _fork(self, inner: Lowering, values: Sequence[Value]) -> dict[Memory, Memory]:
        """Gives the body its own logs of the memories that it takes whole."""
        forks: dict[Memory, Memory] = {}
        for (memory, key), value in zip(self.slots, values):
            if memory not in forks:
                forks[memory] = copy.copy(memory)
                forks[memory].logs = {}
                inner.memories.update((member.storage, forks[memory]) for member in memory.members)
            forks[memory].logs[key] = Log(inner.builder, memory.root, value)
        return forks

    def lower_loop(self, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> tuple[Graph, list[Any]]:
        """Lowers again until each carried input is as differentiable as its output. Returns what the inputs are like."""
        likes = [_like(item) if isinstance(item, Value) else symbol for item, symbol in zip(carried, body.inputs)]
        likes = likes[: body.carried] + [_like(item) for item in carried[body.carried :]]
        while True:
            graph = self.lower_body(body, [*likes, *others])
            pairs = zip(variables_in(likes), variables_in(graph.outputs[: len(likes)]))
            gained = [like for like, output in pairs if output.differentiable and not like.differentiable]
            if not gained:
                return graph, [*likes, *others]
            for like in gained:
                like.differentiable = True

    def pass_symbols(self, *graphs: Graph) -> list[Any]:
        """The symbols from outside that the graphs need, which become their last inputs."""
        shapes = self.lowering.trace.shapes
        if not shapes.has_symbols:
            return []
        needed = sorted(set().union(*map(_free_symbols, graphs)), key=str)
        symbols = [expressions.wrap(shapes.environment, symbol) for symbol in needed]
        if not all(symbol.is_integer for symbol in needed):
            cause = f"The body of {self.call.op} uses a float that was read from a tensor outside it."
            raise CaptureError(f"{located(cause, self.call.origin)}\nUse the tensor, or call `item()` in the body.")
        for graph in graphs:
            graph.inputs = graph.inputs + symbols
        return symbols

    def finish(self, op: Any, args: Sequence[Any], graphs: Sequence[Graph], before_state: int) -> None:
        """Adds the operator, whose results are those of the graphs, and writes the new state."""
        lowering, call, count = self.lowering, self.call, len(self.state)
        likes = map_nest(list(call.result), Handle, lambda handle: _packed(handle.layout))
        likes[before_state:before_state] = [_packed(value.layout) for value in self.values[:count]]
        plain = lowering.gradients and not hasattr(lowering, "doubtful") and op in control.PLAIN
        target, given = (control.differentiable, (op, *args)) if plain else (op, args)
        effect = any(node.effect for graph in graphs for node in graph.nodes)
        results = lowering.builder.append(target, given, {}, tuple(likes), effect=effect, bindings=call.bindings)
        state, own = (
            results[before_state : before_state + count],
            [*results[:before_state], *results[before_state + count :]],
        )
        for index, ((memory, key), value) in enumerate(zip(self.state, state)):
            sources = [self.values[index], *(graph.outputs[before_state + index] for graph in graphs)]
            value.differentiable = any(source.differentiable for source in sources)
            memory.logs[key].replace(value)
        if plain and call.tracked:
            own = self._joined(own, variables_in(args))
        lowering.define(call.result, lowering.finished(call, own, call.result))

    def _joined(self, results: list[Any], operands: list[Value]) -> list[Any]:
        values = [value for value in variables_in(results) if value.differentiable]
        sources = [value for value in operands if value.differentiable]
        if not values:
            return results
        new = dict(zip(values, self.lowering.builder.append(control.joined, (values, sources), {}, values)))
        return list(map_variables(results, lambda value: new.get(value, value)))


def _nested(lowering: Lowering) -> Lowering:
    from torchpure.purify.lowering import Lowering

    inner = copy.copy(lowering)
    Lowering.__init__(inner, lowering.trace, [])
    inner.position = lowering.position + 1
    vars(inner).update((name, []) for name in ("doomed", "doubtful") if hasattr(inner, name))
    return inner


def _lower_one(lowering: Lowering, call: Call) -> None:
    lowering.builder.origin = call.origin
    if not isinstance(call.op, OpOverload):
        lower(lowering, call) if isinstance(call.op, HigherOrderOperator) else lowering.lower_rule(call)
    elif call.written:
        writes.lower_write(lowering, call)
    elif facts_of(call.op).view:
        lowering.lower_view(call)
    else:
        lowering.lower_call(call)


def _like(value: Value) -> Value:
    new = Value(value.layout)
    new.differentiable = value.differentiable
    return new


def _packed(layout: Layout) -> Layout:
    return Layout.make(layout.dtype, layout.device, layout.shape)


def _separate(builder: Builder, items: Sequence[Any], seen: set[Value], packed: bool) -> list[Any]:
    """PyTorch's operators want no memory shared among a body's inputs and outputs, and equal strides on each path."""

    def alone(value: Value) -> Value:
        root = value.base or value
        if root in seen or (packed and (value.base is not None or value.layout is not _packed(value.layout))):
            return builder.packed(value)
        seen.add(root)
        return value

    return list(map_variables(list(items), alone))


def _free_symbols(graph: Graph) -> set[Any]:
    values = [*variables_in(graph.inputs), *(value for node in graph.nodes for value in node.results)]
    numbers = [[value.layout.shape for value in values if value.layout.symbolic], graph.outputs]
    numbers += [[node.args, list(node.kwargs.values())] for node in graph.nodes]
    bound = higher_order.symbols_in(items_in(graph.inputs, SYMBOLIC))
    bound.update(symbol for node in graph.nodes for symbol in node.bindings or ())
    return higher_order.symbols_in(items_in(numbers, SYMBOLIC)) - bound


def _cond(lowering: Lowering, call: Call) -> None:
    predicate, *bodies, free = call.args
    predicate = map_variables(predicate, lowering.read)
    region = Region(lowering, call, free, bodies)
    state, _, rest = region.arrange()
    graphs = [region.lower_body(body, [*state, *rest]) for body in bodies]
    operands = (*state, *rest, *region.pass_symbols(*graphs))
    region.finish(call.op, (predicate, *graphs, operands), graphs, len(call.result))


_LOWERINGS: dict[Any, Any] = {higher_order.cond: _cond}
