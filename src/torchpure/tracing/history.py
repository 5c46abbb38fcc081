"""The autograd graph that a run on stand-ins leaves behind, kept so that its backward pass can be recorded later."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from torchpure._torch import patches
from torchpure._torch.autograd import is_held
from torchpure._torch.dispatch import no_function_modes
from torchpure._torch.symbols import SYMBOLIC, key_of
from torchpure.ir.graph import items_in
from torchpure.layout.layout import Layout, contiguous_strides
from torchpure.tracing.ancestry import nodes_from
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.recording import Run
from torchpure.tracing.standin import StandIn, parts_of
from torchpure.tracing.subclasses import rows_of, with_rows
from torchpure.tracing.trace import Handle, Trace
from torchpure.tracing.twins import Lifted


class History:
    def __init__(self, recorder: Recorder, results: list[torch.Tensor]) -> None:
        """Empties `results`, since whatever is alive afterwards counts as saved for backward."""
        lifted, self.gap = recorder.twins.lifted, recorder.gap_in_history
        with no_function_modes():
            self.obstacle = _obstacle(recorder.trace, lifted, results)
            """Why no forward and backward graph can stand for the program, if so."""
            self.rewritten = [position for position, given in enumerate(lifted) if given.has_new_history]
            """The inputs whose history a write has changed. They follow the results among the roots."""
            roots = results + [lifted[position].twin for position in self.rewritten]
            self.roots = [get_gradient_edge(root) for root in roots]
            self.root_rows = [rows_of(root) for root in roots]
            self.root_handles = [[recorder.handle_of(part) for part in parts_of(root)] for root in roots]
            self.root_layouts = [[handle.layout for handle in handles] for handles in self.root_handles]
            self.root_outsides = [None if root.is_nested else Layout.of(root) for root in roots]
            outer = [g.edge or get_gradient_edge(g.twin) if g.tensor.requires_grad else None for g in lifted]
        inner = [given.inner_edges.get(index) for given in lifted for index in range(len(given.parts))]
        # A backward pass would run through the history of any target, and free it, even if no gradient went there.
        reached = nodes_from(root.node for root in self.roots)
        self.targets = {position: edge for position, edge in enumerate(outer) if edge and edge.node in reached}
        self.inner_targets = {position: edge for position, edge in enumerate(inner) if edge and edge.node in reached}
        """The parts of subclasses that require a gradient themselves."""
        del roots[:], results[:]
        self.user_code = [*recorder.backward_code.objects, *recorder.history_nodes]
        """Not empty if Python runs during backward. That can reach any input, and the example's tensors too."""
        self.inputs = [part for given in lifted for part in given.parts]
        self.examples = [recorder.twins.originals[id(part)] for part in self.inputs] if self.user_code else []
        with no_function_modes():
            self.is_saved = [is_held(given.twin) or is_held(part) for given in lifted for part in given.parts]
            """For each input. One that Python reaches in another way may change before the backward pass."""
        self.needs_input = [bool(self.user_code) or saved for saved in self.is_saved]
        self.saved = recorder.standins_in_use()
        self.saved_handles = [recorder.handle_of(standin) for standin in self.saved]
        self.input_handles = [recorder.handle_of(standin) for standin in self.inputs]
        self.symbols = _symbols_of(recorder.trace) if recorder.trace.shapes.has_symbols else []
        """A backward graph may need one that none of its tensors shows."""
        self.trace, self.shapes = recorder.trace, recorder.trace.shapes
        self.rewritten_handles = {handle for position in self.rewritten for handle in lifted[position].handles}

    def standins(self) -> list[tuple[StandIn, Handle]]:
        return list(zip(self.inputs + self.saved, self.input_handles + self.saved_handles))

    def differentiate(self, tangents: Sequence[Any]) -> Sequence[Any]:
        """Inside a capture. No mode sees a call of `grad` on edges alone, so the tangents' twins are fetched here."""
        recorder = patches.current_listener()
        assert recorder is not None
        starts = [root for root, tangent in zip(self.roots, tangents) if tangent is not None]
        twins = [with_rows(recorder.swap(t), rows) for t, rows in zip(tangents, self.root_rows) if t is not None]
        targets = [*self.targets.values(), *self.inner_targets.values()]
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(starts, targets, twins, retain_graph=True, allow_unused=True)

    def tangent_outside(self, index: int, tangent: torch.Tensor) -> Layout | None:
        """As `tangent_layouts`, for the outer tensor of a subclass."""
        root = self.root_outsides[index]
        return _with_sizes_of(root, Layout.of(tangent)) if root and root.symbolic and not tangent.is_nested else None

    def tangent_layouts(self, index: int, parts: Sequence[torch.Tensor]) -> list[Layout | None]:
        """A tangent has its root's symbolic sizes, if it is built like its root."""
        layouts = self.root_layouts[index]
        if len(layouts) != len(parts):
            return [None] * len(parts)
        return [
            _with_sizes_of(layout, Layout.of(part)) if layout.symbolic or part.is_meta else None
            for part, layout in zip(parts, layouts)
        ]


def _with_sizes_of(root: Layout, tangent: Layout) -> Layout | None:
    if not tangent.without_repeats.dense or len(root.shape) != len(tangent.shape):
        return None
    order = [dim for dim in tangent.order if dim not in tangent.repeated_dims]
    strides = dict(zip(order, contiguous_strides([root.shape[dim] for dim in order])))
    return Layout.make(tangent.dtype, root.device, root.shape, [strides.get(dim, 0) for dim in range(len(root.shape))])


def _obstacle(trace: Trace, inputs: list[Lifted], results: list[torch.Tensor]) -> str | None:
    """What a caller would see of autograd's nodes, had the forward pass not become a single one."""
    causes = {
        "puts a hook on an input": trace.hooks_an_input,
        "makes an input require a gradient": any(g.twin.requires_grad > g.tensor.requires_grad for g in inputs),
        "calls `retain_grad` on a result or an input": any(
            tensor.retains_grad for tensor in (*results, *(given.twin for given in inputs))
        ),
        "gives an input that requires a gradient another shape or dtype through `.data =`": any(
            given.tensor.requires_grad and _changes_kind(trace, handle) for given in inputs for handle in given.handles
        ),
        "reshapes a view that has a hook in place": any(
            handle in handle.storage.facts.reshaped and handle.parent in handle.storage.facts.hooked
            for call in trace.nodes
            for handle in call.results
            if isinstance(handle, Handle)
        ),
        "changes the history of an input that is expanded": any(
            given.has_new_history and handle.layout.repeated_dims for given in inputs for handle in given.handles
        ),
        "returns a new leaf that requires a gradient": any(result.is_leaf for result in results),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def _changes_kind(trace: Trace, handle: Handle) -> bool:
    new = trace.successors.get(handle)
    if new is None:
        return False
    return (
        new.layout.dtype != handle.layout.dtype
        or not new.layout.has_shape_of(handle.layout)
        or _changes_kind(trace, new)
    )


def keep_history(run: Run) -> None:
    """Adds what the backward pass needs to the recording's results."""
    results: list[Any] = [root for _, root in run.roots.values()]
    run.roots.clear()
    history = run.recording.backward = History(run.recorder, results)
    history.user_code += [run.function] if history.user_code else []
    run.recording.leaves += history.saved_handles + history.symbols
    run.recording.leaf_names += [f"saved.{index}" for index in range(len(history.saved) + len(history.symbols))]


def _symbols_of(trace: Trace) -> list[Any]:
    numbers = [*trace.numbers, *(size for handle in trace.inputs for size in handle.layout.shape)]
    for call in trace.nodes:
        if call.bindings:
            numbers += [*items_in([call.result], SYMBOLIC), *(size for h in call.results for size in h.layout.shape)]
    return list({key_of(number): number for number in numbers if isinstance(number, SYMBOLIC)}.values())
