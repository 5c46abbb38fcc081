"""Programs that spend their time writing into tensors. Each builder returns a function and its arguments."""

import torch
from torch.nn import functional


def _attend(hidden, keys, values, position, weight):
    """One layer of a decode step, which attends to the first positions of its cache."""
    query, key, value = functional.linear(hidden, weight).view(1, 1, 3, 8, 64).permute(2, 0, 3, 1, 4)
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)
    mixed = functional.scaled_dot_product_attention(query, keys[:, :, :32], values[:, :, :32])
    return hidden + mixed.transpose(1, 2).reshape(1, 1, 512)


def _decode_arguments(cache):
    return torch.randn(1, 1, 512), cache, torch.tensor([7]), [torch.randn(1536, 512) / 32 for _ in range(4)]


def packed_cache(length=4096):
    def step(hidden, cache, position, weights):
        for layer, weight in enumerate(weights):
            hidden = _attend(hidden, cache[layer, 0], cache[layer, 1], position, weight)
        return hidden

    return step, _decode_arguments(torch.zeros(4, 2, 1, 8, length, 64))


def cache_per_layer(length=4096):
    def step(hidden, cache, position, weights):
        for (keys, values), weight in zip(cache, weights):
            hidden = _attend(hidden, keys, values, position, weight)
        return hidden

    cache = [(torch.zeros(1, 8, length, 64), torch.zeros(1, 8, length, 64)) for _ in range(4)]
    return step, _decode_arguments(cache)


def recurrence(steps=2000):
    def scan(inputs, decay):
        states = torch.empty_like(inputs)
        states[0] = inputs[0]
        for step in range(1, len(inputs)):
            states[step] = states[step - 1] * decay + inputs[step]
        return states

    return scan, (torch.randn(steps, 1024), torch.rand(1024))


def stencil(side=1024):
    def relax(grid):
        for _ in range(4):
            grid[1:-1, 1:-1] = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])
            grid[0] = grid[1]
            grid[-1] = grid[-2]

    return relax, (torch.rand(side, side),)


def box_decoding(count=250_000):
    def decode(deltas, anchors):
        sizes = anchors[:, 2:] - anchors[:, :2]
        boxes = torch.empty_like(deltas)
        boxes[:, :2] = deltas[:, :2] * sizes + anchors[:, :2]
        boxes[:, 2:] = deltas[:, 2:].exp() * sizes
        boxes[:, :2] -= boxes[:, 2:] / 2
        boxes[:, 2:] += boxes[:, :2]
        boxes[:, 0::2].clamp_(0, 640)
        boxes[:, 1::2].clamp_(0, 480)
        return boxes

    return decode, (torch.randn(count, 4), torch.rand(count, 4) * 480)


def optimizer_step(side=256, **options):
    parameters = [torch.nn.Parameter(torch.randn(side, side)) for _ in range(16)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, **options)
    optimizer.step()

    def step():
        optimizer.step()

    return step, ()


WORKLOADS = {
    "packed cache": packed_cache,
    "cache per layer": cache_per_layer,
    "recurrence": recurrence,
    "stencil": stencil,
    "box decoding": box_decoding,
    "AdamW": lambda side=256: optimizer_step(side, foreach=False),
    "AdamW, foreach": lambda side=256: optimizer_step(side, foreach=True),
    "AdamW, fused": lambda side=256: optimizer_step(side, fused=True),
}
"""Each takes an optional size."""
