"""Finds out whether Ascend NPUs can be used here, without loading torch into the caller.

Only importing torch_npu shows whether CANN and the driver work, so a child process does that.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

from kvrelay_common.auth import child_environment
from kvrelay_proto.errors import StartupError

BLOCK_SIZE = 128

_INSTALL = 'In kvrelay\'s checkout, on a machine that has CANN, run: pip install ".[npu]"'
# Before it, the KV scatter could not be told the cache's layout.
_OLDEST_RELEASE = (2, 10)
# Chips from before the Atlas A2 lack the fused attention, or keep KV in another layout.
_OLDER_CHIPS = re.compile(r"Ascend(310.*|910(A|B|Pro[AB]|PremiumA))")
_PROBE_SECONDS = 180


@dataclass(frozen=True, slots=True)
class NpuReport:
    names: tuple[str, ...] = ()  # of the usable cards
    version: str = ""  # torch_npu's
    problem: str = ""  # one line with the cause and the fix, if there is no usable card
    breaks_torch: bool = False  # torch loads torch_npu by itself, and fails with it
    memory_bytes: int = 0  # of one card, from `probe_npus` only


def check_npu_settings(dtype: str, block_size: int, enforce_eager: bool) -> None:
    if dtype == "float32":
        raise StartupError("an NPU's attention cannot compute in float32. Use --dtype bfloat16 or float16.")
    if block_size != BLOCK_SIZE:
        raise StartupError(f"--block-size {block_size} is not supported on an NPU. Use {BLOCK_SIZE}.")
    if os.environ.get("TASK_QUEUE_ENABLE") == "2" and not enforce_eager:
        raise StartupError(
            "torch_npu cannot capture graphs with TASK_QUEUE_ENABLE=2. Set it to 1, or add --enforce-eager."
        )


def torch_loads_torch_npu() -> bool:
    """Whether a plain `import torch` imports torch_npu too."""
    return (
        os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"
        and importlib.util.find_spec("torch_npu") is not None
        and "torch_npu" in importlib.metadata.entry_points(group="torch.backends").names
    )


@functools.cache
def probe_npus() -> NpuReport:
    """Takes as long as importing torch, unless torch_npu is not installed."""
    if importlib.util.find_spec("torch_npu") is None:
        return look_for_npus()
    try:
        child = subprocess.run(
            [sys.executable, "-m", "node_runtime.hardware.npu_probe"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=child_environment(),
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return NpuReport(problem=f"the driver gave no answer in {_PROBE_SECONDS} s. Check `npu-smi info`.")
    # CANN logs to stdout too.
    for line in child.stdout.splitlines():
        if line.startswith('{"names"'):
            fields = json.loads(line)
            return NpuReport(**fields | {"names": tuple(fields["names"])})
    cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
    return NpuReport(problem=f"loading torch_npu ended its process ({cause}). Check CANN and `npu-smi info`.")


def look_for_npus() -> NpuReport:
    """Imports torch_npu into this process."""
    if importlib.util.find_spec("torch_npu") is None:
        return NpuReport(problem=f"torch_npu is not installed. {_INSTALL}")
    try:
        import torch  # noqa: F401
    except Exception as error:
        return NpuReport(problem=_explain_import(error), breaks_torch=torch_loads_torch_npu())
    try:
        import torch_npu
    except Exception as error:
        return NpuReport(problem=_explain_import(error))

    version = str(torch_npu.__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_RELEASE:
        return NpuReport((), version, f"torch_npu {version} is older than 2.10. {_INSTALL}")
    try:
        names = tuple(torch_npu.npu.get_device_name(index) for index in range(torch_npu.npu.device_count()))
    except RuntimeError as error:
        return _driver_failure(version, error)
    if not names:
        return NpuReport(
            (), version, "no NPU is visible. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."
        )
    if _OLDER_CHIPS.fullmatch(names[0]):
        return NpuReport((), version, f"the {names[0]} is not supported. Use an Atlas A2 or A3.")
    return NpuReport(names, version)


def _with_memory(report: NpuReport) -> NpuReport:
    """Opens the first card, which a node that runs on another must not."""
    if report.problem:
        return report
    from torch_npu import npu

    try:
        return dataclasses.replace(report, memory_bytes=npu.mem_get_info(0)[1])
    except RuntimeError as error:
        return _driver_failure(report.version, error)


def _driver_failure(version: str, error: RuntimeError) -> NpuReport:
    return NpuReport((), version, f"the NPU's driver failed ({_first_line(error)}). Check `npu-smi info`.")


def _explain_import(error: BaseException) -> str:
    # torch hides the cause behind an error of its own.
    cause = _first_line(error.__cause__ or error)
    if library := re.search(r"(lib\S+\.so)\S*: cannot open shared object", cause):
        return (
            f"torch_npu cannot find CANN ({library[1]}). Install CANN and the driver, "
            "and run `source set_env.sh` in CANN's folder."
        )
    if "Two accelerators" in cause:
        return "torch_npu cannot work with a CUDA build of torch. Install torch's CPU build in its place."
    return f"torch_npu cannot be loaded ({cause[:300]}). Install the release that matches torch and CANN."


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


if __name__ == "__main__":
    print("\n" + json.dumps(dataclasses.asdict(_with_memory(look_for_npus()))), flush=True)
