"""Exports DistilGPT-2, saves and loads it, and compares the loaded program's logits with eager's."""

import tempfile
from pathlib import Path

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchpure

NAME = "distilbert/distilgpt2"


@torch.no_grad()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()

    example = tokenizer("Any short text will do.", return_tensors="pt").input_ids
    shapes = {"input_ids": {1: Dim("length", max=model.config.n_positions)}}
    program = torchpure.export(model, (example,), {"use_cache": False}, dynamic_shapes=shapes)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "distilgpt2.pt2"
        torch.export.save(program, path)
        print(f"Saved {len(program.graph.nodes)} nodes in {path.stat().st_size / 2**20:.0f} MB.")
        loaded = torch.export.load(path).module()

    sentence = "The quick brown fox jumps over the lazy dog, and then it runs into the"
    input_ids = tokenizer(sentence, return_tensors="pt").input_ids
    logits = loaded(input_ids, use_cache=False).logits
    torch.testing.assert_close(logits, model(input_ids, use_cache=False).logits, atol=1e-4, rtol=1e-5)
    print(sentence + tokenizer.decode(logits[0, -1].argmax()))
    print("The loaded program gives eager's logits.")


if __name__ == "__main__":
    main()
