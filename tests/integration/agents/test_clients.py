"""The official clients, and the OpenAI Agents SDK, each through a whole tool loop."""

import anthropic
import openai
import pydantic
import pytest

from tests.support.agent_protocols import CITY, THOUGHT, written_call
from tests.support.http_calls import HELLO
from tests.support.scripted import MODEL

CALLS = THOUGHT + written_call("weather", city="Oslo") + written_call("weather", city="Rome")
RENDERED = f"[assistant]{CALLS}</s>[tool]Rain in Oslo.</s>[tool]Rain in Rome.</s>[assistant]"


class Forecast(pydantic.BaseModel):
    umbrella: bool


def weather(city: str) -> str:
    """Looks outside."""
    return f"Rain in {city}."


@pytest.fixture(autouse=True)
def script(server):
    server.runner.say_in_turn(CALLS, '{"umbrella": true}')


def test_openai_s_client(server, stream):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:

        def ask(history):
            tools = [{"type": "function", "name": "weather", "parameters": CITY}]
            request = {"model": MODEL, "input": history, "tools": tools, "text_format": Forecast}
            if not stream:
                return client.responses.parse(**request)
            with client.responses.stream(**request) as events:
                return events.get_final_response()

        output = ask(HELLO).output
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": weather(item.arguments[10:14]),
            }
            for item in output[1:]
        ]
        assert ask([*HELLO, *output, *results]).output_parsed == Forecast(umbrella=True)
    assert server.runner.last_prompt.endswith(RENDERED)


def test_anthropic_s_client_and_its_tool_runner(server, stream):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=1000,
            messages=HELLO,
            tools=[anthropic.beta_tool(weather)],
            thinking={"type": "adaptive"},
            stream=stream,
        )
        assert runner.until_done().content[0].text == '{"umbrella": true}'
        assert server.runner.last_prompt.endswith(RENDERED)
        assert client.messages.count_tokens(model=MODEL, messages=HELLO).input_tokens > 0
        with pytest.raises(anthropic.NotFoundError) as caught:
            client.messages.create(model="other", max_tokens=1, messages=HELLO)
        assert caught.value.request_id


async def test_the_agents_sdk(server, stream):
    import agents  # it takes seconds, which only this test should cost

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        agent = agents.Agent(
            name="forecaster",
            instructions="Be brief.",
            model=agents.OpenAIResponsesModel(MODEL, client),
            tools=[agents.function_tool(weather)],
            output_type=Forecast,
        )
        if stream:
            result = agents.Runner.run_streamed(agent, "Hello")
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Hello")
    assert result.final_output == Forecast(umbrella=True)
    assert server.runner.last_prompt.endswith(RENDERED)
