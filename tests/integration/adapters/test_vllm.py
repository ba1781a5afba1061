"""kvrelay.adapters.vllm, used as scripts use vLLM."""

import json

import pytest

from kvrelay.adapters.vllm import LLM, SamplingParams, StructuredOutputsParams, TokensPrompt
from tests.support.in_process import random_prompt
from tests.support.reference import all_logits, greedy_tokens
from tests.support.tiny_models import EOS_TOKEN_ID, tiny_model

PROMPT = random_prompt(40, "adapter")
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def llm(tiny_cluster):
    with LLM(url=tiny_cluster.url, trust_remote_code=True, tensor_parallel_size=1) as joined:
        yield joined


def test_the_defaults_sample_16_tokens_and_the_engines_seed_repeats_them(llm):
    def run(engine):
        return [
            each.outputs[0].token_ids for each in engine.generate(["a"] * 3, SamplingParams(ignore_eos=True))
        ]

    first = run(llm)
    assert {len(each) for each in first} == {16} and len(set(map(tuple, first))) == 3
    with LLM(url=llm.url) as same, LLM(url=llm.url, seed=1) as other:
        assert run(same) == first != run(other)
    assert llm.get_default_sampling_params() == SamplingParams()
    assert llm.generate([]) == [] and len(llm.generate("a")) == 1


def test_outputs_have_vllms_shapes(llm):
    (output,) = llm.generate(TokensPrompt(prompt_token_ids=PROMPT), GREEDY)
    (choice,) = output.outputs
    assert (output.request_id, output.prompt, output.prompt_token_ids) == ("0", None, PROMPT)
    assert choice.token_ids == greedy_tokens(tiny_model(), PROMPT, 6) and output.route.kv_bytes
    assert (choice.finish_reason, choice.finished(), output.finished) == ("length", True, True)
    assert choice.logprobs is choice.cumulative_logprob is output.prompt_logprobs is None

    scored = GREEDY.clone()
    scored.logprobs, scored.prompt_logprobs = 2, 0
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, scored)
    (choice,), tokenizer = output.outputs, llm.get_tokenizer()
    expected = all_logits(tiny_model(), PROMPT).log_softmax(-1)
    assert output.prompt_logprobs[0] is None
    assert [{token: each.logprob for token, each in row.items()} for row in output.prompt_logprobs[1:]] == [
        {token: pytest.approx(expected[place, token].item(), abs=1e-3)}
        for place, token in enumerate(PROMPT[1:])
    ]
    for token, row in zip(choice.token_ids, choice.logprobs, strict=True):
        assert [each.rank for each in row.values()] == [1, 2]
        assert row[token].decoded_token == tokenizer.decode([token])

    ending = SamplingParams(logit_bias={EOS_TOKEN_ID: 1000})
    (choice,) = llm.generate("a", ending)[0].outputs
    assert (choice.text, choice.token_ids, choice.stop_reason) == ("", [EOS_TOKEN_ID], None)


def test_a_chat_gives_its_rendered_prompt(llm):
    rendered = llm.get_tokenizer().apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    outputs = llm.chat([HELLO, HELLO], GREEDY) + llm.chat(HELLO, GREEDY) + llm.generate(rendered, GREEDY)
    assert [(each.prompt, each.outputs) for each in outputs] == [(rendered, outputs[0].outputs)] * 4
    assert llm.chat(HELLO, GREEDY, chat_template="<{{ messages[0].content }}>")[0].prompt == "<Hello>"


def test_an_answer_ends_where_the_context_does(llm):
    long = TokensPrompt(prompt_token_ids=[5] * 2045)
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (None, 5000)]
    assert [len(each.outputs[0].token_ids) for each in llm.generate([long, long], params)] == [3, 3]


def test_each_prompt_has_its_own_restrictions(llm):
    digits = llm.get_tokenizer().encode("01", add_special_tokens=False)
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    alternating, valid, equal = llm.generate(
        ["a", "b", "c"],
        [
            SamplingParams(allowed_token_ids=digits, bad_words=["00", "11"], max_tokens=6, n=2),
            SamplingParams(
                structured_outputs=StructuredOutputsParams(json=schema | {"additionalProperties": False}),
                max_tokens=99,
            ),
            SamplingParams(top_k=1, n=2),
        ],
    )
    assert {each.text for each in alternating.outputs} <= {"010101", "101010"}
    assert json.loads(valid.outputs[0].text).keys() == {"a"}
    assert equal.outputs[0].token_ids == equal.outputs[1].token_ids


def test_a_reset_forgets_cached_prefixes(llm):
    def cached():
        return llm.generate({"prompt_token_ids": PROMPT, "cache_salt": "reset"}, GREEDY)[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache(), cached(), cached()] == [0, 32, True, 0, 32]


def test_what_cannot_be_honoured_is_refused(llm):
    with pytest.raises(ValueError, match=r"enable_sleep_mode.*\n.*'max_model_len'"):
        LLM(tiny_model(), enable_sleep_mode=True, max_modl_len=4, swap_space=0)
    for options in (
        {"logits_processors": [print]},
        {"top_p": 0},
        {"n": 2, "temperature": 0},
        {"logprobs": -1},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            SamplingParams(**options)
    with pytest.raises(ValueError, match="text only"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b"."}})
    with pytest.raises(ValueError, match="LoRA"):
        llm.chat(HELLO, lora_request=object())
