"""The Triton cases on host memory. test_interpreter.py runs this file with TRITON_INTERPRET=1."""

import dataclasses

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.platforms.cuda import attention, shapes, step_inputs
from node_runtime.platforms.cuda.device import TritonKernels
from node_runtime.platforms.cuda.forward import TritonForwardPass
from node_runtime.platforms.cuda.sampler import sample_tokens
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.draft_cases import DraftCases
from tests.support.kernels.expert_cases import ExpertCases
from tests.support.kernels.latent_cases import LatentCases
from tests.support.kernels.linear_cases import LinearCases
from tests.support.kernels.lora_cases import LoraCases
from tests.support.kernels.recurrent_cases import RecurrentCases
from tests.support.kernels.triton_cases import TritonCases
from tests.support.kernels.window_cases import WindowCases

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


class InterpretedDevice(CpuDevice):
    def __init__(self, settings):
        super().__init__(settings)
        self.kernels = TritonKernels()

    def sample(self, logits, metadata, state, tokens):
        return sample_tokens(self, logits, metadata, state, tokens)

    def bind(self, model, pool, tables, max_tokens, kinds):
        return UnpreparedForwardPass(self, model, pool, tables, max_tokens, kinds, graphs=False)


class TestInterpreted(
    TritonCases, ExpertCases, RecurrentCases, WindowCases, LatentCases, DraftCases, LoraCases
):
    @pytest.fixture
    def device(self):
        return "cpu"

    @pytest.fixture
    def open_triton(self, monkeypatch):
        # An idle program costs the interpreter milliseconds, so have fewer of them.
        monkeypatch.setattr(step_inputs, "EXTRA_PARTS", 3)
        monkeypatch.setattr(attention, "_FILLING_FEATURES", 0)
        monkeypatch.setattr(attention, "TILE_PARTS", 2)
        monkeypatch.setattr(shapes, "_GRAPHED_PREFILL_ROWS", 2)
        # A runner's warm-up steps would take longer than most cases do.
        monkeypatch.setattr(ModelRunner, "_dummy_run", lambda *arguments, **keywords: None)
        monkeypatch.setattr(ModelRunner, "_find_probe_token", lambda runner: 0)
        return InterpretedDevice


class TestInterpretedLinears(LinearCases):
    @pytest.fixture
    def device(self):
        return "cpu"
