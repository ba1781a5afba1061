"""Turns the raw folders of torch_npu's profiler into slices like those of torch's own."""

from __future__ import annotations

import json
from decimal import Decimal
from pathlib import Path

from node_runtime.profiling.summary import NPU_FLOW, STEP_PHASES, Event

_TIMELINE = "ASCEND_PROFILER_OUTPUT/trace_view.json"


def convert_recordings(folders: list[str], trace: Path, scratch: Path) -> list[str]:
    """Ascend's own output is kept in a folder beside `trace`, because only it has the AI Core metrics."""
    from torch_npu.profiler.profiler import analyse

    kept = trace.with_name(trace.name.replace(".pt.trace.json.gz", ".ascend"))
    kept.mkdir()
    moved = [Path(folder).rename(kept / Path(folder).name) for folder in folders]
    analyse(str(kept))
    slices = []
    for index, folder in enumerate(moved):
        if not (folder / _TIMELINE).is_file():
            raise SystemExit(f"torch_npu could not parse {folder}. Check that CANN's msprof is on the PATH")
        events = json.loads((folder / _TIMELINE).read_text(encoding="utf-8", errors="replace"), strict=False)
        path = scratch / f"{index}.slice"
        path.write_text(json.dumps(_as_slice(events)))
        slices.append(str(path))
    return slices


def _as_slice(events: list[Event]) -> dict[str, object]:
    # Times are microseconds since 1970, as text, with more digits than a float holds.
    timed = [event for event in events if "ts" in event and event["ph"] != "M"]
    base = int(min((Decimal(str(event["ts"])) for event in timed), default=0))
    for event in timed:
        event["ts"] = float(Decimal(str(event["ts"])) - base)

    # A kernel is identified by the flow event that ends at it.
    flows = [event for event in timed if event.get("cat") == NPU_FLOW]
    ends = {(end["pid"], end["tid"], end["ts"]): end["id"] for end in flows if end["ph"] == "f"}
    for flow in flows:
        flow["args"] = {"correlation": flow["id"]}
    for event in (event for event in timed if event["ph"] == "X"):
        event["dur"] = float(event.get("dur", 0))
        if (launch := ends.get((event["pid"], event["tid"], event["ts"]))) is not None:
            event |= {"cat": "kernel", "args": {**event.get("args", {}), "correlation": launch}}
        elif event.get("cat") == "cpu_op" and event["name"] in STEP_PHASES:
            event["cat"] = "user_annotation"
    return {"schemaVersion": 1, "baseTimeNanoseconds": base * 1000, "traceEvents": events}
