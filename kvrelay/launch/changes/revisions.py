"""A deployment's settings over time. It is all plain data, so that Ray's supervisor can store it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from kvrelay.launch.cluster_file import plain_values
from kvrelay.launch.coordinator_host import CoordinatorOrders
from kvrelay.launch.secrets import with_made_secrets
from kvrelay_common.settings.cluster import ServeSettings

ROLES = ("prompt", "decode")
# A setting that names a file or folder has also changed if what lies there has.
_STAMPED = ("model", "tokenizer", "tls_dir", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
_STAMPED_SUFFIXES = (".safetensors", ".bin", ".engine", ".json", ".jinja", ".model", ".pem")
# These say which files a version is made of.
_SOURCE = (
    "model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "hf_overrides",
    "download_dir",
    "load_format",
)


class _Record(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return []  # it holds secrets, and Ray logs the arguments of a call that fails


class Revision(_Record):
    """The settings from one change to the next."""

    number: int = 0
    # The number of the revision that began it. Only processes of one version work together.
    version: int = 0
    # The settings that were given, and the cluster file as it was then.
    values: dict[str, Any]
    file: dict[str, Any] = {}
    # The settings that have their values from the flags and variables of `kvrelay serve`.
    flags: list[str] = []
    made_secrets: dict[str, str] = {}
    # What the model is called unless served_model_name says: by its name, and by those of earlier models.
    names: list[str] = []
    stamps: dict[str, str] = {}
    sizes: dict[str, int] = {}
    adapters: dict[str, str] = {}
    # What the launcher has looked up, such as the model's commit.
    pinned: dict[str, Any] = {}

    @property
    def given(self) -> ServeSettings:
        return ServeSettings(**self.values)

    @property
    def full_values(self) -> dict[str, Any]:
        names = {} if self.values.get("served_model_name") else {"served_model_name": self.names}
        return self.values | self.made_secrets | names

    @property
    def settings(self) -> ServeSettings:
        return ServeSettings(**self.full_values)

    def has_model_of(self, other: Revision) -> bool:
        return all(
            (self.values.get(name), self.stamps.get(name)) == (other.values.get(name), other.stamps.get(name))
            for name in _SOURCE
        )

    def with_values(self, values: dict[str, Any], **changes: Any) -> Revision:
        """Raises StartupError for values that would leave the cluster open."""
        given = ServeSettings(**values)
        filled = with_made_secrets(given)
        made = {
            name: self.made_secrets.get(name, secret)
            for name in ("admin_key", "cluster_token")
            if (secret := getattr(filled, name)) and not getattr(given, name)
        }
        return self.model_copy(update={"values": values, "made_secrets": made, **changes})


class Version(_Record):
    """What a version's next coordinator must know."""

    weights_digest: str = ""
    adapters: dict[str, str] = {}
    # Where its nodes join, by the coordinator's id.
    addresses: dict[str, str] = {}


class Change(_Record):
    """A failure leads back to the applied revision."""

    goal: int
    allow_pause: bool = False
    # It is known from the start that no old node can stay beside a new one.
    pauses: bool = False
    restarts_coordinators: bool = False
    state: Literal["running", "undoing", "applied", "failed"] = "running"
    # Of the nodes that ran when it began.
    roles: dict[str, str] = {}
    steps: list[str] = []
    error: str = ""
    is_cancelled: bool = False
    # Those that were preloaded, for a new version.
    prefixes: list[dict[str, Any]] = []

    @property
    def is_open(self) -> bool:
        return self.state in ("running", "undoing")


class History(_Record):
    revisions: dict[int, Revision]
    versions: dict[int, Version]
    applied: int = 0
    change: Change | None = None
    # The revision of each coordinator, by its id, if that is not the applied one.
    serving: dict[str, int] = {}
    # No coordinator has the address, because a new version needs the only device.
    is_paused: bool = False
    # Why the processes may differ from the applied revision, which the next apply then puts right.
    drift: str = ""
    last_number: int = 0

    @classmethod
    def starting_with(cls, first: Revision) -> History:
        return cls(revisions={0: first}, versions={0: Version(adapters=first.adapters)})

    @property
    def is_changing(self) -> bool:
        return bool(self.change and self.change.is_open)

    def latest(self, version: int) -> Revision:
        """The revision with which the version's new nodes start."""
        numbers = [self.change.goal] if self.change and self.change.state == "running" else []
        candidates = (self.revisions[number] for number in (*numbers, self.applied, *self.revisions))
        return next(each for each in candidates if each.version == version)

    def of_coordinator(self, coordinator: str) -> Revision:
        return self.revisions[self.serving.get(coordinator, self.applied)]

    def restart_orders(self, coordinator: str) -> CoordinatorOrders:
        """With the settings and the adapters that it had last."""
        revision = self.of_coordinator(coordinator)
        orders = self.orders(coordinator, revision)
        return dataclasses.replace(orders, adapters=self.versions[revision.version].adapters, is_restart=True)

    def orders(self, coordinator: str, revision: Revision) -> CoordinatorOrders:
        version = self.versions[revision.version]
        return CoordinatorOrders(
            coordinator,
            revision.number,
            revision.version,
            revision.full_values,
            revision.adapters,
            membership_port=int(version.addresses.get(coordinator, ":0").rpartition(":")[2]),
            weights_digest=version.weights_digest,
        )


def first_revision(settings: ServeSettings, file: dict[str, Any]) -> Revision:
    """`file` is from `portable_values`. Call it in the folder where the user gave the settings."""
    values = plain_values(settings)
    return Revision(values=values).with_values(
        values,
        file=file,
        flags=[name for name, value in values.items() if file.get(name) != value],
        names=[settings.model],
        stamps=stamps_of(values),
        adapters=values.get("lora_modules", {}),
    )


def stamps_of(values: dict[str, Any]) -> dict[str, str]:
    paths = {name: values[name] for name in _STAMPED if values.get(name)}
    paths |= {f"lora_modules.{name}": path for name, path in values.get("lora_modules", {}).items()}
    return {name: _stamp(Path(path)) for name, path in paths.items()}


def _stamp(path: Path) -> str:
    """From the files' places, sizes and times, since reading a model takes minutes. A hub's name has none.

    A link may move between two fine-tunes whose files have the same sizes and, in an image, the same times.
    """
    facts = []
    with contextlib.suppress(OSError):
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if file == path or file.suffix in _STAMPED_SUFFIXES:
                facts.append((file.name, str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
