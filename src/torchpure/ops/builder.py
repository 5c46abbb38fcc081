"""Appends pure calls to a graph, and works out the layouts of their results."""

from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.symbols import Size, is_data_dependent_branch, surely_equal, surely_same_shape
from torchpure.ir.graph import Graph, Node, Value, map_nest, variables_in
from torchpure.ir.origin import Origin
from torchpure.layout.layout import Layout, inverse_permutation
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.ops.results import Result

aten = torch.ops.aten


class Builder:
    def __init__(self, shapes: Shapes, *, gradients: bool = False) -> None:
        self.graph = Graph()
        self.shapes = shapes
        self.gradients = gradients
        """Whether to keep `Value.differentiable`."""
        self.origin: Origin | None = None

    def append(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        like: Any,
        *,
        view: bool = False,
        effect: bool = False,
        bindings: dict[Any, Any] | None = None,
    ) -> Any:
        """Adds a call whose result is known. `like` has, for each tensor in it, a layout or anything that has one."""
        base = (args[0].base or args[0]) if view else None
        if isinstance(like, _DESCRIBED):
            result = Value(like if isinstance(like, Layout) else like.layout, base)
        else:
            result = map_nest(like, _DESCRIBED, lambda item: Value(getattr(item, "layout", item), base))
        node = Node(op, args, kwargs, result, self.origin, effect, bindings)
        self.graph.nodes.append(node)
        if self.gradients and any(operand.differentiable for operand in node.operands):
            for value in variables_in((result,)):
                value.differentiable = value.layout.dtype.is_floating_point or value.layout.dtype.is_complex
        return result

    def call(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        facts = facts_of(op)
        inference = self.shapes.infer(facts, args, kwargs)
        effect = inference.effect or (facts.draws(args, kwargs) and not facts.composite)
        return self.append(op, args, kwargs, inference.result, view=facts.view, effect=effect)

    def repeat(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any], same_layouts: bool) -> Any:
        """Adds a node's call again, on other operands."""
        like, view = node.result, False
        if isinstance(node.op, OpOverload):
            if node.op is aten.reshape.default:
                return self.reshape(args[0], like.layout.shape, spelled=args[1])
            facts = facts_of(node.op)
            view = facts.view
            if not (same_layouts or node.bindings) and facts.builtin:
                inference = self.shapes.infer(facts, args, kwargs)
                like = inference.result if inference.whole else like
        return self.append(node.op, args, kwargs, like, view=view, effect=node.effect, bindings=node.bindings)

    # Calls that are left out where they would change nothing

    def reshape(self, value: Value, shape: Sequence[Size], spelled: Sequence[Size] | None = None) -> Value:
        """`spelled` is the shape as the user wrote it, whose -1 saves computing a symbol."""
        if surely_same_shape(value.layout.shape, tuple(shape)):
            return value
        layout = self.viewed_as(value, shape)
        args = (value, list(shape if spelled is None else spelled))
        result: Value = self.append(
            aten.reshape.default,
            args,
            {},
            layout or Layout.make(value.layout.dtype, value.layout.device, shape),
            view=True,
        )
        return result

    def viewed_as(self, value: Value, shape: Sequence[Size]) -> Layout | None:
        """The layout that `view` gives, if the strides allow it."""
        if value.layout.contiguous:
            return value.layout.reshaped(shape)
        try:
            layout: Layout = self.shapes.infer(facts_of(aten.view.default), (value, list(shape)), {}).result.layout
        except (RuntimeError, ValueError) as error:
            if "view" not in str(error).lower() and not is_data_dependent_branch(error):
                raise
            return None
        return layout

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        return value if list(order) == sorted(order) else self.call(aten.permute.default, value, list(order))

    def slice(self, value: Value, dim: int, start: Size, stop: Size, step: Size = 1) -> Value:
        if surely_equal(start, 0) and surely_equal(step, 1) and surely_equal(stop, value.layout.shape[dim]):
            return value
        result: Value = self.call(
            aten.slice.Tensor, value, dim, start, stop, *([] if surely_equal(step, 1) else [step])
        )
        return result

    def expand(self, value: Value, shape: Sequence[Size]) -> Value:
        if surely_same_shape(value.layout.shape, tuple(shape)):
            return value
        result: Value = self.call(aten.expand.default, value, list(shape))
        return result

    def without_repeats(self, value: Value, layout: Layout) -> Value:
        for dim in layout.repeated_dims:
            value = self.slice(value, dim, 0, 1)
        return value

    def convert(self, value: Value, like: Layout) -> Value:
        """To the dtype and device of `like`."""
        options: dict[str, Any] = {} if value.layout.dtype == like.dtype else {"dtype": like.dtype}
        options |= {} if value.layout.device == like.device else {"device": like.device}
        return self.call(aten._to_copy.default, value, **options) if options else value

    def packed(self, value: Value) -> Value:
        """A contiguous copy, in memory of its own."""
        result: Value = self.call(aten.clone.default, value, memory_format=torch.contiguous_format)
        return result

    def for_draws(self, value: Value) -> Value:
        """Elements get random numbers in the order of memory, so a back end must not choose that."""
        if self.gradients or len(value.layout.long_dims) < 2 or not value.layout.contiguous:
            return value
        result: Value = self.append(aten.contiguous.default, (value,), {}, value, view=True)
        return result

    def with_strides(self, value: Value, layout: Layout) -> Value:
        """With the order of dimensions that a traced tensor had, for code that can see strides."""
        own = value.layout
        if own.has_strides_of(layout) and (own.conjugate, own.negative) == (layout.conjugate, layout.negative):
            return value
        order = layout.copy_order
        return self.permute(self.packed(self.permute(value, order)), inverse_permutation(order))

    def for_kernel(self, value: Value, layout: Layout) -> Value:
        """With strides that any kernel takes, if it takes those of the traced tensor."""
        own = value.layout
        if own.has_strides_of(layout) or (own.dense and own.order == layout.copy_order):
            return value
        return self.with_strides(value, layout)


_DESCRIBED = (Value, Result, Layout)
