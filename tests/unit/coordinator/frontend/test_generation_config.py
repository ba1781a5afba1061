"""Each key of generation_config.json that changes the output is honoured, or named at start."""

import contextlib
import json
import math

import pytest

from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_proto.v1.inference_pb2 import GenerateRequest
from tests.support.model_folders import write_sentencepiece_style
from tests.support.scripted import MODEL, ScriptedRunner


async def run(folder, **sampling):
    """The spec that a node gets, and the text of a scripted choice."""
    text = ModelTokenizer(folder)
    runner = ScriptedRunner(text)
    runner.say("one two")
    request = GenerateRequest(prompt_token_ids=[5, 6, 7], sampling=sampling)
    with contextlib.closing(await RequestProcessor(text, runner, MODEL, MODEL).start(request)) as stream:
        (choice,) = await stream.read_whole()
    return runner.jobs[0].sampling, choice.text


async def test_do_sample_false_is_greedy_unless_a_temperature_is_given(tmp_path):
    folder = write_sentencepiece_style(tmp_path, None, do_sample=False, temperature=0.5)
    assert (await run(folder))[0].temperature == 0
    assert (await run(folder, temperature=0.75))[0].temperature == 0.75


async def test_bans_biases_minimums_and_stops_are_defaults(tmp_path, caplog):
    folder = write_sentencepiece_style(
        tmp_path,
        None,
        suppress_tokens=[10, 11],
        bad_words_ids=[[12], [2]],
        sequence_bias=[[[13], 2.5]],
        min_new_tokens=4,
        stop_strings=" tw",
        num_beams=1,
        use_cache=False,
    )
    spec, text = await run(folder)
    assert dict(spec.logit_bias) == {10: -math.inf, 11: -math.inf, 12: -math.inf, 13: 2.5}
    assert (spec.min_tokens, text) == (4, "one")
    spec, text = await run(folder, logit_bias={10: 1}, max_tokens=2, stop=["n"])
    assert (spec.logit_bias[10], spec.min_tokens, text) == (1, 2, "o")
    assert not caplog.records


async def test_max_length_counts_the_prompt(tmp_path, caplog):
    async def limit(config, **sampling):
        return (await run(write_sentencepiece_style(tmp_path, None, **config), **sampling))[0].max_tokens

    assert await limit({"max_length": 64}) == 61
    assert await limit({"max_length": 64}, max_tokens=100) == 100
    assert await limit({"max_length": 64, "max_new_tokens": 70}) == 70
    assert await limit({"max_length": 3}) == await limit({"max_length": 20}) == await limit({})
    assert not caplog.records


async def test_the_models_stop_strings_do_not_cut_a_grammar_short(tmp_path):
    folder = write_sentencepiece_style(tmp_path, None, stop_strings=" tw")
    assert (await run(folder, constraint={"regex": "one two"}))[1] == "one two"


async def test_config_json_stands_in_for_a_missing_file(tmp_path):
    folder = write_sentencepiece_style(tmp_path, None)
    config = json.loads((folder / "config.json").read_text()) | {"do_sample": False, "min_length": 10}
    (folder / "config.json").write_text(json.dumps(config))
    assert (await run(folder))[0].temperature == 1
    (folder / "generation_config.json").unlink()
    spec, _ = await run(folder)
    assert (spec.temperature, spec.min_tokens) == (0, 7)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("begin_suppress_tokens", [5]),
        ("forced_eos_token_id", 0),
        ("bad_words_ids", [[5, 6]]),
        ("sequence_bias", {"5": 1}),
        ("max_length", -1),
        ("top_p", 7),
        ("temperature", "hot"),
    ],
)
async def test_what_is_not_applied_is_named(tmp_path, caplog, key, value):
    _, text = await run(write_sentencepiece_style(tmp_path, None, **{key: value}))
    assert text == "one two"
    assert f"generation_config.json sets {key}" in caplog.text
