"""AOTInductor and ExecuTorch take our programs, and match eager over several steps."""

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import torchpure
from benchmarks.models import build
from tests import stateful
from tests.stateful import assert_same_steps, example, twins
from tests.test_caches import ROOM, Holding, assert_decodes, ids, static_cache
from tests.test_export import Box, boxed_arguments

pytestmark = pytest.mark.slow


class Together(torch.nn.Module):
    """Every kind of state in one program, since each compilation takes many seconds."""

    def __init__(self, builders):
        super().__init__()
        self.parts = torch.nn.ModuleList(builder() for builder in builders)

    def forward(self, x):
        return pytree.tree_leaves([part(x) for part in self.parts])


def through_aotinductor(program, folder):
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return torch._inductor.aoti_load_package(path)


def through_executorch(program, folder):
    exir = pytest.importorskip("executorch.exir")
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
    from executorch.runtime import Runtime

    # Without this pass, ExecuTorch leaves a written buffer uninitialised.
    config = exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    (folder / "model.pte").write_bytes(exir.to_edge(program).to_executorch(config).buffer)
    loaded = Runtime.get().load_program(folder / "model.pte")
    method = loaded.load_method("forward")
    count = len(program.graph_signature.user_outputs)

    def run(*args, loaded=loaded):
        outputs = [tensor.clone() for tensor in method.execute(args)]
        if program.graph_signature.user_inputs_to_mutate:  # ExecuTorch writes its own copy, and returns that first.
            args[0].copy_(outputs[0])
        return pytree.tree_unflatten(outputs[-count:], program.call_spec.out_spec)

    return run


RUNTIMES = pytest.mark.parametrize("runtime", [through_aotinductor, through_executorch])


@RUNTIMES
def test_state_over_several_steps(runtime, tmp_path):
    # ExecuTorch has no kernel that trains a batch norm.
    builders = [b for b in stateful.BUILDERS if runtime is through_aotinductor or b is not stateful.batch_norm]
    module, eager = twins(lambda: Together(builders))
    assert_same_steps(runtime(torchpure.export(module, example()), tmp_path), eager)


@RUNTIMES
@torch.no_grad()
def test_decoder_with_its_cache(runtime, tmp_path):
    model, _ = build("llama", layers=1)
    shapes = ({1: Dim("length", min=1, max=ROOM)},)
    run = runtime(torchpure.export(Holding(model, static_cache(model)), (ids(4),), dynamic_shapes=shapes), tmp_path)
    assert_decodes(model, lambda tokens, _: run(tokens))


@RUNTIMES
def test_objects_and_subclasses_in_their_flat_form(runtime, tmp_path):
    def function(box, pair):
        return Box(box.total + pair.a), pair + 1

    program = torchpure.export(function, boxed_arguments())
    flat, _ = program.example_inputs
    run = runtime(program, tmp_path)
    result = run(*flat) if runtime is through_aotinductor else run(*pytree.tree_leaves(flat))
    box, pair = function(*boxed_arguments())
    torch.testing.assert_close(result, ({"total": box.total}, {"a": pair.a, "b": pair.b}))
