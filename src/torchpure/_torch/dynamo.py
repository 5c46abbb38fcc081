"""What a back end must know of the graphs that Dynamo hands it. Nothing here imports Dynamo."""

from typing import Any

import torch

from torchpure._torch.tensors import get_data


def example_of(placeholder: torch.fx.Node) -> Any:
    return placeholder.meta.get("example_value", placeholder.meta.get("val"))


def varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.is_nested_int() and not size.node.expr.is_number


def read_sizes_off_tensors(graph: torch.fx.Graph) -> list[int]:
    """Dynamo passes each symbolic size again as an integer. Returns the positions of those that are now unused."""
    inputs = [(node, example_of(node)) for node in graph.find_nodes(op="placeholder")]
    places = {
        size.node.expr: (node, dim)
        for node, example in inputs
        for dim, size in enumerate(getattr(example, "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    integers = [(position, *pair) for position, pair in enumerate(inputs) if isinstance(pair[1], torch.SymInt)]
    with graph.inserting_after(inputs[-1][0] if inputs else None):
        for _, node, example in integers:
            if node.users and example.node.expr in places:
                node.replace_all_uses_with(graph.call_method("size", places[example.node.expr]))
    return [position for position, node, _ in integers if not node.users]


def assume_equal(*places: tuple[Any, int | None]) -> None:
    """Each place is a tensor and one of its dimensions, or an integer."""
    first, *others = (item if dim is None else item.shape[dim] for item, dim in places)
    for other in others:
        torch._check(other == first)


def unwrap_floats(graph: torch.fx.Graph) -> list[int]:
    """Dynamo passes a float that may vary as a tensor. Lets these inputs be floats too, and returns their positions."""
    positions = []
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        is_float = getattr(example_of(node), "dtype", None) is torch.float64
        if wrapped and is_float and all(user.target == "item" for user in node.users):
            positions.append(position)
            for user in list(node.users):
                with graph.inserting_before(user):
                    user.replace_all_uses_with(graph.call_function(_as_float, (node,)))
                graph.erase_node(user)
    return positions


def _as_float(given: Any) -> Any:
    return given.item() if isinstance(given, torch.Tensor) else given


def restore_data_accesses(module: torch.fx.GraphModule) -> None:
    """Dynamo reads `.data` by a function that no mode sees. Newer versions assign it by an operator that writes."""
    parts = (part for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    for node in (node for part in parts for node in part.graph.nodes):
        if node.op == "call_function" and str(node.target).startswith("aten.shallow_copy_data_"):
            node.target = _assign_data
        elif node.target is get_data:
            node.target, node.args = getattr, (*node.args, "data")


def _assign_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    tensor.data = data
    return tensor


def pending_exits(failed: torch.fx.Node) -> list[torch.fx.Node]:
    """Dynamo spells a `with` block as two calls. These leave the blocks that are open at a node, innermost first."""
    exits, depth, node = [], 0, failed.next
    while node.op not in ("output", "root"):
        name = getattr(node.target, "__name__", "")
        if name.startswith("_enter_") or name.endswith("_increment_nesting"):
            depth += 1
        elif name.startswith("_exit_") or name.endswith("_decrement_nesting"):
            exits += [] if depth else [node]
            depth = max(depth - 1, 0)
        node = node.next
    return exits


def with_code(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Generates the code of the module and its bodies now, which would otherwise change them during a capture."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()
        if hasattr(part, "real_recompile"):
            part.real_recompile()  # type: ignore[operator]
    return module
