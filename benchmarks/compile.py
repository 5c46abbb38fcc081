"""The torch.compile back ends and the built-in compiler, beside aot_eager and torch.compile's default."""

import time

import torch
from torch._inductor.utils import fresh_cache

import torchpure
from benchmarks import models
from benchmarks.harness import duration, geometric_mean, in_new_process, megabytes, once, steady, table
from benchmarks.workloads import WORKLOADS

TRAINED = ("bert", "gpt2", "llama")
# Compile time grows with the number of unrolled steps, for both compilers.
SIZES = {"recurrence": (50,)}
WRITE_HEAVY = ("packed cache", "cache per layer", "recurrence", "stencil", "box decoding", "AdamW")


def train_once(model, inputs):
    model(**inputs)[0].sum().backward()


def first_training_calls(backend):
    """In a new process. A one-layer model goes first, so that imports are not counted."""
    seconds = []
    for name, layers in [("gpt_neox", 1), *((name, 6) for name in TRAINED)]:
        model, inputs = models.build(name, layers)
        compiled = torch.compile(model.train(), backend=backend)
        seconds.append(once(lambda: train_once(compiled, inputs(2, 16)))[0])  # noqa: B023
    return seconds[1:]


def first_calls():
    times = [in_new_process(first_training_calls, backend) for backend in ("eager", "aot_eager", "torchpure")]
    table(
        "First training call, six layers, Dynamo included",
        ["model", "Dynamo alone", "aot_eager", "torchpure", "speed-up"],
        ([name, *map(duration, row), f"{row[1] / row[2]:.1f}x"] for name, *row in zip(TRAINED, *times)),
    )


def saved_bytes(fn, model, inputs):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = fn(**inputs)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    del result
    return sum(size for address, size in storages.items() if address not in weights)


def saved_memory():
    def rows():
        for name in TRAINED:
            for checkpointing in (False, True):
                model, inputs = models.build(name, 4)
                if checkpointing:
                    model.gradient_checkpointing_enable()
                given = inputs(8, 64)
                program = torchpure.capture(model.train(), (), given).compile(lambda module, _: module)
                eager, ours = (saved_bytes(fn, model, given) for fn in (model, program))
                yield name, "yes" if checkpointing else "no", megabytes(eager), megabytes(ours), f"{ours / eager:.2f}x"

    table("Saved for backward", ["model", "checkpoints", "eager", "forward graph", "ratio"], rows())


def cold_and_steady(make, args):
    """The first call is timed by the wall clock, since g++ runs in other processes."""
    torch.compiler.reset()
    with fresh_cache():
        start = time.perf_counter()
        compiled = make()
        compiled(*args)
        return time.perf_counter() - start, steady(lambda: compiled(*args))


def inductor_table(title, programs):
    ratios = []

    def rows():
        for name, (fn, args) in programs:
            eager = steady(lambda: fn(*args))  # noqa: B023
            theirs = cold_and_steady(lambda: torch.compile(fn), args)  # noqa: B023
            ours = cold_and_steady(lambda: torchpure.capture(fn, args).compile("inductor"), args)  # noqa: B023
            ratios.append(theirs[1] / ours[1])
            yield (
                name,
                *map(duration, (eager, theirs[1], ours[1])),
                f"{ratios[-1]:.2f}x",
                *map(duration, (theirs[0], ours[0])),
            )
        yield "geometric mean", "", "", "", f"{geometric_mean(ratios):.2f}x", "", ""

    header = ["program", "eager", "torch.compile", "torchpure", "speed-up", "cold: torch.compile", "cold: torchpure"]
    with torch.no_grad():
        # Inductor's imports, patterns and precompiled headers are made once, and counted for neither.
        torch.compile(lambda x: (x @ x).sin())(torch.ones(2, 2))
        table(title, header, rows())


def ordinary_model(name):
    model, inputs = models.build(name, 2)
    given = inputs(4, 64)
    return lambda *values: model(**dict(zip(given, values)))[0], tuple(given.values())


def ordinary_models(names=("bert", "llama")):
    inductor_table("Inductor on ordinary models", ((name, ordinary_model(name)) for name in names))


def write_heavy(names=WRITE_HEAVY):
    programs = ((name, WORKLOADS[name](*SIZES.get(name, ()))) for name in names)
    inductor_table("Inductor on write-heavy programs", programs)


def main():
    first_calls()
    saved_memory()
    ordinary_models()
    write_heavy()


if __name__ == "__main__":
    main()
