"""torchpure does its own job. Each check needs a process in which nothing else has been imported or rigged."""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import torchpure


def test_import_pulls_in_neither_dynamo_nor_inductor():
    code = "import sys, torchpure; assert not {'torch._dynamo', 'torch._inductor'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_pytorchs_own_pipeline_is_never_called():
    subprocess.run([sys.executable, Path(__file__)], check=True)


def rig_pytorchs_pipeline():
    from torch._functorch import aot_autograd
    from torch._subclasses import functional_tensor
    from torch.fx.experimental import proxy_tensor

    def refuse(*args, **kwargs):
        raise AssertionError("PyTorch's own pipeline was called")

    for owner, name in [
        (torch.export, "export"),
        (torch.export.ExportedProgram, "run_decompositions"),
        (torch.func, "functionalize"),
        (torch, "_to_functional_tensor"),
        (torch, "_enable_functionalization"),
        (functional_tensor.FunctionalTensorMode, "__enter__"),
        (proxy_tensor, "make_fx"),
        (proxy_tensor.ProxyTorchDispatchMode, "__enter__"),
        (aot_autograd, "create_aot_state"),
    ]:
        assert hasattr(owner, name)
        setattr(owner, name, refuse)


def use_every_interface():
    model, args = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True)), (torch.randn(4, 3),)
    program = torchpure.capture(model, args, remove="mutations_and_views")
    compiled = program.compile(lambda module, _: module.forward)
    for candidate in (program, compiled, torchpure.functionalize(model), torch.compile(model, backend="torchpure")):
        report = torchpure.check(model, args, candidate=candidate)
        assert report.ok and report.eager_error is None, report
    torchpure.export(model, args, decompositions=torch.export.default_decompositions()).validate()
    torchpure.to_onnx(model, args)


if __name__ == "__main__":
    rig_pytorchs_pipeline()
    use_every_interface()
