"""Exports a chat model with its cache from one token, saves and loads it, and generates what `model.generate` does."""

import tempfile
from pathlib import Path

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import torchpure

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in a few sentences why the sky is blue."
NEW_TOKENS = 40
CAPACITY = 128
ONE_TOKEN = (torch.zeros(1, 1, dtype=torch.int64),)
ANY_LENGTH = {"input_ids": {1: Dim("length", min=1, max=CAPACITY)}}


class Decoder(torch.nn.Module):
    """Takes the next tokens, and returns the logits after the last. The cache is an ordinary attribute."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.cache = StaticCache(config=model.config, max_cache_len=CAPACITY)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, cache=self.cache, use_cache=True).logits[:, -1]


def load():
    """The tokenizer, the model, and the question's tokens."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return tokenizer, model, prompt.input_ids


def generate(step, prompt: torch.Tensor) -> list[int]:
    """The first call takes the whole prompt, and each later one a single token."""
    tokens = [prompt]
    for _ in range(NEW_TOKENS):
        tokens.append(step(tokens[-1]).argmax(-1, keepdim=True))
    return [int(token) for token in tokens[1:]]


def compare(tokens: list[int], tokenizer, model, prompt: torch.Tensor) -> None:
    print(tokenizer.decode(tokens))
    expected = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.shape[1] :].tolist()
    if tokens != expected:
        raise SystemExit(f"model.generate gives another text: {tokenizer.decode(expected)}")
    print(f"The same {len(tokens)} tokens as model.generate.")


@torch.no_grad()
def main() -> None:
    tokenizer, model, prompt = load()
    program = torchpure.export(Decoder(model), ONE_TOKEN, dynamic_shapes=ANY_LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder) / "decoder.pt2")
        decoder = torch.export.load(Path(folder) / "decoder.pt2").module()
    compare(generate(decoder, prompt), tokenizer, model, prompt)


if __name__ == "__main__":
    main()
