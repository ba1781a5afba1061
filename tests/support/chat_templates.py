"""Small chat templates that write calls and reasoning in the formats of the common families."""

from dataclasses import dataclass

_FRAME = """\
{%- macro text(value) %}{{ value if value is string else value | tojson }}{% endmacro %}
MACROS
{%- for tool in tools or [] %}(tool){{ tool.function.description + (tool.function | tojson) }}{% endfor %}
{%- for message in messages %}({{ message.role }}){% if message.role == 'assistant' %}REPLY
{%- else %}{{ message.tool_call_id }}{{ message.content }}{% endif %}</s>{% endfor %}
{%- if add_generation_prompt %}(assistant)PROMPT{% endif %}"""


@dataclass(frozen=True)
class Family:
    """Each text is Jinja. `call` has `f` for the function, and `c` for the call."""

    call: str
    special: tuple[str, ...]
    section: tuple[str, str] = ("", "")
    between: str = ""
    reasoning: tuple[str, str] | None = None
    prompt: str = ""
    macros: str = ""
    reply: str = ""

    @property
    def template(self) -> str:
        thought = ""
        if self.reasoning:
            thought = (
                "{% if message.thinking %}" + "{{ message.thinking }}".join(self.reasoning) + "{% endif %}"
            )
        calls = (
            "{% for c in message.tool_calls %}{% set f = c.function %}"
            f"{{% if not loop.first %}}{self.between}{{% endif %}}{self.call}{{% endfor %}}"
        )
        calls = f"{{% if message.tool_calls %}}{calls.join(self.section)}{{% endif %}}"
        reply = thought + (self.reply or "{{ message.content }}" + calls)
        # Jinja drops a newline that follows a block.
        parts = {"MACROS": self.macros, "REPLY": reply, "PROMPT": self.prompt}
        template = _FRAME
        for name, part in parts.items():
            template = template.replace(name, part.replace("\n", "{{ '\\n' }}"))
        return template


def _pairs(pair: str) -> str:
    return "{% for k, v in f.arguments.items() %}" + pair + "{% endfor %}"


_JSON = "{{ f.arguments | tojson }}"
_THINK = "<think>\n", "\n</think>\n\n"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_ONE = "{% if message.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}"
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
)
_KIMI = (
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
)

FAMILIES = {
    "hermes": Family(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _JSON + "}\n</tool_call>",
        ("<tool_call>", "</tool_call>"),
        between="\n",
        reasoning=_THINK,
        prompt="{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "llama3": Family(_ONE + '{"name": "{{ f.name }}", "parameters": ' + _JSON + "}", ()),
    "qwen_xml": Family(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        ("<tool_call>", "</tool_call>"),
        between="\n",
    ),
    "glm": Family(
        "<tool_call>{{ f.name }}"
        + _pairs("<arg_key>{{ k }}</arg_key><arg_value>{{ text(v) }}</arg_value>")
        + "</tool_call>",
        ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        reasoning=("<think>", "</think>"),
        prompt="<think>",
    ),
    "mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON,
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        reasoning=("[THINK]", "[/THINK]"),
    ),
    "mistral_ids": Family(
        _NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON,
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "mistral_array": Family(
        _NINE + '{"name": "{{ f.name }}", "arguments": ' + _JSON + ', "id": "{{ c.id }}"}',
        ("[TOOL_CALLS]",),
        section=("[TOOL_CALLS][", "]"),
        between=", ",
    ),
    # This one takes the arguments as text.
    "deepseek_v3": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        "{{ '' + f.arguments }}\n```<｜tool▁call▁end｜>",
        _DEEPSEEK,
        section=_DEEPSEEK[:2],
        between="\n",
    ),
    "deepseek_v31": Family(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>",
        _DEEPSEEK,
        section=_DEEPSEEK[:2],
    ),
    "deepseek_v32": Family(
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + _pairs(
            '<｜DSML｜parameter name="{{ k }}" string="{{ v is string | lower }}">'
            "{{ text(v) }}</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        ("｜DSML｜",),
        section=("\n\n<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
    ),
    # This one prints no name, only the id.
    "kimi": Family(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>",
        (*_KIMI, "<|tool_call_argument_begin|>"),
        section=_KIMI[:2],
    ),
    "minimax": Family(
        '<invoke name="{{ f.name }}">\n'
        + _pairs('<parameter name="{{ k }}">{{ text(v) }}</parameter>\n')
        + "</invoke>\n",
        ("<minimax:tool_call>", "</minimax:tool_call>"),
        section=("<minimax:tool_call>\n", "</minimax:tool_call>"),
        reasoning=_THINK,
        prompt="<think>\n",
    ),
    "minimax_m3": Family(
        ']<]minimax[>[<invoke name="{{ f.name }}">{{ xml(f.arguments) }}]<]minimax[>[</invoke>\n',
        ("]<]minimax[>[", "<tool_call>", "</tool_call>"),
        section=("]<]minimax[>[<tool_call>\n", "]<]minimax[>[</tool_call>"),
        reasoning=("<mm:think>", "</mm:think>"),
        macros="{% macro tag(k, v) %}]<]minimax[>[<{{ k }}>{{ xml(v) }}]<]minimax[>[</{{ k }}>{% endmacro %}"
        "{% macro xml(v) %}{% if v is mapping %}{% for k in v %}{{ tag(k, v[k]) }}{% endfor %}"
        "{% elif v is iterable and v is not string %}{% for x in v %}{{ tag('item', x) }}{% endfor %}"
        "{% else %}{{ text(v) }}{% endif %}{% endmacro %}",
    ),
    "gemma4": Family(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        reasoning=("<|channel>thought\n", "<channel|>"),
        macros='{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
        "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}"
        "{{ ',' if not loop.first }}{{ k }}:{{ value(x) }}"
        "{% endfor %}}{% elif v is iterable %}["
        "{% for x in v %}{{ ',' if not loop.first }}{{ value(x) }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
    ),
    # This one silently leaves out all calls but the first.
    "harmony": Family(
        "",
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
        reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        reply="{% if message.tool_calls %}{% set f = message.tool_calls[0].function %}"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON + "{% else %}"
        "<|channel|>final<|message|>{{ message.content }}{% endif %}",
        macros="(effort){{ reasoning_effort | default('medium') }}",
    ),
    "python": Family(
        "{{ f.name }}("
        + _pairs("{{ ', ' if not loop.first }}{{ k }}={{ [v] | string | trim('[]') if v is string else v }}")
        + ")",
        ("<calls>", "</calls>"),
        section=("<calls>[", "]</calls>"),
        between=", ",
    ),
    # No model writes this, so no table has it.
    "invented": Family(
        '<use n="{{ loop.index0 }}" tool="{{ f.name }}">'
        + _pairs("<set {{ k }} to>{{ text(v) }}</set>")
        + "</use>",
        ("<work>", "</work>", "<ponder>", "</ponder>"),
        section=("<work>", "</work>"),
        reasoning=("<ponder>", "</ponder>"),
    ),
}
