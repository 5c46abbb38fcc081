"""Where PyTorch's shape rules disagree with its kernels, what the kernels return."""

from collections.abc import Sequence
from typing import Any

from torchpure.ops.facts import Facts


def corrected(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Takes and returns fake tensors, inside their mode."""
    return result
