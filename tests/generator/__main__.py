"""The long sweep: `python -m tests.generator 100000` runs so many programs, and prints each that differs from eager."""

import argparse
import faulthandler
import signal
import sys
from collections import Counter

import torch

from tests.generator.trials import run_or_fail, shrunk, trial_for
from tests.generator.verdicts import Verdict

SECONDS = 60


class TooSlow(BaseException):
    pass


def _give_up(*_):
    raise TooSlow


def _verdict(seed):
    sample, subject = trial_for(seed)
    signal.alarm(SECONDS)
    faulthandler.dump_traceback_later(2 * SECONDS, exit=True)  # No signal ends a wait for a lock in C++.
    try:
        if (verdict := run_or_fail(sample, subject)).kind == "failed":
            sample = shrunk(sample, subject)
            verdict = Verdict("failed", run_or_fail(sample, subject).detail)
    except TooSlow:
        verdict = Verdict("failed", f"It takes over {SECONDS} seconds.")
    signal.alarm(0)
    faulthandler.cancel_dump_traceback_later()
    if verdict.kind == "failed":
        print(f"=== seed {seed}, {subject}, sizes {sample.sizes}: {verdict.detail}\n{sample.source}", flush=True)
        return Verdict("failed")
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--step", type=int, default=1, help="4 from seed 0 gives gradients, 10 from seed 1 transforms")
    options = parser.parse_args()
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, _give_up)
    counts = Counter(_verdict(options.start + index * options.step) for index in range(options.count))
    for verdict, count in sorted(counts.items()):
        print(f"{count:7} {': '.join(filter(None, verdict))}")
    return int(Verdict("failed") in counts)


if __name__ == "__main__":
    sys.exit(main())
