"""Hugging Face architectures at small widths, built from their configs. Tests use them too."""

import torch
import transformers

VOCABULARY = 512


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    return {"input_ids": torch.randint(4, VOCABULARY, (batch, length)), "attention_mask": mask}


def pairs(batch, length):
    return tokens(batch, length) | {"decoder_input_ids": torch.randint(4, VOCABULARY, (batch, length + 1))}


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def waves(batch, length):
    return {"input_values": torch.randn(batch, 100 * length)}


def spectra(batch, length):
    return {"input_features": torch.randn(batch, 8, 32), "decoder_input_ids": tokens(batch, length)["input_ids"]}


def _encoder(layers, **more):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": layers}
    return sizes | {"vocab_size": VOCABULARY} | more


def _decoder(layers, **more):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return _encoder(layers, num_key_value_heads=2, use_cache=False, **tokens) | more


def _transformer(layers, **more):
    sizes = {"d_model": 64, "vocab_size": VOCABULARY, "use_cache": False, "decoder_start_token_id": 1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": layers, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 128}
    return sizes | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | more


def _gpt(layers, **more):
    return {"n_embd": 64, "n_head": 4, "n_layer": layers, "vocab_size": VOCABULARY, "use_cache": False} | more


def _speech(layers):
    convolutions = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    return _encoder(layers, num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=4, **convolutions)


def _resnet(layers):
    depths = [3, 4, 6, 3] if layers > 2 else [1, 1, 1, 1]
    return {"embedding_size": 16, "hidden_sizes": [32, 64, 128, 256], "depths": depths, "layer_type": "bottleneck"}


EXPERTS = {"num_experts_per_tok": 2}
# name: (class, its config for a number of layers, its inputs for a batch size and a length)
ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", _gpt, tokens),
    "gptj": ("GPTJForCausalLM", lambda n: _gpt(n, rotary_dim=8), tokens),
    "bloom": ("BloomForCausalLM", lambda n: _gpt(n, hidden_size=64), tokens),
    "llama": ("LlamaForCausalLM", _decoder, tokens),
    "mistral": ("MistralForCausalLM", _decoder, tokens),
    "qwen2": ("Qwen2ForCausalLM", _decoder, tokens),
    "gemma2": ("Gemma2ForCausalLM", lambda n: _decoder(n, head_dim=16), tokens),
    "phi3": ("Phi3ForCausalLM", _decoder, tokens),
    "gpt_neox": ("GPTNeoXForCausalLM", _decoder, tokens),
    "opt": ("OPTForCausalLM", lambda n: _decoder(n, ffn_dim=128, word_embed_proj_dim=64), tokens),
    "mixtral": ("MixtralForCausalLM", lambda n: _decoder(n, num_local_experts=4, **EXPERTS), tokens),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        lambda n: _decoder(n, num_experts=4, moe_intermediate_size=32, **EXPERTS),
        tokens,
    ),
    "bert": ("BertModel", _encoder, tokens),
    "roberta": ("RobertaModel", _encoder, tokens),
    "albert": ("AlbertModel", lambda n: _encoder(n, embedding_size=32), tokens),
    "deberta_v2": (
        "DebertaV2Model",
        lambda n: _encoder(n, relative_attention=True, pos_att_type=["c2p", "p2c"]),
        tokens,
    ),
    "distilbert": (
        "DistilBertModel",
        lambda n: {"dim": 64, "n_heads": 4, "n_layers": n, "hidden_dim": 128, "vocab_size": VOCABULARY},
        tokens,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        lambda n: {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_heads": 4,
            "num_layers": n,
            "vocab_size": VOCABULARY,
            "use_cache": False,
        },
        pairs,
    ),
    "bart": ("BartModel", _transformer, pairs),
    "marian": ("MarianModel", _transformer, pairs),
    "vit": ("ViTModel", lambda n: _encoder(n, image_size=32, patch_size=8), images),
    "dinov2": ("Dinov2Model", lambda n: _encoder(n, image_size=32, patch_size=8), images),
    "swin": (
        "SwinModel",
        lambda n: {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, n],
            "num_heads": [2, 4],
            "window_size": 4,
        },
        images,
    ),
    "resnet": ("ResNetModel", _resnet, images),
    "convnext": ("ConvNextModel", lambda n: {"hidden_sizes": [8, 16, 32, 64], "depths": [1, 1, n, 1]}, images),
    "wav2vec2": ("Wav2Vec2Model", _speech, waves),
    "whisper": ("WhisperModel", lambda n: _transformer(n, num_mel_bins=8, max_source_positions=16), spectra),
}


def build(name, layers=2):
    """The model in evaluation mode, and a function from a batch size and a length to its keyword arguments."""
    class_name, options, inputs = ARCHITECTURES[name]
    kind = getattr(transformers, class_name)
    transformers.logging.set_verbosity_error()
    return kind(kind.config_class(**options(layers))).eval(), inputs
