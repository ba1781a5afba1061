"""Takes a trace of each node while a batch runs, and prints each phase's costliest operator.

python examples/profiling.py          starts a cluster that writes its traces to .torch_profile
python examples/profiling.py URL      uses a running one, which was given --profiler-dir
"""

import os
import sys

from kvrelay import LLM, SamplingParams

# Set before the cluster starts. LLM(profiler_dir=...) does the same.
os.environ.setdefault("VLLM_TORCH_PROFILER_DIR", ".torch_profile")

if sys.argv[1:]:
    llm = LLM(url=sys.argv[1])
else:
    llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", split="always")

with llm:
    llm.start_profile()
    llm.generate(
        ["The capital of France is", "Water boils at"], SamplingParams(max_tokens=5, ignore_eos=True)
    )
    traces = llm.stop_profile()

for trace in traces:
    print(f"{trace['node']} wrote {trace['path']}")
    for phase in trace["phases"]:
        mostly = f", most of all in {phase['operators'][0]['name']}" if phase["operators"] else ""
        print(f"  {phase['name']}: {phase['count']} in {phase['host_ms']:.2f} ms{mostly}")
