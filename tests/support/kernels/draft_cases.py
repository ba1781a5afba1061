"""Checks of drafts on the Triton kernels, shared by the interpreter's tests and the GPU's."""

import pytest

from node_runtime.scheduler.speculation import Speculator
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.latent_cases import LATENT_MODELS
from tests.support.kernels.recurrent_cases import HYBRIDS
from tests.support.model_variants import variant
from tests.support.runner_driver import poison_pool
from tests.support.saved_models import saved_model
from tests.support.speculation import (
    LOOKUP,
    PENALISED,
    SEEDED,
    UNADORNED,
    OverlappingCpu,
    assert_same_text,
    mixed_requests,
    run_streams,
)
from tests.support.tiny_drafters import SMALL_VOCAB, TinyBlockDrafter, TinyEagle3, config_for
from tests.support.tiny_models import tiny_model

_CPU = EngineSettings(threads=1, kv_blocks=64, max_num_seqs=4, max_num_batched_tokens=192, dtype="float32")


def _small_target():
    return tiny_model(num_hidden_layers=3, num_key_value_heads=1)


def drafter_case(name):
    """The target's folder, and its --speculative-config."""
    if name == "draft model":
        folder = tiny_model(num_hidden_layers=1, num_key_value_heads=1)
        return folder, {"model": str(folder), "adaptive": False, "num_speculative_tokens": 3}
    if name == "eagle3":
        drafter = TinyEagle3(_small_target(), draft_vocab_size=SMALL_VOCAB)
    else:
        drafter = TinyBlockDrafter(_small_target(), name)
    return drafter.target, config_for(drafter, num_speculative_tokens=3)


class DraftCases:
    """A subclass supplies the fixture `open_runner`, which takes a folder and EngineSettings."""

    def compare_text(self, open_runner, folder, requests, count, **settings):
        poison_pool(runner := open_runner(folder, _CPU.replace(speculative_config=LOOKUP, **settings)))
        speculator = assert_same_text(runner, ModelRunner(folder, _CPU), requests, count)
        assert 0 < speculator.accepted_tokens < speculator.drafted_tokens

    @pytest.mark.parametrize("name", ["groups of 7", "a window"])
    def test_drafts_attend_in_pieces_over_split_contexts(self, open_runner, name):
        folder = (
            tiny_model("mistral", num_hidden_layers=1, sliding_window=130)
            if name == "a window"
            else variant(name)
        )
        self.compare_text(open_runner, folder, mixed_requests((140, 3)), count=9)

    @pytest.mark.parametrize("name", HYBRIDS)
    def test_states_advance_over_accepted_drafts_alone(self, open_runner, name):
        self.compare_text(
            open_runner, saved_model(HYBRIDS[name]), mixed_requests((2, 3), UNADORNED), count=11
        )

    @pytest.mark.parametrize("name", [*LATENT_MODELS, "llama"])
    def test_rows_move_back_beside_a_prompt_s_chunks(self, open_runner, name):
        folder = tiny_model(num_hidden_layers=1) if name == "llama" else saved_model(LATENT_MODELS[name])
        requests = mixed_requests((13, 25), (SEEDED, UNADORNED[0]))
        self.compare_text(open_runner, folder, requests, count=9, max_num_batched_tokens=16)

    @pytest.mark.parametrize("name", ["eagle3", "dspark", "draft model"])
    def test_a_drafter_s_graphs_draft_as_the_cpu_does(self, open_runner, name):
        folder, config = drafter_case(name)
        settings, texts = _CPU.replace(speculative_config=config, max_num_batched_tokens=16), []
        requests = mixed_requests((13,), (PENALISED if name == "draft model" else UNADORNED[1],))
        for runner in (
            ModelRunner(folder, settings, device=OverlappingCpu(settings)),
            open_runner(folder, settings),
        ):
            poison_pool(runner)
            # Random drafters are never right. This accepts most drafts, so the text depends on every one.
            runner.launcher.verifier.accept_by(lambda sampled, drafts: drafts % 3 != 0)
            answers, _, speculator = run_streams(runner, requests, 12, Speculator)
            assert 0 < speculator.accepted_tokens < speculator.drafted_tokens
            texts.append(answers)
        assert texts[0] == texts[1]
