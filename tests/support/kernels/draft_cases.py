"""Checks of drafts on the Triton kernels, shared by the interpreter's tests and the GPU's."""

import pytest

from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.recurrent_cases import HYBRIDS
from tests.support.model_variants import variant
from tests.support.runner_driver import poison_pool
from tests.support.saved_models import saved_model
from tests.support.speculation import LOOKUP, assert_same_text, mixed_requests
from tests.support.tiny_models import tiny_model

_CPU = EngineSettings(threads=1, kv_blocks=64, max_num_seqs=4, max_num_batched_tokens=192, dtype="float32")


class DraftCases:
    """A subclass supplies the fixture `open_triton`, as for TritonCases."""

    def compare_text(self, open_triton, folder, lengths, count):
        settings = _CPU.replace(speculative_config=LOOKUP)
        runner = ModelRunner(folder, settings, device=open_triton(settings))
        poison_pool(runner)
        speculator = assert_same_text(runner, ModelRunner(folder, _CPU), mixed_requests(lengths), count)
        assert 0 < speculator.accepted_tokens < speculator.drafted_tokens

    @pytest.mark.parametrize("name", ["groups of 7", "a window"])
    def test_drafts_attend_in_pieces_over_split_contexts(self, open_triton, name):
        folder = (
            tiny_model("mistral", num_hidden_layers=1, sliding_window=130)
            if name == "a window"
            else variant(name)
        )
        self.compare_text(open_triton, folder, lengths=(140, 3), count=9)

    @pytest.mark.parametrize("name", HYBRIDS)
    def test_states_advance_over_accepted_drafts_alone(self, open_triton, name):
        self.compare_text(open_triton, saved_model(HYBRIDS[name]), lengths=(2, 3), count=9)
