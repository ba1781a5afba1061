"""The formats of the common families, under the names of vLLM's parsers.

A template's own format is learned by probing. These tables add the other spellings that a family's models
write, serve templates that render no calls, and give --tool-call-parser and --reasoning-parser their values.
"""

from __future__ import annotations

from dataclasses import replace

from coordinator.frontend.chat.reply_format import HERMES, KEY, NAME, THINK, CallFormat, ReasoningFormat
from kvrelay_proto.errors import StartupError

Family = tuple[CallFormat, ...]


def _tagged(call: CallFormat, opening: str, closing: str, gap: str = "\n") -> CallFormat:
    """Each call stands between tags of its own."""
    return replace(call, opening=opening, between=closing + gap + opening, closing=closing)


def _listed(opening: str, closing: str = "") -> CallFormat:
    """The calls are one JSON array."""
    return replace(HERMES, opening=f"{opening}[", between=", ", closing=f"]{closing}")


def _section(call: CallFormat, outer: tuple[str, str], inner: tuple[str, str], gap: str = "") -> CallFormat:
    """Each call stands between the inner tags, and all of them between the outer ones."""
    return replace(
        call, opening=outer[0] + inner[0], between=inner[1] + gap + inner[0], closing=inner[1] + outer[1]
    )


def _dsml(section: str) -> CallFormat:
    call = replace(
        _INVOKE,
        key_open='\n<｜DSML｜parameter name="',
        value_open='" string="true">',
        json_open='" string="false">',
        value_close="</｜DSML｜parameter>",
    )
    outer = f"\n\n<｜DSML｜{section}>", f"\n</｜DSML｜{section}>"
    return _section(call, outer, ('\n<｜DSML｜invoke name="', "\n</｜DSML｜invoke>"))


def _gemma(opening: str, closing: str, quote: str) -> Family:
    call = CallFormat("", NAME, arguments="keywords", value_open=":", separator=",", quote=quote)
    return (_tagged(replace(call, sorts_keys=True), f"{opening}call:", closing, gap=""),)


def _glm(gap: str) -> Family:
    call = CallFormat(
        "",
        NAME,
        arguments="tags",
        key_open=f"{gap}<arg_key>",
        value_open=f"</arg_key>{gap}<arg_value>",
        value_close="</arg_value>",
    )
    return (_tagged(call, "<tool_call>", f"{gap}</tool_call>", gap),)


_FUNCTION = CallFormat(
    "",
    "{name}>",
    arguments="tags",
    key_open="\n<parameter=",
    value_open=">\n",
    value_close="\n</parameter>",
)
_INVOKE = CallFormat(
    "",
    '{name}">',
    arguments="tags",
    key_open='\n<parameter name="',
    value_open='">',
    value_close="</parameter>",
)
_PYTHON = CallFormat("[", NAME, "", ", ", "]", arguments="keywords", value_open="=", separator=", ")
_LLAMA = CallFormat("", '{"name": "{name}", "parameters": ', "}", between="; ")
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_M3 = "]<]minimax[>["
_KIMI = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI_CALL = CallFormat("", "{name}:{index}<|tool_call_argument_begin|>")

LLAMA: Family = (
    _LLAMA,
    replace(_LLAMA, opening="<|python_tag|>"),
    replace(_LLAMA, opening="<|python_start|><|python_end|>", between=""),
    replace(_LLAMA, opening="<|python_start|>", between="", closing="<|python_end|>"),
    _PYTHON,
    replace(_PYTHON, opening="<|python_start|>[", closing="]<|python_end|>"),
)
# The template puts the recipient before the channel, and the model puts it after.
HARMONY: Family = (
    CallFormat("<|channel|>commentary to=functions.", "{name} <|constrain|>json<|message|>"),
    CallFormat("<|channel|>commentary to=functions.", "{name}{any}<|message|>"),
    CallFormat("<|channel|>commentary to=", "{name}{any}<|message|>"),
    CallFormat("<|channel|>analysis to=functions.", "{name}{any}<|message|>"),
    CallFormat(" to=functions.", "{name}<|channel|>{any}<|message|>"),
)
# Qwen3-Coder often leaves out the first tag.
_QWEN_XML: Family = (
    _tagged(_FUNCTION, "<tool_call>\n<function=", "\n</function>\n</tool_call>"),
    _tagged(_FUNCTION, "<function=", "\n</function>\n</tool_call>"),
)
_MISTRAL: Family = (
    *(
        _tagged(CallFormat("", head), "[TOOL_CALLS]", "", gap="")
        for head in ("{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]", NAME)
    ),
    _listed("[TOOL_CALLS]"),
)

CALL_FORMATS: dict[str, Family] = {
    "deepseek_v3": (
        _section(
            CallFormat("", "{name}\n```json\n"),
            _DEEPSEEK,
            ("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```<｜tool▁call▁end｜>"),
            gap="\n",
        ),
    ),
    "deepseek_v31": (
        _section(
            CallFormat("", "{name}<｜tool▁sep｜>"),
            _DEEPSEEK,
            ("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
        ),
    ),
    "deepseek_v32": (_dsml("function_calls"),),
    "deepseek_v4": (_dsml("tool_calls"),),
    "kimi_k2": (
        _section(_KIMI_CALL, _KIMI, ("<|tool_call_begin|>functions.", "<|tool_call_end|>")),
        _section(_KIMI_CALL, _KIMI, ("<|tool_call_begin|>", "<|tool_call_end|>")),
    ),
    "minimax_m2": (
        _section(
            _INVOKE, ("<minimax:tool_call>", "\n</minimax:tool_call>"), ('\n<invoke name="', "\n</invoke>")
        ),
    ),
    "minimax_m3": (
        _section(
            CallFormat(
                "",
                '{name}">',
                arguments="tags",
                key_open=f"{_M3}<",
                value_open=">",
                value_close=f"{_M3}</{KEY}>",
                item_key="item",
            ),
            (f"{_M3}<tool_call>", f"\n{_M3}</tool_call>"),
            (f'\n{_M3}<invoke name="', f"{_M3}</invoke>"),
        ),
    ),
    "seed_oss": (
        _tagged(
            replace(_FUNCTION, value_open=">", value_close="</parameter>"),
            "<seed:tool_call>\n<function=",
            "\n</function>\n</seed:tool_call>",
        ),
    ),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "step3p5"), _QWEN_XML),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "openai": HARMONY,
    "mistral": _MISTRAL,
    **dict.fromkeys(("hermes", "granite4", "ernie45", "qwen3_json"), (HERMES,)),
    "granite": (_listed("<|tool_call|>"), _listed("<tool_call>"), _listed("")),
    "longcat": (_tagged(HERMES, "<longcat_tool_call>\n", "\n</longcat_tool_call>"),),
    **dict.fromkeys(("jamba", "hunyuan_a13b"), (_listed("<tool_calls>", "</tool_calls>"),)),
    "internlm": (_tagged(_LLAMA, "<|action_start|><|plugin|>\n", "<|action_end|>"),),
    "granite-20b-fc": (_tagged(HERMES, "<function_call> ", ""),),
    "phi4_mini_json": (_listed("functools"),),
    "lfm2": (replace(_PYTHON, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),),
    "olmo3": (replace(_PYTHON, opening="<function_calls>", between="\n", closing="</function_calls>"),),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), LLAMA[-2:]),
    "xlam": (_listed(""),),
}

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "openai_gptoss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        framing=(
            *("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>{any}<|message|>"),
            *("<|start|>assistant", "<|end|>", "<|call|>", "<|return|>"),
        ),
    ),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    **dict.fromkeys(
        ("cohere_command3", "cohere_command4"), ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>")
    ),
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "holo2"), THINK),
    **dict.fromkeys(("kimi_k2", "mimo", "minimax_m2", "minimax_m2_append_think", "nemotron_v3"), THINK),
    **dict.fromkeys(("deepseek_v41", "minicpmv", "olmo3", "qwen3", "step3", "step3p5"), THINK),
    "minimax_m3": ReasoningFormat("<mm:think>", "</mm:think>", closes_unopened=True),
    "hunyuan_a13b": replace(THINK, answer_tags=("<answer>", "</answer>")),
    "ernie45": replace(THINK, answer_tags=("<response>", "</response>")),
}

# vLLM's other parsers. Their names are accepted, and leave the format to the probing.
_PROBED_PARSERS = frozenset((
    "apertus", "cohere_command3", "cohere_command4", "deepseek_v41", "dots", "gigachat3", "hf", "hy_v3",
    "granite_thinking_parser", "hy_v4", "inkling", "k2_horizon", "kimi_k3", "ling3", "minicpm5",
    "mimo", "muse_glimmer", "plamo3", "poolside_v1", "solar_open2", "step3",
))  # fmt: skip


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, CALL_FORMATS),
        ("--reasoning-parser", reasoning_parser, REASONING_FORMATS),
    ):
        if name and name not in known and name not in _PROBED_PARSERS:
            raise StartupError(
                f"{flag} has no format named {name!r}. Leave it out, and kvrelay learns the format from the "
                f"chat template. Or use one of: {', '.join(sorted(known))}."
            )
