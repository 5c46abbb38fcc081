"""Lowers branches, loops and other operators that take graphs.

Memory that a body writes is its *state*: the whole of it goes in as an operand and comes out as a result. Each branch
returns the state of both, and a loop carries it.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import higher_order
from torchpure._torch.symbols import SYMBOLIC, expression_of
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, Node, Value, items_in, map_nest, map_variables, variables_in
from torchpure.ir.origin import located
from torchpure.layout.layout import Layout
from torchpure.ops import control
from torchpure.ops.builder import Builder
from torchpure.ops.inference import Shapes
from torchpure.ops.separation import finish_body, packed, separate
from torchpure.passes.dead_code import remove_dead_code
from torchpure.purify.log import Log
from torchpure.purify.memory import Memory
from torchpure.tracing.control.bodies import Body
from torchpure.tracing.trace import Call, Handle

if TYPE_CHECKING:
    from torchpure.purify.lowering import Lowering

aten = torch.ops.aten
AFTER_EVERY_WRITE = sys.maxsize
Slot = tuple[Memory, object]
"""One log of a memory, by its key."""


def lower(lowering: Lowering, call: Call) -> None:
    for body in items_in(call.args, Body):
        if any(len(storage.facts.written) > count for storage, count in body.unwritten.items()):
            cause = f"A result of {call.op} may share memory with another tensor, and one of the two is written later."
            raise _refusal(call, cause, "Return a clone from the body.")
    _LOWERINGS[call.op](lowering, call)


def _refusal(call: Call, cause: str, remedy: str) -> CaptureError:
    return CaptureError(f"{located(cause, call.origin)}\n{remedy}")


class _Region:
    """What the bodies of one call take from the graph around them.

    A body's inputs are: what a loop carries, the state, the rows, then the shared values and symbols.
    """

    def __init__(
        self, lowering: Lowering, call: Call, free: Sequence[Any], carried: Any = None, stacks: Sequence[Any] = ()
    ) -> None:
        self.lowering, self.call, self.is_loop = lowering, call, carried is not None
        memories, builder = lowering.memories, lowering.builder
        for handle in call.written:
            lowering.open_log(memories[handle.storage], handle.family)
        changing = dict.fromkeys(memories[handle.storage] for handle in call.written)
        on_memories = [value for value in free if isinstance(value, Handle) and value.storage in memories]
        # A view can be taken of a plain value, but a window may reach beyond it, and a gradient rule needs a log.
        whole = changing | {
            memories[handle.storage]: None
            for handle in on_memories
            if handle.storage.facts.windows or handle.storage.facts.regraded
        }
        self.state, self.slots = self._slots(changing), self._slots(whole)
        self.plain = [
            value
            for value in free
            if (memory := memories.get(getattr(value, "storage", value))) not in whole
            or (lowering.tells_views_apart(value) and not (self.is_loop and memory in changing))
        ]
        roots, count = [memory.logs[key].read(memory.root) for memory, key in self.slots], len(self.state)
        seen: set[Value] = set()
        self.carried = separate(builder, [*self.read(carried or ()), *roots[:count]], seen, pack=self.is_loop)
        self.stacks = separate(builder, self.read(stacks), seen, pack=False)
        self.shared = separate(builder, [*roots[count:], *self.read(self.plain)], seen, pack=False)

    def read(self, nest: Any) -> Any:
        return map_variables(nest, lambda handle: self.lowering.operand(self.call, handle))

    def _slots(self, memories: Iterable[Memory]) -> list[Slot]:
        return [(memory, key) for memory in memories if self.lowering.log_of(memory) for key in memory.logs]

    def lower_body(self, body: Body, carried: Sequence[Any], rows: Sequence[Any] = (), bare: bool = False) -> Graph:
        """`carried` and `rows` describe inputs. The state is returned after a loop's carried values, or else last."""
        inner = self.lowering.for_body()
        carried, rows, shared = (map_variables(list(nest), _like) for nest in (carried, rows, self.shared))
        state, parameters = carried[body.carried :], [*carried[: body.carried], *rows]
        inner.graph.inputs = [*carried, *rows, *shared]
        forks = self._fork(inner, [*state, *shared])
        inner.values.update(zip(self.plain, shared[len(self.slots) - len(state) :]))
        for parameter, value in zip(body.inputs, parameters):
            self._define_parameter(inner, parameter, value)
        for call in body.nodes:
            inner.lower(call)
        outputs = map_variables(body.outputs, inner.read)
        cut = body.carried if self.is_loop else len(outputs)
        outputs[cut:cut] = [] if bare else [forks[memory].logs[key].read(memory.root) for memory, key in self.state]
        finish_body(inner.builder, outputs)
        inner.graph.bare = bare
        self.lowering.leave_body(inner, variables_in([self.carried, self.stacks, self.shared]))
        return remove_dead_code(inner.graph)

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

    def _define_parameter(self, inner: Lowering, parameter: Handle, value: Value) -> None:
        inner.define(parameter, value)
        memory = inner.memories.get(parameter.storage)
        if parameter.storage.facts.offset_matters or (memory is not None and memory.root_member is not parameter):
            cause = f"The body of {self.call.op} depends on where its argument lies in memory."
            raise _refusal(self.call, cause, "Clone the argument first.")

    def lower_iteration(self, body: Body) -> Graph:
        """Lowers again until each carried input is as differentiable as its output."""
        carried = map_variables(self.carried, _like)
        rows = [_like(stack, row=True) for stack in self.stacks]
        while True:
            graph = self.lower_body(body, carried, rows)
            pairs = zip(variables_in(carried), variables_in(graph.outputs))
            gained = [given for given, output in pairs if output.differentiable and not given.differentiable]
            if not gained:
                return graph
            for given in gained:
                given.differentiable = True

    def start_state_with_history(self, body: Graph, first: int) -> None:
        """PyTorch's backward for `while_loop` drops the gradient of what does not require one from the start."""
        builder = self.lowering.builder
        sources = [value for value in (*self.carried, *self.shared) if value.differentiable]
        for position, value in list(enumerate(self.carried))[first:]:
            if body.inputs[position].differentiable and not value.differentiable:
                nothing = builder.slice(builder.reshape(sources[0], [sources[0].layout.count]), 0, 0, 0)
                zero = builder.convert(builder.call(aten.sum.default, nothing), value.layout)
                self.carried[position] = builder.call(aten.sub.Tensor, value, zero)

    def with_symbols(self, *graphs: Graph) -> tuple[Any, ...]:
        """The shared operands, then the symbols from outside that the graphs need, which they now take as well."""
        symbols = symbols_needed(graphs, self.lowering.trace.shapes)
        operands = [symbol if isinstance(symbol, torch.SymInt) else self._boxed(symbol) for symbol in symbols]
        for graph in graphs:
            graph.inputs = graph.inputs + map_variables(operands, _like)
            for symbol, given in zip(symbols, graph.inputs[len(graph.inputs) - len(symbols) :]):
                if isinstance(given, Value):
                    node = Node(aten._local_scalar_dense.default, (given,), {}, symbol, self.call.origin)
                    node.bindings = {expression_of(symbol): ()}
                    graph.nodes.insert(0, node)
        return (*self.shared, *operands)

    def _boxed(self, number: torch.SymFloat) -> Value:
        """PyTorch's operators take no float."""
        layout = Layout.make(torch.float64, torch.device("cpu"), ())
        options = {"dtype": layout.dtype, "device": layout.device}
        return self.lowering.builder.append(aten.scalar_tensor.default, (number,), options, layout)  # type: ignore[no-any-return]

    def finish(self, op: Any, args: Sequence[Any], graphs: Sequence[Graph], cut: int) -> None:
        """Adds the operator, whose results are those of the graphs, and writes the state that starts at `cut`."""
        lowering, call, count = self.lowering, self.call, len(self.state)
        before = self.carried[len(self.carried) - count :]
        likes = map_nest([*call.result[:cut], *before, *call.result[cut:]], Value, lambda value: packed(value.layout))
        plain = lowering.gradients and not lowering.portable
        target, given = (control.differentiable, (op, *args)) if plain else (op, args)
        effect = _has_effects(args)
        if effect and lowering.portable and not items_in(likes, Layout):
            likes.append(self._add_token(graphs))
        results = lowering.builder.append(target, given, {}, tuple(likes), effect=effect, bindings=call.bindings)
        for position, ((memory, key), old) in enumerate(zip(self.state, before), cut):
            sources = [old, *(graph.outputs[position] for graph in graphs)]
            results[position].differentiable = any(source.differentiable for source in sources)
            memory.logs[key].replace(results[position])
            lowering.with_new_history.update(member.storage for member in memory.members)
        if effect and lowering.portable:
            # fx drops a higher-order operator whose results nothing reads, whatever its bodies do.
            lowering.builder.append(
                aten._assert_tensor_metadata.default, variables_in(results)[:1], {}, None, effect=True
            )
        own = [*results[:cut], *results[cut + count :]][: len(call.result)]
        own = self._joined(own, variables_in(args)) if plain and call.tracked else own
        lowering.define(call.result, lowering.finished(call, own, call.result))

    def _add_token(self, graphs: Sequence[Graph]) -> Layout:
        """Makes bodies that return no tensor return one."""
        builder = Builder(self.lowering.trace.shapes)
        for builder.graph in graphs:
            builder.graph.outputs.append(token := builder.call(aten.zeros.default, []))
        return token.layout  # type: ignore[no-any-return]

    def _joined(self, results: list[Any], operands: list[Value]) -> list[Any]:
        values, sources = (
            [value for value in variables_in(nest) if value.differentiable] for nest in (results, operands)
        )
        if not values:
            return results
        new = dict(zip(values, self.lowering.builder.append(control.joined, (values, sources), {}, values)))
        return list(map_variables(results, lambda value: new.get(value, value)))


def _like(value: Value, row: bool = False) -> Value:
    layout = value.layout
    new = Value(layout.reshaped(layout.shape[1:], layout.strides[1:]) if row else layout)
    new.differentiable = value.differentiable
    return new


def _has_effects(args: Sequence[Any]) -> bool:
    return any(node.effect for graph in items_in(args, Graph) for node in graph.nodes)


def symbols_needed(graphs: Sequence[Graph], shapes: Shapes) -> list[Any]:
    """Those that the graphs use, and neither take nor define."""
    needed = sorted(set().union(*map(_free_symbols, graphs)), key=str) if shapes.has_symbols else []
    return [higher_order.number_for(shapes.environment, symbol) for symbol in needed]


def _free_symbols(graph: Graph) -> set[Any]:
    values = [*variables_in(graph.inputs), *(value for node in graph.nodes for value in node.results)]
    numbers = [[value.layout.shape for value in values if value.layout.symbolic], graph.outputs]
    numbers += [[node.args, list(node.kwargs.values())] for node in graph.nodes]
    bound = higher_order.symbols_in(items_in(graph.inputs, SYMBOLIC))
    bound.update(symbol for node in graph.nodes for symbol in node.bindings or ())
    return higher_order.symbols_in(items_in(numbers, SYMBOLIC)) - bound


def _cond(lowering: Lowering, call: Call) -> None:
    predicate, *bodies, free = call.args
    region = _Region(lowering, call, free)
    graphs = [region.lower_body(body, region.carried) for body in bodies]
    args = (map_variables(predicate, lowering.read), *graphs, (*region.carried, *region.with_symbols(*graphs)))
    region.finish(call.op, args, graphs, len(call.result))


def _while_loop(lowering: Lowering, call: Call) -> None:
    test, body, carried, free = call.args
    region = _Region(lowering, call, free, carried)
    graphs = region.lower_body(test, region.carried, bare=True), region.lower_iteration(body)
    if lowering.portable:
        region.start_state_with_history(graphs[1], len(carried))
    args = (*graphs, tuple(region.carried), region.with_symbols(*graphs))
    region.finish(call.op, args, graphs[1:], len(carried))


def _scan(lowering: Lowering, call: Call) -> None:
    """With nothing to carry, a scan is a map."""
    body, carried, stacks, free = call.args
    region = _Region(lowering, call, free, carried, stacks)
    graph = region.lower_iteration(body)
    shared = region.with_symbols(graph)
    if region.carried:
        region.finish(call.op, (graph, region.carried, region.stacks, shared), [graph], len(carried))
    else:
        region.finish(higher_order.map_impl, (graph, region.stacks, list(shared)), [graph], 0)


def _flex_attention(lowering: Lowering, call: Call) -> None:
    *tensors, scores, (*mask, masks), scale, options, for_scores, for_mask = call.args
    graphs, shared = [], []
    for body, free in ((scores, for_scores), (masks, for_mask)):
        region = _Region(lowering, call, free)
        parameters = [Value(parameter.layout) for parameter in body.inputs[: body.rows]]
        parameters[0].differentiable = lowering.gradients and body is scores
        graphs.append(region.lower_body(body, (), parameters, bare=True))
        shared.append(region.with_symbols(graphs[-1]))
    tensors, mask = region.read(tensors), region.read(mask)
    args = (*tensors, graphs[0], (*mask, graphs[1]), scale, options, *shared)
    output, *statistics = (handle.layout for handle in call.result)
    likes: tuple[Layout, ...] = (control.attention_layout(tensors[0].layout, output.shape[-1]), *statistics)
    results = lowering.builder.append(call.op, args, {}, likes, effect=_has_effects(args))
    lowering.define(call.result, lowering.finished(call, results, call.result))


_LOWERINGS: dict[Any, Callable[[Lowering, Call], None]] = {
    higher_order.cond: _cond,
    higher_order.while_loop: _while_loop,
    higher_order.scan: _scan,
    higher_order.flex_attention: _flex_attention,
}
