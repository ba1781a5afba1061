"""The model of `kvrelay soak --tiny`: two random Llama layers, in which one token overflows."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from kvrelay.tools.soak.workload import PREAMBLE, WORDS

OVERFLOW_TEXT, OVERFLOW_TOKEN = "<|overflow|>", 1

_END_TEXT, _END_TOKEN = "<|end|>", 0
_HIDDEN, _INNER, _LAYERS, _HEADS, _KV_HEADS = 64, 128, 2, 4, 2
# No layer writes these two features. Only the overflowing token has the first, and all have the second.
_OUTLIER_FEATURE, _CONSTANT_FEATURE = 0, 1


def write_tiny_model(folder: Path, dtype: str) -> None:
    """OVERFLOW_TOKEN goes beyond the range of `dtype`. It is sampled only with a large `logit_bias`."""
    tokenizer = _tokenizer()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "bos_token_id": _END_TOKEN,
        "eos_token_id": _END_TOKEN,
    }
    (folder / "config.json").write_text(json.dumps(config))
    weights = _random_weights(tokenizer.get_vocab_size(), outlier_gain=1e3 if dtype == "float16" else 5e18)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_TEXT}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


def _random_weights(vocabulary: int, outlier_gain: float) -> dict[str, np.ndarray]:
    """Attention outweighs the embeddings, so that wrong KV anywhere in the context changes the output."""
    rng = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int, gain: float) -> np.ndarray:
        return rng.standard_normal((outputs, inputs), np.float32) * (gain / inputs**0.5)

    embeddings, head = matrix(vocabulary, _HIDDEN, 2.5), matrix(vocabulary, _HIDDEN, 2.5)
    embeddings[:, _OUTLIER_FEATURE], embeddings[:, _CONSTANT_FEATURE] = 0, 1
    embeddings[OVERFLOW_TOKEN, _OUTLIER_FEATURE] = 10
    head[OVERFLOW_TOKEN] = 0
    head[OVERFLOW_TOKEN, _CONSTANT_FEATURE] = -50
    ones, kv_size = np.ones(_HIDDEN, np.float32), _HIDDEN // _HEADS * _KV_HEADS
    weights = {"model.embed_tokens": embeddings, "model.norm": ones, "lm_head": head}
    for index in range(_LAYERS):
        layer = {
            "input_layernorm": ones,
            "post_attention_layernorm": ones,
            "self_attn.q_proj": matrix(_HIDDEN, _HIDDEN, 1.5),
            "self_attn.k_proj": matrix(kv_size, _HIDDEN, 1.5),
            "self_attn.v_proj": matrix(kv_size, _HIDDEN, 1),
            "self_attn.o_proj": matrix(_HIDDEN, _HIDDEN, 1.5),
            "mlp.gate_proj": matrix(_INNER, _HIDDEN, 1),
            "mlp.up_proj": matrix(_INNER, _HIDDEN, 1),
            "mlp.down_proj": matrix(_HIDDEN, _INNER, 1),
        }
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            layer[name][[_OUTLIER_FEATURE, _CONSTANT_FEATURE]] = 0
        for name in ("mlp.gate_proj", "mlp.up_proj"):  # their product is what overflows
            layer[name][0, _OUTLIER_FEATURE] = outlier_gain
        weights |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor for name, tensor in weights.items()}


def _tokenizer() -> Tokenizer:
    """It knows the soak's words, so that prompts have about as many tokens as with a real model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[_END_TEXT, OVERFLOW_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PREAMBLE + " ".join(WORDS)], trainer)
    return tokenizer
