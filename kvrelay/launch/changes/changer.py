"""Takes one change of a deployment at a time. It runs to its end, whatever becomes of its caller."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from typing import Any

from kvrelay.launch.changes.plan import Plan, make_plan, needs_new_node, with_access_of
from kvrelay.launch.changes.revisions import ROLES, Change, History, Revision, Version
from kvrelay.launch.changes.rollout import NEEDS_PAUSE, Launcher, Rollout
from kvrelay.launch.restarts import pause_after
from kvrelay_common.settings.changes import Needs
from kvrelay_proto.errors import Reason, RelayError, StartupError

log = logging.getLogger(__name__)

_EFFECTS = {
    Needs.NOTHING: "no restart",
    Needs.NEW_COORDINATORS: "new coordinators",
    Needs.NEW_NODES: "new nodes",
    Needs.NEW_COORDINATORS | Needs.NEW_NODES: "new coordinators and nodes",
    Needs.NEW_VERSION: "a new version",
}
_WAIT_OR_CANCEL = "Wait for it, or undo it with `kvrelay apply --cancel`."


class Changer:
    """Its replies are those of coordinator/admin/changes.py."""

    def __init__(self, launcher: Launcher, history: History) -> None:
        self._launcher = launcher
        self._history = history
        # Ray's supervisor goes on with the change that it was making before it restarted.
        self._task = asyncio.ensure_future(self._run()) if history.is_changing else None

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def answer(self, action: str, arguments: list[Any]) -> dict[str, Any]:
        actions: dict[str, Any] = {
            "apply": self._apply,
            "rollout": self._restart_coordinators,
            "progress": self._progress,
            "cancel": self._cancel,
            "note_access": self._note_access,
        }
        try:
            return dict(actions[action](*arguments))
        except StartupError as error:
            raise RelayError(Reason.BAD_REQUEST, str(error)) from None

    def _apply(
        self, file: dict[str, Any], dry_run: bool, allow_pause: bool, base: int | None
    ) -> dict[str, Any]:
        """`base` is the revision from which the caller was shown the difference."""
        history, change = self._history, self._history.change
        number = history.last_number + 2  # the one between is for the keys, which change first
        if change and change.is_open:
            plan = make_plan(history.revisions[history.applied], file, number)
            is_same = change.state == "running" and plan.goal.file == history.revisions[change.goal].file
            if not is_same or change.restarts_coordinators:
                raise _busy()
            return self._described(plan, ["This file is being applied already."]) | {
                "change": self._progress()
            }
        if base not in (None, history.last_number):
            message = "another change was made since the difference was shown. Run the command again."
            raise RelayError(Reason.CANNOT_SCALE, message)
        current = self._current()
        plan = make_plan(current, file, number)
        goal = plan.goal
        serving = {history.of_coordinator(name).version for name in self._launcher.coordinators()}
        replaces_nodes = serving != {goal.version} or any(
            current.sizes[role] and needs_new_node(current, goal, role) for role in ROLES
        )
        pauses = replaces_nodes and not self._launcher.can_overlap(goal)
        note = "Requests wait while the new nodes load, which needs --allow-pause: no device is to spare."
        reply = self._described(plan, [note] if pauses else [])
        if dry_run:
            return reply
        if pauses and not allow_pause:
            raise RelayError(Reason.CANNOT_SCALE, NEEDS_PAUSE)
        if not reply["differences"]:
            # The file may now say what a flag or a command had said.
            history.revisions[current.number] = goal.model_copy(update={"number": current.number})
            self._launcher.save()
            return reply
        if pauses:
            goal.version = goal.number
        self._begin(current, goal, Change(goal=number, allow_pause=allow_pause, pauses=pauses))
        return reply | {"change": self._progress()}

    def _restart_coordinators(self) -> dict[str, Any]:
        if self._history.is_changing:
            raise _busy()
        current = self._current()
        goal = current.model_copy(update={"number": self._history.last_number + 1})
        self._begin(current, goal, Change(goal=goal.number, restarts_coordinators=True))
        return self._progress()

    def _progress(self) -> dict[str, Any]:
        if not (change := self._history.change):
            return {"revision": 0, "state": "applied", "steps": [], "error": ""}
        return {"revision": change.goal, **change.model_dump(include={"state", "steps", "error"})}

    def _cancel(self) -> dict[str, Any]:
        if not (self._history.change and self._history.change.is_open):
            raise RelayError(
                Reason.BAD_REQUEST, "no change is being made. Apply the earlier file to go back."
            )
        self._history.change.is_cancelled = True
        self._launcher.save()
        return self._progress()

    def _note_access(self, values: dict[str, Any]) -> dict[str, Any]:
        """Keys that were replaced through a coordinator's own API must not come back when it restarts."""
        for revision in self._history.revisions.values():
            replaced = {name: each for name, each in (revision.values | values).items() if each is not None}
            revision.values, revision.made_secrets = replaced, revision.with_values(replaced).made_secrets
            revision.flags = [name for name in revision.flags if name not in values]
        if len(self._launcher.coordinators()) > 1:
            self._history.drift = "keys or teams were replaced on one coordinator"
        self._launcher.save()
        return {}

    def _described(self, plan: Plan, notes: list[str]) -> dict[str, Any]:
        differences = [
            {"setting": each.setting, "change": each.change, "effect": _EFFECTS[each.needs]}
            for each in plan.differences
        ]
        if drift := self._history.drift:
            differences.append({"setting": "(processes)", "change": drift, "effect": "a check of each"})
        return {"base": self._history.last_number, "differences": differences, "notes": [*plan.notes, *notes]}

    def _current(self) -> Revision:
        """The applied revision, with the nodes and adapters that commands and the autoscaler have left."""
        applied = self._history.revisions[self._history.applied]
        sizes = Counter(node.role for node in self._launcher.nodes() if not (node.failure or node.retired))
        adapters = self._history.versions[applied.version].adapters
        return applied.model_copy(
            update={"sizes": {role: sizes[role] for role in ROLES}, "adapters": adapters}
        )

    def _begin(self, current: Revision, goal: Revision, change: Change) -> None:
        history = self._history
        history.serving = {
            name: history.of_coordinator(name).number for name in self._launcher.coordinators()
        }
        current.sizes["decode"] = max(1, current.sizes["decode"])
        history.revisions |= {current.number: current, goal.number: goal}
        history.versions.setdefault(goal.version, Version(adapters=goal.adapters))
        change.roles = {node.id: node.role for node in self._launcher.nodes()}
        history.change, history.last_number = change, goal.number
        self._launcher.save()
        self._task = asyncio.ensure_future(self._run())

    async def _run(self) -> None:
        history, change = self._history, self._history.change
        assert change
        if change.state == "running":
            try:
                await self._advance(change)
                history.applied, history.drift, change.state = change.goal, "", "applied"
                self._forget_unused(change)
            except Exception as error:
                change.state, change.error = "undoing", _cause(error)
        if change.state == "undoing":
            try:
                await self._undo(change)
                change.error += " The deployment serves with its earlier settings."
                self._forget_unused(change)
            except Exception as error:
                history.drift = "the last change was neither made nor undone"
                change.error += (
                    f" Going back failed too: {_cause(error)} See `kvrelay status`, and apply again."
                )
            change.state = "failed"
            log.error("the change has failed: %s", change.error)
        self._launcher.save()

    async def _advance(self, change: Change) -> None:
        history = self._history
        current, goal = history.revisions[history.applied], history.revisions[change.goal]
        rollout = Rollout(self._launcher, history, change, goal)
        # They stay if the rest fails: a key that was withdrawn must not come back.
        if keyed := with_access_of(current, goal, goal.number - 1):
            history.revisions[keyed.number] = keyed
            for name, host in self._launcher.coordinators().items():
                await host.reconfigure(history.orders(name, keyed))
                history.serving[name] = keyed.number
            history.applied = keyed.number
            rollout.say("The new keys, teams and limits are in force.")
        if goal.version != current.version or any(needs_new_node(current, goal, role) for role in ROLES):
            rollout.say(
                "Checking the model." if goal.has_model_of(current) else f"Fetching {goal.values['model']}."
            )
            goal.pinned = await rollout.unless_cancelled(self._launcher.pin(goal, current))
        await rollout.run()

    async def _undo(self, change: Change) -> None:
        """It never gives up during a pause, because no coordinator could then take another command."""
        history, step, tries = self._history, f"Going back, because {change.error}", 0
        while True:
            rollout = Rollout(self._launcher, history, change, history.revisions[history.applied])
            rollout.say(step)
            try:
                return await rollout.run()
            except (StartupError, RelayError) as error:
                if not history.is_paused:
                    raise
                step, tries = f"Trying again to go back, because {_cause(error)}", tries + 1
            await asyncio.sleep(pause_after(tries))

    def _forget_unused(self, change: Change) -> None:
        """Old revisions hold old secrets."""
        history = self._history
        used = {
            history.applied,
            *history.serving.values(),
            *(node.revision for node in self._launcher.nodes()),
        }
        history.revisions = {number: each for number, each in history.revisions.items() if number in used}
        versions = {each.version for each in history.revisions.values()}
        history.versions = {number: each for number, each in history.versions.items() if number in versions}
        change.prefixes = []


def _busy() -> RelayError:
    return RelayError(Reason.CANNOT_SCALE, f"another change is being made. {_WAIT_OR_CANCEL}")


def _cause(error: Exception) -> str:
    if not isinstance(error, StartupError | RelayError):
        log.error("a change met a fault of kvrelay's own", exc_info=error)
        return f"the launcher failed with {type(error).__name__}. Its log has the cause."
    return str(error).rstrip(".") + "."
