"""How `torch.nn.Module` keeps its members."""

import torch

MODULE_CALL = torch.nn.Module._call_impl.__code__
TENSOR_TABLES = ("_parameters", "_buffers")
MEMBER_TABLES = (*TENSOR_TABLES, "_modules")


def is_persistent(owner: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in owner._non_persistent_buffers_set
