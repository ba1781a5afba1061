"""Tokenizers and chat templates in the styles of models that the tests cannot download."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

# Hermes-style calls, and reasoning that the model opens unless it is switched off or opened for it.
QWEN_STYLE_TEMPLATE = """\
{%- if tools %}[system]Tools: {{ tools | tojson }} Call them inside <tool_call></tool_call>.</s>{% endif %}
{%- for message in messages %}[{{ message.role }}]{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
{%- if enable_thinking is false %}{{ '<think></think>\\n\\n' }}
{%- elif open_thinking %}{{ '<think>\\n' }}{% endif %}
{%- endif %}"""

LLAMA_STYLE_TEMPLATE = """\
{{- bos_token }}{% if mood %}{{ raise_exception('no such mood') }}{% endif %}
{%- if tools %}[system]Answer {"name": name, "parameters": values} to use {{ tools | tojson }}</s>{% endif %}
{%- for message in messages %}
{%- if 'tool_calls' in message and message.tool_calls | length != 1 %}{{ raise_exception('one call a turn') }}
{%- endif %}[{{ message.role }}]{{ message.content }}</s>
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""

UNKNOWN_STYLE_TEMPLATE = (
    "{% if tools %}[FUNCTIONS]{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}"
)

PADDING_IDS = 8


def write_sentencepiece_style(
    folder: Path, template: str | None, special: Sequence[str] = (), **generation_config: object
) -> Path:
    """Like Llama 2's: spaces are "▁", a BOS is added, and unknown characters fall back to bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("你", "好")]
    tokens = [
        *("<unk>", "<s>", "</s>"),
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcdefghijklmnopqrstuvwxyz你好",
        *(left + right for left, right in merges),
    ]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|python_tag|>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {"vocab_size": tokenizer.get_vocab_size() + PADDING_IDS, "eos_token_id": 2},
        "generation_config.json": generation_config,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": template,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
