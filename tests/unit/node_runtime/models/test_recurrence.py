"""The chunked and one-token forms of the recurrent layers, against the recurrence as the papers write it."""

import random

import pytest
import torch
from torch.nn.functional import normalize

from node_runtime.models import torch_recurrence
from node_runtime.models.kv_pool import StepCache
from node_runtime.models.torch_recurrence import Tokens, chunked_scan, recurrent_step
from tests.support.model_variants import assert_logits_match
from tests.support.recurrent_variants import VARIANTS
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.saved_models import saved_model


def by_definition(tokens, state):
    state, outputs = state.double(), []
    for token in range(len(tokens.values)):
        query, key = (each[token, :, None, :, None].double() for each in tokens[:2])
        state = state * tokens.log_decays[token, :, :, None, None].double().exp()
        added = tokens.values[token, ..., None].double()
        if tokens.betas is not None:
            added = tokens.betas[token, :, :, None, None] * (added - state @ key)
        state = state + added @ key.mT
        outputs.append((state @ query)[..., 0])
    return torch.stack(outputs).float(), state.float()


@pytest.mark.parametrize("subtracts", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_both_forms_follow_the_definition(seed, subtracts):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, groups, heads = rng.choice([2, 63, 64, 65, 131]), rng.randint(1, 2), rng.randint(1, 3)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    keys = normalize(normal(count, groups, 8), dim=-1)
    if seed % 2:  # a repeated token makes the delta rule's equations as hard as they get
        keys = keys[:1].expand_as(keys)
    # Decays range from almost none to far more than float32 can hold.
    log_decays = -(normal(count, groups, heads) * 3 + rng.choice([-9, -4, 2])).exp()
    betas = (normal(count, groups, heads) + 3).sigmoid() if subtracts else None
    tokens = Tokens(
        normalize(normal(count, groups, 8), dim=-1), keys, normal(count, groups, heads, 5), log_decays, betas
    )
    first = normal(groups, heads, 5, 8)
    expected = by_definition(tokens, first)

    state = first.clone()
    torch.testing.assert_close((chunked_scan(tokens, state), state), expected, atol=3e-5, rtol=1e-5)
    states = first.clone()[None]
    steps = [
        Tokens(*(each if each is None else each[token, None] for each in tokens)) for token in range(count)
    ]
    outputs = torch.cat([recurrent_step(each, states) for each in steps])
    torch.testing.assert_close((outputs, states[0]), expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_padding_tokens_and_other_rows_leave_a_state_alone(name, monkeypatch):
    call = torch_recurrence._TorchRecurrence.__call__

    def padded(backend, layer, *tensors):
        output = call(
            backend, layer, *(torch.cat((each, each[:1].expand(3, -1) * torch.nan)) for each in tensors)
        )
        return output[:-3]

    monkeypatch.setattr(torch_recurrence._TorchRecurrence, "__call__", padded)
    monkeypatch.setattr(StepCache, "state_bytes_at_once", 13_000)  # two rows' states
    folder = saved_model(VARIANTS[name])
    requests = [Request(random_prompt(length), 3) for length in (1, 2, 3, 4, 5, 30)]
    assert_logits_match(folder, generate(cpu_runner(folder), requests, chunk=11))
