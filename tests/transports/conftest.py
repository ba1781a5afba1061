import pytest
import torch

from tests.transports.exporting_process import ExportingProcess


@pytest.fixture(scope="session")
def cpu_exporter():
    with ExportingProcess("cpu") as process:
        yield process


@pytest.fixture(scope="module")
def cuda_exporter():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with ExportingProcess("cuda:0") as process:
        yield process
