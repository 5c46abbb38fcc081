"""Small modules with state, and a comparison with eager over several steps, for every kind of exported program."""

import io

import torch
from torch import nn
from torch.testing import assert_close


class Stateful(nn.Module):
    """`step(self, *args)` with these buffers."""

    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=not name.startswith("scratch"))

    def forward(self, x):
        return self.step(self, x)


def ring():
    def step(self, x):
        self.rows.index_copy_(0, self.count % 3, x[:1])
        self.count += 1
        return self.rows.sum(0) + x

    return Stateful(step, rows=torch.zeros(3, 4), count=torch.zeros(1, dtype=torch.int64))


def counter():
    return Stateful(lambda self, x: x * self.steps.add_(1), steps=torch.zeros(()))


def strided_writes():
    def step(self, x):
        self.grid.diagonal(1).add_(x[0, :3])
        self.grid[0].unfold(0, 2, 2).mul_(x[1].view(2, 2))
        self.grid.as_strided((2, 2), (5, 2), 1).sub_(x[:2, :2])
        self.grid[-1, ::2] = x[2, 1:3]
        return self.grid.diagonal() + x

    return Stateful(step, grid=torch.randn(4, 4))


def writes_argument():
    def step(self, x):
        x[1:].mul_(self.scale)
        self.scale.add_(x[0])
        return x.t()

    return Stateful(step, scale=torch.ones(4))


def shared_memory():
    """`head` is read before `scratch` is written, so only the next step shows that they overlap."""

    def step(self, x):
        result = x + self.head
        self.scratch.add_(x.flatten()[:6])
        return result

    base = torch.randn(8)
    return Stateful(step, head=base[:4], scratch=base[2:])


def expanded_view():
    def step(self, x):
        self.row.add_(x[0])
        return self.rows * x

    row = torch.ones(4)
    return Stateful(step, row=row, rows=row.expand(3, 4))


def rebinds():
    def step(self, x):
        old, self.total = self.total, self.total + x
        return old, self.total

    return Stateful(step, total=torch.zeros(3, 4))


def swaps():
    def step(self, x):
        self.first, self.second = self.second, self.first + x
        self.third.copy_(self.first)
        return self.first * 2

    return Stateful(step, first=torch.randn(3, 4), second=torch.randn(3, 4), third=torch.zeros(3, 4))


def returns_what_it_stores():
    def step(self, x):
        new = self.first + x
        self.first.copy_(new)
        self.second.copy_(new)
        return new, new[0]

    return Stateful(step, first=torch.zeros(3, 4), second=torch.zeros(3, 4))


def closure_and_attribute():
    seen = torch.zeros(4)

    def step(self, x):
        seen.add_(x[0])
        self.notes["sum"].add_(x.sum())
        return x * seen + self.notes["sum"] + self.offset

    module = Stateful(step)
    module.notes, module.offset = {"sum": torch.zeros(())}, torch.randn(4)
    return module


def lazy():
    def step(self, x):
        if self.total is None:
            self.total = torch.ones(3, 4)
        return self.total.add_(x) * 2

    module = Stateful(step)
    module.total = None
    return module


def constants():
    def step(self, x):
        return torch.tensor([1.0, 2, 3, 4]).add_(x[0]), torch.tensor([5, 6])

    return Stateful(step)


def batch_norm():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).train()


BUILDERS = [
    ring,
    counter,
    strided_writes,
    writes_argument,
    shared_memory,
    expanded_view,
    rebinds,
    swaps,
    returns_what_it_stores,
    closure_and_attribute,
    lazy,
    constants,
    batch_norm,
]


def twins(build):
    """Two equal modules. A deep copy would share their closures."""
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(build())
    return modules


def example():
    return (torch.randn(3, 4),)


@torch.no_grad()
def assert_same_steps(run, eager, steps=4):
    """Results are compared at the end, so one that a later step overwrites shows."""
    inputs = [example()[0] for _ in range(steps)]
    copies = [x.clone() for x in inputs]
    assert_close([run(x) for x in inputs], [eager(x) for x in copies])
    assert_close(inputs, copies)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


class Session:
    """Runs an ONNX program, and feeds each output `<name>.next` back as the input `<name>`."""

    def __init__(self, program):
        self.program = program
        self.inputs = [value.name for value in program.model.graph.inputs]
        self.state = dict(zip(self.inputs, program.exported_program.example_inputs[0], strict=True))

    def __call__(self, *args):
        self.state |= dict(zip(self.inputs, args))
        values = self.program(
            *(value.contiguous() if torch.is_tensor(value) else value for value in self.state.values())
        )
        outputs = {value.name: tensor.clone() for value, tensor in zip(self.program.model.graph.outputs, values)}
        self.state |= {name: outputs.pop(f"{name}.next") for name in self.inputs if f"{name}.next" in outputs}
        for name, argument in zip(self.inputs, args):
            argument.copy_(self.state[name])
        return list(outputs.values())
