"""`--device npu`, on the stand-in and on a real NPU where there is one."""

import importlib.util
import os
import re
import sys
import types

import pytest

from kvrelay import LLM
from kvrelay.adapters.llm_engine import hosting
from kvrelay.launch import placement
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto import layout
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.hardware import npu_probe
from tests.support.commands import kvrelay
from tests.support.doctor_command import doctor

without_torch_npu = pytest.mark.skipif(
    importlib.util.find_spec("torch_npu") is not None, reason="needs a machine without torch_npu"
)


@pytest.mark.timeout(900)  # it runs a hundred cases, on a core that other tests share
def test_the_device_and_its_handoffs(cases_run):
    assert cases_run.returncode == 0, cases_run.stdout[-8000:] + cases_run.stderr[-2000:]


def test_doctor_verifies_a_split_between_npu_processes(npu_in_children):
    findings = doctor("--verify", "--device", "npu")
    assert re.fullmatch(r"native back end: \S+ on npu:\d, \S+ on npu:\d", findings["run"]["detail"])
    assert findings["transport"]["detail"] == "tcp"
    # Seven blocks of 128 tokens, with two layers and two KV heads of 128.
    assert findings["hand-off"]["detail"].startswith(f"{7 * 128 * 2 * 2 * 2 * 128 * 2:,} bytes")
    assert findings["answers"]["detail"].startswith("64 tokens agree")


@without_torch_npu
@pytest.mark.parametrize("command", ["serve", "node --role decode", "generate Hello --model"])
def test_a_missing_torch_npu_is_one_line_with_the_install_command_before_any_download(command):
    run = kvrelay(*command.split(), "no/such-model", "--device", "npu")
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert "--device npu needs torch_npu" in line
    assert line.endswith('pip install ".[npu]"')


@without_torch_npu
def test_llm_says_the_same():
    with pytest.raises(StartupError, match=r'needs torch_npu.* pip install "\.\[npu\]"$'):
        LLM("no/such-model", device="npu")


@pytest.fixture
def without_cann(tmp_path, monkeypatch):
    """A torch_npu that torch loads by itself, and that fails as the real one does without CANN."""
    error = "libhccl.so: cannot open shared object file: No such file or directory"
    (tmp_path / "torch_npu.py").write_text(f"raise ImportError({error!r})")
    (record := tmp_path / "torch_npu-2.13.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: torch_npu\nVersion: 2.13.0\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    npu_probe.probe_npus.cache_clear()
    yield
    npu_probe.probe_npus.cache_clear()


@without_torch_npu
def test_torch_npu_without_cann_is_explained_whatever_the_device(without_cann, monkeypatch):
    cause = r"torch_npu cannot find CANN \(libhccl.so\). Install CANN .* `source set_env.sh`"
    with pytest.raises(StartupError, match=f"^--device npu cannot run: {cause}"):
        placement.usable_gpus(read_settings(device="npu"))
    with pytest.raises(StartupError, match=f"^torch cannot be imported, because {cause}.*pip uninstall"):
        placement.usable_gpus(read_settings(device="cpu"))
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert placement.usable_gpus(read_settings(device="cpu")) == 0


@pytest.fixture
def two_cards(monkeypatch):
    report = npu_probe.NpuReport(("Ascend910B3",) * 2, "2.13.0", memory_bytes=1000)
    monkeypatch.setattr(npu_probe, "probe_npus", lambda: report)


def test_nodes_take_the_cards_in_turn_and_share_their_memory(two_cards):
    settings = read_settings(device="npu", prompt_nodes=1, decode_nodes=2, gpu_memory_utilization=0.9)
    engines = [plan.engine for plan in placement.plan_nodes(settings, "127.0.0.1:1")]
    shares = [(each.device, each.memory_budget_bytes, each.block_size) for each in engines]
    assert shares == [("npu:0", 450, 128), ("npu:1", 900, 128), ("npu:0", 450, 128)]
    assert placement.share_for_another(settings, ["npu:0"], [], 300).devices == ("npu:1",)
    small = read_settings(device="npu", kv_blocks=8, gpu_memory_utilization=0.9)
    assert placement.share_for_another(small, ["npu:0", "npu:1"], [], 300).memory_bytes == 600
    assert placement.share_for_another(small, ["npu:0", "npu:1"], [], 500) is None


def test_a_lone_node_and_an_llm_engine_are_given_an_npu(two_cards, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    settings = read_settings(device="npu", gpu_memory_utilization=0.9)
    assert placement.device_name(settings) == "npu:0"
    options = types.SimpleNamespace(
        **dict.fromkeys(("blocks", "block_size", "max_seq_len", "slots", "cluster_id", "is_decoder")),
        settings=settings,
        device_id=1,
        port_range=None,
        listen=("127.0.0.1", 0),
    )
    engine = hosting._plan(options, models_on_gpu=2).engine
    assert (engine.device, engine.block_size, engine.memory_budget_bytes) == ("npu:1", 128, 500)


def test_settings_that_an_npu_cannot_serve_are_refused_before_any_node_starts(two_cards, monkeypatch):
    for settings, words in [({"dtype": "float32"}, "Use --dtype bfloat16"), ({"block_size": 16}, "Use 128")]:
        with pytest.raises(StartupError, match=words):
            placement.usable_gpus(read_settings(device="npu", **settings))
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(StartupError, match="Set it to 1, or add --enforce-eager"):
        placement.usable_gpus(read_settings(device="npu"))
    assert placement.usable_gpus(read_settings(device="npu", enforce_eager=True)) == 2


def test_known_page_orders_may_differ_and_an_unknown_one_is_refused():
    plain, ascend, unknown = (KvLayout(page_order=order) for order in ("", layout.ASCEND_ORDER, "fractal"))
    assert layout.mismatch(plain, ascend) is layout.mismatch(ascend, plain) is None
    assert layout.identity(plain) == layout.identity(ascend)
    assert "page_order is 'fractal'" in layout.mismatch(plain, unknown)
