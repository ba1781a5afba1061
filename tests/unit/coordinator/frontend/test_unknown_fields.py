"""Which unknown fields of a body are ignored, and which are refused."""

import pytest

from coordinator import limits
from coordinator.frontend.http import body
from coordinator.frontend.http.openai.bodies import ChatBody, CompletionBody, TokenizeBody
from kvrelay_proto.errors import RelayError

CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.fixture(autouse=True)
def nothing_logged(monkeypatch):
    monkeypatch.setattr(body, "_logged", set())


def test_a_gateways_fields_are_ignored_and_each_is_logged_once(caplog):
    added = ["litellm_call_id", "provider", "route", "usage", "tags", "prompt_id", "model_id", "a\nb"]
    for _ in range(2):
        assert ChatBody(**CHAT, **dict.fromkeys(added, "secret"), user="ann") == ChatBody(**CHAT)
    assert [record.args[0] for record in caplog.records] == list(map(repr, added))
    assert "secret" not in caplog.text


def test_the_log_and_its_memory_are_bounded(caplog):
    for number in range(2 * limits.MAX_LOGGED_FIELDS):
        CompletionBody(prompt="a", **{f"x{number}" * 1000: 1})
    assert len(caplog.records) == len(body._logged) == limits.MAX_LOGGED_FIELDS
    assert max(map(len, body._logged)) <= 80 and "not logged" in caplog.messages[-1]
    with pytest.raises(RelayError, match="unknown fields"):
        CompletionBody(prompt="a", **{f"x{number}": 1 for number in range(limits.MAX_UNKNOWN_FIELDS + 1)})


@pytest.mark.parametrize(
    ("name", "instead"),
    {
        "temprature": "temperature",
        "maxTokens": "max_tokens",
        "max_token": "max_tokens",
        "Top-P": "top_p",
        "stpo": "stop",
        "sead": "seed",
        "tool": "tools",
        "badwords": "bad_words",
        "max_new_tokens": "max_tokens",
        "stop_sequences": "stop",
        "thinking": "reasoning_effort",
    }.items(),
)
def test_a_near_miss_or_another_servers_name_is_refused_with_ours(name, instead):
    with pytest.raises(RelayError, match=f"Use {instead} instead"):
        ChatBody(**CHAT, **{name: 5})


def test_an_unsupported_option_is_refused_only_where_it_would_change_the_answer():
    for option in ({"typical_p": 0.5}, {"mirostat": 2}, {"tools": [{}]}, {"logits_processors": ["a"]}):
        with pytest.raises(RelayError, match="not supported"):
            CompletionBody(prompt="a", **option)
    assert CompletionBody(prompt="a", typical_p=1.0, tools=[]) == CompletionBody(prompt="a")
    assert TokenizeBody(**CHAT, temperature=0.5, max_tokens=None) == TokenizeBody(**CHAT)


def test_asking_for_no_spaces_between_special_tokens_is_accepted():
    body = ChatBody.model_validate({"messages": [], "spaces_between_special_tokens": False})
    assert body.model_fields_set == {"messages"}
