"""Time and peak memory of running a program, beside eager and PyTorch's own functional forms."""

from functools import partial
from itertools import accumulate

import torch

import torchpure
from benchmarks.harness import duration, in_turns, megabytes, steady, table
from benchmarks.workloads import WORKLOADS

SUBJECTS = {
    "eager": lambda function, args: function,
    "torchpure": torchpure.capture,
    "aot_eager": lambda function, args: torch.compile(function, backend="aot_eager"),
}
# Dynamo takes minutes over the 2,000 steps.
TOO_SLOW_TO_COMPILE = {"recurrence"}


def peak_bytes(function, *args):
    """The most that a call has allocated at one time, as the allocator reports it to the profiler."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function(*args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _write_heavy(peers):
    for name, build in WORKLOADS.items():
        function, args = build()
        subjects = [s for s in SUBJECTS if s != "aot_eager" or (peers and name not in TOO_SLOW_TO_COMPILE)]
        runs = {subject: SUBJECTS[subject](function, args) for subject in subjects}
        times = dict(zip(runs, in_turns([partial(run, *args) for run in runs.values()])))
        yield (
            name,
            *(duration(times[subject]) if subject in times else "not run" for subject in SUBJECTS),
            f"{times['torchpure'] / times['eager']:.2f}x",
            *(megabytes(peak_bytes(runs[subject], *args)) for subject in ("eager", "torchpure")),
        )


def llama_decode_step(layers=32):
    """One token, with a static cache that is filled from its start again on each call."""
    from transformers import StaticCache

    from benchmarks import models

    model, _ = models.build("llama", layers)
    cache = StaticCache(model.config, max_cache_len=128)

    def step(token, position):
        for layer in cache.layers:
            layer.cumulative_length.zero_()
        return model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True).logits

    args = torch.tensor([[5]]), torch.tensor([[0]])
    with torch.no_grad():
        model(input_ids=args[0], past_key_values=cache, use_cache=True)
    return step, args


def _small_operators():
    from benchmarks import models

    model, inputs = models.build("llama", 32)
    given = inputs(1, 8)
    cases = {
        "Llama decode step, 32 layers, no_grad": (*llama_decode_step(), False),
        "Llama forward pass, 32 layers, grad mode": (lambda ids: model(ids).logits, (given["input_ids"],), True),
    }
    for name, (function, args, gradients) in cases.items():
        with torch.set_grad_enabled(gradients):
            program = torchpure.capture(function, args)
            eager, ours = in_turns([partial(run, *args) for run in (function, program)], 1)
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
        times = [run and steady(partial(run, *args)) for run in runs]
        yield function.__name__.replace("_", " "), *(duration(time) if time else "not run" for time in times)


def main(peers=True):
    header = ["workload", *SUBJECTS, "torchpure / eager", "eager's peak", "torchpure's peak"]
    table("Write-heavy programs", header, _write_heavy(peers))
    table("Small operators", ["workload", "eager", "torchpure", "speed-up"], _small_operators())
    header = ["call", "eager", "program", "aot_eager", "functionalize", "torch.func.functionalize"]
    table("The cost of one call", header, _overheads(peers))


if __name__ == "__main__":
    main()
