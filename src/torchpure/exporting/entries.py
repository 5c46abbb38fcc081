"""`export` and `to_onnx`."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch.export import ExportedProgram

from torchpure.emit.adapted import Adapter, adapted
from torchpure.emit.exported_program import to_exported_program
from torchpure.emit.fx import Metadata
from torchpure.exporting.guards import guard_code
from torchpure.exporting.plan import Plan
from torchpure.passes.pipeline import Passes
from torchpure.passes.portable import portable, with_lasting_checks
from torchpure.stages import fake_mode_for, tracer_for
from torchpure.tracing.collector import fewer_collections

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram


@fewer_collections()
def export(
    module: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    remove: str = "mutations",
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    assume_branches: bool = False,
) -> ExportedProgram:
    """As `torch.export.export(...).run_decompositions(decompositions or {})`, in one trace. See `capture`."""
    passes = Passes(remove, decompositions)
    tracer = tracer_for(module, args, kwargs, dynamic_shapes, decompositions, assume_branches)
    plan = tracer.record_for(lambda recording: Plan(module, recording, differentiable=True))
    recording = plan.recording
    shapes, state = recording.trace.shapes, {member.value for member in plan.interface.members}
    graph = with_lasting_checks(passes.apply(portable(plan.graph, shapes, plan.interface.written, state), shapes))
    guards = guard_code(recording, plan.interface.arguments.slots)
    program = to_exported_program(graph, plan.interface, Metadata(fake_mode_for(recording), module), guards)
    on_meta = any(handle.layout.device.type == "meta" for handle in recording.trace.inputs)
    if plan.interface.arguments.differs or plan.interface.results.differs or on_meta:
        return adapted(program, Adapter(recording, plan.interface.arguments, plan.interface.results))
    return program


@fewer_collections()
def to_onnx(
    module: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ONNXProgram:
    """As `torch.onnx.export`, but each written buffer or argument is an input, with an output `<name>.next`."""
    if find_spec("onnxscript") is None:
        raise ImportError("torchpure.to_onnx needs onnx and onnxscript. Install them: pip install 'torchpure[onnx]'")
    from torchpure._torch.onnx import announcing_export, with_dims_for_names
    from torchpure.emit.onnx import name_axes, to_onnx_program, warn_of_branches

    tracer = tracer_for(module, args, kwargs, with_dims_for_names(dynamic_shapes), None, False)
    with announcing_export():
        plan = tracer.record_for(lambda recording: Plan(module, recording, differentiable=False))
    recording = plan.recording
    metadata = Metadata(fake_mode_for(recording), module)
    program = to_onnx_program(plan.graph, recording.trace.shapes, plan.interface, metadata)
    name_axes(program, plan.interface, getattr(tracer, "declarations", {}))
    if recording.trace.shapes.has_symbols:
        warn_of_branches(recording.trace.shapes.environment)
    return program
