"""Which processes a deployment wants. Ray's control store keeps the list, so it outlives every actor."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field

from ray.experimental import internal_kv

from kvrelay.launch.changes.revisions import History
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings.sections import LAYOUT_SETTINGS
from kvrelay_proto.errors import StartupError

_VERSION = 1
_STORE = b"kvrelay"
# This is kept apart from the record, because process actors write it even while the supervisor is down.
_DIGEST_STORE = b"kvrelay-weights-v1"
# The settings change seldom and may be long, so they are not written with each change of a process.
_HISTORY_STORE = b"kvrelay-history-v1"


@dataclass
class Process:
    id: str
    role: str  # "coordinator", "prompt" or "decode"
    number: int  # a node's cluster id, or a coordinator's place
    bundle: dict[str, float]  # on each of its hosts
    # The call that added it. Ray repeats a call that the supervisor's death cut short.
    ticket: str = ""
    state: str = "starting"  # or "pending" (it lacks resources), "up", "dead" or "failed"
    reason: str = ""
    progress: str = ""
    host: str = ""
    pid: int = 0
    has_served: bool = False
    crashes: int = 0
    retired: bool = False
    url: str = ""  # of a coordinator
    grpc_address: str = ""
    revision: int = 0  # of the settings that a node runs with
    # A node's layout, which stays the same when its role changes.
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    nnodes: int = 1

    @property
    def layout(self) -> ParallelLayout:
        return ParallelLayout(*(getattr(self, name) for name in LAYOUT_SETTINGS))


@dataclass(slots=True)
class DeploymentRecord:
    processes: dict[str, Process] = field(default_factory=dict)  # oldest first
    # By role. No id is used again, so that logs and metrics stay apart.
    ever_added: dict[str, int] = field(default_factory=dict)
    detached: bool = False
    closing: bool = False


def save(deployment: str, record: DeploymentRecord) -> None:
    stored = json.dumps({"version": _VERSION, **dataclasses.asdict(record)})
    internal_kv._internal_kv_put(deployment, stored, namespace=_STORE)


def load(deployment: str) -> DeploymentRecord | None:
    stored = internal_kv._internal_kv_get(deployment, namespace=_STORE)
    if not stored:
        return None
    fields = json.loads(stored)
    if fields.pop("version") != _VERSION:
        raise StartupError(f"another release of kvrelay deployed {deployment!r}. Run `kvrelay down` first.")
    processes = {name: Process(**each) for name, each in fields.pop("processes").items()}
    return DeploymentRecord(processes, **fields)


def save_history(deployment: str, history: History) -> None:
    internal_kv._internal_kv_put(deployment, history.model_dump_json(), namespace=_HISTORY_STORE)


def load_history(deployment: str) -> History | None:
    stored = internal_kv._internal_kv_get(deployment, namespace=_HISTORY_STORE)
    return History.model_validate_json(stored) if stored else None


def save_weights_digest(deployment: str, version: int, digest: str) -> None:
    """The first one stays."""
    internal_kv._internal_kv_put(f"{deployment}/{version}", digest, overwrite=False, namespace=_DIGEST_STORE)


def load_weights_digest(deployment: str, version: int) -> str:
    return (internal_kv._internal_kv_get(f"{deployment}/{version}", namespace=_DIGEST_STORE) or b"").decode()


def deployments() -> list[str]:
    return sorted(key.decode() for key in internal_kv._internal_kv_list("", namespace=_STORE))


def erase(deployment: str) -> None:
    internal_kv._internal_kv_del(f"{deployment}/", del_by_prefix=True, namespace=_DIGEST_STORE)
    for store in (_HISTORY_STORE, _STORE):
        internal_kv._internal_kv_del(deployment, namespace=store)
