"""Hugging Face's key-value caches, unmodified: held by a module, passed in, and returned."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from transformers import DynamicCache, Gemma2Config, Gemma2ForCausalLM, GenerationConfig, StaticCache
from transformers.integrations.executorch import (
    TorchExportableModuleWithHybridCache,
    TorchExportableModuleWithStaticCache,
)

import torchpure
from benchmarks.models import VOCABULARY, build
from tests.stateful import Session, saved_and_loaded

ROOM = 24
LENGTH = Dim("length", min=1, max=ROOM)
LENGTHS = (5, 1, 1, 3, 1)
RUNNERS = {
    "capture": torchpure.capture,
    "export": lambda *args, **options: torchpure.export(*args, **options).module(),
    "saved": lambda *args, **options: saved_and_loaded(torchpure.export(*args, **options)).module(),
    "onnx": lambda *args, **options: lambda *ids, s=Session(torchpure.to_onnx(*args, **options)): s(*ids)[0],  # noqa: B008
}


@pytest.fixture(params=["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def model(request):
    with torch.no_grad():
        yield build(request.param)[0]


def ids(length):
    return torch.randint(4, VOCABULARY, (1, length))


def static_cache(model, ready=True):
    cache = StaticCache(config=model.config, max_cache_len=ROOM)
    if ready:
        model(ids(1), cache=cache, use_cache=True)
        cache.reset()
    return cache


class Holding(torch.nn.Module):
    def __init__(self, model, cache):
        super().__init__()
        self.model, self.cache = model, cache

    def forward(self, input_ids):
        return self.model(input_ids, cache=self.cache, use_cache=True).logits


def assert_decodes(model, step, lengths=LENGTHS):
    """`step` takes the next tokens and their positions. Its logits must be those of the whole text without a cache."""
    text = ids(sum(lengths))
    pieces = zip(text.split(lengths, 1), torch.arange(sum(lengths)).split(lengths))
    logits = torch.cat([step(tokens.contiguous(), positions) for tokens, positions in pieces], 1)
    assert_close(logits, model(text).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("runner", RUNNERS)
def test_one_token_example_serves_prefill_and_decode(model, runner):
    run = RUNNERS[runner](Holding(model, static_cache(model)), (ids(1),), dynamic_shapes=({1: LENGTH},))
    assert_decodes(model, lambda tokens, _: run(tokens))


@pytest.mark.parametrize("runner", RUNNERS)
def test_lazily_initialised_cache(model, runner):
    module = Holding(model, static_cache(model, ready=False))
    run = RUNNERS[runner](module, (ids(1),), dynamic_shapes=({1: LENGTH},))
    assert not module.cache.layers[0].is_initialized
    assert_decodes(model, lambda tokens, _: run(tokens))


def test_held_cache_is_exported_as_buffers(model):
    signature = torchpure.export(Holding(model, static_cache(model)), (ids(1),)).graph_signature
    parts = ("keys", "values", "cumulative_length")
    assert set(signature.buffers_to_mutate.values()) == {f"cache.layers.{n}.{part}" for n in (0, 1) for part in parts}


@pytest.mark.parametrize("runner", ["capture", "saved"])
def test_transformers_own_wrapper(model, runner):
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    module = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=ROOM)
    example = {"input_ids": ids(1), "cache_position": torch.arange(1)}
    shapes = {"input_ids": {1: LENGTH}, "cache_position": {0: LENGTH}}
    run = RUNNERS[runner](module, (), example, dynamic_shapes=shapes)
    for _ in range(2):  # Position 0 starts a new text.
        assert_decodes(model, lambda tokens, positions: run(input_ids=tokens, cache_position=positions))


@torch.no_grad()
@pytest.mark.parametrize("wrapper", [TorchExportableModuleWithStaticCache, TorchExportableModuleWithHybridCache])
def test_text_longer_than_a_sliding_window(wrapper):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Gemma2Config(vocab_size=VOCABULARY, num_hidden_layers=2, head_dim=8, sliding_window=4, **sizes)
    model = Gemma2ForCausalLM(config).eval()
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    example = {"input_ids": ids(1), "cache_position": torch.arange(1)}
    shapes = {"input_ids": {1: LENGTH}, "cache_position": {0: LENGTH}}
    run = RUNNERS["export"](wrapper(model, batch_size=1, max_cache_len=ROOM), (), example, dynamic_shapes=shapes)
    assert_decodes(model, lambda tokens, positions: run(input_ids=tokens, cache_position=positions))


def stepping(run, cache):
    def step(tokens, _):
        output = run(tokens, cache=cache, use_cache=True)
        assert output.cache is cache
        return output.logits

    return step


@pytest.mark.parametrize("runner", ["capture", "export"])
def test_static_cache_as_argument(model, runner):
    example = {"cache": static_cache(model), "use_cache": True}
    run = RUNNERS[runner](model, (ids(1),), example, dynamic_shapes={"input_ids": {1: LENGTH}})
    assert_decodes(model, stepping(run, static_cache(model)))
    assert example["cache"].get_seq_length() == 0


def decoder(model, make):
    cache = model(ids(3), use_cache=True).cache
    past = {2: Dim("past", min=1)}
    shapes = {"input_ids": {1: LENGTH}, "cache": {"layers": [{"keys": past, "values": past}] * 2}}
    return make(model, (ids(1),), {"cache": cache, "use_cache": True}, dynamic_shapes=shapes)


@pytest.mark.parametrize("runner", ["capture", "export"])
def test_dynamic_cache_as_result_and_argument(model, runner):
    prefill = RUNNERS[runner](model, (ids(1),), {"use_cache": True}, dynamic_shapes={"input_ids": {1: LENGTH}})
    decode, caches = decoder(model, RUNNERS[runner]), []

    def step(tokens, positions):
        if caches:
            return stepping(decode, caches[0])(tokens, positions)
        output = prefill(tokens, use_cache=True)
        caches.append(output.cache)
        return output.logits

    assert_decodes(model, step)
    assert type(caches[0]) is DynamicCache and caches[0].get_seq_length() == sum(LENGTHS)


@pytest.mark.parametrize("runner", ["capture", "export"])
def test_empty_dynamic_cache_as_argument(model, runner):
    run = RUNNERS[runner](model, (ids(4),), {"cache": DynamicCache(config=model.config), "use_cache": True})
    cache = DynamicCache(config=model.config)
    assert_decodes(model, lambda tokens, at: stepping(model if at[0] else run, cache)(tokens, at), (4, 1, 2))


def test_saved_program_returns_the_dictionary_that_it_takes(model):
    decode, state = decoder(model, RUNNERS["saved"]), {}

    def step(tokens, positions):
        if positions[0]:
            output = decode(tokens, cache=state, use_cache=True)
            state.update(output.cache)
        else:
            output = model(tokens, use_cache=True)
            state["layers"] = [{"keys": layer.keys, "values": layer.values} for layer in output.cache.layers]
        return output.logits

    assert_decodes(model, step)


def test_dynamic_cache_in_onnx(model):
    session = Session(decoder(model, torchpure.to_onnx))

    def step(tokens, positions):
        if positions[0]:
            (logits,) = session(tokens)
            return logits
        output = model(tokens, use_cache=True)
        for index, layer in enumerate(output.cache.layers):
            session.state |= {f"cache.layers.{index}.{part}": getattr(layer, part) for part in ("keys", "values")}
        return output.logits

    assert_decodes(model, step)
