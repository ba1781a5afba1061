"""The CUDA code that can be checked without a GPU."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from tests.integration.transports.exporting_process import ROOT


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel runs on the device itself here")
def test_the_kernel_copies_any_length_and_alignment_in_the_interpreter():
    command = [sys.executable, "-m", "tests.integration.transports.interpreted_copy"]
    assert subprocess.run(command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}).returncode == 0


def test_hidden_devices_are_not_counted():
    command = [sys.executable, "-c", "from node_runtime.hardware.cuda_driver import *; print(device_count())"]
    assert subprocess.check_output(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}) == b"0\n"
