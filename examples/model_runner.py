"""Samples from token ids with TensorRT-LLM's ModelRunnerCpp interface, and repeats the run from a seed.

python examples/model_runner.py [--model NAME_OR_FOLDER] [--url URL]
"""

import argparse

import torch
from transformers import AutoTokenizer

from kvrelay.adapters.model_runner import ModelRunnerCpp

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--url", help="a running cluster to use in place of a new one")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
runner = ModelRunnerCpp.from_dir(engine_dir=options.model, url=options.url)
prompt_ids = tokenizer("The capital of France is", return_tensors="pt").input_ids

for _ in range(2):
    torch.manual_seed(42)
    result = runner.generate(
        prompt_ids,
        max_new_tokens=16,
        end_id=tokenizer.eos_token_id,
        temperature=0.7,
        top_k=50,
        top_p=0.9,
        return_dict=True,
        output_sequence_lengths=True,
    )
    # The ids are [batch, sequences, length]: the prompt, the output, then padding.
    answer_ids = result["output_ids"][0, 0, prompt_ids.shape[1] : result["sequence_lengths"][0, 0]]
    print(f"{tokenizer.decode(answer_ids)!r} ({len(answer_ids)} tokens)")
