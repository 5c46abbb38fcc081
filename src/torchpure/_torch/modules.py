"""How `torch.nn.Module` keeps its members."""

import torch

MODULE_CALL = torch.nn.Module._call_impl.__code__
BUFFER_TABLE = "_buffers"
MEMBER_TABLES = ("_parameters", BUFFER_TABLE, "_modules")


def is_persistent(owner: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in owner._non_persistent_buffers_set


def is_derived(owner: object, attribute: object) -> bool:
    """A recurrent layer lists its weights again whenever they have changed."""
    return isinstance(owner, torch.nn.RNNBase) and attribute in ("_flat_weights", "_flat_weight_refs")
