"""Export of a quantized Llama, and of a 70B Llama on the meta device."""

import torch
import transformers
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import torchpure
from benchmarks import harness
from benchmarks.models import build

SCHEMES = {"int8 weights": Int8WeightOnlyConfig, "int8 weights and activations": Int8DynamicActivationInt8WeightConfig}
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "use_cache": False,
}


def ours(model, inputs):
    return torchpure.export(model, (), inputs)


def theirs(model, inputs):
    return torch.export.export(model, (), inputs).run_decompositions({})


def quantized_llama(scheme, layers):
    model, inputs = build("llama", layers)
    quantize_(model, SCHEMES[scheme]())
    return model, inputs(2, 16)


def quantized_row(scheme, layers=8):
    """Each exporter has loaded its own code on a model of one layer before."""
    seconds = []
    for export in (ours, theirs):
        export(*quantized_llama(scheme, 1))
        example = quantized_llama(scheme, layers)
        seconds.append(harness.once(lambda: export(*example))[0])  # noqa: B023
    return scheme, *map(harness.duration, seconds), f"{seconds[1] / seconds[0]:.1f}x"


def large_row():
    """The first export in its process."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_70B)).eval()
    inputs = {"input_ids": torch.zeros(1, 2048, dtype=torch.int64)}
    memory, (seconds, program) = harness.peak_memory(lambda: harness.once(lambda: ours(model, inputs)))
    billions = sum(weight.numel() for weight in model.parameters()) / 1e9
    return f"{billions:.1f}B", len(program.graph.nodes), harness.duration(seconds), harness.megabytes(memory)


def main():
    header = ["Scheme", "torchpure.export", "torch.export and run_decompositions({})", "Speed-up"]
    harness.table("Export of a quantized Llama of 8 layers", header, map(quantized_row, SCHEMES))
    header = ["Parameters", "Nodes", "torchpure.export", "Extra memory"]
    harness.table("Export of a Llama on the meta device", header, [harness.in_new_process(large_row)])


if __name__ == "__main__":
    main()
