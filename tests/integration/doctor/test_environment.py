"""`kvrelay doctor` on this machine, and on ones whose libraries are broken."""

import contextlib
import importlib.util
import os
import sys

import pytest
import torch
import typer

from kvrelay.cli import doctor as command
from kvrelay.launch.child import Child
from kvrelay.tools.doctor import environment, probes
from kvrelay.tools.doctor.findings import Finding
from kvrelay.tools.doctor.page_source import page_source
from kvrelay.tools.doctor.watched_child import WatchedChild
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from node_runtime.kv_transfer.transports import TransportError, nixl_agent
from node_runtime.kv_transfer.transports.tcp import TcpReader
from tests.support.doctor_command import doctor
from tests.support.ucx import choose_path

SMALL_TORCH = "import os, types\n__version__, version = '2.13.0', types.SimpleNamespace(cuda=None)\n"


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    """Modules written to this folder take the place of the installed ones, in child processes."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


def test_what_works_here_is_tried(monkeypatch):
    choose_path("direct", monkeypatch)
    findings = doctor()
    assert all(findings[name]["ok"] for name in ("torch", "transformers", "cpu", "native", "shm", "tcp"))
    assert findings["torch"]["detail"].startswith(torch.__version__)
    assert findings["cuda"]["ok"] == findings["cuda-ipc"]["ok"] == torch.cuda.is_available()
    assert " memory with NIXL " in findings["nixl"]["detail"]
    for name, module in {"npu": "torch_npu", "trtllm": "tensorrt_llm"}.items():
        if not importlib.util.find_spec(module):
            assert findings[name]["detail"].endswith(f'pip install ".[{name}]"')


def test_a_library_that_crashes_fails_alone(libraries):
    (libraries / "torch.py").write_text(SMALL_TORCH)
    (libraries / "tensorrt_llm.py").write_text("import os; os.kill(os.getpid(), 9)")
    with contextlib.closing(environment._Prober(["trtllm", "torch"])) as prober:
        works, detail = prober.next_result()
        assert not works and "killed by SIGKILL" in detail
        assert prober.next_result() == (True, "2.13.0, built without CUDA")


def test_an_exporter_that_would_fall_back_gives_its_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    monkeypatch.setattr(nixl_agent, "_bindings", nixl_agent._bindings.__wrapped__)
    source = page_source(torch.device("cpu"), "nixl", 1, 4096, own_process=False)
    with pytest.raises(TransportError, match="NIXL cannot be imported"), source:
        pass


def test_a_transport_that_delivers_nothing_does_not_pass(monkeypatch):
    monkeypatch.setattr(TcpReader, "read", lambda *arguments: None)
    with pytest.raises(StartupError, match="On cpu: the bytes that arrived are wrong"):
        probes.probe("tcp", {"cpu"})


def test_a_torch_that_torch_npu_breaks_is_explained(libraries, monkeypatch):
    (libraries / "torch.py").write_text(
        SMALL_TORCH + "if os.environ.get('TORCH_DEVICE_BACKEND_AUTOLOAD') != '0':\n"
        "    raise RuntimeError('Failed to load the backend extension') from ImportError('libhccl.so')\n"
    )
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    monkeypatch.setitem(sys.modules, "torch_npu", object())
    findings = {finding.name: finding for finding in environment.check_environment()}
    assert findings["torch"].detail.startswith("ImportError: libhccl.so. torch loads torch_npu")
    assert findings["torch"].detail.endswith("pip uninstall torch-npu")
    assert findings["npu"].detail == "It needs torch, which cannot be imported."


def test_a_child_that_hangs_is_given_up(libraries):
    (libraries / "hanging.py").write_text("import threading; threading.Event().wait()")
    child = WatchedChild(Child("hanging", {}), 0.05)
    assert child.next_report() == {"exited": "it gave no answer in 0.05 s"}
    child.close()


def test_only_what_the_flags_ask_for_fails_the_command(monkeypatch, capsys):
    found = [Finding("devices", "cpu", True, "x86_64"), Finding("devices", "npu", False, "Run [red]this.")]
    monkeypatch.setattr(environment, "check_environment", lambda: found)
    context = typer.Context(typer.core.TyperCommand("doctor"))
    command.doctor.__wrapped__(context, settings=read_settings())
    assert capsys.readouterr().out.split() == "Devices ok cpu x86_64 no npu Run [red]this.".split()  # noqa: SIM905
    with pytest.raises(typer.Exit):
        command.doctor.__wrapped__(context, settings=read_settings(device="npu"))
    assert "FAILED npu" in capsys.readouterr().out
