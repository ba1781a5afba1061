import subprocess
import sys

NATIVE_ONLY = (
    "llguidance",
    "triton",
    "node_runtime.backends.native",
    "node_runtime.engine.core",
    "node_runtime.grammar",
    "node_runtime.kv_transfer",
    "node_runtime.platforms",
    "node_runtime.worker",
)


def test_a_tensorrt_llm_node_imports_nothing_that_only_the_native_back_end_needs():
    program = (
        "import sys, kvrelay.launch.node_process, node_runtime.backends.trtllm.backend; print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "decode_node.service" in imported
    assert not set(imported) & set(NATIVE_ONLY)
