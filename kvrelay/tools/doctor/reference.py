"""The child that computes `--verify`'s reference with transformers, in float32 on the CPU."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kvrelay.launch.child import Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.tools.doctor.findings import first_cause

# For each token of an output, the log probability of every token of the vocabulary in its place.
Logprobs = list[list[float]]
_Texts = Sequence[Sequence[int]]


def reference_logprobs(folder: str, prompts: _Texts, outputs: _Texts) -> list[Logprobs]:
    """Follows the given outputs, so that a near-tie does not end the comparison."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False).eval()
    with torch.inference_mode():
        return [
            model(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).tolist()
            for prompt, output in zip(prompts, outputs, strict=True)
        ]


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    orders = parent.orders
    try:
        with lasting_imports():  # nearly all of this short process
            parent.report(logprobs=reference_logprobs(orders["folder"], orders["prompts"], orders["outputs"]))
    except Exception as error:
        parent.report(exited=first_cause(error))


if __name__ == "__main__":
    main()
