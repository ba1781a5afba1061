"""Loads the runner of a node's rank 0, which may be its only one."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from node_runtime.distributed.group import RankGroup
from node_runtime.distributed.workers import Workers
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner


def load_rank_zero(
    folder: Path, settings: EngineSettings, progress: Callable[[str], None], workers: Workers | None
) -> ModelRunner:
    if not workers:
        return ModelRunner(folder, settings, progress)
    ranks = RankGroup(settings, workers.meeting_file)
    runner = ModelRunner(folder, settings, progress, ranks=ranks)
    ranks.announce = workers.send_plan
    return runner
