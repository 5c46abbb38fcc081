"""Generates text in ONNX Runtime, with the cache carried from each step to the next."""

import tempfile
from pathlib import Path

import onnxruntime
import torch
from generate_with_cache import ANY_LENGTH, ONE_TOKEN, Decoder, compare, generate, load

import torchpure


@torch.no_grad()
def main() -> None:
    tokenizer, model, prompt = load()
    program = torchpure.to_onnx(Decoder(model), ONE_TOKEN, dynamic_shapes=ANY_LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "decoder.onnx")
        session = onnxruntime.InferenceSession(Path(folder) / "decoder.onnx")

    # After `input_ids` come the cache's tensors, such as `cache.layers.0.keys`. The example has their first values.
    names = [given.name for given in session.get_inputs()][1:]
    state = [tensor.numpy() for tensor in program.exported_program.example_inputs[0][1:]]
    outputs = ["result", *(f"{name}.next" for name in names)]

    def step(input_ids: torch.Tensor) -> torch.Tensor:
        logits, *state[:] = session.run(outputs, {"input_ids": input_ids.numpy(), **dict(zip(names, state))})
        return torch.from_numpy(logits)

    compare(generate(step, prompt), tokenizer, model, prompt)


if __name__ == "__main__":
    main()
