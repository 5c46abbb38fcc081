"""Captures a model on one jagged batch, and runs it on a batch of other rows."""

import torch
from torch.export import Dim

import torchpure


def batch(*lengths):
    return torch.nested.nested_tensor([torch.randn(length, 8) for length in lengths], layout=torch.jagged)


model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4), torch.nn.GELU())
program = torchpure.capture(model, (batch(2, 5, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))
print(program)

x = batch(7, 2, 4, 9)
torch.testing.assert_close(program(x).values(), model(x).values())
