"""Runs several requests at once with `AsyncClient`, then streams a chat reply.

kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/async_client.py [URL]
"""

import asyncio
import sys

from kvrelay import AsyncClient, Chat


async def main(url: str) -> None:
    async with AsyncClient(url) as client:
        prompts = [f"The capital of {country} is" for country in ("France", "Italy", "Japan")]
        for output in await asyncio.gather(*(client.generate(prompt, max_tokens=4) for prompt in prompts)):
            print(f"{output.prompt!r} -> {output.text!r}")

        question = Chat([{"role": "user", "content": "What is the capital of Spain?"}])
        async for chunk in client.stream(question, max_tokens=12):
            print(chunk.text, end="", flush=True)
        print()


asyncio.run(main(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"))
