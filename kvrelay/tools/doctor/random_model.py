"""A small random Llama, made without torch or a network, whose every token depends on the whole prompt."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BYTE_TOKENS = 256
MAX_TOKENS = 512
_VOCABULARY, _LAYERS, _HEADS, _KV_HEADS, _INNER = 320, 2, 4, 2, 512
_HEAD_DIM = 128  # as in real models, which are what fused kernels are built for
_HIDDEN = _HEADS * _HEAD_DIM


def write_model(folder: Path) -> None:
    special = [f"<|special_{index}|>" for index in range(_VOCABULARY - BYTE_TOKENS)]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": _VOCABULARY,
            "hidden_size": _HIDDEN,
            "intermediate_size": _INNER,
            "num_hidden_layers": _LAYERS,
            "num_attention_heads": _HEADS,
            "num_key_value_heads": _KV_HEADS,
            "max_position_embeddings": MAX_TOKENS,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
            "torch_dtype": "float16",
            "eos_token_id": BYTE_TOKENS,
        },
        "generation_config.json": {"eos_token_id": BYTE_TOKENS},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[0]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    save_file(_weights(), str(folder / "model.safetensors"), metadata={"format": "pt"})


def _weights() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> np.ndarray:
        return random.normal(0, gain / inputs**0.5, (outputs, inputs))

    def norm() -> np.ndarray:
        return random.normal(1, 0.1, _HIDDEN)

    # Weak embeddings and strong attention, so that wrong KV changes the logits by far more than rounding.
    weights = {
        "model.embed_tokens": random.normal(0, 0.3, (_VOCABULARY, _HIDDEN)),
        "model.norm": norm(),
        "lm_head": matrix(_VOCABULARY, _HIDDEN, 2.5),
    }
    for index in range(_LAYERS):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(_HIDDEN, _HIDDEN, 1.5),
            "self_attn.k_proj": matrix(_KV_HEADS * _HEAD_DIM, _HIDDEN, 1.5),
            "self_attn.v_proj": matrix(_KV_HEADS * _HEAD_DIM, _HIDDEN),
            "self_attn.o_proj": matrix(_HIDDEN, _HIDDEN, 1.5),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(_INNER, _HIDDEN),
            "mlp.up_proj": matrix(_INNER, _HIDDEN),
            "mlp.down_proj": matrix(_HIDDEN, _INNER),
        }
        weights |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    return {f"{name}.weight": values.astype(np.float16) for name, values in weights.items()}
