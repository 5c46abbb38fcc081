"""Runs programs eagerly and through a subject, and compares all that a caller can observe.

    python judge.py cases_seeds.py cases_reports.py --subject capture --subject torch-compile

A case is a function named `case_*` that builds a fresh `(fn, calls)`: a callable or module, and a
list of argument tuples that are passed to it in turn. Eager PyTorch gives the right answer.

Verdicts: ok; layout (right values, but other aliasing, strides or containers); declined (a
`torchpure.CaptureError`); refused (any other error); WRONG (other values, an impure graph, or no
error where eager raises one); broken (eager raises, and the case's name does not end in `_raises`).
Only `export` may decline, since an ExportedProgram cannot state everything that Python can do.
"""

from __future__ import annotations

import argparse
import collections
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Fn = Callable[..., Any]
Build = Callable[[], tuple[Fn, list[tuple[Any, ...]]]]


def plain(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from plain(inner)
    else:
        yield tensor


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


@dataclass
class Seen:
    """What one call let its caller observe."""

    values: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    written: list[torch.Tensor] = field(default_factory=list)
    error: Exception | None = None


def observe(run: Fn, fn: Fn, args: tuple[Any, ...], gradients: bool) -> Seen:
    seen = Seen()
    storages = [whole_storage(p) for t in tensors(args) for p in plain(t)]
    before = [s.clone() for s in storages]
    torch.manual_seed(1)
    try:
        result = run(*args)
        seen.values["the next random number"] = torch.rand(())
        if torch.cuda.is_initialized():
            seen.values["the next random number on the GPU"] = torch.rand((), device="cuda")
        state = [*fn.parameters(), *fn.buffers()] if isinstance(fn, torch.nn.Module) else []
        given = tensors(args) + state
        if gradients:
            seen.values.update(gradients_of(result, given))
    except Exception as error:
        return Seen(error=error)
    seen.layout["containers"] = str(pytree.tree_structure(result))
    seen.layout["outputs that are inputs"] = [[out is t for t in given] for out in tensors(result)]
    seen.written = [changed(old, new[: len(old)]) for old, new in zip(before, storages)]
    owners: dict[int, str] = {}
    for role, leaves in (("input", given), ("output", pytree.tree_leaves(result))):
        for i, leaf in enumerate(leaves):
            name = f"{role} {i}"
            if not isinstance(leaf, torch.Tensor):
                seen.values[name] = repr(leaf)
                continue
            seen.values[f"{name} type"] = "Tensor" if type(leaf) is torch.nn.Parameter else type(leaf).__name__
            for j, part in enumerate(plain(leaf)):
                seen.values[f"{name}.{j}"] = part.detach().clone()
                if part.numel():
                    owner = owners.setdefault(part.untyped_storage()._cdata, f"{name}.{j}")
                    strides = [s for s, n in zip(part.stride(), part.shape) if n > 1]
                    offset = part.storage_offset() if owner.startswith("input") else None
                    seen.layout[f"{name}.{j}"] = (owner, strides, offset)
    seen.values.update({f"memory around input {i}": s.clone() for i, s in enumerate(storages)})
    return seen


def changed(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return (old != new) & ~(old.isnan() & new.isnan())


def gradients_of(result: Any, given: list[torch.Tensor]) -> dict[str, Any]:
    roots = [t for t in tensors(result) + given if t.grad_fn is not None and not t.is_nested]
    leaves = {id(leaf): leaf for t in given for leaf in leaves_under(t)}
    if not roots or not leaves:
        return {"differentiable": False}
    weights = [torch.arange(1, t.numel() + 1).view(t.shape).to(t.device, t.dtype) / t.numel() for t in roots]
    loss = sum((t * w * (1 + 2j if t.is_complex() else 1)).sum().real for t, w in zip(roots, weights))
    wrt = list(leaves.values())
    grads = torch.autograd.grad(loss, wrt, allow_unused=True, materialize_grads=True, retain_graph=True)
    found = {f"gradient {i}.{j}": p for i, g in enumerate(grads) for j, p in enumerate(plain(g))}
    return {"differentiable": True, **found}


def leaves_under(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor if it is a leaf that needs a gradient, else the leaves its case listed in `.leaves`."""
    return [tensor] if tensor.is_leaf and tensor.requires_grad else getattr(tensor, "leaves", [])


def same(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and a == b
    try:
        torch.testing.assert_close(a, b, equal_nan=True)
    except AssertionError:
        return False
    return True


def judge(build: Build, subject: str, may_raise: bool = False) -> tuple[str, str]:
    wrap, checks_layout, gradients = SUBJECTS[subject]
    torch.manual_seed(0)
    reference, reference_calls = build()
    torch.manual_seed(0)
    fn, calls = build()
    run = wrap(fn)
    verdict = ("ok", "")
    for n, (reference_args, args) in enumerate(zip(reference_calls, calls)):
        want = observe(reference, reference, reference_args, gradients)
        got = observe(run, fn, args, gradients)
        if isinstance(got.error, Impure):
            return "WRONG", f"call {n}: {got.error}"
        if want.error:
            if not may_raise:
                return "broken", f"call {n}: eager raises {brief(want.error)}"
            if not got.error:
                return "WRONG", f"call {n}: eager raises {brief(want.error)}"
            if isinstance(got.error, type(want.error)):
                continue
        if got.error:
            declined = any(kind.__name__ == "CaptureError" for kind in type(got.error).__mro__)
            return "declined" if declined else "refused", f"call {n}: {brief(got.error)}"
        if any((ours & ~eager).any() for ours, eager in zip(got.written, want.written)):
            return "WRONG", f"call {n}: wrote memory that eager leaves alone"
        for name in {**want.values, **got.values}:
            if not same(want.values.get(name), got.values.get(name)):
                return "WRONG", f"call {n}: {name}"
        for name, layout in want.layout.items():
            if checks_layout and got.layout.get(name) != layout:
                verdict = "layout", f"call {n}: {name} is {got.layout.get(name)}, eager {layout}"
    return verdict


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:110]}"


class Impure(Exception):
    """A graph that should be pure still mutates, or still aliases."""


def require_pure(module: torch.fx.GraphModule, views: bool = True) -> None:
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if node.op in ("call_method", "call_module") or isinstance(node.target, torch._ops.OpOverloadPacket):
                raise Impure(f"{node.target} is not an operator overload")
            if isinstance(op := node.target, torch._ops.OpOverload):
                if op._schema.is_mutable or (op.is_view and not views):
                    raise Impure(f"the graph calls {op}")


class StrictBackEnd(torch.fx.Interpreter):
    """Runs a graph, and fails on any hidden write. Without views, it also forgets all strides."""

    def __init__(self, module: torch.fx.GraphModule, views: bool) -> None:
        require_pure(module, views)
        super().__init__(module)
        self.views, self.extra_traceback = views, False

    def run_node(self, node: torch.fx.Node) -> Any:
        operands = tensors([self.env[n] for n in node.all_input_nodes])
        before = [t.detach().clone() for t in operands]
        result = super().run_node(node)
        if not all(same(old, new.detach()) for old, new in zip(before, operands)):
            raise Impure(f"{node.target} wrote to an operand")
        if self.views:
            return result
        return pytree.tree_map_only(torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), result)


class AsModule(torch.nn.Module):
    def __init__(self, fn: Fn) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *args: Any) -> Any:
        return self.fn(*args)


def functionalized(fn: Fn) -> Fn:
    import torchpure

    return torchpure.functionalize(fn)


def captured(strict: bool = False, views: bool = True) -> Callable[[Fn], Fn]:
    """Keeps one program for as long as it accepts the arguments, so that a missing guard shows."""

    def wrap(fn: Fn) -> Fn:
        import torchpure

        kept = []

        def run(*args: Any) -> Any:
            if kept:
                try:
                    return kept[-1](*args)
                except torchpure.GuardError:
                    pass
            program = torchpure.capture(fn, args, remove="mutations" if views else "mutations_and_views")
            require_pure(program.graph_module, views)
            kept.append(program.compile(lambda module, _: StrictBackEnd(module, views).run) if strict else program)
            return kept[-1](*args)

        return run

    return wrap


def exported(export: Callable[[torch.nn.Module, tuple[Any, ...]], Any]) -> Callable[[Fn], Fn]:
    """Exports anew for each call and runs `program.module()`: an easier test than the others get."""

    def wrap(fn: Fn) -> Fn:
        module = fn if isinstance(fn, torch.nn.Module) else AsModule(fn)

        def run(*args: Any) -> Any:
            program = export(module, args)
            require_pure(program.graph_module)
            with torch.no_grad():
                loaded = program.module()
                result = loaded(*args)
                mine = dict([*module.named_parameters(), *module.named_buffers()])
                for name, tensor in [*loaded.named_parameters(), *loaded.named_buffers()]:
                    if name in mine and mine[name] is not tensor:
                        mine[name].copy_(tensor)
            return result

        return run

    return wrap


def torchpure_export(module: torch.nn.Module, args: tuple[Any, ...]) -> Any:
    import torchpure

    return torchpure.export(module, args)


def compiled(backend: str) -> Callable[[Fn], Fn]:
    """With `torch.compile`'s defaults, so whatever Dynamo cannot trace runs eagerly."""

    def wrap(fn: Fn) -> Fn:
        torch.compiler.reset()
        return torch.compile(fn, backend=backend)

    return wrap


# name: (wrapper, are aliasing and strides compared, are gradients compared)
SUBJECTS: dict[str, tuple[Callable[[Fn], Fn], bool, bool]] = {
    "eager": (lambda fn: fn, True, True),
    "functionalize": (functionalized, True, True),
    "capture": (captured(), True, True),
    "pure": (captured(strict=True), True, True),
    "pure-no-views": (captured(strict=True, views=False), True, True),
    "export": (exported(torchpure_export), False, False),
    "compile": (compiled("torchpure"), True, True),
    "inductor": (compiled("torchpure_inductor"), True, True),
    "torch-func": (torch.func.functionalize, True, True),
    "torch-export": (exported(lambda m, a: torch.export.export(m, a).run_decompositions({})), False, False),
    "torch-compile": (compiled("aot_eager"), True, True),
}


def load_cases(path: str | Path) -> dict[str, Build]:
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return {name[5:]: build for name, build in vars(module).items() if name.startswith("case_")}


def tally(cases: dict[str, Build], subject: str, quiet: bool = False) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for name, build in cases.items():
        verdict, why = judge(build, subject, may_raise=name.endswith("_raises"))
        counts[verdict] += 1
        if verdict != "ok" and not quiet:
            print(f"  {subject} {name}: {verdict}: {why}", flush=True)
    return counts


def report(cases: dict[str, Build], subjects: list[str], quiet: bool, export_declines: float = 0.15) -> int:
    """Prints a line for each miss and a closing line of counts; returns the exit status."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    totals = {subject: tally(cases, subject, quiet) for subject in subjects}
    print(
        "; ".join(
            f"{s} {c['ok']}/{len(cases)} ok" + "".join(f", {n} {v}" for v, n in sorted(c.items()) if v != "ok")
            for s, c in totals.items()
        )
    )
    excused = {s: min(c["declined"], export_declines * len(cases)) if s == "export" else 0 for s, c in totals.items()}
    return int(not cases or any(c["ok"] + excused[s] < len(cases) for s, c in totals.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--subject", action="append", choices=SUBJECTS, required=True)
    parser.add_argument("-k", default="", help="only cases whose name holds this text")
    parser.add_argument("--export-declines", type=float, default=0.15, help="the share that export may decline")
    parser.add_argument("--quiet", action="store_true")
    options = parser.parse_args()
    chosen = {n: b for f in options.files for n, b in load_cases(f).items() if options.k in n}
    sys.exit(report(chosen, options.subject, options.quiet, options.export_declines))
