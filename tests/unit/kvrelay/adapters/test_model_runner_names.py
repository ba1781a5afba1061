"""The runners keep TensorRT-LLM's own names."""

import pytest

from kvrelay.adapters.model_runner import ModelRunner, ModelRunnerCpp


@pytest.mark.parametrize("runner", [ModelRunner, ModelRunnerCpp])
def test_beam_arguments_that_ask_for_nothing_are_accepted(runner):
    assert runner.max_beam_width == 1
    # from_dir checks its limits after the names, and before it starts a cluster.
    with pytest.raises(ValueError, match="max_batch_size is 0"):
        runner.from_dir("model", max_beam_width=1, use_variable_beam_width_search=False, max_batch_size=0)
