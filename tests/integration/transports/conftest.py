import pytest

from tests.integration.transports.exporting_process import ExportingProcess
from tests.support.ucx import NIXL_IF_INSTALLED, choose_path


@pytest.fixture(scope="session")
def cpu_exporter():
    with ExportingProcess("cpu", also=NIXL_IF_INSTALLED) as process:
        yield process


@pytest.fixture(params=["direct", "emulated"])
def ucx_path(request, monkeypatch):
    choose_path(request.param, monkeypatch)
    return request.param
