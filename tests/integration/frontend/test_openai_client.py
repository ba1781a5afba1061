"""The official client against the HTTP front."""

import openai
import pytest

from kvrelay_proto.errors import Reason, RelayError
from tests.support.http_calls import CHAT, COMPLETIONS, HELLO, call
from tests.support.scripted import CACHED_TOKENS, MAX_MODEL_LEN, MODEL, ROUTE

# The client marks the completion route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SCRIPTS = "你好，龘！ Привет 👩‍👩‍👧 مرحبا"


def test_a_completion(server, client):
    reply = client.completions.create(model=MODEL, prompt="Say hello")
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("Hello there.", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 4, 6)
    assert reply.usage.prompt_tokens_details.cached_tokens == CACHED_TOKENS
    assert (reply.route["decode_node"], reply.route["kv_bytes"]) == ("decode-0", ROUTE.kv_bytes)
    assert reply.id == f"cmpl-{reply._request_id}"
    assert server.runner.last_prompt == "Say hello"


def test_a_chat_takes_text_parts_and_the_models_template(server, client):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": parts, "name": "ann"},
    ]
    reply = client.chat.completions.create(model=MODEL, messages=messages, max_completion_tokens=2)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "Hello there",
        "length",
    )
    assert server.runner.last_prompt == (
        "<|im_start|>system\nBe brief<|im_end|>\n"
        "<|im_start|>user\nOne\nTwo<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_the_last_message_can_be_continued(server, client):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    client.chat.completions.create(
        model=MODEL, messages=messages, extra_body={"continue_final_message": True}
    )
    assert server.runner.last_prompt.endswith("<|im_start|>assistant\nWell,")


@pytest.mark.parametrize("style", ["smollm", "llama"])
async def test_any_script_streams_whole_to_the_async_client(serve, style):
    server = serve(style)
    server.runner.say(SCRIPTS)
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        stream = await client.chat.completions.create(model=MODEL, messages=HELLO, stream=True)
        chunks = [chunk async for chunk in stream]
        stream = await client.completions.create(model=MODEL, prompt="a", max_tokens=99, stream=True)
        assert "".join([chunk.choices[0].text async for chunk in stream]) == SCRIPTS
        whole = await client.chat.completions.create(model=MODEL, messages=HELLO)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == SCRIPTS
    assert whole.choices[0].message.content == SCRIPTS
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[-1].route["prompt_node"] == "prompt-0"


@pytest.mark.parametrize("prompt", [["a b", "c"], [[5, 6], [7]], ["a b", [7]]])
def test_a_batch_numbers_its_choices_by_prompt_then_choice(server, client, prompt):
    server.runner.say("one", "two")
    reply = client.completions.create(model=MODEL, prompt=prompt, n=2)
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(["one", "two"] * 2))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)
    first, second = server.runner.jobs
    assert first.id != second.id and first.origin == second.origin
    assert first.sampling.seed != second.sampling.seed


def test_usage_comes_last_or_in_every_chunk(server):
    body = {"messages": HELLO, "stream": True, "return_token_ids": True, "n": 2}
    assert all("usage" not in event for event in call(server.url, CHAT, body).events)

    *chunks, last = call(server.url, CHAT, {**body, "stream_options": {"include_usage": True}}).events
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"], last["route"]["attempts"]) == ([], 8, 1)

    options = {"include_usage": True, "continuous_usage_stats": True}
    sent = 0
    for event in call(server.url, CHAT, {**body, "stream_options": options}).events:
        sent += sum(len(choice.get("token_ids", ())) for choice in event["choices"])
        assert event["usage"]["completion_tokens"] == sent
        assert event["usage"]["prompt_tokens"] == len(server.runner.jobs[-1].prompt.token_ids)
    assert sent == 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "text", "finish_reason", "stop_reason"),
    [
        ({"stop": "o thr"}, "one tw", "stop", "o thr"),
        ({"stop": ["four", "ee"], "include_stop_str_in_output": True}, "one two three", "stop", "ee"),
        ({"stop": "one"}, "", "stop", "one"),
        ({"stop": "one", "min_tokens": 1}, "one two three ", "stop", "one"),
        ({"stop": "two!", "max_tokens": 2}, "one two", "length", None),
        ({"stop": "two", "max_tokens": 2}, "one ", "stop", "two"),
        ({"stop": "one!"}, "one two three one", "stop", None),
        ({"stop_token_ids": [827]}, "one", "stop", 827),
        ({"stop_token_ids": [827], "include_stop_str_in_output": True}, "one two", "stop", 827),
        ({"ignore_eos": True, "max_tokens": 5}, "one two three one", "length", None),
        (
            {"ignore_eos": True, "max_tokens": 5, "skip_special_tokens": False},
            "one two three one<|im_end|>",
            "length",
            None,
        ),
    ],
)
def test_stops(server, stream, options, text, finish_reason, stop_reason):
    assert server.tokenizer.encode(" two", False) == [827]
    server.runner.say("one two three one")
    reply = call(server.url, COMPLETIONS, {"prompt": "a", "stream": stream, **options})
    choices = [each["choices"][0] for each in (reply.events if stream else [reply.json])]
    assert "".join(choice["text"] for choice in choices) == text
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == (finish_reason, stop_reason)


def test_chat_logprobs_have_the_bytes_of_split_characters(server, client):
    server.runner.say("龘")
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, logprobs=True, top_logprobs=3)
    *entries, end = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "龘"
    assert entries[0].token.startswith("bytes:\\xe9")
    assert [each.logprob for each in end.top_logprobs] == [-0.5, -1.5, -2.5]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_and_the_answer(server, client, stream):
    server.runner.say(" three four")
    reply = client.completions.create(
        model=MODEL, prompt="one two", echo=True, logprobs=2, max_tokens=2, stream=stream
    )
    choices = [each.choices[0] for each in (reply if stream else [reply])]

    def column(name):
        return [value for choice in choices for value in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "one two three four"
    assert column("tokens") == ["one", " two", " three", " four"]
    assert column("text_offset") == [0, 3, 7, 13]
    assert column("token_logprobs") == [None, -0.5, -0.5, -0.5]
    assert [top and len(top) for top in column("top_logprobs")] == [None, 2, 2, 2]


def test_echo_with_no_new_tokens_scores_the_prompt_alone(serve, connect):
    client = connect(serve("llama"))
    reply = client.completions.create(model=MODEL, prompt="a the", echo=True, logprobs=1, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("a the", "length", 0)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["<s>", "a", " the"], [0, 0, 1])


def test_vllms_token_ids_and_prompt_logprobs(server):
    body = {
        "prompt": [5, 6],
        "return_token_ids": True,
        "prompt_logprobs": 1,
        "return_tokens_as_token_ids": True,
    }
    (choice,) = call(server.url, COMPLETIONS, body).json["choices"]
    assert choice["prompt_token_ids"] == [5, 6]
    assert server.tokenizer.decode(choice["token_ids"]) == "Hello there.<|im_end|>"
    assert choice["prompt_logprobs"] == [
        None,
        {"6": {"logprob": -0.5, "rank": 1, "decoded_token": "token_id:6"}},
    ]


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (MODEL, MAX_MODEL_LEN)
    assert client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match=MODEL) as refusal:
        client.chat.completions.create(model="some/other", messages=HELLO)
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.models.retrieve("some/other")


def test_tokenize_gives_the_ids_that_a_request_runs(server):
    call(server.url, CHAT, {"messages": HELLO})
    reply = call(server.url, "/tokenize", {"model": MODEL, "messages": HELLO}).json
    assert reply["tokens"] == list(server.runner.jobs[-1].prompt.token_ids)
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), MAX_MODEL_LEN)
    tokens = call(server.url, "/tokenize", {"prompt": SCRIPTS}).json["tokens"]
    assert call(server.url, "/detokenize", {"tokens": tokens}).json == {"prompt": SCRIPTS}


def test_a_failure_is_never_a_finish_reason(server, client):
    server.runner.say("one two", then_end=False)
    server.runner.failure = RelayError(Reason.NOT_SERVING, "the node has gone.")
    choices = []
    with pytest.raises(openai.APIError, match="the node has gone"):
        for chunk in client.completions.create(model=MODEL, prompt="a", stream=True):
            choices += chunk.choices
    assert "".join(choice.text for choice in choices) == "one two"
    assert not any(choice.finish_reason for choice in choices)
    with pytest.raises(openai.InternalServerError, match="the node has gone") as failure:
        client.completions.create(model=MODEL, prompt="a")
    assert failure.value.status_code == 503
