"""The long sweep: `python -m tests.generator 100000` runs so many programs, and prints each that differs from eager."""

import argparse
import random
import sys

import torch

from tests.generator.programs import Features, generate
from tests.generator.subjects import SUBJECTS, mismatch


def sample_for(seed):
    """A quarter have gradients, a tenth subclasses, and one in twenty dynamic sizes."""
    chance = random.Random(seed)
    features = Features(seed % 4 == 0, chance.random() < 0.1, chance.random() < 0.05)
    return generate(chance, features), chance.choice(("capture", "capture", *SUBJECTS))


def _outcome(seed):
    sample, subject = sample_for(seed)
    try:
        return mismatch(sample, subject)
    except Exception as error:
        return f"{subject}\ncrash: {error!r}\n{sample.source}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    failed = 0
    for seed in range(options.start, options.start + options.count):
        if (found := _outcome(seed)) is not None:
            failed += 1
            print(f"=== seed {seed}: {found}", flush=True)
    print(f"{options.count - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
