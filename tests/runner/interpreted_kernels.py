"""The Triton cases on host memory. test_interpreter.py runs this file with TRITON_INTERPRET=1."""

import pytest

from node_runtime.devices.cpu.device import CpuDevice
from node_runtime.devices.cuda import shapes, step_inputs
from node_runtime.devices.cuda.forward import TritonForwardPass
from node_runtime.devices.cuda.kernels import TritonKernels
from tests.runner.expert_cases import ExpertCases
from tests.runner.triton_cases import TritonCases

# The interpreter computes with NumPy, which warns about the infinities that the kernels rely on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class UnpreparedForwardPass(TritonForwardPass):
    def prepare(self, progress):
        """The interpreter has nothing to compile, and would take long over every size."""


class InterpretedDevice(CpuDevice):
    def __init__(self, settings):
        super().__init__(settings)
        self.kernels = TritonKernels(self)

    def bind(self, decoder, pool, tables, max_tokens):
        return UnpreparedForwardPass(self, decoder, pool, tables, max_tokens, graphs=False)


class TestInterpreted(TritonCases, ExpertCases):
    @pytest.fixture
    def open_triton(self, monkeypatch):
        # An idle program costs the interpreter milliseconds, so have fewer of them.
        monkeypatch.setattr(step_inputs, "EXTRA_PARTS", 3)
        monkeypatch.setattr(shapes, "_GRAPHED_PREFILL_ROWS", 2)
        return InterpretedDevice
