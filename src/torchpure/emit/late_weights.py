"""Lets a module that was exported wholly on the meta device follow its weights to another device."""

from itertools import chain
from typing import Any

import torch
from torch.fx.node import map_aggregate


def follow_weights(module: torch.fx.GraphModule, incompatible_keys: Any) -> None:
    """A hook for after `load_state_dict`. The graph's calls that name the meta device take the weights' instead."""
    devices = {tensor.device for tensor in chain(module.parameters(), module.buffers()) if not tensor.is_meta}
    if len(devices) != 1:
        return
    (device,) = devices

    def moved(item: Any) -> Any:
        return device if isinstance(item, torch.device) and item.type == "meta" else item

    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = map_aggregate(node.args, moved), map_aggregate(node.kwargs, moved)
            part.recompile()
