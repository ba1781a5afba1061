"""The verdict, on made-up figures."""

import pytest

from coordinator.monitoring.bottleneck import judge
from coordinator.monitoring.histogram import Histogram
from coordinator.monitoring.history import Sample
from coordinator.monitoring.tallies import Scales

SCALES = Scales(ttft_slo_ms=2000, itl_slo_ms=100)
CALM = {"prompt_prefill": 0.3, "decode_decode": 8, "decode_transfer": 0.05, "decode_blocks": 100}


def verdict(ttft=0.3, itl=0.02, **means):
    first_tokens, token_gaps = Histogram(SCALES.first_token), Histogram(SCALES.token_gap)
    first_tokens.observe(ttft)
    token_gaps.observe(itl)
    amounts = {tuple(name.split("_", 1)): 10 * mean for name, mean in (CALM | means).items()}
    return judge(Sample(0, 10, first_tokens.take_news(), token_gaps.take_news(), amounts), SCALES, True)


@pytest.mark.parametrize(
    ("figures", "bottleneck", "words"),
    [
        ({}, "none", "on target"),
        ({"ttft": 2, "itl": 0.1}, "none", "on target"),
        ({"prompt_waiting": 5, "prompt_queue": 5}, "prompt", "5 requests wait"),
        ({"ttft": 3}, "prompt", "target of 2 s"),
        ({"ttft": 3, "decode_queue": 4}, "decode", "first tokens take"),
        ({"itl": 0.2}, "decode", "target of 100 ms"),
        ({"decode_preemptions": 1, "decode_blocks_taken": 97}, "decode", "--kv-blocks"),
        ({"itl": 0.2, "decode_prefill_tokens": 900}, "decode", "many prompts itself"),
        ({"prompt_queue": 30, "decode_queue": 90, "decode_waiting": 90}, "prompt", "Add a prompt node"),
        ({"ttft": 3, "itl": 0.2, "prompt_queue": 3}, "prompt", "decode pool is short too"),
        ({"decode_transfer": 12}, "transfer", "transport"),
        ({"ttft": 3, "coordinator_prepare": 2}, "coordinator", "tokenise"),
    ],
)
def test_the_verdict(figures, bottleneck, words):
    found = verdict(**figures)
    assert found.bottleneck == bottleneck and words in f"{found.sentence} {found.advice}"


def test_no_traffic_and_no_nodes():
    assert judge(Sample(), SCALES, can_decode=True).bottleneck == "idle"
    assert judge(Sample(), SCALES, can_decode=False).bottleneck == "down"
