"""Generates a batch, a stream and a chat reply with `LLM`, which has TensorRT-LLM's shapes.

python examples/llm_api.py          starts a cluster, and stops it at the end
python examples/llm_api.py URL      uses a running one
"""

import sys

from kvrelay import LLM, SamplingParams

llm = LLM(url=sys.argv[1]) if sys.argv[1:] else LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct")

with llm:
    prompts = ["The capital of France is", "Water boils at"]
    for output in llm.generate(prompts, SamplingParams(max_tokens=8)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

    varied = SamplingParams(temperature=0.8, top_p=0.9, top_k=50, max_tokens=12, seed=1)
    for output in llm.generate_async("Once upon a time", varied, streaming=True):
        print(output.outputs[0].text_diff, end="", flush=True)
    print()

    reply = llm.chat([{"role": "user", "content": "What is the capital of Japan?"}], max_tokens=12)
    print(reply.outputs[0].text)
