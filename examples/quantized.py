"""Exports a torchao int8 model to a graph of plain tensors, whose weights stay int8."""

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import torchpure

model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16)).eval()
quantize_(model, Int8WeightOnlyConfig())

program = torchpure.export(model, (torch.randn(4, 32),))
for name, weight in program.state_dict.items():
    print(name, weight.dtype, tuple(weight.shape))

x = torch.randn(4, 32)
torch.testing.assert_close(program.module()(x), model(x))
