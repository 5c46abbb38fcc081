"""Writes views and new tensors."""

import torch

from tests.generator.inputs import InputWriter


class ExpressionWriter(InputWriter):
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

    def strided(self, name, suffix):
        rank = self.pick(1, 2, 2)
        shape, strides = [self.pick(1, 2, 3) for _ in range(rank)], [self.pick(1, 2, 3, 4) for _ in range(rank)]
        return f"{name}.as_strided{suffix}({shape}, {strides}{self.pick('', ', 0', ', 1', ', 2')})"

    def operand(self, target):
        """Something that broadcasts to the target."""
        shape = self.names[target].shape
        fitting = [name for name in self.tensors if broadcasts(self.names[name].shape, shape)]
        name = self.pick(*fitting)
        return self.pick("2", "-1", name, name, f"({name} + 1)", f"{self.tensor()}.sum()")

    def like(self, name, shape=None):
        """A tensor of this one's dtype and shape, for a kernel that takes its operands to be contiguous."""
        tensor = self.names[name]
        wanted = (tensor.dtype, shape or tensor.shape, True)
        others = {other: self.names[other] for other in self.tensors}
        fitting = [other for other, found in others.items() if (found.dtype, found.shape, is_plain(found)) == wanted]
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
        if is_plain(tensor) and not (features.dynamic or features.gradients):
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
            f"{name}.new_empty({name}.shape).copy_({name})",
            f"{name}.flip(0)",
            f"{name}.sum(0)",
            f"torch.zeros_like({name})",
            f"torch.cat([{name}, {name}])",
            "torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])",
            f"Scale.apply({name})",
            f"torch.rand_like({name}).real.mul(8).round()",
        )


def is_plain(tensor):
    return type(tensor) is torch.Tensor and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def broadcasts(shape, target):
    return len(shape) <= len(target) and all(size in (1, other) for size, other in zip(shape[::-1], target[::-1]))
