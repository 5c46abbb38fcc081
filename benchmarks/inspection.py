"""Checking, printing, the page and the command: cold and warm, on a tiny program and on large ones."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import torchpure
from benchmarks.harness import duration, in_new_process, megabytes, once, steady, table


def tiny():
    def step(cache, x):
        cache[0].add_(x)
        return cache.t()

    return step, (torch.zeros(4, 4), torch.ones(4))


def long():
    """About 10,000 calls."""

    def fill(table):
        for row in range(1, len(table)):
            table[row] = table[row - 1].sin() * 2

    return fill, (torch.zeros(2000, 16),)


def heavy():
    """About 100 MB of weights, with gradients."""
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 8, enable_nested_tensor=False), (torch.ones(1, 16, 512),)


def actions(make):
    model, args = make()
    program = torchpure.capture(model, args)
    return {
        "check": lambda: torchpure.check(model, args),
        "check, of a given program": lambda: torchpure.check(model, args, candidate=program),
        "print": lambda: str(program),
        "fx's print_readable": lambda: program.graph_module.print_readable(print_output=False),
        "page": program._repr_html_,
    }


def measure(make):
    rows = []
    for name, action in actions(make).items():
        cold, result = once(action)
        assert result, result
        size = megabytes(len(result)) if isinstance(result, str) else ""
        rows.append((make.__name__, name, duration(cold), duration(steady(action, 0.3)), size))
    return rows


def wall_time(*command):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return duration(time.perf_counter() - start)


def commands(folder):
    command = Path(sys.executable).with_name("torchpure")
    yield "python -c 'import torch'", wall_time(sys.executable, "-c", "import torch"), ""
    yield "--help", wall_time(command, "--help"), ""
    sources = {name: f"{__file__}:{name}" for name in ("tiny", "heavy")}
    saved = {name: folder / f"{name}.pt2" for name in sources}
    yield "show FACTORY", *(wall_time(command, "show", source) for source in sources.values())
    yield "check FACTORY", *(wall_time(command, "check", source) for source in sources.values())
    yield "export FACTORY", *(wall_time(command, "export", sources[name], "-o", saved[name]) for name in sources)
    yield "show FILE.pt2", *(wall_time(command, "show", path) for path in saved.values())
    load = "import sys, torch; print(torch.export.load(sys.argv[1]))"
    yield "torch.export.load and print", *(wall_time(sys.executable, "-c", load, path) for path in saved.values())


def main():
    rows = (row for make in (tiny, long, heavy) for row in in_new_process(measure, make))
    table("Checking and showing", ["program", "action", "first", "warm", "size"], rows)
    with tempfile.TemporaryDirectory() as folder:
        table("The command, by the wall clock", ["command", "tiny", "heavy"], commands(Path(folder)))


if __name__ == "__main__":
    main()
