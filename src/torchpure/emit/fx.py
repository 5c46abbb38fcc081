"""A pure graph as a `torch.fx.GraphModule`, with the metadata that consumers read."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch import fakes, fx
from torchpure._torch.dispatch import undisturbed
from torchpure.emit.names import Names
from torchpure.ir.graph import Graph, Node, Number, Value, map_nest, map_variables, used_in, variables_in
from torchpure.ir.origin import Frame, Origin, Scope
from torchpure.layout.layout import Layout

_REFERENCES = (Value, Number, Graph)


class Metadata:
    """Makes `val`, `stack_trace` and `nn_module_stack`, for a graph and its bodies."""

    def __init__(self, fake_mode: fakes.FakeTensorMode, root: Any = None) -> None:
        self.fake_mode = fake_mode
        self.metas: dict[Value, torch.Tensor] = {}
        self.symbolic_metas: dict[Layout, torch.Tensor] = {}
        is_module = isinstance(root, torch.nn.Module)
        self.paths: dict[int, list[str]] = {}
        """By the module's id. A shared one has several."""
        for path, module in root.named_modules(remove_duplicate=False) if is_module else ():
            self.paths.setdefault(id(module), []).append(path)
        outermost = ("", _class_name(type(root) if is_module else torch.nn.Module))
        self.stacks: dict[Scope | None, dict[str, tuple[str, str]]] = {None: {"L__self__": outermost}}
        self.calls: dict[str, int] = {}
        self.texts: dict[tuple[Frame, ...], str] = {}
        self.prefixes: dict[Scope | None, str] = {None: ""}

    def submodule_paths(self) -> list[str]:
        return [path for paths in self.paths.values() for path in paths if path]

    def val(self, variable: Value | Number, is_input: bool = False) -> Any:
        if isinstance(variable, Number):
            return variable.symbol
        layout, base = variable.layout, self.metas.get(variable.base)  # type: ignore[arg-type]
        if layout.symbolic and not is_input:
            # Making one costs as much as tracing several calls.
            if (meta := self.symbolic_metas.get(layout)) is None:
                meta = self.symbolic_metas[layout] = layout.on_meta_device()
        elif base is None:
            meta = self.metas[variable] = layout.on_meta_device()
        else:
            meta = fakes.meta_alias(base, layout.dtype, layout.shape, layout.strides, layout.symbolic)
        return fakes.fake_of(self.fake_mode, layout.marked(meta), layout.device)

    def of(self, origin: Origin | None) -> dict[str, Any]:
        scope, frames = origin or (None, ())
        return {"stack_trace": self._prefix(scope) + self._text(frames), "nn_module_stack": dict(self._stack(scope))}

    def _text(self, frames: tuple[Frame, ...]) -> str:
        text = self.texts.get(frames)
        if text is None:
            text = self.texts[frames] = "".join(map(str, frames))
        return text

    def _prefix(self, scope: Scope | None) -> str:
        if scope not in self.prefixes:
            assert scope is not None
            self.prefixes[scope] = self._prefix(scope.parent) + self._text(scope.frames)
        return self.prefixes[scope]

    def _stack(self, scope: Scope | None) -> dict[str, tuple[str, str]]:
        if scope not in self.stacks:
            assert scope is not None
            stack = self._stack(scope.parent)
            outer = next(reversed(stack.values()))[0]
            # `unflatten` needs each module to lie inside its caller. Any other counts as part of the caller.
            path = next((p for p in self.paths.get(scope.module, ()) if not outer or p.startswith(f"{outer}.")), None)
            if path:
                # `unflatten` tells a module's second call from its first by this suffix.
                earlier = self.calls[path] = self.calls.get(path, -1) + 1
                stack = {**stack, f"L__self__{path}{f'@{earlier}' if earlier else ''}": (path, _class_name(scope.kind))}
            self.stacks[scope] = stack
        return self.stacks[scope]


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class FxBuilder:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.graph = torch.fx.Graph()
        self.names = Names()
        self.nodes: dict[Any, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.origin: Origin | None = None

    def placeholder(self, name: str, variable: Value | Number | None = None, val: Any = None) -> torch.fx.Node:
        """The name comes from `self.names`."""
        node = fx.append_node(self.graph, name, "placeholder", name, (), {})
        node.meta["val"] = val if variable is None else self.metadata.val(variable, is_input=True)
        self.nodes[variable] = node
        return node

    def _attribute(self, stem: str, item: Any) -> torch.fx.Node:
        name = self.names.fresh(stem)
        self.attributes[name] = item
        return fx.append_node(self.graph, name, "get_attr", name, (), {})

    def _refer(self, item: Any) -> Any:
        if isinstance(item, Graph):
            fx.allow_symbols(self.metadata.fake_mode)
            body = self._attribute("body", _module_of(item, [], self.metadata))
            body.meta = self.metadata.of(self.origin)
            return body
        return self.nodes[item]

    def finish(self, graph: Graph) -> torch.fx.GraphModule:
        """Adds the graph's calls and outputs. Constants that are no placeholders become attributes."""
        for value, tensor in graph.constants.items():
            if value not in self.nodes:
                self.nodes[value] = self._attribute("constant", tensor)
                self.nodes[value].meta["val"] = self.metadata.val(value)
        used = used_in(graph)
        for node in graph.nodes:
            self._add(node, used)
        outputs = tuple(map_variables(graph.outputs, self.nodes.__getitem__))
        returned = outputs[0] if graph.bare else outputs
        output = fx.append_node(self.graph, self.names.fresh("output"), "output", "output", (returned,), {})
        output.meta["val"] = map_nest(returned, torch.fx.Node, lambda node: node.meta["val"])
        return fx.lazy_module(self.attributes, self.graph)

    def _add(self, node: Node, used: set[Any]) -> None:
        self.origin = node.origin
        args = tuple(map_nest(node.args, _REFERENCES, self._refer))
        kwargs = map_nest(node.kwargs, _REFERENCES, self._refer)
        call = fx.append_node(self.graph, self.names.for_call(node.op), "call_function", node.op, args, kwargs)
        call.meta = self.metadata.of(node.origin)
        call.meta["val"] = map_variables(node.result, self.metadata.val)
        if node.bindings:
            call.meta["unbacked_bindings"] = node.bindings
        self._unpack(node, call, node.result, used)

    def _unpack(self, node: Node, whole: torch.fx.Node, result: Any, used: set[Any]) -> None:
        if not isinstance(result, list | tuple):
            self.nodes[result] = whole
            return
        for index, part in enumerate(result):
            if not used.isdisjoint(variables_in([part])):
                name = self.names.for_call(operator.getitem)
                item = fx.append_node(self.graph, name, "call_function", operator.getitem, (whole, index), {})
                item.meta = self.metadata.of(node.origin) | {"val": whole.meta["val"][index]}
                self._unpack(node, item, part, used)


def _module_of(graph: Graph, names: Sequence[str], metadata: Metadata) -> torch.fx.GraphModule:
    builder = FxBuilder(metadata)
    for index, variable in enumerate(graph.inputs):
        builder.placeholder(builder.names.fresh(names[index] if index < len(names) else f"input_{index}"), variable)
    return builder.finish(graph)


def to_fx(
    graph: Graph, names: Sequence[str], fake_mode: fakes.FakeTensorMode, root: Any = None
) -> torch.fx.GraphModule:
    """`root` is the module whose submodules' paths go into `nn_module_stack`."""
    with undisturbed(), torch.inference_mode(False):
        return _module_of(graph, names, Metadata(fake_mode, root))
