"""Calls a running cluster with OpenAI's own client: a stream, structured output and a tool.

pip install openai
kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/openai_client.py [URL]
"""

import sys
from typing import Literal

import openai
import pydantic


class Place(pydantic.BaseModel):
    city: Literal["London", "Paris", "Rome"]


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
model = client.models.list().data[0].id
question = [{"role": "user", "content": "What is the capital of France?"}]

for chunk in client.chat.completions.create(
    model=model, messages=question, temperature=0, max_completion_tokens=32, stream=True
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

reply = client.chat.completions.parse(model=model, messages=question, temperature=0, response_format=Place)
print(reply.choices[0].message.parsed)

reply = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "What is the weather in Rome?"}],
    tools=[openai.pydantic_function_tool(Place, name="weather", description="Today's weather in a city")],
    tool_choice={"type": "function", "function": {"name": "weather"}},
    temperature=0,
)
for call in reply.choices[0].message.tool_calls:
    print(f"{call.function.name}({call.function.arguments})")
