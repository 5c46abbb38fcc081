"""Chooses a program's memory and arguments, and runs each line eagerly so that the next one fits."""

import warnings

import torch

from tests.generator.names import NAMES


class InputWriter:
    def __init__(self, random, features):
        self.random, self.features = random, features
        self.names = dict(NAMES)
        self.tensors = []
        self.faults = set()
        self.rounds = self.chance(0.35)
        """A program either has operators whose last bits depend on strides, or views the bits of floats."""

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def run(self, statement):
        """Returns whether eager accepts the statement, and stays sound."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(statement, self.names)
        except Exception:
            return False
        return self.is_sound()

    def is_sound(self):
        """`fill_` can give integers a history, and what a complex product overflows to depends on strides."""
        tensors = [self.names[name] for name in self.tensors]
        if any(tensor.requires_grad and is_integer(tensor) for tensor in tensors):
            return False
        return all((t.detach().abs() < 1e15).all() for t in tensors if type(t) is torch.Tensor and t.is_complex())

    def sums_exactly(self):
        """False once a write to their bits has made floats whose sum depends on its order."""
        tensors = [t.detach().clone() for t in map(self.names.get, self.tensors) if type(t) is torch.Tensor]
        parts = [part for t in tensors if not is_integer(t) for part in ((t.real, t.imag) if t.is_complex() else (t,))]
        return all(((part == part.round()) & (part.abs() < 1e5)).all() for part in parts)

    def may_negate(self, name):
        """The sign that negation gives a complex zero depends on strides."""
        return self.rounds or not self.names[name].is_complex()

    def tensor(self):
        """Mostly a recent one, so that chains grow."""
        return self.pick(*(self.tensors[-3:] if self.chance(0.5) else self.tensors))

    def inputs(self):
        sizes = self.pick(2, 3, 4, 6), self.pick(2, 3, 4, 5)
        self.names.update(n=sizes[0], m=sizes[1])
        pools, windows = [], []
        for index in range(self.pick(1, 2, 2, 3)):
            if not pools or self.chance(0.55):
                pools.append(self.pool(f"pool{len(pools)}"))
                self.run(pools[-1])
            name, pool = f"x{index}", f"pool{self.random.randrange(len(pools))}"
            statement = f"{name} = {self.window(pool)}"
            windows.append(statement if self.run(statement) else f"{name} = {pool}")
            self.run(windows[-1])
            self.tensors.append(name)
        return pools, windows, sizes

    def pool(self, name):
        gradients, subclasses = self.features.gradients, self.features.subclasses
        # TwoTensor drops the conjugations in complex derivatives.
        others = ([] if gradients and subclasses else ["complex64"]) + ([] if gradients else ["int32", "int64"])
        dtype = self.pick(*["float32"] * 6, "float64", *others)
        made = f"ramp({self.pick('n, m', 'n, m', 'm, n', 'n, 2, m', 'n * m')}, dtype=torch.{dtype})"
        if self.chance(0.06) and not subclasses:
            made = f"ramp(2, n, 2, m, dtype=torch.{dtype}).contiguous(memory_format=torch.channels_last)"
        if subclasses and self.chance(0.7):
            made = f"TwoTensor({made}, {made} * 2)"
        if gradients and self.chance(0.8):
            return f"{name} = {made}.requires_grad_(){self.pick(' * 1', ' * 1', '')}"
        return f"{name} = {made}"

    def window(self, pool):
        plain = [pool] * 4 + [
            f"{pool}[1:]",
            f"{pool}[:-1]",
            f"{pool}.transpose(0, -1)",
            f"{pool}[..., ::2]",
            f"{pool}[0]",
        ]
        unusual = [f"{pool}[..., 1]", f"{pool}[..., 1:]", f"{pool}.view(-1)[1:-1]"]
        unusual += [] if self.features.gradients and self.features.subclasses else [f"{pool}.detach()"]
        unusual += [] if self.features.subclasses else [f"{pool}.conj()"]
        exotic = [
            *([] if self.rounds else [f"{pool}.view(torch.int32)", f"{pool}.view(torch.uint8)[..., 2:]"]),
            *([] if self.features.gradients else [f"torch.from_numpy({pool}.numpy()[1:])"]),
            f"{pool}[:1].expand_as({pool})",
            f"{pool}[:0]",
            f"{pool}.view(-1)[1]",
            f"{pool}.view(-1).unfold(0, 3, 2)",
        ]
        if self.features.gradients and not self.features.transformed:
            exotic += [f"{self.pick(*plain, *exotic)}.detach().requires_grad_()"] * 2
        negated = f"torch._neg_view({pool})" if pool not in self.names or self.may_negate(pool) else pool
        exotic += [self.pick(f"{pool}.conj().imag", f"{pool}.real", negated, f"{pool}.unbind()[1]")]
        restricted = self.features.subclasses or self.features.dynamic
        return self.pick(*plain, *unusual, *([] if restricted else exotic))


def is_integer(tensor):
    return not (tensor.is_floating_point() or tensor.is_complex())
