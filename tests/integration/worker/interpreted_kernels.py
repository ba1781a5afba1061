"""The Triton cases on host memory. test_interpreter.py runs this file with TRITON_INTERPRET=1."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from kvrelay.tools.bench.lora import write_random_adapter
from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.platforms.cuda import attention, shapes, step_inputs
from node_runtime.platforms.cuda.device import TritonKernels
from node_runtime.platforms.cuda.forward import TritonForwardPass
from node_runtime.platforms.cuda.sampler import sample_tokens
from node_runtime.scheduler.speculation import Speculator
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from node_runtime.worker.speculation import loading
from node_runtime.worker.warmup import single_token_step
from tests.support.kernels.draft_cases import DraftCases, drafter_case
from tests.support.kernels.expert_cases import ExpertCases
from tests.support.kernels.latent_cases import LatentCases
from tests.support.kernels.linear_cases import LinearCases
from tests.support.kernels.lora_cases import LoraCases
from tests.support.kernels.recurrent_cases import RecurrentCases
from tests.support.kernels.simulated_gpu import SimulatedGpu
from tests.support.kernels.triton_cases import TritonCases
from tests.support.kernels.window_cases import WindowCases
from tests.support.lora_adapters import put_in_slot
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.speculation import UNADORNED, mixed_requests, run_streams
from tests.support.tiny_models import tiny_model

# The interpreter computes with NumPy, which warns about the infinities that the kernels rely on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def lean_interpreter(monkeypatch):
    """Leaves out work of the interpreter's that has no effect."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        """Every call of a device function would patch all of triton.language again."""
        module = function.__globals__["__name__"]
        if module not in patched:
            patched[module] = patch_language(function)
        return patched[module]

    def launch_afresh(*arguments, **keywords):
        patched.clear()  # a launch undoes its patches when it ends
        return launch(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # It repeats each integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)


@pytest.fixture(autouse=True)
def rounding_as_a_gpu(monkeypatch):
    """The interpreter loses the carry when it rounds to FP8."""
    convert = interpreter._convert_float

    def convert_as_a_gpu(numbers, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(numbers, source, target, rounding)
        exact = torch.from_numpy(np.array(numbers).view(np.float32))
        return exact.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert_as_a_gpu)


class UnpreparedForwardPass(TritonForwardPass):
    def prepare(self, progress):
        """The interpreter has nothing to compile, and would take long over every size."""
        if self._graphed_shapes:
            self._capture()


class InterpretedDevice(CpuDevice):
    def __init__(self, settings):
        super().__init__(settings)
        self.kernels = TritonKernels()

    def sample(self, logits, metadata, state, tokens):
        return sample_tokens(self, logits, metadata, state, tokens)

    def bind(self, model, pool, tables, max_tokens, kinds):
        return UnpreparedForwardPass(self, model, pool, tables, max_tokens, kinds)


class InterpretedGpu(SimulatedGpu, InterpretedDevice):
    pass


@pytest.fixture
def open_triton(monkeypatch):
    # An idle program costs the interpreter milliseconds, so have fewer of them.
    monkeypatch.setattr(step_inputs, "EXTRA_PARTS", 3)
    monkeypatch.setattr(attention, "_FILLING_FEATURES", 0)
    monkeypatch.setattr(attention, "TILE_PARTS", 2)
    monkeypatch.setattr(shapes, "_GRAPHED_PREFILL_ROWS", 2)
    # A runner's warm-up steps would take longer than most cases do.
    monkeypatch.setattr(ModelRunner, "_dummy_run", lambda *arguments, **keywords: None)
    monkeypatch.setattr(ModelRunner, "_find_probe_token", lambda runner: 0)
    return InterpretedDevice


class TestInterpreted(TritonCases, ExpertCases, RecurrentCases, WindowCases, LatentCases, LoraCases):
    @pytest.fixture
    def device(self):
        return "cpu"


class TestInterpretedDrafts(DraftCases):
    """Each case also fails if the host reads a value of the device's while it launches a step."""

    @pytest.fixture
    def open_runner(self, open_triton, monkeypatch):
        monkeypatch.setattr(loading, "MOST_VERIFIED", 8)

        def open_runner(folder, settings):
            runner = ModelRunner(folder, settings, device=(device := InterpretedGpu(settings)))
            device.watch(monkeypatch)
            return runner

        return open_runner

    def test_a_step_with_drafts_takes_few_calls(self, open_runner):
        folder, config = drafter_case("eagle3")
        runner = open_runner(folder, EngineSettings(threads=1, kv_blocks=8, speculative_config=config))
        launch, calls, steps = runner.launch, runner._device.calls, []

        def counting(plan):
            calls.clear()
            pending = launch(plan)
            if plan.unverified and plan.counts_with_drafts == [4] and not plan.block_writes:
                steps.append(dict(calls))
            return pending

        runner.launch = counting
        run_streams(runner, mixed_requests((2,), UNADORNED), 11, Speculator)
        # Two replays for each draft, and one each for the model, the verifier and the drafter's cache.
        assert steps[1] == {"replay": 9, "upload": 7, "launch": 12}

    def test_reading_a_tensor_is_noticed(self, open_runner):
        runner = open_runner(drafter_case("draft model")[0], EngineSettings(threads=1, kv_blocks=8))
        for read in (bool, int, torch.Tensor.tolist, torch.Tensor.nonzero, np.asarray):
            with pytest.raises(AssertionError), runner._device.step():
                read(torch.ones(()))


class TestInterpretedLoraSteps:
    @pytest.fixture
    def open_runner(self, open_triton):
        def open_runner(device=InterpretedGpu, **changes):
            settings = EngineSettings(threads=1, kv_blocks=8, max_num_seqs=4, max_num_batched_tokens=16)
            settings = settings.replace(dtype="float32", max_loras=2, max_lora_rank=17, **changes)
            return ModelRunner(tiny_model(num_hidden_layers=1), settings, device=device(settings))

        return open_runner

    @pytest.mark.parametrize("quantization", [None, "fp8"])
    def test_only_a_node_with_lora_pays_for_it(self, open_runner, quantization, monkeypatch):
        def kernels(enable_lora):
            runner, names = (
                open_runner(InterpretedDevice, enable_lora=enable_lora, quantization=quantization),
                [],
            )
            with monkeypatch.context() as patch:
                patch.setattr(
                    interpreter.GridExecutor,
                    "__call__",
                    lambda kernel, *_, **__: names.append(kernel.fn.__name__),
                )
                runner.launch(single_token_step(5, runner.cache_sizes))
            return Counter(names)

        off, on, of_lora = kernels(False), kernels(True), Counter(_shrink_kernel=4, _expand_kernel=4)
        assert on & of_lora == of_lora and not off & of_lora
        # Without LoRA, FP8's rounding is a part of the two norms and of the activation.
        assert on.total() - off.total() == 8 + (3 if quantization else 0)

    def test_a_graph_replays_other_adapters_than_it_was_recorded_with(
        self, open_runner, tmp_path, monkeypatch
    ):
        gpu, cpu = open_runner(enable_lora=True), open_runner(CpuDevice, enable_lora=True)
        gpu._device.watch(monkeypatch)
        for turn, slots in enumerate([(-1, -1, -1), (1, -1, 0), (-1, 1)]):
            write_random_adapter(
                folder := tmp_path / str(turn), gpu.lora.support, 1 + 8 * turn, turn, gain=0.5
            )
            answers = []
            for runner in gpu, cpu:
                put_in_slot(runner, folder, min(turn, 1))
                requests = [Request(random_prompt(3, turn), 1, adapter_slot=slot) for slot in slots]
                answers.append(torch.stack([each.logits[0] for each in generate(runner, requests)]))
            torch.testing.assert_close(*answers, atol=5e-4, rtol=0)
            assert not turn or (answers[1][0] - answers[1][1]).abs().max() > 0.01
        assert gpu._device.calls["replay"] == 3


class TestInterpretedLinears(LinearCases):
    @pytest.fixture
    def device(self):
        return "cpu"
