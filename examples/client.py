"""Calls a running cluster over gRPC with `Client`, which needs neither torch nor transformers loaded.

kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/client.py [URL]
"""

import sys

from kvrelay import Client

with Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000") as client:
    for chunk in client.stream("The capital of France is", max_tokens=8):
        print(chunk.text, end="", flush=True)
    print(f"\ndecoded on {chunk.route.decode_node}")

    # A preloaded prefix is computed once, and stays on every node until it is released.
    prefix_id = client.preload_prefix("France: Paris\nItaly: Rome\nSpain: Madrid\nPeru: Lima\nEgypt: Cairo\n")
    try:
        output = client.generate("Japan:", prefix_id=prefix_id, max_tokens=4, stop="\n")
        print(f"Japan:{output.text} ({output.usage.cached_tokens} prompt tokens were cached)")
    finally:
        client.release_prefix(prefix_id)
