"""A TensorRT-LLM batch program in which only the import and the model are new.

python examples/llm_batch.py [--model NAME_OR_FOLDER] [--url URL]
"""

import argparse

from kvrelay import LLM, SamplingParams  # was: from tensorrt_llm import LLM, SamplingParams

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--url", help="a running cluster to use in place of a new one")
parser.add_argument("--max-tokens", type=int, default=64)
options = parser.parse_args()

llm = LLM(model=options.model, url=options.url)
questions = ["A paged KV cache is", "用一句话介绍长城。"]
results = llm.generate(questions, SamplingParams(temperature=0.7, top_p=0.9, max_tokens=options.max_tokens))

for result in results:
    answer = result.outputs[0]
    print(f"{result.prompt!r} -> {answer.text!r} ({answer.length} tokens)")
