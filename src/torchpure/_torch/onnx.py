"""PyTorch's translator from fx to ONNX, without the second trace that `torch.onnx.export` puts before it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from onnxscript.function_libs.torch_lib import ops, registration
from torch._decomp import decomposition_table
from torch.export import Dim, ExportedProgram
from torch.fx.traceback import preserve_node_meta
from torch.onnx._internal.exporter import _core, _flags, _ir_passes, _registration
from torch.onnx._internal.exporter._torchlib import _torchlib_registry
from torch.onnx._internal.fx.passes import type_promotion

from torchpure._torch import OpOverload, pytree

del ops  # Importing it fills the registration.
rename_axes: Callable[[Any, dict[Any, str]], None] = _ir_passes.rename_axis


@contextmanager
def announcing_export() -> Iterator[None]:
    """Model code asks `torch.onnx.is_in_onnx_export()` before it uses ONNX's own operators."""
    before, _flags._is_onnx_exporting = _flags._is_onnx_exporting, True
    try:
        yield
    finally:
        _flags._is_onnx_exporting = before


def with_dims_for_names(dynamic_shapes: Any) -> Any:
    """`torch.onnx.export` takes a string for a dynamic size."""
    return pytree.tree_map_only(str, lambda name: Dim(name) if name.isidentifier() else Dim.DYNAMIC, dynamic_shapes)


@cache
def _registry() -> _registration.ONNXRegistry:
    """As `from_torchlib`, which parses the source of every translation. Here that waits until one is called."""
    registry = _registration.ONNXRegistry()
    for known in _torchlib_registry.get_torchlib_ops():
        registry._register(known.fx_target, known)
    for name, functions in registration.default_registry.items():
        target = None if name.startswith(("internal::", "torchvision::")) else _registration._get_overload(name)
        if target is None:
            continue
        for is_complex, group in ((False, functions.overloads), (True, functions.complex)):
            for function in group:
                entry = _registration.OnnxDecompMeta(
                    function, target, None, is_complex=is_complex, skip_signature_inference=True
                )
                registry._register(target, entry)
    registry._cleanup_registry_based_on_opset_version()
    return registry


def register(translations: dict[Any, Callable[..., Any]]) -> None:
    """In our own registry, and ahead of PyTorch's."""
    for target, function in translations.items():
        _registry().register_op(target, function)


def translates(op: Any) -> bool:
    return _registry().is_registered(op) or _core._is_onnx_op(op)


def is_assertion(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.name().startswith(("aten::_assert", "aten::sym_constrain_range"))


@cache
def _core_decompositions() -> Any:
    return torch.export.default_decompositions()


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    table = _core_decompositions()
    return table[op] if op in table else decomposition_table.get(op)


class _Promotion(type_promotion._TypePromotionInterpreter):
    """ONNX wants operands of one dtype. PyTorch's pass runs every node again; this runs those that it changes."""

    def run_node(self, node: torch.fx.Node) -> Any:
        if rule := type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
            with self._set_current_node(node):
                self._maybe_promote_node(node, rule)
        return node.meta.get("val")


_promotion_table = cache(type_promotion.TypePromotionTable)


def translate(program: ExportedProgram, fake_mode: Any) -> torch.onnx.ONNXProgram:
    """The program holds only operators that `translates` accepts, and assertions, which ONNX cannot state."""
    with fake_mode, preserve_node_meta():
        for module in program.graph_module.modules():
            promotion = _Promotion(module, _promotion_table())
            for node in list(promotion.graph.nodes):
                if is_assertion(node.target):
                    promotion.graph.erase_node(node)
                else:
                    promotion.env[node] = promotion.run_node(node)
    return _core._exported_program_to_onnx_program(program, registry=_registry())


def failed_node(error: BaseException) -> torch.fx.Node | None:
    """The node at which the translator gave up."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code is not _core._translate_fx_graph.__code__:
        traceback = traceback.tb_next
    return traceback.tb_frame.f_locals.get("node") if traceback else None
