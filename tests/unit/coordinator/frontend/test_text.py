"""Loading a model's text, detokenising and stop strings."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.frontend.detokenizer import Detokenizer
from coordinator.frontend.stop_strings import StopScanner, StopStrings
from coordinator.frontend.strict_json import parse_json
from coordinator.frontend.tokenizer import ModelText
from kvrelay_proto.errors import RelayError, StartupError
from tests.support.model_folders import write_sentencepiece_style
from tests.support.tiny_models import tiny_model

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
short_text = st.text("ab\n好", max_size=4)


def pieces(text, token_ids):
    detokenizer = Detokenizer(text.token_bytes())
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@pytest.mark.parametrize("style", ["smollm", "llama"])
@seeded
@given(st.text(st.sampled_from(" the你好龘👩‍👧é\n") | st.characters(codec="utf-8", exclude_characters="▁")))
def test_any_text_streams_whole(model_text, style, original):
    text = model_text(style)
    token_ids = text.encode("a" + original, False)
    assert "".join(pieces(text, token_ids)) == text.decode(token_ids)


@seeded
@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=30))
def test_any_tokens_give_the_tokenizers_own_text(model_text, token_ids):
    text = model_text("smollm")
    assert "".join(pieces(text, token_ids)) == text.decode(token_ids)


def test_a_character_is_sent_with_its_last_byte(model_text):
    text = model_text("llama")
    assert pieces(text, text.encode("龘", False)) == ["", "", "龘", ""]
    assert pieces(text, text.encode("龘", False)[:2]) == ["", "", "\ufffd"]


def test_an_answer_keeps_the_space_that_joins_it_to_its_prompt(model_text):
    text = model_text("llama")
    assert pieces(text, text.encode(" the", False)) == [" the", ""]


def test_ids_that_pad_the_vocabulary_have_no_text(model_text):
    text = model_text("llama")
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
    text = ModelText(write_sentencepiece_style(tmp_path, None, eos_token_id=[7, 9], top_k=20, top_p=None))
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
        ModelText(tmp_path)


def test_a_coordinator_reads_its_tokenizer_without_loading_torch():
    program = (
        "import sys, pathlib; from coordinator.frontend.tokenizer import ModelText;"
        "print(ModelText(pathlib.Path(sys.argv[1])).vocab_size, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny_model()], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("512 False\n", "")
