"""A random program, as source text."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tests.generator.names import NAMES
from tests.generator.statements import Writer


class Features(NamedTuple):
    gradients: bool = False
    subclasses: bool = False
    dynamic: bool = False
    live: bool = False
    """Branches on values, seeding and generators, which only `functionalize` takes."""
    transformed: bool = False


@dataclass
class Sample:
    source: str
    sizes: tuple[int, int]
    features: Features
    rounds: bool = False
    """Whether the last bits of a value may depend on strides."""
    faults: frozenset[str] = frozenset()
    """The transforms under which eager's own derivative is wrong."""

    def load(self):
        """`pools` makes memory for two sizes, `windows` takes the arguments from that, and `program` uses them."""
        names = dict(NAMES)
        exec(compile(self.source, "<generated>", "exec"), names)
        return names["pools"], names["windows"], names["program"]


def source_of(pools, windows, body):
    """From the assignments to `pool0`, `pool1`..., those to `x0`, `x1`..., and the program's lines."""
    made, given = (", ".join(line.partition(" = ")[0] for line in lines) for lines in (pools, windows))
    return (
        f"def pools(n, m):\n{_indented([*pools, f'return [{made}]'])}\n"
        f"def windows({made}):\n{_indented([*windows, f'return [{given}]'])}\n"
        f"def program({given}):\n{_indented(body)}"
    )


def _indented(lines):
    return "".join(f"    {part}\n" for line in lines for part in line.splitlines())


def generate(random, features):
    """Now and then the last statement is one that eager rejects."""
    writer = Writer(random, features)
    pools, windows, sizes = writer.inputs()
    body = []
    for _ in range(random.randint(2, 14)):
        statement, new = writer.statement()
        if not writer.rounds and re.search(r"sum|\bfold|spread|scaled", statement) and not writer.sums_exactly():
            continue
        if writer.run(statement):
            body.append(statement)
            writer.tensors += [new] if new else []
        elif writer.chance(0.02) and not features.transformed and writer.is_sound():
            body.append(statement)
            break
        else:
            writer.run("\n".join(pools + windows + body))  # The statement may have failed halfway.
    results = ", ".join(writer.tensor() + writer.pick("", "", " * 1") for _ in range(random.randint(1, 3)))
    return Sample(
        source_of(pools, windows, [*body, f"return {results}"]),
        sizes,
        features,
        writer.rounds,
        frozenset(writer.faults),
    )
