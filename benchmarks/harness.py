"""Timing, memory and tables, for every benchmark."""

import gc
import math
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

torch.set_num_threads(1)
# On a busy machine, BENCH_CLOCK=cpu counts this process's CPU time instead.
clock = time.process_time if os.environ.get("BENCH_CLOCK") == "cpu" else time.perf_counter


def once(function):
    """The seconds that one call takes, and its result."""
    gc.collect()
    start = clock()
    result = function()
    return clock() - start, result


def steady(function, seconds=0.5):
    """The median seconds of a call, once warm."""
    function()
    batch = max(1, int(seconds / 15 / max(once(function)[0], 1e-7)))
    samples, end = [], clock() + seconds
    while len(samples) < 3 or clock() < end:
        start = clock()
        for _ in range(batch):
            function()
        samples.append((clock() - start) / batch)
    return statistics.median(samples)


def in_turns(functions, seconds=0.5, rounds=5):
    """`steady` for each, taking turns, so that a slow spell of the machine meets them all."""
    samples = [[steady(function, seconds / rounds) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples)]


def _resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_memory(function):
    """How far a call raises the process's resident memory, in bytes, and its result. Needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    result = function()
    return _resident("VmHWM") - before, result


def in_new_process(function, *args):
    """Calls a module-level function in a process that has run nothing else."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def geometric_mean(ratios):
    return math.exp(statistics.fmean(map(math.log, ratios)))


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale or unit == "µs":
            return f"{seconds / scale:.3g} {unit}"


def megabytes(size):
    return f"{size / 2**20:.1f} MB"


def table(title, header, rows):
    """Prints Markdown, row by row as they come."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
