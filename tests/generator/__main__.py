"""The long sweep: `python -m tests.generator 100000` runs so many programs, and prints each that differs from eager."""

import argparse
import random
import sys
from collections import Counter

import torch

from tests.generator.programs import Features, generate
from tests.generator.subjects import ACCEPTED, SUBJECTS, outcome


def sample_for(seed):
    """A quarter have gradients, a tenth subclasses, and one in twenty dynamic sizes."""
    chance = random.Random(seed)
    features = Features(seed % 4 == 0, chance.random() < 0.1, chance.random() < 0.05)
    return generate(chance, features), chance.choice(("capture", "capture", *SUBJECTS))


def _outcome(seed):
    sample, subject = sample_for(seed)
    try:
        return outcome(sample, subject)
    except Exception as error:
        return f"{subject}\ncrash: {error!r}\n{sample.source}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts = Counter()
    for seed in range(options.start, options.start + options.count):
        found = _outcome(seed)
        counts[found if found in ACCEPTED else "failed"] += 1
        if found not in ACCEPTED:
            print(f"=== seed {seed}: {found}", flush=True)
    print(", ".join(f"{counts[kind]} {kind}" for kind in (*ACCEPTED, "failed")))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
