"""The profiling messages that both clients send and read."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from kvrelay.api.errors import invalid, shown
from kvrelay_common.message_dicts import to_plain
from kvrelay_proto.v1 import profiling_pb2

_OPTIONS = profiling_pb2.ProfileOptions.DESCRIPTOR.fields_by_name


def start_request(pool: str | None, options: Mapping[str, Any]) -> profiling_pb2.StartProfileRequest:
    for name, value in options.items():
        if name not in _OPTIONS:
            raise invalid(
                f"there is no option {shown(name)}. Choose from {', '.join(_OPTIONS)}. "
                "Traces always go to the cluster's profiler_dir.",
                name,
            )
        _check_type(name, value, type(_OPTIONS[name].default_value))
    return profiling_pb2.StartProfileRequest(pool=stop_request(pool).pool, options=options)


def stop_request(pool: str | None) -> profiling_pb2.StopProfileRequest:
    _check_type("pool", pool, str)
    return profiling_pb2.StopProfileRequest(pool=pool)


def read_traces(reply: profiling_pb2.StopProfileReply) -> list[dict[str, Any]]:
    """One node's failure is a warning, because raising would lose the paths of the other traces."""
    for node, cause in reply.failures.items():
        warnings.warn(f"{node} wrote no trace: {cause}", RuntimeWarning, stacklevel=3)
    return [to_plain(trace) for trace in reply.traces]


def _check_type(name: str, value: object, kind: type) -> None:
    is_usable = isinstance(value, kind) and (not isinstance(value, str) or value.isprintable())
    if value is not None and not is_usable:
        raise invalid(
            f"{name} is {shown(value)}. It must be {'text' if kind is str else 'True or False'}.", name
        )
