"""The speculation suite, on a tiny shape."""

import pytest

from kvrelay.tools.bench import speculation
from kvrelay_common.settings.cluster import read_settings
from tests.support.tiny_models import tiny_model


async def test_the_forced_length_is_what_steps_give():
    config = {"num_speculative_tokens": 3, "adaptive": False}
    settings = read_settings(
        model=str(tiny_model()), load_format="dummy", device="cpu", speculative_config=config
    )
    found = speculation.figures(settings, speculation.Cases([2], 64, 2.5, timed_steps=32), lambda stage: None)
    forced, rejected, lookup = [figure.details async for figure in found]
    assert forced["tokens_a_step"] == pytest.approx(2.5, rel=0.06)
    assert rejected["tokens_a_step"] == 1 < rejected["drafts_a_step"]
    assert lookup["tokens_a_step"] == 1 and lookup["drafts_a_step"] > 0


async def test_prompts_that_take_more_steps_than_an_answer():
    settings = read_settings(
        model=str(tiny_model()), load_format="dummy", device="cpu", max_num_batched_tokens=64
    )
    found = speculation.figures(
        settings, speculation.Cases([8], 256, 1.5, timed_steps=16), lambda stage: None
    )
    assert len([figure async for figure in found]) == 3
