"""How long transformers takes over the same steps, with random weights and no server. A child process."""

from __future__ import annotations

import os
import statistics
import time
from typing import Any

import torch
import transformers

from kvrelay.launch.child import Parent

_DECODE_STEPS = 12
_PREFILLS = 2


def _seconds(model: Any, sequences: int, context: int, new: int) -> float:
    """A decoding step starts from a cache of random numbers, since its prefill would only take time."""
    config, device = model.config, model.device
    cache = None
    if new == 1:
        cache = transformers.DynamicCache(config=config)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = 2, sequences, kv_heads, context - _DECODE_STEPS // 2, head_dim
        for layer in range(config.num_hidden_layers):
            keys, values = torch.randn(shape, dtype=model.dtype, device=device)
            cache.update(keys, values, layer)
    times = []
    for _ in range(1 + (_DECODE_STEPS if new == 1 else _PREFILLS)):
        token_ids = torch.randint(config.vocab_size, (sequences, new), device=device)
        began = time.perf_counter()
        logits = model(token_ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        logits.argmax(-1).tolist()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def _seconds_if_it_fits(model: Any, step: list[int]) -> float | None:
    try:
        return _seconds(model, *step)
    except torch.OutOfMemoryError:
        return None


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    orders, on_gpu = parent.orders, parent.orders["on_gpu"]
    dtype = ("bfloat16" if on_gpu else "float32") if orders["dtype"] == "auto" else orders["dtype"]
    # cuDNN's attention plans anew for every length, which would make transformers look far slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = transformers.AutoConfig.from_pretrained(orders["folder"], trust_remote_code=False)
    with torch.device("cuda" if on_gpu else "cpu"), torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()  # type: ignore[no-untyped-call]
        seconds = [_seconds_if_it_fits(model, step) for step in orders["steps"]]
    parent.report(version=transformers.__version__, seconds=seconds)


if __name__ == "__main__":
    main()
