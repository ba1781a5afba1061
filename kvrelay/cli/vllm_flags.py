"""Reads a command line as vLLM does, and reports everything that is wrong with it at once.

vLLM takes underscores for hyphens, abbreviations, short forms, several values after one flag, and
`--flag.key value` for a member of a JSON argument.
"""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from coordinator.frontend.chat.known_formats import check_parser_names
from kvrelay.cli.options import given_value
from kvrelay.launch.secrets import check_reach
from kvrelay_common.presets import PRESETS
from kvrelay_common.settings import vllm_options
from kvrelay_common.settings.cluster import LIST_SETTINGS, ServeSettings, check_settings
from kvrelay_common.settings.types import flag_of, merged
from kvrelay_proto.errors import StartupError

_SHORT_FORMS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "dc": "diffusion_config",
    "asc": "api_server_count",
    "O": "optimization_level",
    "h": "help",
}
_FLAG = re.compile(r"--?[A-Za-z]")
_TRUTH = {"true": True, "false": False}


class VllmFlagsCommand(TyperCommand):
    """A command with a MODEL argument and settings, which also takes the flags of `vllm serve`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = (
            (flag, getattr(option, "is_flag", False))
            for option in self.get_params(ctx)
            for flag in option.opts
            if flag.startswith("--")
        )
        line = _Line({flag[2:].replace("-", "_"): is_switch for flag, is_switch in flags}, args)
        rest = super().parse_args(ctx, line.words)
        if line.problems:
            raise StartupError("\n".join([*line.problems, *self._other_problems(ctx.params)]))
        return rest

    def _other_problems(self, values: Mapping[str, Any]) -> list[str]:
        """What the command would report next, so that one round of changes is enough."""
        given = {name: given_value(name, values[name]) for name in values.keys() & ServeSettings.model_fields}
        problems = []
        for name in sorted(given):
            try:
                check_settings(ServeSettings, {name: given[name]})
            except StartupError as error:
                problems.append(str(error))
                del given[name]
        settings = check_settings(ServeSettings, given)
        try:
            check_parser_names(settings.tool_call_parser, settings.reasoning_parser)
        except StartupError as error:
            problems.append(str(error))
        if "api_key" in given and not values["config"]:  # a file could hold the key
            try:
                check_reach(settings)
            except StartupError as error:
                problems.append(str(error))
        return problems


class _Line:
    """`own` says of each of the command's flags whether it is a switch. `words` has only those flags."""

    def __init__(self, own: Mapping[str, bool], arguments: list[str]) -> None:
        self.words: list[str] = []
        self.problems: list[str] = []
        self._own = own
        self._left = list(arguments)
        self._models: list[str] = []
        # Each value of a list flag after its first, with the flag. The last may be the model instead.
        self._further: list[tuple[str, str]] = []
        self._others: dict[str, Any] = {}
        self._typed: dict[str, str] = {}
        while self._left:
            word = self._left.pop(0)
            if word == "--":
                self._models += self._left
                break
            if _FLAG.match(word):
                self._read_flag(word)
            else:
                self._models.append(word)
        self._translate_others()
        self._place_model()

    def _read_flag(self, word: str) -> None:
        typed, equals, attached = re.sub(r"^-O(?=[^=.])", "-O=", word).partition("=")
        typed, *keys = typed.split(".")
        name = self._name_of(typed)
        if name not in self._own and name.startswith("no_"):
            name, equals, attached = name.removeprefix("no_"), "=", "false"
        self._typed[name] = typed
        is_switch = self._own.get(name, name in vllm_options.SWITCHES)
        if equals:
            value = attached
        elif is_switch:  # older releases of vLLM let a word follow
            value = self._left.pop(0) if self._left and self._left[0].lower() in _TRUTH else "true"
        elif name in self._own or name == "model" or keys:
            if not self._left:
                self.problems.append(f"{typed} needs a value.")
                return
            value = self._left.pop(0)
        else:
            value = self._other_value(name)
        if keys:
            value = _nested(keys, value)
        if name == "model":
            self._models.append(value)
        elif name not in self._own:
            earlier = self._others.get(name) if keys else None
            self._others[name] = merged(earlier or {}, json.loads(value)) if keys else value
        elif not is_switch:
            self.words.append(f"{flag_of(name)}={value}")
            if name in LIST_SETTINGS and not equals:
                self._further += [(flag_of(name), each) for each in self._values()]
        elif value.lower() not in _TRUTH:
            self.problems.append(f"{typed} takes no value.")
        elif _TRUTH[value.lower()]:
            self.words.append(flag_of(name))
        elif f"no_{name}" in self._own:
            self.words.append(flag_of(f"no_{name}"))

    def _name_of(self, typed: str) -> str:
        name = typed.lstrip("-").replace("-", "_")
        known = {*self._own, *ServeSettings.model_fields, *vllm_options.NAMES}
        if name in known:
            return name
        if name in _SHORT_FORMS:
            return _SHORT_FORMS[name]
        longer = [each for each in known if each.startswith(name)]
        return longer[0] if len(longer) == 1 else name

    def _values(self) -> list[str]:
        values = []
        while self._left and self._left[0] != "--" and not _FLAG.match(self._left[0]):
            values.append(self._left.pop(0))
        return values

    def _other_value(self, name: str) -> str:
        """A word after an accepted value is the model. A flag that is refused may have any number."""
        first, *others = self._values() or ["true"]
        _, refused = vllm_options.from_vllm({name: first})
        if not refused:
            self._left[:0] = others
        return first

    def _translate_others(self) -> None:
        elsewhere = [name for name in self._others if name in ServeSettings.model_fields]
        settings, refused = vllm_options.from_vllm(
            {name: value for name, value in self._others.items() if name not in elsewhere}
        )
        for name, value in settings.items():
            if name in self._own:
                self.words.append(f"{flag_of(name)}={json.dumps(value)}")
            else:
                elsewhere.append(name)
        for name in elsewhere:
            other = "coordinator" if "role" in self._own else "node"
            self.problems.append(
                f"{self._typed.get(name, flag_of(name))} is not a flag of this command. Give it to "
                f"`kvrelay {other}` if `kvrelay {other} --help` lists it, or else use `kvrelay serve`."
            )
        for name, alternative in refused.items():
            typed = self._typed[name]
            if alternative:
                self.problems.append(vllm_options.refusal(name, typed, alternative))
            else:
                nearest = difflib.get_close_matches(name, [*self._own, *vllm_options.NAMES], 1, 0.75)
                fix = f"The nearest is {flag_of(nearest[0])}." if nearest else "Leave it out."
                self.problems.append(f"there is no flag {typed}. {fix}")

    def _place_model(self) -> None:
        if self._further and not self._models and self._is_model(self._further[-1][1]):
            self._models.append(self._further.pop()[1])
        self.words += [f"{flag}={value}" for flag, value in self._further]
        if len(set(self._models)) > 1:
            self.problems.append("more than one model is named. Give MODEL or --model, once.")
        self.words += ["--", *self._models[:1]]

    def _is_model(self, word: str) -> bool:
        """`--api-key KEY MODEL` ends with the model, unless a file or a variable could name it."""
        if "=" in word and self._further[-1][0] == "--lora-modules":
            return False
        if "KVRELAY_MODEL" in os.environ or "KVRELAY_CONFIG" in os.environ or "config" in self._typed:
            return "/" in word or word.lower() in PRESETS or word in {each.name for each in Path().iterdir()}
        return True


def _nested(keys: list[str], text: str) -> str:
    """`a.b 1` as the JSON of {"a": {"b": 1}}. After a key that ends in +, commas divide a list."""
    value: Any = text
    if keys[-1].endswith("+"):
        value = text.split(",")
    else:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
    for key in reversed(keys):
        value = {key.removesuffix("+"): value}
    return json.dumps(value)
