"""Writes the statements of a program: assignments, writes, hooks and changes of metadata."""

import re

import torch

from tests.generator.expressions import ExpressionWriter, is_plain
from torchpure.layout.layout import Layout


class Writer(ExpressionWriter):
    def write(self, name):
        operand, other = self.operand(name), self.tensor()
        is_wrapped_view = self.features.gradients and self.features.subclasses and self.names[name]._is_view()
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
            # On a view of a subclass, or under a transform, eager loses this write's gradient for views.
            *([] if is_wrapped_view or self.features.transformed else [f"torch._foreach_mul_([{name}], 2)"]),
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
        if is_plain(tensor) and tensor.is_floating_point() and not (features.dynamic or features.gradients):
            step = self.pick("fused_sgd", "fused_adam" if self.rounds else "fused_sgd")
            options.append(f"{step}({name}, {self.like(name)}.detach() + 1, {self.like(name)}.detach() * 1)")
        if features.live:
            # A sum that rounds to about zero, as a normalised tensor's does, must not decide the branch.
            options += [f"if {self.tensor()}.sum().real > 0.3: {name}.add_({operand})"] * 4 + ["torch.manual_seed(3)"]
        return options

    def metadata(self, name):
        other = self.tensor()
        reshaping = [f"{name}.transpose_(0, -1)", f"{name}.unsqueeze_(0)", f"{name}.squeeze_()"]
        moving = [
            self.strided(name, "_"),
            f"{name}.resize_({self.pick(2, 5, 40)}).fill_(1)",
            f"{name}.set_({other})",
            *[f"{name}.set_({self.pick(other, f'{other}.untyped_storage()')}, 1, [2], [2])"] * self.has_room(other),
            f"{name}.data = {other}",
            f"torch.neg({other}.clone(), out={name}.resize_(0))",
        ]
        if self.features.gradients:
            # Eager would look for a view in its base's old memory, and still share a version with each relative.
            alone = self.is_alone(name) and not (self.names[name]._is_view() or self.features.transformed)
            moving = [f"{name}.data = {name}.data * 2"] * 2 * alone
        return self.pick(*reshaping, *([] if self.features.dynamic else moving))

    def is_alone(self, name):
        others = (self.names[other] for other in self.tensors if other != name)
        return not any(torch._C._is_alias_of(self.names[name], other) for other in others)

    def has_room(self, name):
        """A storage that has to grow gets uninitialised memory."""
        tensor = self.names[name]
        used = tensor.storage_offset() * torch.float64.itemsize  # `set_` counts the offset in its target's dtype.
        return type(tensor) is torch.Tensor and tensor.untyped_storage().nbytes() - used >= 32

    def autograd_statement(self, name, new):
        """One that changes or reads a tensor's place in autograd, and no value."""
        made = [
            f"with torch.no_grad():\n    {new} = {self.view(name)}",
            f"with torch.{self.pick('no_grad', 'inference_mode')}():\n    {new} = {name} * 2",
            f"{new} = {name}.detach().requires_grad_()",
            f"{new} = {name}.detach().clone().requires_grad_()",
            f"{new} = checkpoint(block, {name}, use_reentrant=True)",
            f"{new} = gradient_of({self.tensor()}, {name}, create_graph={self.pick(True, False)})",
        ]
        changes = [f"{name}.retain_grad()", f"{name}.requires_grad_({self.pick(True, False)})"]
        changes += [f"{name}.detach_()"] * self.is_alone(name)  # Its views would keep a history that it has lost.
        return (self.pick(*made), new) if self.chance(0.8) else (self.pick(*changes), None)

    def statement(self):
        name, new = self.tensor(), f"t{len(self.tensors)}"
        features, kind = self.features, self.random.random()
        if features.gradients and not (features.transformed or features.subclasses) and self.chance(0.06):
            return self.autograd_statement(name, new)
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
