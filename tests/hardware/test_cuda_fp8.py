"""FP8 on real hardware."""

import gc

import pytest
import torch

from kvrelay_common.model_files import resolve_model
from kvrelay_proto.errors import StartupError
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9),
    reason="needs a GPU with FP8",
)


def test_an_8b_model_loads_within_its_weights_and_compiles_nothing_later(monkeypatch):
    import triton

    gc.collect()
    settings = EngineSettings(
        device="cuda:0",
        load_format="dummy",
        quantization="fp8",
        kv_cache_dtype="fp8",
        kv_blocks=256,
        max_num_seqs=32,
        max_num_batched_tokens=256,
        enforce_eager=True,
    )
    runner = ModelRunner(resolve_model("llama-3.1-8b", load_format="dummy"), settings)
    use, compiled = runner.memory_use(), []
    print(f"loading peak {use.loading_peak / use.weights:.3f} times {use.weights / 1e9:.2f} GB")
    assert use.weights == 32 * 218_103_808 + 2 * 2 * 128_256 * 4096
    assert 0.95 * use.weights < use.loading_peak <= 1.15 * use.weights
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook))
    requests = generate(runner, [Request(random_prompt(1 + 5 * count), count) for count in range(1, 25)])
    assert all(row.isfinite().all() for request in requests for row in request.logits)
    assert not compiled


def test_an_older_card_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    with pytest.raises(StartupError, match=r"--kv-cache-dtype fp8 cannot run on cuda:0.* 8\.0"):
        ModelRunner(tiny_model(), EngineSettings(device="cuda:0", kv_cache_dtype="fp8"))
