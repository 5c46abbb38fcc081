"""Inductor's code generator, entered below Dynamo and AOTAutograd."""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects
from torch._inductor import compile_fx, config, cpp_builder, decomposition, exc, lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import undisturbed
from torchpure._torch.operators import python_kernels

_LOCK = threading.RLock()


def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(decomposition.select_decomp_table())


def has_lowering(op: OpOverload) -> bool:
    return op in lowering.lowerings and op not in lowering.fallbacks


def missing_cpp_compiler() -> list[str]:
    """The names that were tried, if none of them runs."""
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        names = config.cpp.cxx
        return [str(name) for name in (names if isinstance(names, list | tuple) else [names]) if name]
    return []


def _chain(graph: torch.fx.Graph, nodes: list[Node]) -> None:
    """Threads a token through the nodes, so that Inductor neither drops nor reorders them."""
    with graph.inserting_before(nodes[0]):
        token = graph.call_function(torch.ops.prims._make_token.default)
    token.meta["val"] = empty = torch.empty(0)
    for node in nodes:
        several = len(node.target._schema.returns) > 1  # type: ignore[union-attr]
        with graph.inserting_before(node):
            call = graph.call_function(with_effects, (token, node.target, *node.args), node.kwargs)
            call.meta = node.meta | {"val": (empty, *node.meta["val"]) if several else (empty, node.meta["val"])}
            token = graph.call_function(operator.getitem, (call, 0))
            token.meta["val"] = empty
        if several:
            for user in list(node.users):
                user.args = call, user.args[1] + 1  # type: ignore[operator]
            graph.erase_node(node)
        else:
            node.target, node.args, node.kwargs = operator.getitem, (call, 1), {}
    with graph.inserting_before(graph.output_node()):
        graph.call_function(torch.ops.prims._sink_tokens.default, ([token],))


@contextmanager
def _in_order(module: torch.fx.GraphModule, mode: Any, is_ordered: Callable[[Any], bool]) -> Iterator[None]:
    ops = set()
    for part in module.modules():
        nodes = [node for node in part.graph.nodes if is_ordered(node.target)]  # type: ignore[union-attr]
        ops |= {node.target for node in nodes}
        if nodes:
            with mode:
                _chain(part.graph, nodes)  # type: ignore[arg-type]
    handles = [_register_effectful_op(op, _EffectType.ORDERED) for op in ops]
    try:
        yield
    finally:
        for handle in handles:
            handle.destroy()


def _keep_roundings(module: torch.fx.GraphModule) -> bool:
    """Inductor would carry a 16-bit result on in 32 bits. Returns whether there is one."""
    nodes = (node for part in module.modules() for node in part.graph.nodes)  # type: ignore[union-attr]
    narrow = [node for node in nodes if getattr(node.meta.get("val"), "dtype", None) in (torch.bfloat16, torch.float16)]
    for node in narrow:
        node.meta["low_precision_pointwise_barrier"] = True
    return bool(narrow)


def compile_module(
    module: torch.fx.GraphModule, mode: Any, is_ordered: Callable[[Any], bool], writes: bool
) -> Callable[[list[Any]], Sequence[Any]]:
    """Inductor's graph passes take no writes but trailing copies into inputs. `writes` says that there are others."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    settings = {
        "use_joint_graph_passes": config.use_joint_graph_passes and not writes,
        "use_post_grad_passes": config.use_post_grad_passes and not writes,
        "emulate_precision_casts": _keep_roundings(module),
        # The cache keeps only the guards on symbols that are inputs by themselves.
        "fx_graph_cache": config.fx_graph_cache and not mode.shape_env.backed_var_to_val,
    }
    with (
        _LOCK,
        undisturbed(),
        torch.inference_mode(False),
        torch.no_grad(),
        config.patch(settings),
        python_kernels(True),
        V.set_fake_mode(mode),
        tracing(TracingContext(mode)),
        _in_order(module, mode, is_ordered),
    ):
        device = next((item.device for item in inputs if isinstance(item, torch.Tensor)), torch.device("cpu"))
        module = compile_fx._recursive_joint_graph_passes(module, input_device=device)
        output = module.graph.output_node()
        results: Any = output.args[0]
        output.meta["user_visible_output_idxs"] = [at for at, item in enumerate(results) if isinstance(item, Node)]
        compiled: Any = compile_fx.compile_fx_inner(module, inputs, is_inference=True, get_decomp_fn=dict)
    return compiled  # type: ignore[no-any-return]
