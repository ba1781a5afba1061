"""The sampler against transformers' logits processors, and its promises about seeds and state."""

import math
import random

import numpy as np
import pytest
import torch

from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.platforms.sampling import choice_key, gumbel_noise, sample_keys
from node_runtime.scheduler.output import BAD_LOGITS, NO_TOKEN
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.sampling_rig import SamplingRig, random_logits, with_options
from tests.support.reference import all_logits
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import tiny_model

SETTINGS = EngineSettings(threads=1, kv_blocks=128)
VOCAB = 48
PROMPT, GENERATED = (1, 2, 3, 4, 5, 6, 7, 8), (8, 9, 9, 10, 10, 10)
SAMPLED = SamplingSpec(temperature=1.0, top_p=0.95, seed=5, repetition_penalty=1.3, frequency_penalty=0.5)


def rig(specs, **history):
    return SamplingRig(CpuDevice(SETTINGS), VOCAB, specs, **history)


@pytest.fixture(scope="module")
def runner():
    return ModelRunner(tiny_model(), SETTINGS)


def processed_by_transformers(logits, spec):
    from transformers.generation import logits_process as steps

    history, logits = torch.tensor([PROMPT + GENERATED]), logits.clone()
    if spec.logit_bias:
        logits = steps.SequenceBiasLogitsProcessor(
            {(token,): bias for token, bias in spec.logit_bias.items()}
        )(history, logits)
    logits = steps.RepetitionPenaltyLogitsProcessor(spec.repetition_penalty or 1.0)(history, logits)
    # transformers lacks these two, so they follow OpenAI's formula.
    counts = torch.bincount(torch.tensor(GENERATED), minlength=VOCAB)
    logits = logits - counts * spec.frequency_penalty - (counts > 0) * spec.presence_penalty
    later = [
        steps.TemperatureLogitsWarper(spec.temperature),
        steps.TopKLogitsWarper(spec.top_k or VOCAB),
        steps.TopPLogitsWarper(spec.top_p or 1.0),
        steps.MinPLogitsWarper(spec.min_p),
    ]
    if spec.min_tokens:
        later.insert(
            0,
            steps.MinNewTokensLengthLogitsProcessor(len(PROMPT), spec.min_tokens, list(spec.stop_token_ids)),
        )
    return steps.LogitsProcessorList(later)(history, logits)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 1.6, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
        {"repetition_penalty": 2.0, "logit_bias": {3: 2.0, 9: 3.0, 20: -math.inf}},
        {"presence_penalty": -1.0, "frequency_penalty": -0.6, "top_p": 0.9},
        {"min_tokens": 7, "stop_token_ids": frozenset(range(20))},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_the_distribution_is_that_of_transformers(options):
    spec, logits = SamplingSpec(**{"temperature": 1.0, **options}), random_logits(1, VOCAB, spread=1.0)
    specs = [with_options(spec, seed=seed) for seed in range(3000)]
    observed = np.bincount(rig(specs, prompt=PROMPT, generated=GENERATED).sample(logits), minlength=VOCAB)
    expected = processed_by_transformers(logits, spec).softmax(-1).numpy() * len(specs)
    assert not observed[expected == 0].any()
    assert (abs(observed - expected) <= 4 * np.sqrt(expected) + 1).all()
    possible = expected > 0
    chi_square = ((observed - expected)[possible] ** 2 / expected[possible]).sum()
    assert chi_square < possible.sum() + 4 * math.sqrt(2 * possible.sum())


def test_noise_is_gumbel_and_unrelated_between_seeds_choices_and_positions():
    def noise(seed, choice, position):
        (key,) = sample_keys(np.array([choice_key(seed, choice)]), np.array([position]))
        return gumbel_noise(key, np.arange(100_000))

    rows = np.array([noise(*each) for each in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (2**32, 0, 0)]])
    assert rows.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert rows.var() == pytest.approx(math.pi**2 / 6, abs=0.03)
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-300},
        {"top_k": 1},
        {"top_p": 1e-300},
        {"min_p": 1.0},
        {"temperature": 1e300, "top_k": 1},
    ],
    ids=str,
)
def test_extreme_settings_leave_the_best_token(options):
    logits = random_logits(1, VOCAB, spread=30.0)
    specs = [SamplingSpec(**{"temperature": 5.0, "seed": seed, **options}) for seed in range(20)]
    assert set(rig(specs).sample(logits)) == {int(logits.argmax())}


def test_stop_tokens_are_banned_for_exactly_min_tokens():
    spec = SamplingSpec(logit_bias={5: 100.0}, stop_token_ids=frozenset({5, 10**6}), min_tokens=3)
    sampler, logits = rig([spec], generated=(7,)), random_logits(1, VOCAB)
    assert [sampler.sample(logits) == [5] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("seed", range(5))
def test_bad_words_and_allowed_tokens_are_those_of_transformers(seed):
    from transformers import NoBadWordsLogitsProcessor

    rng, allowed = random.Random(seed), [3, 4, 5, 6]
    # No word ends with 6, so that some token is always left.
    words = [
        [[*rng.choices(allowed, k=rng.randint(1, 3)), rng.randint(3, 5)] for _ in range(n)]
        for n in (9, 1, 30)
    ]
    biased = SamplingSpec(allowed_token_ids=allowed, logit_bias={4: 1.5, 9: 99.0})
    specs = [with_options(biased, bad_words=[{"token_ids": word} for word in each]) for each in words]
    sampler, outputs = rig([*specs, SamplingSpec()], prompt=words[0][0][:-1]), [[0] * 4 for _ in words]
    for step in range(40):
        logits = random_logits(1, VOCAB, seed=100 * seed + step)
        *sampled, unrestricted = sampler.sample(logits)
        assert unrestricted == logits.argmax()
        logits[0, 4] += 1.5
        for own, output, token in zip(words, outputs, sampled, strict=True):
            left = NoBadWordsLogitsProcessor(own)(torch.tensor([output]), logits)
            assert token == allowed[left[0, allowed].argmax()]
            output.append(token)


def test_penalties_count_the_tokens_that_have_been_sampled():
    sampler, logits = rig([SamplingSpec(presence_penalty=100.0)]), random_logits(1, VOCAB)
    assert [sampler.sample(logits)[0] for _ in range(10)] == logits[0].topk(10).indices.tolist()


def test_unusable_logits_fail_only_their_own_sample():
    everything_banned = SamplingSpec(logit_bias=dict.fromkeys(range(VOCAB), -math.inf))
    logits = random_logits(4, VOCAB)
    logits[0:2, 7] = math.nan
    sampler = rig([SamplingSpec(), SAMPLED, everything_banned, SamplingSpec()])
    assert sampler.sample(logits) == [BAD_LOGITS, BAD_LOGITS, NO_TOKEN, int(logits[3].argmax())]
    assert sampler.tokens[:3, 1].tolist() == [0, 0, 0]


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_when_resumed(runner):
    prompt = random_prompt(20)
    (alone,) = generate(runner, [Request(prompt, 24, SAMPLED)])
    *_, batched, resumed, other_choice, other_seed = generate(
        runner,
        [
            Request(random_prompt(50), 9),
            Request(prompt, 24, SAMPLED),
            Request(prompt, 14, SAMPLED, resumed=alone.tokens[:10]),
            Request(prompt, 24, SAMPLED, choice=1),
            Request(prompt, 24, with_options(SAMPLED, seed=6)),
        ],
        chunk=7,
    )
    assert batched.tokens == alone.tokens
    assert resumed.tokens == alone.tokens[10:]
    assert other_choice.tokens != alone.tokens != other_seed.tokens


def test_a_slot_forgets_the_settings_of_its_last_sequence(runner):
    prompt = random_prompt(10)
    (before,) = generate(runner, [Request(prompt, 5, SAMPLED)])
    generate(runner, [Request(before.tokens, 5, with_options(SAMPLED, logit_bias={9: 99.0}))])
    assert generate(runner, [Request(prompt, 5, SAMPLED)])[0].tokens == before.tokens


def test_logprobs_come_from_the_raw_logits_of_the_model(runner):
    specs = [with_options(SAMPLED, logprobs=count, prompt_logprobs=20 - count) for count in (0, 3, 20)]
    requests = [
        Request(random_prompt(length), 3, spec) for length, spec in zip((1, 30, 300), specs, strict=True)
    ]
    for request in generate(runner, requests, chunk=200):
        tokens = [*request.prompt, *request.tokens]
        expected = all_logits(tiny_model(), tokens[:-1]).log_softmax(-1)
        counts = [request.sampling.prompt_logprobs] * (len(request.prompt) - 1) + [
            request.sampling.logprobs
        ] * 3
        logprobs = request.prompt_logprobs + request.logprobs
        for entry, token, row, count in zip(logprobs, tokens[1:], expected, counts, strict=True):
            assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-3))
            assert entry.top_logprobs == pytest.approx(row.topk(count).values.tolist(), abs=1e-3)
            assert entry.top_logprobs == pytest.approx(row[entry.top_token_ids].tolist(), abs=1e-3)
