"""Writes a random program as source text, running each statement eagerly so that the next one fits."""

import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.generator.names import NAMES
from torchpure.layout.layout import Layout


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


class Writer:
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
        if any(tensor.requires_grad and _is_integer(tensor) for tensor in tensors):
            return False
        return all((t.detach().abs() < 1e15).all() for t in tensors if type(t) is torch.Tensor and t.is_complex())

    def sums_exactly(self):
        """False once a write to their bits has made floats whose sum depends on its order."""
        tensors = [self.names[name].detach() for name in self.tensors if type(self.names[name]) is torch.Tensor]
        parts = [part for t in tensors if not _is_integer(t) for part in ((t.real, t.imag) if t.is_complex() else (t,))]
        return all(((part == part.round()) & (part.abs() < 1e5)).all() for part in parts)

    def tensor(self):
        """Mostly a recent one, so that chains grow."""
        return self.pick(*(self.tensors[-3:] if self.chance(0.5) else self.tensors))

    # Inputs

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
        restricted = self.features.subclasses or self.features.dynamic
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
        if self.features.subclasses or self.chance(0.75):
            return name + self.pick(*common)
        widths = (
            ["float32"] * (tensor.dtype == torch.float32) if self.rounds else ["int32", "uint8", "float32", "int64"]
        )
        unusual = [
            *(".real", ".imag", ".conj()", ".flatten()", ".mT", f".to({tensor.dtype})"),
            *([f".view(torch.{self.pick(*widths)})"] * 2 if widths else []),
            *[".data"] * (not self.features.transformed),  # Under a transform it shares its tensor's metadata too.
            f".narrow({dim}, 1, 1)",
            f".movedim({dim}, {other})",
            ".contiguous(memory_format=torch.channels_last)",
        ]
        calls = [f"torch.view_as_real({name})", f"F.dropout({name}, 0.5, False)"]
        calls += [f"torch.view_as_complex({name})"] * (tensor.data_ptr() % 16 == 0)  # Else eager's kernels may crash.
        calls += [f"torch._neg_view({name})"] * self.may_negate(name)
        return self.pick(*(name + text for text in unusual), *calls, *(self.strided(name, "") for _ in range(4)))

    def may_negate(self, name):
        """The sign that negation gives a complex zero depends on strides."""
        return self.rounds or not self.names[name].is_complex()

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

    def like(self, name, shape=None):
        """A tensor of this one's dtype and shape, for a kernel that takes its operands to be contiguous."""
        tensor = self.names[name]
        wanted = (tensor.dtype, shape or tensor.shape, True)
        others = {other: self.names[other] for other in self.tensors}
        fitting = [other for other, found in others.items() if (found.dtype, found.shape, _is_plain(found)) == wanted]
        return self.pick(*fitting, *fitting, f"torch.ones({list(wanted[1])}, dtype={tensor.dtype})")

    def unusual_value(self, name):
        tensor, features = self.names[name], self.features
        options = [
            f"checkpoint(block, {name}, use_reentrant=False)",
            f"checkpoint(F.dropout, {name}, use_reentrant=False)",
            f"Product.apply({name}, {self.like(name)})",
            f"F.dropout({name})",
            f"{name}.relu()",
            f"torch.where({name}.real > 0, {name}, {self.operand(name)})",
            f"{name}.double()",
            f"{name}.clone(memory_format=torch.channels_last)",
            f"{name}[torch.tensor([0, 0])]",
        ]
        if not features.subclasses:
            options.append(f"spread([{name}, {self.tensor()}], {self.pick(None, name, self.tensor())})")
            options.append(f"scaled({self.pick(None, self.tensor())}, {name})")
        if features.live:
            options.append(f"torch.randint(9, {name}.shape, generator=torch.Generator().manual_seed(1)) + {name}")
        if _is_plain(tensor) and not (features.dynamic or features.gradients):
            options.append(f"unscale({name})")
        if self.rounds and tensor.dim() > 1 and tensor.numel() and not (features.dynamic or features.subclasses):
            mean, variance = (self.like(name, tensor.shape[1:2]) for _ in range(2))
            options += [
                f"F.batch_norm({name}, {mean}, {variance}, training=True, eps=1.0)",
                f"F.instance_norm({name}, {mean}, {variance}, eps=1.0)",
                f"F.embedding(torch.tensor([0]), {name}, max_norm=2.0)",
                f"F.rrelu({name}, training=True, inplace={self.pick(True, False)})",
                f"torch.autocast('cpu')(torch.matmul)({name}.sign(), {name}.mT.sign())",
            ]
        return self.pick(*options)

    def value(self, name):
        if self.chance(0.2):
            return self.unusual_value(name)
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
        wrapped = self.features.subclasses or self.features.transformed
        if Layout.of(self.names[name]).overlaps_itself:
            self.faults.add("second_derivative")  # It counts an element as often as the target shows it.
        common = [
            f"{name}.add_({operand})",
            f"{name}.mul_({operand})",
            f"{name} -= {operand}",
            f"{name}.copy_({operand})",
            f"{name}[{self.subscript(name)}] = {self.pick(3, f'{other}.sum()', f'{other}[{self.subscript(other)}]')}",
            f"{name}[{self.subscript(name)}] += 1",
            f"{name}.fill_(7)",
            f"{name}.zero_()",
            *[f"{name}.neg_()"] * self.may_negate(name),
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
            # On a view of a subclass or of a transform's tensor, eager loses this write's gradient.
            *(
                []
                if self.features.gradients and wrapped and self.names[name]._is_view()
                else [f"torch._foreach_mul_([{name}], 2)"]
            ),
            f"ScaleInPlace.apply({name})",
            *([] if self.features.subclasses else [f"fold({name}, {other})"]),
        ]
        statement = self.pick(*(common if self.chance(0.7) else unusual + self.rare_writes(name, operand)))
        mixes = type(self.names[name]) is torch.Tensor and any(
            type(self.names[other]) is not torch.Tensor
            for other in self.tensors
            if re.search(rf"\b{other}\b", statement)
        )
        if mixes and self.features.gradients:  # The class of eager's gradient then depends on which way it comes.
            return f"{name}.add_(1)"
        factors = re.findall(r"\.(?:addc)?mul_\((\w+)", statement)
        if any(
            torch._C._is_alias_of(self.names[name], self.names[other]) for other in factors if other in self.tensors
        ):
            self.faults.add("jvp")  # It reads the factor after the write.
        if self.chance(0.15 if self.features.gradients else 0.03):
            return f"with torch.{self.pick('no_grad', 'no_grad', 'inference_mode')}():\n    {statement}"
        return statement

    def rare_writes(self, name, operand):
        tensor, features = self.names[name], self.features
        options = [
            f"{name}.relu_()",
            f"{name}.addcmul_({name}, {self.like(name)})",
            f"if {name}.numel(): {name}.index_add_(0, torch.tensor([0]), {name}[:1] * 2)",
            f"if {name}.numel(): {name}.index_put_((torch.tensor([0, 0]),), {name}[0] * 1, accumulate=True)",
            f"F.dropout({name}, inplace=True)",
            "torch.rand(3)",
        ]
        if _is_plain(tensor) and tensor.is_floating_point() and not (features.dynamic or features.gradients):
            step = self.pick("fused_sgd", "fused_adam" if self.rounds else "fused_sgd")
            options.append(f"{step}({name}, {self.like(name)}.detach() + 1, {self.like(name)}.detach() * 1)")
        if features.live:
            options += [f"if {self.tensor()}.sum().real > 0: {name}.add_({operand})"] * 4 + ["torch.manual_seed(3)"]
        return options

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
        return self.pick(*reshaping, *([] if self.features.dynamic or self.features.gradients else moving))

    def statement(self):
        name, new = self.tensor(), f"t{len(self.tensors)}"
        kind = self.random.random()
        if kind < 0.55:
            return f"{new} = {self.view(name) if kind < 0.4 else self.value(name)}", new
        if kind < 0.6 and self.features.gradients:
            return f"hook({name})", None
        return (self.metadata(name) if kind > 0.95 and self.may_reshape(name) else self.write(name)), None

    def may_reshape(self, name):
        """Eager's autograd takes some views again by their calls, and forgets a later change of their metadata."""
        base = self.names[name]._base
        by_calls = base is not None and any(
            t.is_complex() or t.is_neg() for t in (base, *map(self.names.get, self.tensors))
        )
        return not (self.features.subclasses or (self.features.gradients and by_calls))


def _is_integer(tensor):
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_plain(tensor):
    return type(tensor) is torch.Tensor and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _broadcasts(shape, target):
    return len(shape) <= len(target) and all(size in (1, other) for size, other in zip(shape[::-1], target[::-1]))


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
