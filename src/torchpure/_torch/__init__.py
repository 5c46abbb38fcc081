"""Every private torch name that torchpure uses, behind names of our own."""

from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "node_definition", "pytree"]


def node_definition(value: object) -> pytree.NodeDef | None:
    """How pytrees take a container apart, if they know it."""
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
