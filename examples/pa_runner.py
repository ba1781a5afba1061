"""Runs a batch with Ascend's PARunner interface, on whichever device this machine has.

python examples/pa_runner.py [--model NAME_OR_FOLDER] [--url URL]
torchrun --nproc-per-node 3 examples/pa_runner.py
"""

import argparse
import os

from kvrelay.adapters.pa_runner import PARunner

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--url", help="a running cluster to use in place of a new one")
options = parser.parse_args()

rank = int(os.environ.get("RANK", 0))
runner = PARunner(
    rank=rank,
    local_rank=int(os.environ.get("LOCAL_RANK", 0)),
    world_size=int(os.environ.get("WORLD_SIZE", 1)),
    model_path=options.model,
    url=options.url,
    max_batch_size=4,
    max_input_length=64,
    max_output_length=8,
    max_position_embeddings=256,
    block_size=128,
)
runner.warm_up()

prompts = ["The capital of France is", "The largest planet is"]
texts, token_nums, seconds = runner.infer(prompts, batch_size=2, max_output_length=8, ignore_eos=False)
if rank == 0:
    for prompt, text, (_, total) in zip(prompts, texts, token_nums, strict=True):
        print(f"{prompt!r} -> {text!r} ({total} tokens so far)")
    print(f"The batch took {seconds:.2f} s.")
