"""Compares a runner on the transformers path with transformers under its own attention."""

import functools
import json
import shutil

import torch

from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.runner_driver import Request, generate, poison_pool, random_prompt

SMALL = {"threads": 1, "kv_blocks": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32}


def start(folder, **settings):
    runner = ModelRunner(folder, EngineSettings(**SMALL | settings))
    poison_pool(runner)
    return runner


@functools.lru_cache(maxsize=2)
def reference(folder, dtype):
    from transformers import AutoModelForCausalLM

    # Its default attention leaves out Gemma 2's cap on scores.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def expected_logits(folder, prompt, tokens, dtype=torch.float32):
    with torch.no_grad():
        logits = reference(folder, dtype)(torch.tensor([[*prompt, *tokens[:-1]]])).logits
    return logits[0, -len(tokens) :].float()


def run_requests(runner):
    """Together, in chunks, and from below the window to far past it."""
    return generate(runner, [Request(random_prompt(length), 10) for length in (1, 17, 40, 90)], chunk=19)


def assert_same_as_transformers(folder, runner):
    for request in run_requests(runner):
        expected = expected_logits(folder, request.prompt, request.tokens)
        torch.testing.assert_close(torch.stack(request.logits), expected, atol=2e-4, rtol=1e-4)
        assert request.tokens == expected.argmax(-1).tolist()


def assert_within_twice_transformers_error(folder, runner):
    done = run_requests(runner)
    exact, theirs = (
        torch.cat([expected_logits(folder, each.prompt, each.tokens, dtype) for each in done])
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = torch.stack([logits for each in done for logits in each.logits])
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def edited(folder, target, **changes):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target
