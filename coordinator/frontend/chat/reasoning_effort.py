"""Turns a request's reasoning_effort into the variables that a chat template has for it."""

from __future__ import annotations

import re
from typing import Any

from coordinator.frontend.chat.probing import QUESTION, Prober, turn

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# Each variable that may switch thinking, with its values for off and on.
_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("reasoning", False, True),
    ("thinking_mode", "chat", "thinking"),
    ("thinking_mode", "disabled", "enabled"),
)
_LEVEL_VARIABLES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
# In tokens, for Seed-OSS. Higher efforts have no limit.
_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 4096}


def probe_efforts(prober: Prober) -> dict[str, dict[str, Any]]:
    """The variables for each effort. They are empty where the template has no say in it."""

    def prompt(**variables: Any) -> str:
        return prober.render([turn("user", QUESTION)], **variables)

    def has_effect(name: str, one: Any, other: Any) -> bool:
        return name in prober.source and "" != prompt(**{name: one}) != prompt(**{name: other}) != ""

    switches = [switch for switch in _SWITCHES if has_effect(*switch)]
    efforts: dict[str, dict[str, Any]] = {
        effort: {name: off if effort == "none" else on for name, off, on in reversed(switches)}
        for effort in EFFORTS
    }
    if has_effect("thinking_budget", 0, 512):
        for effort, budget in _BUDGETS.items():
            efforts[effort]["thinking_budget"] = budget
    for name in _LEVEL_VARIABLES:
        if name not in prober.source:
            continue
        prompts = {level: prompt(**efforts["high"], **{name: level}) for level in (*EFFORTS, "Zlevel")}
        unknown = prompts.pop("Zlevel")
        # A template may print any word, as gpt-oss's does, though its model knows only the usual three.
        prints_any = "zlevel" in unknown.lower()
        levels = [
            level
            for level, text in prompts.items()
            if text
            and (
                level in ("low", "medium", "high")
                if prints_any
                else text != unknown or re.search(f"['\"]{level}['\"]", prober.source)
            )
        ]
        for effort, variables in efforts.items():
            if level := _nearest(effort, levels, is_off=effort == "none" and bool(variables)):
                variables[name] = level
    return efforts


def _nearest(effort: str, levels: list[str], is_off: bool) -> str | None:
    """Of two levels that are as near, the higher. Only an effort of none turns thinking off."""
    if effort in levels:
        return effort
    thinking = [] if is_off else [level for level in reversed(levels) if level != "none"]
    return min(thinking, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=None)
