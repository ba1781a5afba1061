"""Turns the cluster's settings into flags and KVRELAY_* variables."""

from __future__ import annotations

import functools
import inspect
import os
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.api.admin_client import AdminClient
from kvrelay_common.auth import secret_from_environment
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.settings.cluster import (
    CLIENT_SETTINGS,
    LIST_SETTINGS,
    SECRET_SETTINGS,
    SETTING_ORDER,
    TABLE_SETTINGS,
    ClusterSettings,
    ServeSettings,
    check_settings,
    flag_of,
    read_settings,
)

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[
    str, typer.Option(envvar="KVRELAY_URL", help="The coordinator's HTTP address. Commas join several.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelArgument = Annotated[
    str | None,
    typer.Argument(envvar="KVRELAY_MODEL", help=ClusterSettings.model_fields["model"].description),
]
_Config = Annotated[
    Path | None,
    typer.Option(envvar="KVRELAY_CONFIG", metavar="FILE", help="A cluster file. Flags and variables win."),
]

_SWITCH_TYPES = (bool, bool | None)
_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
}

_Command = Callable[..., None]


def with_settings(without: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Gives a command one flag for each setting, and passes it them together as `settings`.

    That parameter's type says which settings there are. Of a cluster file, the command gets the keys that
    it has flags for. If it has a `model` parameter of its own, it gets no --model, and that value is used.
    If it has a `config` parameter, it gets the file's path there.
    """

    def decorate(command: _Command) -> _Command:
        hints = typing.get_type_hints(command, include_extras=True)
        own = [each for each in _parameters(command, without="settings") if each.name != "config"]
        kind = hints["settings"]
        names = sorted(kind.model_fields.keys() - {*without, *hints}, key=SETTING_ORDER.index)
        switches = [name for name in names if kind.model_fields[name].annotation in _SWITCH_TYPES]

        def run(config: Path | None, **values: Any) -> None:
            given = {name: given_value(name, values.pop(name)) for name in names}
            given |= {name: False for name in switches if values.pop(f"no_{name}")}
            if "model" in values:
                given["model"] = values["model"]
            if config:
                from kvrelay.launch.cluster_file import overridden, read_cluster_file

                from_file = {name: each for name, each in read_cluster_file(config).items() if name in given}
                given = overridden(from_file, given)
            if "config" in hints:
                values["config"] = config
            command(**values, settings=check_settings(kind, given))

        config = inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_Config)
        return _standing_for(command, run, [*own, config, *map(_flag, names), *map(_off_flag, switches)])

    return decorate


def with_flags_of(group: type, name: str) -> Callable[[_Command], _Command]:
    """Gives a command one flag for each field of a dataclass, and passes it the instance as `name`."""

    def decorate(command: _Command) -> _Command:
        flags = [each.replace(kind=each.KEYWORD_ONLY) for each in _parameters(group)]

        def run(**values: Any) -> None:
            given = group(**{flag.name: values.pop(flag.name) for flag in flags})
            command(**values, **{name: given})

        return _standing_for(command, run, [*_parameters(command, without=name), *flags])

    return decorate


def _parameters(source: Callable[..., object], without: str = "") -> list[inspect.Parameter]:
    hints = typing.get_type_hints(source, include_extras=True)
    return [
        parameter.replace(annotation=hints[name])
        for name, parameter in inspect.signature(source).parameters.items()
        if name != without
    ]


def _standing_for(command: _Command, run: _Command, parameters: list[inspect.Parameter]) -> _Command:
    functools.update_wrapper(run, command)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def with_admin_client(command: _Command) -> _Command:
    """Gives a command --url and the flags for keys and TLS, and passes it the client that they make."""
    parameters = _parameters(command, without="admin")
    parameters.append(
        inspect.Parameter("url", inspect.Parameter.KEYWORD_ONLY, default=DEFAULT_URL, annotation=Url)
    )
    parameters += map(_flag, CLIENT_SETTINGS)

    def run(url: str, **values: Any) -> None:
        settings = read_settings(**{name: given_value(name, values.pop(name)) for name in CLIENT_SETTINGS})
        command(**values, admin=AdminClient(url, client_access(settings)))

    return _standing_for(command, run, parameters)


def client_access(settings: ClusterSettings) -> ClientAccess:
    return ClientAccess.resolve(settings.api_key, settings.admin_key, settings.ssl_ca_certs)


def _variable(name: str) -> str:
    return f"KVRELAY_{name.upper()}"


def _only_if_typed(context: typer.Context, parameter: typer.CallbackParam, value: Any) -> Any:
    source = context.get_parameter_source(parameter.name or "")
    return value if source and source.name == "COMMANDLINE" else None


def given_value(name: str, value: Any) -> Any:
    """Reads the variables that typer would misread: it ignores empty ones, and splits lists at spaces."""
    if name in (*LIST_SETTINGS, *TABLE_SETTINGS):
        value = tuple(value) if value else None
    if value is None and name in SECRET_SETTINGS:
        return secret_from_environment(_variable(name))
    if value is None and name in (*LIST_SETTINGS, *TABLE_SETTINGS):
        return os.environ.get(_variable(name)) or None
    return value


def _off_flag(name: str) -> inspect.Parameter:
    """Overrides a cluster file's `true`. In the help it would take a column, and cut other flags short."""
    annotation = Annotated[bool, typer.Option(flag_of(f"no_{name}"), hidden=True)]
    return inspect.Parameter(
        f"no_{name}", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=annotation
    )


def _flag(name: str) -> inspect.Parameter:
    """Values stay text until pydantic reads them, so a bad one gets the same message from any source."""
    field = ServeSettings.model_fields[name]
    is_switch, is_repeatable = field.annotation in _SWITCH_TYPES, name in (*LIST_SETTINGS, *TABLE_SETTINGS)
    option = typer.Option(
        flag_of(name),
        *_SHORT_FLAGS.get(name, ()),
        envvar=_variable(name),
        callback=_only_if_typed if is_repeatable or name in SECRET_SETTINGS else None,
        help=field.description,
        show_default=isinstance(field.default, str | int | float) and not is_switch and str(field.default),
        show_envvar=False,
        metavar=None if is_switch else "VALUE",
        rich_help_panel="Settings (each is also a KVRELAY_* variable)",
    )
    kind = bool | None if is_switch else list[str] | None if is_repeatable else str | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )
