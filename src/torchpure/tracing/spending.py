"""A program's own `backward()` frees a history. If that leaves no result with one, a call needs no gradient."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import tensors
from torchpure._torch.dispatch import no_function_modes
from torchpure.ir.graph import items_in
from torchpure.tracing.ancestry import nodes_from

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


@contextmanager
def spending(recorder: Recorder, roots: Any, inputs: Any) -> Iterator[None]:
    """Around a backward pass that keeps no graph. With `inputs`, it runs only the nodes that lead to those."""
    with no_function_modes():
        reached = nodes_from(root.grad_fn for root in items_in([roots], torch.Tensor))
    recorder.trace.spent, spent = True, recorder.spent_nodes
    with ExitStack() as stack:
        for node in (node for node in reached if not hasattr(node, "variable")):
            if inputs is None:
                spent.add(node)
            else:
                stack.enter_context(node.register_prehook(lambda _, node=node: spent.add(node)))
        yield


def keep_other_histories(recorder: Recorder, results: Iterable[Any]) -> None:
    """For the stand-ins that outlast the trace."""
    if not recorder.trace.spent:
        return
    twins = recorder.twins
    with no_function_modes():
        made = [item for item in results if isinstance(item, torch.Tensor) and id(item) not in twins.originals]
        kept = [*made, *(given.twin for given in twins.lifted if given.has_new_history)]
        histories = (nodes_from([tensor.grad_fn]) for tensor in kept if tensors.has_history(tensor))
        recorder.trace.spent = not any(map(recorder.spent_nodes.isdisjoint, histories))
