"""Writes a random program as source text, running each statement eagerly so that the next one fits."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.testing._internal.two_tensor import TwoTensor


def ramp(*shape, dtype=torch.float32):
    numbers = (torch.arange(torch.Size(shape).numel()) * 5 % 13 - 4).view(shape)
    return torch.complex(numbers + 0.0, 1.0 - numbers) if dtype.is_complex else numbers.to(dtype, copy=True)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 3


class ScaleInPlace(Scale):
    @staticmethod
    def forward(context, tensor):
        context.mark_dirty(tensor)
        return tensor.mul_(2)


@torch.library.custom_op("generator::fold", mutates_args=("target",))
def fold(target: torch.Tensor, source: torch.Tensor) -> None:
    target.add_(1)
    target.add_(source.sum().real.to(target.dtype))


NAMES = {
    "torch": torch,
    "ramp": ramp,
    "TwoTensor": TwoTensor,
    "Scale": Scale,
    "ScaleInPlace": ScaleInPlace,
    "fold": fold,
}


class Features(NamedTuple):
    gradients: bool = False
    subclasses: bool = False
    dynamic: bool = False


@dataclass
class Sample:
    source: str
    sizes: tuple[int, int]
    features: Features

    def load(self):
        """The function, and one that makes its arguments for two sizes."""
        names = dict(NAMES)
        exec(compile(self.source, "<generated>", "exec"), names)
        return names["program"], names["inputs"]


class Writer:
    def __init__(self, random, features):
        self.random, self.features = random, features
        self.names = dict(NAMES)
        self.tensors = []

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def run(self, statement):
        """Returns whether eager accepts the statement."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(statement, self.names)
        except Exception:
            return False
        return True

    def tensor(self):
        """Mostly a recent one, so that chains grow."""
        return self.pick(*(self.tensors[-3:] if self.chance(0.5) else self.tensors))

    # Inputs

    def inputs(self):
        sizes = self.pick(2, 3, 4, 6), self.pick(2, 3, 4, 5)
        self.names.update(n=sizes[0], m=sizes[1])
        lines, pools = [], []
        for index in range(self.pick(1, 2, 2, 3)):
            if not pools or self.chance(0.55):
                pools.append(f"pool{len(pools)}")
                lines += self.pool(pools[-1])
                self.run("\n".join(lines))
            name, pool = f"x{index}", self.pick(*pools)
            statement = f"{name} = {self.window(pool)}"
            lines.append(statement if self.run(statement) else f"{name} = {pool}")
            self.run(lines[-1])
            self.tensors.append(name)
        return lines, sizes

    def pool(self, name):
        gradients, subclasses, _ = self.features
        # TwoTensor drops the conjugations in complex derivatives.
        others = ([] if gradients and subclasses else ["complex64"]) + ([] if gradients else ["int32", "int64"])
        dtype = self.pick(*["float32"] * 6, "float64", *others)
        made = f"ramp({self.pick('n, m', 'n, m', 'm, n', 'n, 2, m', 'n * m')}, dtype=torch.{dtype})"
        if subclasses and self.chance(0.7):
            made = f"TwoTensor({made}, {made} * 2)"
        if gradients and self.chance(0.8):
            return [f"{name} = {made}.requires_grad_(){self.pick(' * 1', ' * 1', '')}"]
        return [f"{name} = {made}"]

    def window(self, pool):
        plain = [pool] * 4 + [
            f"{pool}[1:]",
            f"{pool}[:-1]",
            f"{pool}.transpose(0, -1)",
            f"{pool}[..., ::2]",
            f"{pool}[0]",
        ]
        unusual = [f"{pool}[..., 1]", f"{pool}[..., 1:]", f"{pool}.view(-1)[1:-1]"]
        # `check` cannot give its copies of a tensor and its detached alias one version counter.
        unusual += [] if self.features.gradients else [f"{pool}.detach()"]
        unusual += [] if self.features.subclasses else [f"{pool}.conj()"]
        exotic = [
            f"{pool}.view(torch.int32)",
            f"{pool}.view(torch.uint8)[..., 2:]",
            f"torch.from_numpy({pool}.numpy()[1:])",
            f"{pool}[:1].expand_as({pool})",
            f"{pool}[:0]",
            f"{pool}.view(-1)[1]",
            f"{pool}.view(-1).unfold(0, 3, 2)",
        ]
        restricted = self.features.subclasses or self.features.dynamic or self.features.gradients
        return self.pick(*plain, *unusual, *([] if restricted else exotic))

    # Expressions

    def index(self, size, length):
        """`length` spells the size."""
        start = self.random.randrange(max(size, 1))
        stop = self.random.randint(start, size)
        symbolic = [f":{length} // 2", f"{length} // 2:", f"{length} - 1"] if self.features.dynamic else []
        return self.pick(":", start, start, -1, f"{start}:{stop + 1}", f"{start}:", ":-1", f"{start % 2}::2", *symbolic)

    def subscript(self, name):
        shape = self.names[name].shape
        count = self.random.randint(1, len(shape)) if shape else 0
        return ", ".join(str(self.index(shape[dim], f"{name}.shape[{dim}]")) for dim in range(count)) or "..."

    def view(self, name):
        tensor = self.names[name]
        dim, other = (self.random.randrange(max(tensor.dim(), 1)) for _ in range(2))
        order = self.random.sample(range(tensor.dim()), tensor.dim())
        common = [
            *[f"[{self.subscript(name)}]"] * 8,
            f".transpose({dim}, {other})",
            f".permute({order})",
            f".unsqueeze({dim})",
            ".squeeze()",
            ".view(-1)",
            ".reshape(-1)",
            ".reshape(2, -1)",
            ".contiguous()",
            ".float()",
            f".chunk(2, {dim})[{self.pick(0, -1)}]",
            f".split(2, {dim})[{self.pick(0, -1)}]",
            f".unbind({dim})[{self.pick(0, -1)}]",
            f".diagonal({self.pick(0, 1, -1)}, {dim}, {other})",
            f".unfold({dim}, {self.pick(1, 2, 2)}, {self.pick(1, 2, 3)})",
            f".expand(2, *{name}.shape)",
            ".detach()",
        ]
        unusual = [".real", ".imag", ".conj()", f".view(torch.{self.pick('int32', 'uint8', 'float32', 'int64')})"]
        calls = [f"torch.view_as_real({name})", f"torch.view_as_complex({name})", f"torch._neg_view({name})"]
        if self.features.subclasses or self.chance(0.8):
            return name + self.pick(*common)
        return self.pick(*(name + text for text in unusual), *calls, self.strided(name, ""), self.strided(name, ""))

    def strided(self, name, suffix):
        rank = self.pick(1, 2, 2)
        shape, strides = [self.pick(1, 2, 3) for _ in range(rank)], [self.pick(1, 2, 3, 4) for _ in range(rank)]
        return f"{name}.as_strided{suffix}({shape}, {strides}{self.pick('', ', 0', ', 1', ', 2')})"

    def operand(self, target):
        """Something that broadcasts to the target."""
        shape = self.names[target].shape
        fitting = [name for name in self.tensors if _broadcasts(self.names[name].shape, shape)]
        name = self.pick(*fitting)
        return self.pick("2", "-1", name, name, f"({name} + 1)", f"{self.tensor()}.sum()")

    def value(self, name):
        return self.pick(
            f"{name} + {self.operand(name)}",
            f"{name} * {self.operand(name)}",
            f"{name}.clone()",
            f"{name}.clone()",
            f"{name}.flip(0)",
            f"{name}.sum(0)",
            f"torch.zeros_like({name})",
            f"torch.cat([{name}, {name}])",
            "torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])",
            f"Scale.apply({name})",
            f"torch.rand_like({name}).real.mul(8).round()",
        )

    # Statements

    def write(self, name):
        operand, other = self.operand(name), self.tensor()
        common = [
            f"{name}.add_({operand})",
            f"{name}.mul_({operand})",
            f"{name} -= {operand}",
            f"{name}.copy_({operand})",
            f"{name}[{self.subscript(name)}] = {self.pick(3, f'{other}.sum()', f'{other}[{self.subscript(other)}]')}",
            f"{name}[{self.subscript(name)}] += 1",
            f"{name}.fill_(7)",
            f"{name}.zero_()",
            f"{name}.neg_()",
            f"{name}.clamp_(-1, 3)",
            f"for i in range({name}.shape[0]): {name}[i] = {name}[i - 1] + 1",
            f"for i in range({name}.shape[-1]): {name}[..., i].mul_(i)",
        ]
        unusual = [
            f"torch.add({operand} + {name}, 1, out={name})",
            f"torch.cumsum({name} + 1, 0, out={name})",
            f"{name}.cumsum_(0)",
            f"{name}.masked_fill_({name}.abs() > 1, -2)",
            f"if {name}.numel(): {name}.index_fill_(0, torch.tensor([0]), 5)",
            f"if {name}.numel(): {name}[torch.tensor([-1])] = 4",
            f"{name}.{self.pick('normal_', 'uniform_', 'bernoulli_')}().mul_(4).copy_({name}.real.round())",
            # Eager differentiates the items as if none read what another wrote.
            *(
                []
                if self.features.gradients
                else [f"torch._foreach_add_([{name}, {other}], [{self.tensor()}.sum(), {other}])"]
            ),
            # On a view of a subclass, eager loses this write's gradient.
            *([] if self.features.gradients and self.features.subclasses else [f"torch._foreach_mul_([{name}], 2)"]),
            f"ScaleInPlace.apply({name})",
            *([] if self.features.subclasses else [f"fold({name}, {other})"]),
        ]
        statement = self.pick(*(common if self.chance(0.75) else unusual))
        if self.chance(0.15 if self.features.gradients else 0.03):
            return f"with torch.no_grad():\n    {statement}"
        return statement

    def metadata(self, name):
        other = self.tensor()
        reshaping = [f"{name}.transpose_(0, -1)", f"{name}.unsqueeze_(0)", f"{name}.squeeze_()"]
        moving = [
            self.strided(name, "_"),
            f"{name}.resize_({self.pick(2, 5, 40)}).fill_(1)",
            f"{name}.set_({other})",
            f"{name}.data = {other}",
            f"torch.neg({other}.clone(), out={name}.resize_(0))",
        ]
        return self.pick(*reshaping, *([] if self.features.dynamic else moving))

    def statement(self):
        name, new = self.tensor(), f"t{len(self.tensors)}"
        kind = self.random.random()
        if kind < 0.55:
            return f"{new} = {self.view(name) if kind < 0.4 else self.value(name)}", new
        if kind < 0.57 and self.features.gradients:
            return f"if not {name}.is_leaf: {name}.register_hook(lambda gradient: gradient * 2)", None
        # For a subclass, which a stand-in is, autograd replays a view without the changes to its metadata.
        fixed = self.features.subclasses or self.features.gradients
        return (self.metadata(name) if kind > 0.95 and not fixed else self.write(name)), None


def _broadcasts(shape, target):
    return len(shape) <= len(target) and all(size in (1, other) for size, other in zip(shape[::-1], target[::-1]))


def _indented(lines):
    return "".join(f"    {part}\n" for line in lines for part in line.splitlines())


def generate(random, features):
    """Now and then the last statement is one that eager rejects."""
    writer = Writer(random, features)
    inputs, sizes = writer.inputs()
    arguments, body = ", ".join(writer.tensors), []
    for _ in range(random.randint(2, 14)):
        statement, new = writer.statement()
        if writer.run(statement):
            body.append(statement)
            writer.tensors += [new] if new else []
        elif writer.chance(0.02):
            body.append(statement)
            break
        else:
            writer.run("\n".join(inputs + body))  # The statement may have failed halfway.
    results = ", ".join(writer.tensor() + writer.pick("", "", " * 1") for _ in range(random.randint(1, 3)))
    source = (
        f"def inputs(n, m):\n{_indented([*inputs, f'return ({arguments},)'])}\n"
        f"def program({arguments}):\n{_indented([*body, f'return {results}'])}"
    )
    return Sample(source, sizes, features)
