"""Builds fx graphs without the checks and code generation that our own graphs do not need."""

import linecache
import threading
import weakref
from typing import Any

import torch

from torchpure._torch.symbols import new_environment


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


def allow_symbols(fake_mode: Any) -> None:
    """A consumer that runs a loop on fake tensors makes symbols for it, even where all sizes are static."""
    if fake_mode.shape_env is None:
        fake_mode.shape_env = new_environment()


_NEED_CODE = ("forward", "_code", "__reduce__", "__reduce_package__")
_GENERATING = threading.RLock()


def _forget_source(filename: str) -> None:
    """fx keeps all code that it has generated."""
    for sources in (linecache.cache, torch.fx.graph_module._loader.eval_cache):
        sources.pop(filename, None)


class _Generated:
    """Stands in a module's class for an attribute that needs the generated code, until someone asks for it."""

    def __init__(self, module: torch.fx.GraphModule, name: str) -> None:
        self.module, self.name = module, name

    def __get__(self, instance: Any, owner: type) -> Any:
        own_class = type(self.module)
        with _GENERATING:
            # Another thread must find `forward` here until the generated one replaces it.
            if waiting := [name for name in _NEED_CODE[1:] if isinstance(vars(own_class).get(name), _Generated)]:
                for name in waiting:
                    delattr(own_class, name)
                self.module.recompile()
                weakref.finalize(own_class.forward, _forget_source, own_class.forward.__code__.co_filename)
        return getattr(owner if instance is None and self.name != "_code" else self.module, self.name)


def lazy_module(attributes: dict[str, Any], graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Its code is generated when it is first run or shown.

    PyTorch's own lazy module shows: it has no signature, runs hooks twice, and stops Dynamo.
    """
    module = torch.fx.GraphModule.__new__(torch.fx.GraphModule)
    own_class: Any = type(module)  # Each GraphModule has one.
    own_class.recompile = lambda self: None
    torch.fx.GraphModule.__init__(module, attributes, graph)
    del own_class.recompile
    for name in _NEED_CODE:
        setattr(own_class, name, _Generated(module, name))
    return module
