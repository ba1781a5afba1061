"""Loading a model's text, detokenising and stop strings."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.frontend.chat.reply_format import ReplyFormat, Thinking
from coordinator.frontend.chat.reply_parser import ReplyParser
from coordinator.frontend.detokenizer import Detokenizer, ReasoningStopScanner, StopScanner, StopStrings
from coordinator.frontend.strict_json import parse_json
from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_proto.errors import RelayError, StartupError
from tests.support.model_folders import write_sentencepiece_style
from tests.support.model_tokenizers import model_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
short_text = st.text("ab\n好", max_size=4)


def pieces(text, token_ids):
    detokenizer = Detokenizer(text.token_bytes())
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@pytest.mark.parametrize("style", ["smollm", "llama"])
@seeded
@given(st.text(st.sampled_from(" the你好龘👩‍👧é\n") | st.characters(codec="utf-8", exclude_characters="▁")))
def test_any_text_streams_whole(style, original):
    text = model_tokenizer(style)
    token_ids = text.encode("a" + original, False)
    assert "".join(pieces(text, token_ids)) == text.decode(token_ids)


@seeded
@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=30))
def test_any_tokens_give_the_tokenizers_own_text(token_ids):
    text = model_tokenizer("smollm")
    assert "".join(pieces(text, token_ids)) == text.decode(token_ids)


def test_a_character_is_sent_with_its_last_byte():
    text = model_tokenizer("llama")
    assert pieces(text, text.encode("龘", False)) == ["", "", "龘", ""]
    assert pieces(text, text.encode("龘", False)[:2]) == ["", "", "\ufffd"]


def test_a_choice_keeps_the_space_that_joins_it_to_its_prompt():
    text = model_tokenizer("llama")
    assert pieces(text, text.encode(" the", False)) == [" the", ""]


def test_ids_that_pad_the_vocabulary_have_no_text():
    text = model_tokenizer("llama")
    assert pieces(text, [text.vocab_size - 1]) == ["", ""]


@settings(seeded, max_examples=1000)
@given(
    st.lists(short_text, max_size=8), st.lists(short_text.filter(bool), min_size=1, max_size=3), st.booleans()
)
def test_stop_strings_cut_where_a_search_of_the_whole_text_does(chunks, stops, include):
    scanner = StopScanner(StopStrings(stops), include)
    seen = sent = ""
    for chunk in chunks:
        seen += chunk
        sent += scanner.add(chunk)
        if found := [(seen.find(stop), stop) for stop in stops if stop in seen]:
            place, stop = min(found)
            assert (sent, scanner.match) == (seen[:place] + stop * include, stop)
            return
        held = seen.removeprefix(sent)
        assert scanner.match is None
        assert any(stop.startswith(held) for stop in stops)
    assert sent + scanner.flush() == seen


@seeded
@given(st.text('[]{}"\\,a'), st.sampled_from([64, 65]))
def test_nesting_is_counted_outside_strings_only(string, depth):
    source = f"[{json.dumps(string)}," * depth + json.dumps(string * 70) + "]" * depth
    if depth == 64:
        assert parse_json(source, "it") == json.loads(source)
    else:
        with pytest.raises(RelayError, match="64 levels"):
            parse_json(source, "it")


def test_generation_config_gives_ends_and_defaults(tmp_path):
    text = ModelTokenizer(
        write_sentencepiece_style(tmp_path, None, eos_token_id=[7, 9], top_k=20, top_p=None)
    )
    assert text.eos_token_ids == (7, 9, 2)
    assert text.defaults.numbers == {"top_k": 20}


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("config.json", None, "config.json"),
        ("config.json", "{}", "vocab_size"),
        ("generation_config.json", "{", "generation_config.json"),
        ("tokenizer.json", None, "tokenizer.json"),
        ("tokenizer.json", "{", "tokenizer.json"),
    ],
)
def test_an_unusable_folder_names_its_fault(tmp_path, file, content, named):
    path = write_sentencepiece_style(tmp_path, None) / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(StartupError, match=named):
        ModelTokenizer(tmp_path)


def test_hidden_text_is_never_sent_and_shown_text_is_never_lost():
    rng = random.Random(0)
    for _ in range(3000):
        stops = ["".join(rng.choices("abXY", k=rng.randint(2, 4))) for _ in range(2)]
        scanner, sent, shown, whole = StopScanner(StopStrings(stops), False), "", "", ""
        for piece in rng.choices(["a", "b", "ab", "XY"], k=8):
            sent += scanner.add(piece, is_hidden=piece.isupper())
            shown, whole = shown + piece * piece.islower(), whole + piece
            if any(stop in shown or stop in whole for stop in stops):
                assert scanner.match in stops
            if scanner.match:
                assert shown.startswith(sent) and not any(stop in sent for stop in stops)
                break
        else:
            assert sent + scanner.flush() == shown


@pytest.mark.parametrize("thinking", [Thinking.MAY_OPEN, Thinking.OPEN])
def test_a_stop_cuts_only_what_the_parser_calls_content(thinking):
    rng = random.Random(0)

    def parse(text):
        return ReplyParser(ReplyFormat(thinking)).add(text, is_last=True)

    for _ in range(3000):
        reply = "".join(rng.choices(["<think>", "</think>", "\n", "a", "b", "<"], k=rng.randrange(10)))
        stop, step = rng.choice(["\n", "\n\n", "a", "ab"]), rng.randint(1, 5)
        scanner, sent = ReasoningStopScanner(StopStrings([stop]), StopStrings([]), False, thinking), ""
        for start in range(0, len(reply), step):
            if scanner.match is None:
                sent += scanner.add(reply[start : start + step])
        if scanner.match is None:
            sent += scanner.flush()
        assert parse(sent).reasoning == parse(reply).reasoning
        assert parse(sent).content == parse(reply).content.partition(stop)[0]
