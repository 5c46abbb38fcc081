"""Export against `torch.export` and `make_fx`: real models, static and dynamic, and growth with program length."""

import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import torchpure
from benchmarks import harness
from benchmarks.harness import duration, megabytes

# name: (architecture, layers). Profiling used the first six only.
MODELS = {
    "GPT-2 (12)": ("gpt2", 12),
    "BERT (12)": ("bert", 12),
    "Llama (32)": ("llama", 32),
    "ResNet-50": ("resnet", 50),
    "T5 (6+6)": ("t5", 6),
    "Mixtral (8)": ("mixtral", 8),
    "ViT (12)": ("vit", 12),
    "Whisper (6+6)": ("whisper", 6),
}
DYNAMIC_MODELS = ("GPT-2 (12)", "BERT (12)", "Llama (32)", "T5 (6+6)", "ViT (12)")


def ours(model, kwargs, dynamic_shapes):
    return torchpure.export(model, (), kwargs, dynamic_shapes=dynamic_shapes)


def peer(model, kwargs, dynamic_shapes):
    return torch.export.export(model, (), kwargs, dynamic_shapes=dynamic_shapes).run_decompositions({})


def traced(model, kwargs, dynamic_shapes):
    def function(state, kwargs):
        return torch.utils._pytree.tree_leaves(torch.func.functional_call(model, state, (), kwargs))

    # The models branch on a mask's values, which `make_fx` cannot trace.
    kwargs = {name: value for name, value in kwargs.items() if name != "attention_mask"}
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    return make_fx(torch.func.functionalize(function), tracing_mode="fake")(state, kwargs)


def _dynamic(kwargs):
    fixed = ("pixel_values", "input_features")
    return {name: {0: Dim.DYNAMIC} if name in fixed else {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in kwargs}


def first_export(exporter, name, dynamic):
    """Seconds to export, seconds to the first result, and extra memory, in a process that has exported only a toy."""
    from benchmarks.models import build

    toy, toy_arguments = torch.nn.Linear(4, 4), {"input": torch.ones(3, 4)}
    warm = exporter(toy, toy_arguments, {"input": {0: Dim.DYNAMIC}} if dynamic else None)
    model, inputs = build(*MODELS[name])
    kwargs = inputs(2, 16)
    with torch.no_grad():
        model(**kwargs)
        if exporter is not traced:
            warm.module()(**toy_arguments)
    try:
        memory, (seconds, program) = harness.peak_memory(
            lambda: harness.once(lambda: exporter(model, kwargs, _dynamic(kwargs) if dynamic else None))
        )
    except Exception:
        if exporter is ours:
            raise
        return None
    with torch.no_grad():
        more = 0 if exporter is traced else harness.once(lambda: program.module()(**kwargs))[0]
    return seconds, seconds + more, memory


def _model_rows(names, dynamic):
    ratios = []
    for name in names:
        mine, theirs = (harness.in_new_process(first_export, exporter, name, dynamic) for exporter in (ours, peer))
        if theirs is None:
            yield [name, duration(mine[0]), "fails", *[""] * 4]
            continue
        ratios.append(theirs[0] / mine[0])
        row = [name, duration(mine[0]), duration(theirs[0]), f"{ratios[-1]:.1f}x"]
        row += [f"{duration(mine[1])} / {duration(theirs[1])}", f"{megabytes(mine[2])} / {megabytes(theirs[2])}"]
        if not dynamic:
            other = harness.in_new_process(first_export, traced, name, dynamic)
            row.append("fails" if other is None else f"{other[0] / mine[0]:.1f}x")
        yield row
    yield ["geometric mean", "", "", f"{harness.geometric_mean(ratios):.1f}x", *[""] * (2 if dynamic else 3)]


class Recurrence(torch.nn.Module):
    def forward(self, y):
        for t in range(1, len(y)):
            y[t] += 0.5 * y[t - 1]
        return y


def recurrence(steps):
    torchpure.export(Recurrence(), (torch.ones(3, 4),))
    rows = torch.ones(steps, 16)
    memory, (seconds, _) = harness.peak_memory(lambda: harness.once(lambda: torchpure.export(Recurrence(), (rows,))))
    return seconds, memory


def wide(width):
    torchpure.export(torch.nn.Linear(4, 4), (torch.ones(3, 4),))
    model, example = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16))), torch.ones(2, width)
    return 16 * width * width * 4, harness.peak_memory(lambda: torchpure.export(model, (example,)))[0]


def main():
    header = ["model", "torchpure", "torch.export", "ratio", "to first result (ours / peer)", "memory (ours / peer)"]
    harness.table("First export, static shapes", [*header, "ratio to make_fx"], _model_rows(MODELS, False))
    harness.table("First export, dynamic batch and length", header, _model_rows(DYNAMIC_MODELS, True))
    short, long = (harness.in_new_process(recurrence, steps) for steps in (1_000, 10_000))
    rows = [["1,000", duration(short[0]), megabytes(short[1])], ["10,000", duration(long[0]), megabytes(long[1])]]
    growth = ["growth", f"{long[0] / short[0]:.1f}x", f"{long[1] / short[1]:.1f}x"]
    harness.table("Export of `y[t] += 0.5 * y[t - 1]`", ["steps", "time", "memory"], [*rows, growth])
    sizes = (map(megabytes, harness.in_new_process(wide, width)) for width in (64, 4096))
    harness.table("Extra memory of an export", ["weights", "memory"], sizes)


if __name__ == "__main__":
    main()
