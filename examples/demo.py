"""A small decoder that writes into its KV cache, turned into a pure graph, checked against eager, and saved.

python examples/demo.py [FOLDER]
torchpure show examples/demo.py:example
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import torchpure

WORDS, WIDTH, LENGTH = 50, 16, 12


class Decoder(nn.Module):
    """One layer, one token a call. Keys and values are the two halves of one buffer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.register_buffer("cache", torch.zeros(2, LENGTH, WIDTH))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, token):
        x = self.embed(token)
        query, key, value = self.project(x).chunk(3, dim=-1)
        keys, values = self.cache
        keys[self.position] = key
        values[self.position] = value
        self.position += 1
        seen = torch.arange(LENGTH) < self.position
        x += scaled_dot_product_attention(query, keys, values, seen)
        return self.head(x)


def example():
    torch.manual_seed(0)
    return Decoder().requires_grad_(False), (torch.tensor([1]),)


def generate(step, token):
    words = []
    for _ in range(LENGTH):
        token = step(token).argmax(-1)
        words.append(token.item())
    return words


def main(folder):
    model, args = example()
    program = torchpure.capture(model, args)
    print(f"Before: the trace, with its views and writes\n\n{program.describe('trace')}\n")
    print(f"After: the pure graph\n\n{program}\n")

    report = torchpure.check(model, args, candidate=program)
    print(f"Values, state, aliasing and strides: {report}\n")

    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(torchpure.export(model, args), folder / "decoder.pt2")
    (folder / "decoder.html").write_text(program._repr_html_())
    loaded = torch.export.load(folder / "decoder.pt2").module()
    texts = {
        "eager": generate(example()[0], *args),
        "program": generate(program, *args),
        ".pt2": generate(loaded, *args),
    }
    for name, words in texts.items():
        print(f"{name:>8} generates {words}")
    print(f"\nSaved {folder / 'decoder.pt2'}. Open {folder / 'decoder.html'} to see the source beside the graph.")
    return 0 if report.ok and texts["eager"] == texts["program"] == texts[".pt2"] else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="torchpure-"))))
