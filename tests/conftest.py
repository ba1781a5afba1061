"""Clusters that the whole run shares. Leave each as you found it: no node killed, no prefix pinned."""

import atexit
import contextlib
import gc
import logging
import os
import signal
import tempfile

# Workers and nodes outnumber the cores, and an idle thread of torch's would otherwise spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers have the other cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from kvrelay.launch.importing import lasting_imports

with lasting_imports():
    import torch  # noqa: F401  (before any coordinator, which would load transformers without it)
    from hypothesis import HealthCheck, settings

    from kvrelay.launch.process import OWN_PACKAGES
    from tests.support.clusters import SMOLLM, Cluster
    from tests.support.tiny_models import tiny_model

pytest.register_assert_rewrite("tests.support.family_checks")
atexit.register(gc.unfreeze)  # or Triton's bindings would report the frozen objects as leaks

# The secrets that clusters make stay out of the real home.
STATE_HOME = tempfile.TemporaryDirectory(prefix="kvrelay-state-")
os.environ["XDG_STATE_HOME"] = STATE_HOME.name
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# A shell ignores SIGINT for what it runs in the background, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests stay to the end, so the garbage collector need never go over them."""
    with lasting_imports():
        return (yield)


@pytest.fixture(autouse=True)
def log_levels():
    """A command that runs inside a test sets them for the whole process."""
    yield
    for package in OWN_PACKAGES:
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def smollm_cluster():
    """The real model on one prompt and one decode node, always split."""
    with Cluster(SMOLLM, kv_blocks=512, max_model_len=2048) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def tiny_cluster():
    """A tiny random Llama, always split. Blocks have 16 tokens, and prefill chunks 64."""
    with Cluster(tiny_model(), kv_blocks=1024, max_num_batched_tokens=64) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def tiny_unsplit_cluster():
    """The same model on one decode node that computes its own prompts."""
    with Cluster(tiny_model(), prompt_nodes=0, split="never", kv_blocks=1024) as cluster:
        yield cluster


@pytest.fixture
async def lab():
    """Makes nodes and a coordinator inside the test's process, and stops them afterwards."""
    from tests.support.in_process import Lab

    async with contextlib.AsyncExitStack() as stack:
        yield Lab(stack)
