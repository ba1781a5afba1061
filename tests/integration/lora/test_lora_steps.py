"""Adapters in a model runner: over FP8, and while steps with drafts are in flight."""

import pytest
import torch

from node_runtime.scheduler.adapter_slots import AdapterSlots
from node_runtime.scheduler.speculation import Speculator
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.fp8_reference import by_channel, fp8_logits
from tests.support.lora_adapters import adapter, assert_greedy_as_peft, peft_model, put_in_slot
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.speculation import UNADORNED, overlapping_runner, run_streams
from tests.support.tiny_models import tiny_model

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20, "dtype": "float32"}


@pytest.mark.parametrize("kind", ["all", "rs"])
def test_over_fp8_only_the_base_models_inputs_are_rounded(kind):
    """A last bit of float32 now and then rounds a number the other way, so a few requests may stray."""
    folder = tiny_model()
    runner = ModelRunner(folder, EngineSettings(threads=1, kv_blocks=16, quantization="fp8", **LORA))
    put_in_slot(runner, adapter(folder, kind), 1)
    requests = [Request(random_prompt(length), 3, adapter_slot=1) for length in (1, 5, 9, 17, 20)]
    generate(runner, requests)

    def errors(weights):
        for request in requests:
            ids, model = [*request.prompt, *request.tokens[:-1]], peft_model(adapter(folder, kind))
            expected = fp8_logits(folder, ids, weights, model=model)[-3:]
            yield float((torch.stack(request.logits) - expected).norm() / expected.norm())

    rounded = sorted(errors(by_channel))
    assert rounded[2] < 1e-4 and rounded[-1] < 0.2
    assert min(errors(lambda *projection: (by_channel(*projection)[0], False))) > 1e-2


def test_a_slot_is_refilled_only_when_no_step_or_draft_in_flight_uses_it():
    folder, count = tiny_model(), 12
    drafter = {"model": str(folder), "adaptive": False, "num_speculative_tokens": 3}
    runner = overlapping_runner(folder, speculative_config=drafter, **LORA)
    kinds, fills, steps = ["all", "qv", "", "rs", "patterns", "all", "qv"], [], []
    requests = [(random_prompt(4 + 5 * place, place), UNADORNED[0]) for place in range(len(kinds))]

    def with_adapters(scheduler):
        def fill(kind, slot):
            assert not any(slot in slots for slots in steps)
            fills.append((kind, len(steps)))
            put_in_slot(runner, adapter(folder, kind), slot)
            scheduler.adapters.finish_fill(slot)

        def schedule(schedule=scheduler.schedule):
            if batch := schedule():
                steps.append({row.adapter_slot for row in batch.rows})
            return batch

        def update(*arguments, update=scheduler.update_from_output):
            del steps[0]
            return update(*arguments)

        scheduler.adapters = AdapterSlots(2, set(kinds), fill)
        scheduler.schedule, scheduler.update_from_output = schedule, update
        for sequence in scheduler.waiting:
            sequence.adapter = kinds[sequence.request]
            sequence.root_key = sequence.adapter.encode()

    answers, _, speculator = run_streams(runner, requests, count, Speculator, with_adapters)
    for kind, (prompt, _), answer in zip(kinds, requests, answers, strict=True):
        assert len(answer) == count
        assert_greedy_as_peft(folder, kind and adapter(folder, kind), prompt, answer)
    assert 0 < speculator.accepted_tokens < speculator.drafted_tokens
    assert len(fills) > 2 and any(in_flight for _, in_flight in fills)
