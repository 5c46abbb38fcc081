"""Inductor's code generator, entered below Dynamo and AOTAutograd."""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config, cpp_builder, decomposition, exc
from torch._inductor.custom_graph_pass import CustomGraphPass, get_custom_graph_passes, get_hash_for_files
from torch._inductor.virtualized import V
from torch.fx import Node

from torchpure._torch import fakes
from torchpure._torch.dispatch import undisturbed
from torchpure._torch.operators import python_kernels

aten = torch.ops.aten
FAILURES = (exc.InductorError,)
_LOCK = threading.RLock()


class _NeverCurrent(int):
    """A fake tensor remembers the symbol for its values while its mode's epoch stays the same."""

    def __ne__(self, other: object) -> bool:
        return True

    def __add__(self, other: int) -> _NeverCurrent:
        return self


def new_fake_mode(environment: Any) -> fakes.FakeTensorMode:
    """Gives a new symbol each time that a tensor's values are asked for, as our graphs have."""
    mode = fakes.new_fake_mode(environment)
    mode.epoch = _NeverCurrent()
    return mode


def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(decomposition.select_decomp_table())


def missing_cpp_compiler() -> list[str]:
    """The names that were tried, if none of them runs."""
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        names = config.cpp.cxx
        return [str(name) for name in (names if isinstance(names, list | tuple) else [names]) if name]
    return []


def _keep_roundings(module: torch.fx.GraphModule) -> bool:
    """Inductor would carry a 16-bit result on in 32 bits. Returns whether there is one."""
    nodes = (node for part in module.modules() for node in part.graph.nodes)  # type: ignore[union-attr]
    narrow = [node for node in nodes if getattr(node.meta.get("val"), "dtype", None) in (torch.bfloat16, torch.float16)]
    for node in narrow:
        node.meta["low_precision_pointwise_barrier"] = True
    return bool(narrow)


class _KeepCopies(CustomGraphPass):
    """Inductor drops a `clone` of an input even where a trailing copy then overwrites that input, as in a swap."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        written = {copy.args[0] for copy in copies}
        for user in [*copies, graph.output_node()] if copies else ():
            for source in user.all_input_nodes[user.op != "output" :]:
                if _memory_of(source) in written:
                    user.replace_input_with(source, _clone(source))

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))


def _clone(source: Node) -> Node:
    """Before the trailing copies."""
    graph = source.graph
    first, *_ = *graph.find_nodes(op="call_function", target=aten.copy_.default), graph.output_node()
    with graph.inserting_before(first):
        clone = graph.call_function(aten.clone.default, (source,))
    with V.fake_mode:
        clone.meta["val"] = source.meta["val"].clone()
    return clone


def _shared_results(graph: torch.fx.Graph) -> set[int]:
    """The positions of those that share memory with an input, a constant or another result."""
    results: Any = graph.output_node().args[0]
    roots = {position: _memory_of(item) for position, item in enumerate(results) if isinstance(item, Node)}
    counts = Counter(roots.values())
    return {position for position, root in roots.items() if root.op != "call_function" or counts[root] > 1}


def _memory_of(node: Any) -> Any:
    """The results of one call have memory of their own, unless they are views."""
    while getattr((node.args[0] if node.target is operator.getitem else node).target, "is_view", False):
        node = node.args[0]
    return node


def _separate(module: torch.fx.GraphModule, positions: set[int]) -> None:
    """Inductor replaces `x * 1` by `x`, also as a result, which the caller may then write."""
    output = module.graph.output_node()
    results: Any = output.args[0]
    results = list(results)
    for position in sorted(positions):
        if isinstance(results[position].meta.get("val"), torch.Tensor):
            results[position] = _clone(results[position])
    output.args = (results,)
    module.recompile()


def compile_module(module: torch.fx.GraphModule, mode: Any) -> Callable[..., Sequence[Any]]:
    """The module may write only by trailing copies into its inputs."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    settings = {
        "emulate_precision_casts": _keep_roundings(module),
        "post_grad_custom_post_pass": [*get_custom_graph_passes(config.post_grad_custom_post_pass), _KeepCopies()],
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
    ):
        device = next((item.device for item in inputs if isinstance(item, torch.Tensor)), torch.device("cpu"))
        shared = _shared_results(module.graph)
        module = compile_fx._recursive_joint_graph_passes(module, input_device=device)
        if merged := _shared_results(module.graph) - shared:
            _separate(module, merged)
        output = module.graph.output_node()
        results: Any = output.args[0]
        output.meta["user_visible_output_idxs"] = [at for at, item in enumerate(results) if isinstance(item, Node)]
        try:
            # With an empty table of decompositions, any operator that is left may fall back to its kernel.
            compiled: Any = compile_fx.compile_fx_inner(module, inputs, is_inference=True, get_decomp_fn=dict)
        finally:
            mode.shape_env.pending_fresh_unbacked_symbols.clear()
    return lambda *given: compiled(list(given))
