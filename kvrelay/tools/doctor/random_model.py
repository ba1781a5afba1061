"""A small random model, made without torch or a network, whose every token depends on the whole prompt.

It is a Llama, or a Mixtral for layouts that divide experts, and grows until every layout fits it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvrelay_common.parallel import ParallelLayout

BYTE_TOKENS = 256
MAX_TOKENS = 512
_VOCABULARY, _HIDDEN = 320, 512
_HEAD_DIM = 128  # as in real models, which are what fused kernels are built for
_LEAST_SHARE = 32  # of an MLP's features, on one rank


class _Sizes(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    inner: int
    experts: int


def _sizes_for(layouts: Sequence[ParallelLayout]) -> _Sizes:
    tensor = math.lcm(*(each.tensor for each in layouts))
    kv_heads = tensor if any(each.tensor % 2 and each.tensor > 1 for each in layouts) else 2
    sharers = math.lcm(*(each.tensor if each.expert_parallel else each.expert_ranks for each in layouts))
    experts = 0
    if any(each.expert_parallel or each.data > 1 for each in layouts):
        experts = max([4, *(each.expert_ranks + 1 for each in layouts if each.expert_parallel)])
    return _Sizes(
        layers=max(2, *(each.pipeline for each in layouts)),
        heads=math.lcm(2 * kv_heads, tensor),
        kv_heads=kv_heads,
        inner=math.lcm(128 if experts else 512, _LEAST_SHARE * sharers),
        experts=experts,
    )


def write_model(folder: Path, layouts: Sequence[ParallelLayout] = ()) -> None:
    sizes = _sizes_for([ParallelLayout(), *layouts])
    family = "Mixtral" if sizes.experts else "Llama"
    special = [f"<|special_{index}|>" for index in range(_VOCABULARY - BYTE_TOKENS)]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {
            "architectures": [f"{family}ForCausalLM"],
            "model_type": family.lower(),
            "vocab_size": _VOCABULARY,
            "hidden_size": _HIDDEN,
            "intermediate_size": sizes.inner,
            "num_hidden_layers": sizes.layers,
            "num_attention_heads": sizes.heads,
            "num_key_value_heads": sizes.kv_heads,
            "head_dim": _HEAD_DIM,
            **({"num_local_experts": sizes.experts, "num_experts_per_tok": 2} if sizes.experts else {}),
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
    save_file(_weights(sizes), str(folder / "model.safetensors"), metadata={"format": "pt"})


def _weights(sizes: _Sizes) -> dict[str, np.ndarray]:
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
    queries, keys, routed = sizes.heads * _HEAD_DIM, sizes.kv_heads * _HEAD_DIM, sizes.experts
    # The routers read a feature for each expert, which only the embeddings write. Those are far enough apart
    # that rounding cannot change a token's experts, which would look like a fault.
    if routed:
        merits = np.tile(np.linspace(-1, 1, routed), (_VOCABULARY, 1))
        weights["model.embed_tokens"][:, :routed] = random.permuted(merits, axis=1)

    def output(inputs: int, gain: float = 1.0) -> np.ndarray:
        values = matrix(_HIDDEN, inputs, gain)
        values[:routed] = 0
        return values

    for index in range(sizes.layers):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(queries, _HIDDEN, 1.5),
            "self_attn.k_proj": matrix(keys, _HIDDEN, 1.5),
            "self_attn.v_proj": matrix(keys, _HIDDEN),
            "self_attn.o_proj": output(queries, 1.5),
            "post_attention_layernorm": norm(),
        }
        mlps = [[f"block_sparse_moe.experts.{each}.w{part}" for part in "132"] for each in range(routed)]
        for gate, up, down in mlps or [["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]]:
            layer |= {name: matrix(sizes.inner, _HIDDEN) for name in (gate, up)} | {down: output(sizes.inner)}
        if routed:
            layer["post_attention_layernorm"][:routed] = 1
            layer["block_sparse_moe.gate"] = random.permutation(np.eye(routed, _HIDDEN))
        weights |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    return {f"{name}.weight": values.astype(np.float16) for name, values in weights.items()}
