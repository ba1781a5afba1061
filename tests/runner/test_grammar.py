"""Structured output through the runner."""

import dataclasses
import json
import re
import shutil

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvrelay_proto.errors import Reason, RelayError
from node_runtime.runner import ModelRunner
from node_runtime.settings import EngineSettings
from node_runtime.step import NO_TOKEN, SamplingSpec
from tests.runner.driver import Answer, generate, random_prompt
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

SETTINGS = EngineSettings(threads=1, kv_blocks=128)
# Not the tokenizer's own end of text.
STOP = 0
PROMPT = random_prompt(12)


@pytest.fixture(scope="module")
def runner():
    return ModelRunner(tiny_model(), SETTINGS)


def following(pattern, **options):
    grammar = LLMatcher.grammar_from_regex(pattern)
    return SamplingSpec(
        **{"temperature": 1.0, "grammar": grammar, "stop_token_ids": frozenset({STOP}), **options}
    )


def text_before_stop(tokens):
    return Tokenizer.from_file(str(tiny_model() / "tokenizer.json")).decode(
        tokens[: tokens.index(STOP)], False
    )


def test_answers_follow_their_own_grammars_beside_a_free_one(runner):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "name": {"enum": ["北京", "Oslo"]}},
        "required": ["ok", "name"],
        "additionalProperties": False,
        "x-guidance": {"whitespace_flexible": False},
    }
    in_json = dataclasses.replace(following(""), grammar=LLMatcher.grammar_from_json_schema(schema))
    runner.prepare_grammar(in_json.grammar)
    specs = [in_json, SamplingSpec(), following("[a-z]{3}-[0-9]{4}")]
    first, free, second = generate(runner, [Answer(PROMPT, 40, spec) for spec in specs])
    assert json.loads(text_before_stop(first.tokens))["name"] in ("北京", "Oslo")
    assert re.fullmatch("[a-z]{3}-[0-9]{4}", text_before_stop(second.tokens))
    assert free.tokens == greedy_tokens(tiny_model(), PROMPT, 40)


def test_a_grammar_goes_on_from_tokens_generated_elsewhere(runner):
    spec = following("[a-z]{12}=[0-9]{12}")
    (whole,) = generate(runner, [Answer(PROMPT, 16, spec)])
    (rest,) = generate(runner, [Answer(PROMPT, 11, spec, resumed=whole.tokens[:5])])
    assert rest.tokens == whole.tokens[5:]


@pytest.mark.parametrize(
    ("pattern", "min_tokens", "length"), [("[0-9]+", 0, 1), ("[0-9]+", 4, 4), ("[0-9]{2}", 9, 2)]
)
def test_min_tokens_holds_until_the_grammar_can_only_stop(runner, pattern, min_tokens, length):
    spec = following(pattern, min_tokens=min_tokens, logit_bias=((STOP, 100.0),))
    assert generate(runner, [Answer(PROMPT, 6, spec)])[0].tokens.index(STOP) == length


def test_a_failed_grammar_fails_only_its_own_draws(runner):
    broken, invalid, unstoppable, free = generate(
        runner,
        [
            Answer(PROMPT, 2, following("[0-9]+"), resumed=[300]),
            Answer(PROMPT, 2, SamplingSpec(grammar="start: missing")),
            Answer(PROMPT, 3, following("[0-9]", stop_token_ids=frozenset())),
            Answer(PROMPT, 3),
        ],
    )
    assert broken.tokens == invalid.tokens == unstoppable.tokens[1:] == [NO_TOKEN] * 2
    assert free.tokens == greedy_tokens(tiny_model(), PROMPT, 3)


@pytest.mark.parametrize("grammar", ["start: missing", "{", LLMatcher.grammar_from_regex("(")])
def test_an_invalid_grammar_is_a_bad_request(runner, grammar):
    with pytest.raises(RelayError, match="the grammar is invalid") as caught:
        runner.prepare_grammar(grammar)
    assert caught.value.reason is Reason.BAD_REQUEST


@pytest.mark.parametrize("vocabulary", [None, "", "{}", '{"decoder": {"type": "WordPiece"}}'])
def test_without_a_usable_vocabulary_only_grammars_are_refused(tmp_path, vocabulary):
    folder = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    if vocabulary is not None:
        (folder / "tokenizer.json").write_text(vocabulary)
    runner = ModelRunner(folder, SETTINGS)
    with pytest.raises(RelayError, match=r"tokenizer\.json"):
        runner.prepare_grammar('start: "a"')


@pytest.mark.parametrize(
    "changes", [{"vocab_size": 1000}, {"eos_token_id": None}, {"eos_token_id": [1, 2]}], ids=str
)
def test_a_config_and_a_tokenizer_that_disagree_still_follow_a_grammar(changes):
    answers = generate(
        ModelRunner(tiny_model(**changes), SETTINGS), [Answer(PROMPT, 5, following("[0-9]{3}"))]
    )
    assert re.fullmatch("[0-9]{3}", text_before_stop(answers[0].tokens))
