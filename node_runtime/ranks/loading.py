"""Loads the runner of a node's rank 0, which may be its only one."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from node_runtime.ranks.followers import Followers
from node_runtime.ranks.group import RankGroup
from node_runtime.runner import ModelRunner
from node_runtime.settings import EngineSettings


def load_rank_zero(
    folder: Path, settings: EngineSettings, progress: Callable[[str], None], followers: Followers | None
) -> ModelRunner:
    if not followers:
        return ModelRunner(folder, settings, progress)
    ranks = RankGroup(settings, followers.meeting_file)
    runner = ModelRunner(folder, settings, progress, ranks=ranks)
    ranks.announce = followers.send_plan
    return runner
