"""Works out what a cluster file would change in a running deployment, and says it without any secret."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from coordinator.access import ACCESS_SETTINGS, Access
from coordinator.frontend.chat.known_formats import check_parser_names
from kvrelay.launch.bounds import check_bounds
from kvrelay.launch.changes.revisions import ROLES, Revision, stamps_of
from kvrelay.launch.requirements import require
from kvrelay_common.settings.changes import NEEDS, Needs, node_values
from kvrelay_common.settings.cluster import (
    SECRET_SETTINGS,
    SETTING_ORDER,
    ServeSettings,
    as_tuple,
    check_settings,
)
from kvrelay_common.settings.types import is_template_text, names_generation_file
from kvrelay_proto.errors import StartupError

# These are compared with what runs, which `kvrelay scale` and `kvrelay lora` also change.
_OBSERVED = ("prompt_nodes", "decode_nodes", "lora_modules")
_LONGEST_SHOWN = 200
_FILES_CHANGED = "its files have changed"


class Difference(NamedTuple):
    setting: str
    change: str
    needs: Needs


@dataclass(frozen=True, slots=True)
class Plan:
    goal: Revision
    differences: list[Difference]
    notes: list[str]


def make_plan(current: Revision, file: dict[str, Any], number: int) -> Plan:
    """`current` has the sizes and adapters that run. Raises StartupError for a file that cannot be applied.

    A flag of `kvrelay serve` stays until the file's own value for that setting changes.
    """
    _refuse_named_files(file)
    file = check_settings(ServeSettings, file).model_dump(mode="json", exclude_unset=True)
    edited = {name for name in (*file, *current.file) if file.get(name) != current.file.get(name)}
    flags = [name for name in current.flags if not (name in edited and name in file)]
    values = {name: each for name, each in current.values.items() if name in flags or name not in edited}
    values |= {name: each for name, each in file.items() if name not in flags}
    if "model" not in values:
        raise StartupError("the file no longer names a model. Put `model` back.")
    _refuse_what_cannot_change(current.given, ServeSettings(**values))
    names = current.names if values["model"] == current.values["model"] else [values["model"], *current.names]
    goal = current.with_values(
        values,
        number=number,
        file=file,
        flags=flags,
        names=list(dict.fromkeys(names)),
        stamps=stamps_of(values),
    )
    settings = goal.settings
    check_parser_names(settings.tool_call_parser, settings.reasoning_parser)
    require(settings, nodes=False)
    check_bounds(goal.given, has_launcher=True)
    Access(current.settings.replace(**_tls_values(settings))).check(settings)

    # The autoscaler owns the sizes, until the file changes one.
    owned = edited if settings.autoscale else file.keys() - set(flags)
    goal.sizes = {
        role: file.get(name, size) if (name := f"{role}_nodes") in owned else size
        for role, size in current.sizes.items()
    }
    goal.sizes["decode"] = max(1, goal.sizes["decode"])
    if "lora_modules" in edited | (file.keys() - set(flags)) or not goal.has_model_of(current):
        goal.adapters = dict(settings.lora_modules)
    if not settings.enable_lora:
        goal.adapters = {}
    if Needs.NEW_VERSION in needs_between(current, goal):
        goal.version = number
    return Plan(goal, list(_differences(current, goal)), list(_notes(current, goal)))


def with_access_of(current: Revision, goal: Revision, number: int) -> Revision | None:
    """`current` with only the goal's keys, teams and limits. None if it has them."""

    def mixed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        kept = {name: each for name, each in old.items() if name not in ACCESS_SETTINGS}
        return kept | {name: new[name] for name in ACCESS_SETTINGS if name in new}

    values = mixed(current.values, goal.values)
    if values == current.values:
        return None
    flags = [name for name in current.flags if name not in ACCESS_SETTINGS or name in goal.flags]
    # An admin key that is made now must be the one that the goal has.
    return current.model_copy(update={"made_secrets": goal.made_secrets | current.made_secrets}).with_values(
        values, number=number, file=mixed(current.file, goal.file), flags=flags
    )


def needs_between(old: Revision, new: Revision) -> Needs:
    before, after, needs = old.given, new.given, Needs.NOTHING
    for name in ServeSettings.model_fields:
        if getattr(before, name) != getattr(after, name) or old.stamps.get(name) != new.stamps.get(name):
            needs |= NEEDS[name]
    return needs


def needs_new_node(old: Revision, new: Revision, role: str, old_role: str = "") -> bool:
    stamped = (
        name for name in (*old.stamps, *new.stamps) if Needs.NEW_NODES in NEEDS.get(name, Needs.NOTHING)
    )
    return node_values(old.given, old_role or role) != node_values(new.given, role) or any(
        old.stamps.get(name) != new.stamps.get(name) for name in stamped
    )


def _refuse_named_files(file: dict[str, Any]) -> None:
    """The difference or an error would show the caller what any file of this host holds."""
    template = file.get("chat_template")
    names_a_file = {
        "chat_template": isinstance(template, str) and not is_template_text(template),
        "generation_config": names_generation_file(file.get("generation_config")),
        "tenants": isinstance(file.get("tenants"), str),
    }
    if named := [name for name, is_so in names_a_file.items() if is_so]:
        raise StartupError(
            f"{' and '.join(named)} must be the file's content and not its name. `kvrelay apply` sends that."
        )


def _refuse_what_cannot_change(before: ServeSettings, after: ServeSettings) -> None:
    faults = [
        f"{name} cannot change from {_shown(getattr(before, name))} to {_shown(getattr(after, name))}"
        for name in SETTING_ORDER
        if NEEDS[name] is Needs.NEW_DEPLOYMENT and getattr(before, name) != getattr(after, name)
    ]
    if bool(before.tls_dir or before.ssl_certfile) != bool(after.tls_dir or after.ssl_certfile):
        faults.append("TLS cannot be turned on or off, because every client's URL would change")
    if faults:
        raise StartupError(
            f"{', and '.join(faults)} while the deployment runs. Nothing was changed. "
            "Change the file back, or start another deployment with it."
        )


def _tls_values(settings: ServeSettings) -> dict[str, Any]:
    """The running certificates may have been deleted by now, and it is the new ones that must load."""
    return {name: getattr(settings, name) for name in ("tls_dir", "ssl_certfile", "ssl_keyfile")}


def _differences(old: Revision, new: Revision) -> Iterator[Difference]:
    before, after = (each.given.model_dump(mode="json") for each in (old, new))
    for values, revision in ((before, old), (after, new)):
        observed = (*(revision.sizes[role] for role in ROLES), revision.adapters)
        values.update(zip(_OBSERVED, observed, strict=True))
        values["tenants"] = values["tenants"]["teams"] if values["tenants"] else {}
    for name in SETTING_ORDER:
        changes = dict(_changes(name, before[name], after[name]))
        for place, stamp in new.stamps.items():
            if place.partition(".")[0] == name and old.stamps.get(place, stamp) != stamp:
                changes.setdefault(place, _FILES_CHANGED)
        yield from (Difference(place, change, NEEDS[name]) for place, change in changes.items())


def _changes(place: str, old: Any, new: Any) -> Iterator[tuple[str, str]]:
    if old == new:
        return
    is_team = place.startswith("tenants.")
    if place in SECRET_SETTINGS or (is_team and place.endswith(".keys") and isinstance(old, list)):
        yield place, _secrets_changed(set(as_tuple(old)), set(as_tuple(new)))
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in dict.fromkeys([*old, *new]):
            yield from _changes(f"{place}.{key}", old.get(key), new.get(key))
    elif is_team and (isinstance(old, dict) or isinstance(new, dict)):
        yield place, "added" if new else "removed"
    else:
        yield place, f"{_shown(old)} -> {_shown(new)}"


def _secrets_changed(old: set[str], new: set[str]) -> str:
    counts = {"added": len(new - old), "removed": len(old - new), "kept": len(old & new)}
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count)


def _shown(value: Any) -> str:
    if value is None:
        return "(not set)"
    text = value if isinstance(value, str) else json.dumps(value)
    text = re.sub(r"(?<=://)[^/@\s]+@", "", text)  # a URL may hold a password
    return f"({len(text)} characters)" if "\n" in text or len(text) > _LONGEST_SHOWN else text


def _notes(old: Revision, new: Revision) -> Iterator[str]:
    overruled = [name for name in new.flags if name in new.file]
    if overruled:
        yield (
            f"A flag or variable of `kvrelay serve` overrules the file's {', '.join(overruled)}, "
            "until the file changes that value."
        )
    before, after = old.settings, new.settings
    if kept := [
        name for name in after.model_names[1:] if name in before.model_names and new.names != old.names
    ]:
        yield f"Requests for {', '.join(kept)} go to the new model."
    if lost := [name for name in before.model_names if name not in after.model_names]:
        yield f"Requests for {', '.join(lost)} will be refused. To keep a name, list it in served_model_name."
    if before.guards_inference and not after.guards_inference:
        yield "No key is left, so everyone who reaches the port can generate."
