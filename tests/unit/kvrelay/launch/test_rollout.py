"""The order of a change's steps, on a simulated machine whose every node takes one device."""

import asyncio
import itertools
from collections import Counter

import pytest

from kvrelay.launch.changes import changer, rollout
from kvrelay.launch.changes.changer import Changer
from kvrelay.launch.changes.revisions import ROLES, History, first_revision
from kvrelay.launch.changes.rollout import LaunchedNode
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import Reason, RelayError, StartupError
from tests.support.in_process import refused

BROKEN, STUCK = "org/broken", "org/stuck"


class SimulatedMachine:
    """A Launcher, and its one CoordinatorHost. After each event, it notes how many nodes take requests."""

    def __init__(self, devices, prompt, decode):
        self.file = {"model": "org/one", "prompt_nodes": prompt, "decode_nodes": decode}
        first = first_revision(ServeSettings(**self.file), self.file)
        self.history = History.starting_with(first)
        self.changer = Changer(self, self.history)
        self.devices, self.running, self.numbers = devices, {}, itertools.count()
        self.serving, self.successor, self.fewest, self.events = 0, None, prompt + decode, 0
        self.failing_successors, self.has_failed_devices = 0, False
        for role in ["prompt"] * prompt + ["decode"] * decode:
            self._start(first, role)

    async def apply(self, allow_pause=False, **changes):
        return await self.changer.answer("apply", [self.file | changes, False, allow_pause, None])

    async def outcome(self):
        await self.until(lambda: not self.history.is_changing)
        return await self.changer.answer("progress", [])

    async def until(self, condition):
        for _ in range(10_000):
            if condition():
                return
            await asyncio.sleep(0)
        pytest.fail(f"the change is stuck after {self.history.change.steps}")

    def models(self):
        return Counter((node.role, self._revision(node).values["model"]) for node in self.running.values())

    def _revision(self, node):
        return self.history.revisions[node.revision]

    def _served_by(self):
        version = None if self.serving is None else self.history.revisions[self.serving].version
        return [node for node in self.running.values() if self._revision(node).version == version]

    def _start(self, revision, role):
        name, model = f"{role}-{next(self.numbers)}", revision.values["model"]
        fails = model == BROKEN or revision.values.get("kv_blocks") == 13 or self.has_failed_devices
        failure = "it cannot load" if fails else ""
        self.running[name] = LaunchedNode(
            name, role, revision.number, not failure and model != STUCK, failure
        )
        assert len(self.running) <= self.devices
        return name

    async def _event(self):
        self.events += 1
        self.fewest = min(self.fewest, sum(node.ready for node in self._served_by()))
        await asyncio.sleep(0)

    def nodes(self):
        return list(self.running.values())

    def coordinators(self):
        return {"coordinator": self}

    def can_overlap(self, goal):
        return self.devices > 1

    async def pin(self, goal, current):
        return {}

    async def start_successor(self, orders):
        if self.failing_successors:
            self.failing_successors -= 1
            raise StartupError("the new coordinator did not start")
        self.successor = orders.revision
        await self._event()
        return "127.0.0.1:1"

    async def add_nodes(self, goal, roles):
        added = [self._start(goal, role) for role in roles[: self.devices - len(self.running)]]
        await self._event()
        return added

    async def remove(self, node_id):
        del self.running[node_id]
        await self._event()

    def save(self):
        pass

    async def revision(self):
        return self.serving

    async def check_successor(self):
        if self.successor is None:
            raise StartupError("the new coordinator has stopped")

    async def promote(self):
        self.serving, self.successor = self.successor, None
        await self._event()

    async def vacate(self):
        self.serving = None
        await self._event()

    async def reconfigure(self, orders):
        self.serving = orders.revision
        await self._event()

    async def until_handed_over(self):
        pass

    async def keep_only(self, version):
        self.successor = None

    async def call_successor(self, method, *arguments):
        pass

    async def call(self, method, *arguments):
        latest = self.history.latest(self.history.revisions[self.serving].version)
        result = {"prefixes": [], "adapter_paths": {}}.get(method)
        if method == "scale":
            for node in [node for node in self._served_by() if node.failure]:
                del self.running[node.id]
            for role, size in arguments[0].items():
                pool = [node for node in self._served_by() if node.role == role]
                for node in pool[size:]:
                    del self.running[node.id]
            for role, size in arguments[0].items():
                for _ in range(size - sum(node.role == role for node in self._served_by())):
                    self._start(latest, role)
        if method == "replace":
            result = self._start(latest, self.running.pop(arguments[0]).role)
            if self.running[result].failure:
                del self.running[result]
                raise RelayError(Reason.CANNOT_SCALE, f"the new node {result} did not start: it cannot load")
        await self._event()
        return result


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(rollout, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(changer, "pause_after", lambda tries: 0)


def pools(model, prompt, decode):
    return +Counter({(role, model): size for role, size in zip(ROLES, (prompt, decode), strict=True)})


@pytest.mark.parametrize(
    ("devices", "prompt", "decode", "fewest"),
    [(2, 1, 1, 1), (2, 0, 1, 1), (8, 4, 4, 4), (9, 4, 4, 4), (8, 2, 2, 4)],
)
async def test_at_least_half_the_nodes_serve_while_the_model_changes(devices, prompt, decode, fewest):
    machine = SimulatedMachine(devices, prompt, decode)
    await machine.apply(model="org/two")
    assert (await machine.outcome())["state"] == "applied"
    assert (machine.models(), machine.fewest) == (pools("org/two", prompt, decode), fewest)
    assert len(machine.history.revisions) == len(machine.history.versions) == 1
    assert not (await machine.apply(model="org/two"))["differences"] and not machine.history.is_changing


@pytest.mark.parametrize("devices", [4, 8])
@pytest.mark.parametrize("change", [{"model": BROKEN}, {"kv_blocks": 13}])
async def test_what_cannot_start_is_undone_but_for_the_keys(devices, change):
    machine = SimulatedMachine(devices, 2, 2)
    await machine.apply(api_key="new", **change)
    outcome = await machine.outcome()
    assert outcome["state"] == "failed" and "it cannot load" in outcome["error"]
    assert machine.models() == pools("org/one", 2, 2) and machine.fewest >= 3 and not machine.successor
    assert machine.history.revisions[machine.serving].values["api_key"] == "new"
    again = await machine.changer.answer(
        "apply", [machine.file | change | {"api_key": "new"}, True, False, None]
    )
    assert [each["setting"] for each in again["differences"]] == list(change)


@pytest.mark.parametrize(
    ("change", "model"),
    [({"model": "org/two"}, "org/two"), ({"kv_blocks": 9}, "org/one"), ({"model": BROKEN}, "org/one")],
)
async def test_the_only_device_is_taken_only_when_a_pause_is_allowed(change, model):
    machine = SimulatedMachine(1, 0, 1)
    with refused(Reason.CANNOT_SCALE, "--allow-pause"):
        await machine.apply(**change)
    assert machine.events == 0
    await machine.apply(allow_pause=True, **change)
    assert ((await machine.outcome())["state"] == "failed") == (change.get("model") == BROKEN)
    assert machine.models() == pools(model, 0, 1) and [node.ready for node in machine._served_by()] == [True]
    assert machine.history.revisions[machine.serving].values.get("kv_blocks") == change.get("kv_blocks")


async def test_one_change_runs_at_a_time_and_can_be_followed_again_or_cancelled():
    machine = SimulatedMachine(2, 1, 1)
    first = await machine.apply(model=STUCK)
    await machine.until(lambda: machine.models()["decode", STUCK])
    assert (await machine.apply(model=STUCK))["change"]["revision"] == first["change"]["revision"]
    with refused(Reason.CANNOT_SCALE, "another change"):
        await machine.apply(model="org/two")
    with refused(Reason.CANNOT_SCALE, "another change"):
        await machine.changer.answer("rollout", [])
    await machine.changer.answer("cancel", [])
    assert "cancelled" in (await machine.outcome())["error"] and machine.models() == pools("org/one", 1, 1)
    with refused(Reason.CANNOT_SCALE, "since the difference was shown"):
        await machine.changer.answer("apply", [machine.file, False, False, first["base"]])


@pytest.mark.parametrize(("devices", "failing_successors"), [(2, 0), (1, 0), (1, 3)])
async def test_a_successor_that_dies_while_its_nodes_load_brings_the_old_version_back(
    devices, failing_successors
):
    machine = SimulatedMachine(devices, 0, 1)
    await machine.apply(allow_pause=True, model=STUCK)
    await machine.until(lambda: machine.models()["decode", STUCK])
    machine.successor, machine.failing_successors = None, failing_successors
    error = (await machine.outcome())["error"]
    assert "has stopped" in error and "serves with its earlier settings" in error
    assert machine.models() == pools("org/one", 0, 1) and machine.serving == machine.history.applied


@pytest.mark.parametrize("failing_successors", [0, 1])
async def test_the_earlier_file_puts_right_a_change_that_could_not_be_undone(failing_successors):
    machine = SimulatedMachine(2, 1, 1)
    await machine.apply(model="org/two")
    await machine.until(lambda: machine.serving)
    machine.has_failed_devices, machine.failing_successors = True, failing_successors
    assert "Going back failed too" in (await machine.outcome())["error"]
    machine.has_failed_devices = False
    assert (await machine.apply(allow_pause=True, prompt_nodes=0))["differences"]
    assert (await machine.outcome())["state"] == "applied" and machine.models() == pools("org/one", 0, 1)
    assert not (await machine.apply(prompt_nodes=0))["differences"]


async def test_a_key_that_one_coordinator_was_given_by_hand_is_applied_to_all():
    machine = SimulatedMachine(2, 1, 1)
    machine.coordinators = lambda: {"first": machine, "second": machine}
    await machine.changer.answer("note_access", [{"api_key": "new"}])
    await machine.apply(api_key="new")
    await machine.outcome()
    assert machine.events >= 1 and machine.history.serving == dict.fromkeys(("first", "second"), 2)
    assert not (await machine.apply(api_key="new"))["differences"]


@pytest.mark.parametrize(
    ("devices", "change", "model"),
    [
        (3, {"model": "org/two", "api_key": "k"}, "org/two"),
        (3, {"model": BROKEN}, "org/one"),
        (1, {"model": "org/two"}, "org/two"),
        (3, {"kv_blocks": 9, "split": "never"}, "org/one"),
    ],
)
async def test_a_launcher_that_restarts_after_any_step_goes_on_from_what_it_stored(devices, change, model):
    sizes = (1, 2) if devices > 1 else (0, 1)
    for last_event in itertools.count(1):
        machine = SimulatedMachine(devices, *sizes)
        stored = []
        machine.save = lambda stored=stored, machine=machine: stored.append(machine.history.model_dump_json())
        await machine.apply(allow_pause=True, **change)
        while machine.events < last_event and machine.history.is_changing:
            await asyncio.sleep(0)
        if not machine.history.is_changing:
            break
        machine.changer.close()
        machine.history = History.model_validate_json(stored[-1])
        machine.changer = Changer(machine, machine.history)
        await machine.outcome()
        assert machine.models() == pools(model, *sizes) and len(machine._served_by()) == sum(sizes)
        assert machine.fewest >= (devices > 1) and machine.serving == machine.history.applied
    assert last_event > 4
