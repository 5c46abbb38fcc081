"""Builds fx graphs without the checks and code generation that our own graphs do not need."""

from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule


def append_node(graph: torch.fx.Graph, name: str, op: str, target: Any, args: Any, kwargs: Any) -> torch.fx.Node:
    """As `create_node`, for a name that is valid and new."""
    node = torch.fx.Node(graph, name, op, target, args, kwargs)
    graph._graph_namespace._used_names.add(name)
    graph._graph_namespace._obj_to_name[node] = name
    graph._root.prepend(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def is_reserved(name: str) -> bool:
    """Whether fx's generated code needs the name for something else."""
    return name in torch.fx.graph._illegal_names or name == "self"


class GraphModule(_LazyGraphModule):
    """Under the usual name, since that is printed. The base would run a module's hooks twice in its first call."""

    def _lazy_forward(self, *args: Any, **kwargs: Any) -> Any:
        self.real_recompile()
        return self.forward(*args, **kwargs)

    forward = _lazy_forward


def lazy_module(attributes: dict[str, Any], graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Its code is generated when it is first run or shown."""
    return GraphModule(attributes, graph)
