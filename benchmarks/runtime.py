"""Time and peak memory of running a program, beside eager and PyTorch's own functional forms."""

import os

import torch
import transformers

import torchpure
from benchmarks import models
from benchmarks.harness import duration, in_new_process, megabytes, peak_memory, steady, table
from benchmarks.workloads import WORKLOADS

SUBJECTS = {
    "eager": lambda function, args: function,
    "torchpure": torchpure.capture,
    "aot_eager": lambda function, args: torch.compile(function, backend="aot_eager"),
}
# Dynamo takes minutes over the 2,000 steps.
TOO_SLOW_TO_COMPILE = {"recurrence"}


def _peaks():
    """Needs a process of its own, in which every large allocation is mapped afresh."""
    peaks = {}
    for name, build in WORKLOADS.items():
        function, args = build()
        for subject in ("eager", "torchpure"):
            run = SUBJECTS[subject](function, args)
            run(*args)
            peaks[name, subject] = peak_memory(lambda run=run, args=args: run(*args))[0]
    return peaks


def _write_heavy(peers):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 16)
    peaks = in_new_process(_peaks)
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    for name, build in WORKLOADS.items():
        function, args = build()
        times = {}
        for subject, prepare in SUBJECTS.items():
            if subject != "aot_eager" or (peers and name not in TOO_SLOW_TO_COMPILE):
                run = prepare(function, args)
                times[subject] = steady(lambda run=run, args=args: run(*args))
        yield (
            name,
            *(duration(times[subject]) if subject in times else "not run" for subject in SUBJECTS),
            f"{times['torchpure'] / times['eager']:.2f}x",
            megabytes(peaks[name, "eager"]),
            megabytes(peaks[name, "torchpure"]),
        )


def llama_decode_step(layers=32):
    """One token, with a static cache that is filled from its start again on each call."""
    model, _ = models.build("llama", layers)
    cache = transformers.StaticCache(model.config, max_cache_len=128)

    def step(token, position):
        for layer in cache.layers:
            layer.cumulative_length.zero_()
        return model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True).logits

    args = torch.tensor([[5]]), torch.tensor([[0]])
    with torch.no_grad():
        model(input_ids=args[0], past_key_values=cache, use_cache=True)
    return step, args


def _small_operators():
    model, inputs = models.build("llama", 32)
    given = inputs(1, 8)
    cases = {
        "Llama decode step, 32 layers, no_grad": (*llama_decode_step(), False),
        "Llama forward pass, 32 layers, grad mode": (lambda ids: model(ids).logits, (given["input_ids"],), True),
    }
    for name, (function, args, gradients) in cases.items():
        with torch.set_grad_enabled(gradients):
            program = torchpure.capture(function, args)
            eager, ours = (steady(lambda run=run, args=args: run(*args), 1) for run in (function, program))
        yield name, duration(eager), duration(ours), f"{eager / ours:.2f}x"


def three_operators(x, y):
    return (x * y + x).relu()


def three_with_a_write(x, y):
    return x.add_(y).mul(y).relu()


def _overheads(peers):
    for function in (three_operators, three_with_a_write):
        args = torch.randn(8), torch.zeros(8)
        runs = [function, torchpure.capture(function, args), SUBJECTS["aot_eager"](function, args) if peers else None]
        runs += [torchpure.functionalize(function), torch.func.functionalize(function)]
        times = [run and steady(lambda run=run, args=args: run(*args)) for run in runs]
        yield function.__name__.replace("_", " "), *(duration(time) if time else "not run" for time in times)


def main(peers=True):
    header = ["workload", *SUBJECTS, "torchpure / eager", "eager's peak", "torchpure's peak"]
    table("Write-heavy programs", header, _write_heavy(peers))
    table("Small operators", ["workload", "eager", "torchpure", "speed-up"], _small_operators())
    header = ["call", "eager", "program", "aot_eager", "functionalize", "torch.func.functionalize"]
    table("The cost of one call", header, _overheads(peers))


if __name__ == "__main__":
    main()
