"""Pairs a program with a subject, runs the two, and cuts a failing program down."""

import random
import re
import warnings
from dataclasses import replace

import torch

from tests.generator.programs import Features, generate
from tests.generator.subjects import SUBJECTS
from tests.generator.transforms import TRANSFORMS
from tests.generator.verdicts import Verdict

MAIN_SUBJECTS = ("capture", "strideless", "functionalize", "export")


def trial_for(seed):
    """A quarter have gradients, and a tenth more a transform. Of the rest, some have subclasses or dynamic sizes."""
    chance = random.Random(seed)
    if seed % 10 == 1:
        subject, features = chance.choice(list(TRANSFORMS)), Features(gradients=True, transformed=True)
    else:
        subject = chance.choice([*MAIN_SUBJECTS * 3, *SUBJECTS])
        features = Features(seed % 4 == 0, chance.random() < 0.1, chance.random() < 0.05, "functionalize" in subject)
    torch.manual_seed(seed)
    return generate(chance, features), subject


def run(sample, subject):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (SUBJECTS | TRANSFORMS)[subject](sample)


def run_or_fail(sample, subject):
    try:
        return run(sample, subject)
    except Exception as error:
        return Verdict("failed", f"crash: {error!r}")


def shrunk(sample, subject):
    """Without the statements that the failure does not need."""
    head, signature, body = re.split(r"(def program.*\n)", sample.source)
    statements = re.split(r"(?m)^(?=    \S)", body)[1:]

    def with_only(kept):
        return replace(sample, source=head + signature + "".join(kept))

    kind = run_or_fail(sample, subject).detail[:60]
    for index in reversed(range(len(statements))):
        last = index == len(statements) - 1
        kept = [*statements[:index], *(["    return ()\n"] if last else statements[index + 1 :])]
        if run_or_fail(with_only(kept), subject).detail[:60] == kind:
            statements = kept
    return with_only(statements)
