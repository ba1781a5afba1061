"""Runs the Triton kernels without a GPU. Triton reads TRITON_INTERPRET at import, hence a process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the same cases run compiled on this machine's GPU")
@pytest.mark.timeout(900)  # it runs a hundred cases, on a core that other tests share
def test_the_interpreted_kernels_match_the_cpu():
    cases = Path(__file__).with_name("interpreted_kernels.py")
    plugins = ("-p", "no:cacheprovider", "-p", "tests.support.kernels.cached_types")
    command = [sys.executable, "-m", "pytest", "-q", *plugins, str(cases)]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
