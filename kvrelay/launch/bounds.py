"""Checks the autoscaler's bounds against each other, and against the pools that a cluster starts with."""

from __future__ import annotations

import logging

from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)


def check_bounds(settings: ClusterSettings, has_launcher: bool) -> None:
    check_given_bounds(settings, has_launcher)
    if has_launcher and (flags := missing_limits(settings)):
        raise StartupError(f"--autoscale starts nodes, so it needs a limit. Add {flags}.")


def missing_limits(settings: ClusterSettings) -> str:
    """The flags that an autoscaler which starts nodes still needs, in words."""
    if not _is_on(settings):
        return ""
    pools = ("decode",) if settings.split == "never" else ("prompt", "decode")
    unbounded = [pool for pool in pools if getattr(settings, f"max_{pool}_nodes") is None]
    return " and ".join(f"--max-{pool}-nodes N" for pool in unbounded)


def check_given_bounds(settings: ClusterSettings, has_launcher: bool) -> None:
    for pool in ("prompt", "decode"):
        least, start, most = (getattr(settings, f"{part}{pool}_nodes") for part in ("min_", "", "max_"))
        least_flag, most_flag = f"--min-{pool}-nodes", f"--max-{pool}-nodes"
        if most is not None and (least or 0) > most:
            raise StartupError(f"{least_flag} is {least}, above {most_flag} {most}. Lower it, or raise that.")
        if not _is_on(settings):
            if {f"min_{pool}_nodes", f"max_{pool}_nodes"} & settings.model_fields_set:
                log.warning("%s and %s have no effect without --autoscale", least_flag, most_flag)
            continue
        if start is not None and has_launcher:
            if start < (least or 0):
                raise StartupError(f"--{pool}-nodes is {start}, below {least_flag} {least}. Change one.")
            if most is not None and start > most:
                raise StartupError(f"--{pool}-nodes is {start}, above {most_flag} {most}. Change one.")


def _is_on(settings: ClusterSettings) -> bool:
    return settings.autoscale or settings.autoscale_dry_run
