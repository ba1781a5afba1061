"""Reads a model and its `llm.*` and `kvrelay.*` options."""

from __future__ import annotations

import difflib
import itertools
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.adapters.llm_engine.errors import INT32_MAX, integer, invalid
from kvrelay.adapters.llm_engine.sampling import GREEDY, Sampling, read_sampling
from kvrelay.adapters.llm_engine.types import host_and_port
from kvrelay.api.errors import shown
from kvrelay_common.auth import TOKEN_VARIABLE, secret_from_environment
from kvrelay_common.credentials import Credentials, PeerAccess
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

BLOCKS = "llm.PagedAttentionBlocksNum"
BLOCK_SIZE = "llm.PagedAttentionBlockSize"
BATCH_SIZE = "llm.PagedAttentionMaxSeqsNum"
MAX_SEQ_LEN = "llm.PagedAttentionMaxSeqLen"
MAX_PROMPT_LEN = "llm.PagedAttentionMaxPromptLen"
PULL_WAIT = "llm.SyncKvCacheWaitTime"
EXECUTE_WAIT = "llm.NnExecuteWaitTime"
REQUEST_WAIT = "llm.ProcessRequestWaitTime"
BATCHES = "kvrelay.Batches"
NODE = "kvrelay.Node"
PORT_RANGE = "kvrelay.PortRange"

_DEFAULT_BATCH_SIZE = 8
_DEFAULT_BATCHES = 2
_MAX_SLOTS = 4096
# One for the staging area, and one for the pull that is to replace it.
_STAGING_SLOTS = 2
_NODE_SETTINGS = (
    *("revision", "load_format", "device", "dtype", "gpu_memory_utilization", "enforce_eager"),
    *("max_num_batched_tokens", "kv_transport", "lease_seconds", "log_level", "tensor_parallel_size"),
    *("quantization", "kv_cache_dtype", "port_range"),
)
# For hosted and running nodes alike. Each defaults to its KVRELAY_* variable.
_ACCESS_SETTINGS = ("cluster_token", "tls_dir")
_ALIASES = {
    "transport": "kv_transport",
    "kv_blocks": BLOCKS,
    "block_size": BLOCK_SIZE,
    "batch_size": BATCH_SIZE,
    "max_num_seqs": BATCH_SIZE,
    "max_model_len": MAX_SEQ_LEN,
    "batches": BATCHES,
    "node": NODE,
}


@dataclass(frozen=True, slots=True)
class ModelSource:
    name: str | None  # None for whatever a running node has loaded
    sampling: Sampling
    options: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ModelOptions:
    cluster_id: int
    name: str | None
    sampling: Sampling
    is_decoder: bool
    is_manual: bool
    batch_size: int
    batches: int
    blocks: int | None
    block_size: int | None
    max_seq_len: int | None
    max_prompt_len: int | None
    # In seconds. None sets no limit.
    pull_wait: float | None
    execute_wait: float | None
    request_wait: float | None
    node: tuple[str, int] | None  # the running node to attach to
    credentials: Credentials  # for its own node, and for those that it links to
    # The rest is for a node that the engine hosts.
    listen: tuple[str, int]
    port_range: tuple[int, int] | None
    device_id: int
    settings: ClusterSettings

    @property
    def slots(self) -> int:
        return self.batch_size * self.batches + _STAGING_SLOTS if self.is_decoder else self.batch_size


def read_source(model: object, options: object) -> ModelSource:
    """`model` is a name or folder, or maps "inference" to one and "postprocess" to sampling parameters."""
    parts = dict(model) if isinstance(model, Mapping) else {"inference": model}
    name, sampling = _only(parts.pop("inference", None)), _only(parts.pop("postprocess", None))
    if parts:
        raise invalid(f'a model has no part {shown(next(iter(parts)))}. Use "inference" and "postprocess".')
    if not isinstance(name, str | os.PathLike | None) or str(name).endswith((".om", ".mindir", ".air")):
        raise invalid(
            f"the model is {shown(name)}, and a compiled graph cannot be loaded. "
            "Give the Hugging Face name or folder of the checkpoint."
        )
    return ModelSource(
        None if name is None else os.fspath(name),
        GREEDY if sampling is None else read_sampling(sampling),
        canonical_options(options),
    )


def canonical_options(options: object) -> dict[str, Any]:
    """Gives each of our own options one name, whether it came as kvrelay.LoadFormat or as load_format."""
    if not isinstance(options, Mapping | None):
        raise invalid(f"options is {shown(options)}. Give a dict.")
    return {_canonical(str(name)): value for name, value in (options or {}).items() if value is not None}


def resolve_options(
    cluster_id: int, model_id: int, source: ModelSource, engine_options: dict[str, Any]
) -> ModelOptions:
    left = engine_options | source.options
    is_decoder = _choice(left, "llm.Role", None, "Prompt", "Decoder") == "Decoder"
    is_manual = _choice(left, "llm.batch_mode", "auto", "auto", "manual") == "manual"
    given_settings = {name: left.pop(name) for name in _NODE_SETTINGS if name in left}
    node = host_and_port(NODE, left.pop(NODE)) if NODE in left else None
    if node and given_settings:
        raise invalid(f"{min(given_settings)} cannot be set on a running node. Leave it or {NODE} out.")
    if not node and source.name is None:
        raise invalid(f"there is no model. Give a Hugging Face name or folder, or a running node in {NODE}.")
    given_settings |= {name: left.pop(name) for name in _ACCESS_SETTINGS if name in left}
    settings = _settings(source.name, given_settings)
    addresses = _listen_addresses(left, cluster_id)
    place = 0 if "llm.ClusterInfo" in source.options else model_id
    default_address = addresses[0][0] if addresses else "127.0.0.1", 0
    batches = _number(left, BATCHES) or _DEFAULT_BATCHES
    options = ModelOptions(
        cluster_id=cluster_id,
        name=source.name,
        sampling=source.sampling,
        is_decoder=is_decoder,
        is_manual=is_manual,
        batch_size=_batch_size(left),
        batches=batches if is_manual else 1,
        blocks=_number(left, BLOCKS),
        block_size=_number(left, BLOCK_SIZE),
        max_seq_len=_number(left, MAX_SEQ_LEN, low=2),
        max_prompt_len=_number(left, MAX_PROMPT_LEN),
        pull_wait=_seconds(left, PULL_WAIT),
        execute_wait=_seconds(left, EXECUTE_WAIT),
        request_wait=_seconds(left, REQUEST_WAIT),
        node=node,
        credentials=_credentials(settings),
        listen=addresses[place] if place < len(addresses) else default_address,
        port_range=_unreserved(settings.port_range, {port for _, port in addresses}),
        device_id=_number(left, "ge.exec.deviceId", low=0) or 0,
        settings=settings,
    )
    if options.slots > _MAX_SLOTS:
        raise invalid(f"{options.slots} batch slots are over the limit of {_MAX_SLOTS}. Lower {BATCH_SIZE}.")
    if left:
        log.info("these options have no effect in kvrelay: %s", ", ".join(sorted(left)))
    return options


def _only(part: Any) -> Any:
    if not isinstance(part, list | tuple):
        return part
    if len(part) > 1:
        raise invalid(f"the model has {len(part)} pieces. Give one checkpoint, and AddLLMModel for another.")
    return part[0] if part else None


def _canonical(name: str) -> str:
    if name.lower() == "llm.batchmode":
        raise invalid(f"there is no option {name}. The original spells it llm.batch_mode.")
    if "." in name and not name.startswith("kvrelay."):
        return name
    word = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.removeprefix("kvrelay.")).lower()
    known = [*_NODE_SETTINGS, *_ACCESS_SETTINGS, *_ALIASES]
    if word not in known:
        nearest = difflib.get_close_matches(word, known, n=1, cutoff=0)[0]
        raise invalid(f"there is no option {shown(name)}. The nearest of kvrelay's is kvrelay.{nearest}.")
    return _ALIASES.get(word, word)


def _choice(left: dict[str, Any], name: str, default: str | None, *choices: str) -> str:
    value = left.pop(name, default)
    for choice in choices:
        if str(value).lower() == choice.lower():
            return choice
    raise invalid(f"the option {name} is {shown(value)}. Set it to {' or '.join(choices)}.")


def _number(left: dict[str, Any], name: str, low: int = 1) -> int | None:
    value = left.pop(name, None)
    if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,20}\s*", value):
        value = int(value)
    return None if value is None else integer(name, value, low, INT32_MAX)


def _seconds(left: dict[str, Any], name: str) -> float | None:
    milliseconds = _number(left, name, low=-1)
    return milliseconds / 1000 if milliseconds and milliseconds > 0 else None


def _batch_size(left: dict[str, Any]) -> int:
    if size := _number(left, BATCH_SIZE):
        return size
    if "llm.InputShapes" not in left:
        return _DEFAULT_BATCH_SIZE
    shapes = str(left.pop("llm.InputShapes"))
    if not (first := re.match(r"\s*(?:[^:;,]*:)?\s*(-1|[1-9][0-9]{0,8})\s*(?:[,;]|$)", shapes)):
        raise invalid(f'llm.InputShapes is {shown(shapes)}. Start it with the batch size, as in "8,1;8,1".')
    return _DEFAULT_BATCH_SIZE if first[1] == "-1" else int(first[1])


def _listen_addresses(left: dict[str, Any], cluster_id: int) -> list[tuple[str, int]]:
    given = left.pop("llm.ClusterInfo", {})
    try:
        info = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        info = None
    if not isinstance(info, Mapping) or not isinstance(entries := info.get("listen_ip_info", []), list):
        raise invalid(
            f"llm.ClusterInfo is {shown(given)}. "
            'Give JSON such as {"listen_ip_info": [{"ip": "127.0.0.1", "port": 26000}]}.'
        )
    if info.get("cluster_id", cluster_id) != cluster_id:
        raise invalid(f"llm.ClusterInfo names cluster {shown(info['cluster_id'])}. Make it {cluster_id}.")
    return [host_and_port("listen_ip_info", entry) for entry in entries]


def _unreserved(ports: tuple[int, int] | None, reserved: set[int]) -> tuple[int, int] | None:
    """The longest part of the range without a port that some model is to listen on."""
    if ports is None:
        return None
    first, last = ports
    bounds = sorted({first - 1, last + 1} | {port for port in reserved if first <= port <= last})
    below, above = max(itertools.pairwise(bounds), key=lambda pair: pair[1] - pair[0])
    if above - below < 2:
        raise invalid(f"llm.ClusterInfo takes every port of {PORT_RANGE}, and KV needs one. Widen the range.")
    return below + 1, above - 1


def _settings(name: str | None, given: dict[str, Any]) -> ClusterSettings:
    values = {"log_level": "warning", **given}
    values["tls_dir"] = given.get("tls_dir") or os.environ.get("KVRELAY_TLS_DIR") or None
    try:
        if "cluster_token" not in given:
            values["cluster_token"] = secret_from_environment(TOKEN_VARIABLE)
        return read_settings(model=name, **values)
    except StartupError as error:
        raise invalid(str(error).replace("--port-range", PORT_RANGE)) from None


def _credentials(settings: ClusterSettings) -> Credentials:
    try:
        return PeerAccess(settings.cluster_token, settings.tls_dir).credentials
    except StartupError as error:
        raise invalid(str(error)) from None
