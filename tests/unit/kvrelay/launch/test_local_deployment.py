"""What the launcher of `kvrelay serve` remembers for its next coordinator. No process is started."""

import contextlib

import pytest

from kvrelay.launch.changes.revisions import first_revision
from kvrelay.launch.local_deployment import LocalDeployment
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import StartupError


@contextlib.contextmanager
def starting_deployment():
    settings = ServeSettings(model="org/one", port=0, grpc_port=0, api_key="withdrawn")
    with contextlib.closing(LocalDeployment(first_revision(settings, {}), lambda who, what: None)) as each:
        yield each


async def test_a_key_that_is_withdrawn_while_the_nodes_load_does_not_return_with_a_restart():
    with starting_deployment() as deployment:
        with pytest.raises(StartupError, match="still starting"):
            await deployment._answer(0, "change", ["rollout", []])
        await deployment._answer(0, "change", ["note_access", [{"api_key": "new"}]])
        assert deployment._history.restart_orders("coordinator").settings["api_key"] == "new"


async def test_nodes_are_not_taken_for_silent_while_their_coordinator_keeps_crashing():
    with starting_deployment() as deployment:
        registry = deployment._registries[0]
        deployment._take_report({"serving": True})
        for name in ("decode-0", "loading"):
            registry.expect(name, "decode", "127.0.0.1", 1)
        await deployment._answer(0, "note_members", [{"decode-0": True}, {}])
        await deployment._answer(0, "note_members", [{}, {}])  # the first word of a restarted coordinator
        deployment._take_report({"exited": "it was killed"})
        assert registry.live_nodes() == {"decode-0": False}
