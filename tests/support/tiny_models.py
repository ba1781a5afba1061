"""Tiny random checkpoints of each model family, with a tokenizer, built once and kept between runs."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

VOCAB_SIZE = 512
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_TOKEN_ID = 2

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "mistral": {"architectures": ["MistralForCausalLM"], "sliding_window": 40},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"]},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 32},
}


def tiny_model(family: str = "llama", seed: int = 0, **config_overrides: Any) -> Path:
    """A checkpoint folder that is shared between tests: copy it before changing it."""
    config = {**_COMMON, "model_type": family, **FAMILIES[family], **config_overrides}
    recipe = json.dumps([config, seed], sort_keys=True).encode() + Path(__file__).read_bytes()
    cache = Path(tempfile.gettempdir()) / f"kvrelay-tiny-models-{os.getuid()}"
    folder = cache / f"{family}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        (draft / "generation_config.json").write_text(json.dumps({"eos_token_id": config["eos_token_id"]}))
        _write_weights(draft, config, seed)
        _write_tokenizer(draft, config["vocab_size"])
        try:
            draft.rename(folder)
        except OSError:  # another test process finished first
            shutil.rmtree(draft)
    return folder


def _write_weights(folder: Path, config: dict[str, Any], seed: int) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    random = np.random.default_rng(seed)
    tensors = {}

    def normal(name: str, shape: tuple[int, ...], spread: float, mean: float = 0.0) -> None:
        tensors[name] = random.normal(mean, spread, shape).astype(np.float32)

    def linear(name: str, outputs: int, inputs: int, bias: bool = False, gain: float = 1.0) -> None:
        normal(f"{name}.weight", (outputs, inputs), gain / inputs**0.5)
        if bias:
            normal(f"{name}.bias", (outputs,), 0.2)

    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    qkv_bias = attention_bias or family == "qwen2"

    # Small embeddings and strong attention make each token depend on its whole context.
    normal("model.embed_tokens.weight", (config["vocab_size"], hidden), 0.3)
    normal("model.norm.weight", (hidden,), 0.1, mean=1.0)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2.5)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        linear(f"{layer}.self_attn.q_proj", queries, hidden, qkv_bias, gain=1.5)
        linear(f"{layer}.self_attn.k_proj", keys, hidden, qkv_bias, gain=1.5)
        linear(f"{layer}.self_attn.v_proj", keys, hidden, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias, gain=1.5)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
        normal(f"{layer}.input_layernorm.weight", (hidden,), 0.1, mean=1.0)
        normal(f"{layer}.post_attention_layernorm.weight", (hidden,), 0.1, mean=1.0)
        if family == "qwen3":
            normal(f"{layer}.self_attn.q_norm.weight", (head_dim,), 0.1, mean=1.5)
            normal(f"{layer}.self_attn.k_norm.weight", (head_dim,), 0.1, mean=1.5)
    save_file(tensors, str(folder / "model.safetensors"), metadata={"format": "pt"})


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Special tokens, then every byte, then pairs of letters up to the vocabulary's size."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    singles = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = "etaoinshrdlucmfwypvbgkqjxz"
    # "Ġ" is how a byte-level vocabulary spells a space.
    merges = list(itertools.islice(itertools.product("Ġ" + letters, letters), vocab_size - len(singles)))
    vocabulary = {token: index for index, token in enumerate([*singles, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
        "pad_token": SPECIAL_TOKENS[0],
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
