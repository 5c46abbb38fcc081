"""From a module to an ONNX model: `torchpure.to_onnx` against `torch.onnx.export`."""

import logging
import warnings

import torch
from torch.export import Dim

import torchpure
from benchmarks import harness
from benchmarks.models import build

# name, layers, whether the batch size and length are dynamic
MODELS = [("gpt2", 12, False), ("bert", 12, False), ("llama", 8, False), ("resnet", 50, False), ("llama", 4, True)]
EXPORTERS = [
    torchpure.to_onnx,
    lambda model, args, kwargs, **options: torch.onnx.export(model, args, kwargs=kwargs, verbose=False, **options),
    lambda model, args, kwargs, **options: torch.onnx.export(
        model, args, kwargs=kwargs, verbose=False, optimize=False, **options
    ),
]


def rows():
    for export in EXPORTERS:  # Imports are the same for all, and are left out.
        export(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), {})
    for name, layers, dynamic in MODELS:
        model, inputs = build(name, layers)
        kwargs = inputs(2, 7)
        shapes = dict.fromkeys(kwargs, (Dim.DYNAMIC, Dim.DYNAMIC)) if dynamic else None
        ours, peer, plain = (
            harness.once(lambda: export(model, (), kwargs, dynamic_shapes=shapes))[0]  # noqa: B023
            for export in EXPORTERS
        )
        title = f"{name} ({layers} layers{', dynamic' if dynamic else ''})"
        yield title, harness.duration(ours), *(f"{harness.duration(t)} ({t / ours:.1f}x)" for t in (peer, plain))


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    header = ["model", "torchpure.to_onnx", "torch.onnx.export", "the same with optimize=False"]
    harness.table("From module to ONNX model", header, rows())


if __name__ == "__main__":
    main()
