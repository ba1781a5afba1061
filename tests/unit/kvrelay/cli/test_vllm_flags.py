"""Command lines and files that were written for `vllm serve`."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from kvrelay.cli import serve
from kvrelay.cli.main import app
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import StartupError

YARN = {"rope_type": "yarn", "factor": 4.0}
TEMPLATE = "{% for each in messages %}é{{ each.content }}\n{% endfor %}"


@pytest.fixture
def served(monkeypatch):
    """The settings that a line sets."""

    def run(line, command="serve", **variables):
        started = []
        monkeypatch.setattr(serve, "_run_coordinator", lambda settings, nodes: started.append(settings))
        result = CliRunner().invoke(app, [command, *shlex.split(line)], env=variables, catch_exceptions=False)
        assert started, result.output
        values = started[0].model_dump(exclude_unset=True)
        assert ServeSettings(**json.loads(json.dumps(values))).model_dump(exclude_unset=True) == values
        return values

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "m -pp 2 -dp 4 -ep",
            {"pipeline_parallel_size": 2, "data_parallel_size": 4, "enable_expert_parallel": True},
        ),
        ("--model m -tp 2", {"tensor_parallel_size": 2}),
        ("-tp=4 --model=m -q fp8", {"tensor_parallel_size": 4, "quantization": "fp8"}),
        ("m --tensor-parallel 2 --max_model_len=32K", {"tensor_parallel_size": 2, "max_model_len": 32768}),
        (
            "m --max-model-len -1 --max-num-batched-tokens 8k",
            {"max_model_len": None, "max_num_batched_tokens": 8000},
        ),
        ("--trust-remote-code m --enable-chunked-prefill True -dcp 1 --no-enable-sleep-mode", {}),
        (
            "--enable-lora --max-lora-rank 32 --fully-sharded-loras --lora-modules a=b c=d m",
            {"enable_lora": True, "max_lora_rank": 32, "lora_modules": {"a": "b", "c": "d"}},
        ),
        ("m --disable-log-requests --limit-mm-per-prompt.image 0 --distributed-executor-backend mp", {}),
        ("m --enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        (
            "m --served-model-name a b --api-key k l --seed 0",
            {"served_model_name": ("a", "b"), "api_key": ("k", "l"), "seed": 0},
        ),
        ("--uvicorn-log-level warning m", {}),
        ("--rope-theta 1e6 m", {"hf_overrides": {"rope_theta": 1e6}}),
        (
            """m --default-chat-template-kwargs '{"enable_thinking": false}'""",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("--api-key k m", {"api_key": "k"}),
        ("--served-model-name a b --model m", {"served_model_name": ("a", "b")}),
        ("m --no-enable_prefix_caching", {"enable_prefix_caching": False}),
        (
            "m --enable-prefix-caching --load-format safetensors",
            {"enable_prefix_caching": True, "load_format": "auto"},
        ),
        (
            """m --allowed-origins '["https://A.example:443/", "*"]'""",
            {"allowed_origins": ("https://a.example", "*")},
        ),
        (f"m --rope-scaling '{json.dumps(YARN)}'", {"hf_overrides": {"rope_scaling": YARN}}),
        (
            "m --hf_overrides.rope_parameters.rope_type yarn --hf-overrides.rope_parameters.factor=4.0 "
            "--hf-overrides.architectures+ A,B",
            {"hf_overrides": {"rope_parameters": YARN, "architectures": ["A", "B"]}},
        ),
        (
            "m --generation-config vllm --num-gpu-blocks-override 9",
            {"generation_config": "vllm", "kv_blocks": 9},
        ),
    ],
)
def test_a_line_is_read_as_vllm_reads_it(served, line, expected):
    assert served(line) == {"model": "m", **expected}


def test_everything_that_is_wrong_is_reported_at_once(served):
    line = """m --enable-tower-connector-lora --logits-processors a b -dcp 2 -O3 --speculative-model m
        --hf-token hf_secret --no-enable-chunked-prefill --max-num-sesq 4
        --kv-cache-dtype fp8_e5m2 --hf-overrides {1} --host 0.0.0.0"""
    with pytest.raises(StartupError) as caught:
        served(line)
    problems = str(caught.value).splitlines()
    expected = [
        ("--enable-tower-connector-lora", "plain LoRA"),
        ("--logits-processors", "logit_bias"),
        ("-dcp", "--tensor-parallel-size"),
        ("-O", "--enforce-eager"),
        ("--speculative-model", "Use --speculative-config"),
        ("--hf-token", "HF_TOKEN"),
        ("--no-enable-chunked-prefill", "--max-num-batched-tokens"),
        ("--max-num-sesq", "--max-num-seqs"),
        ("--hf-overrides", "JSON"),
        ("--kv-cache-dtype", "'fp8'"),
        ("0.0.0.0", "--api-key"),
    ]
    for problem, (flag, alternative) in zip(problems, expected, strict=True):
        assert flag in problem and alternative in problem and "hf_secret" not in problem


@pytest.mark.parametrize(
    ("command", "line", "words"),
    [
        ("serve", "m --model other", "more than one model"),
        ("serve", "m --no-enable-prefix-cachng", "The nearest is --enable-prefix-caching"),
        ("serve", "m -tp", "-tp needs a value"),
        ("serve", "m --chat-template missing.jinja", "cannot read missing.jinja"),
        ("serve", "m --generation-config missing", "auto, vllm or a folder"),
        ("serve", "m --allowed-origins example.com", "a scheme and a host"),
        ("serve", "m --hf-overrides []", "a JSON object"),
        ("coordinator", "m -tp 2", "kvrelay node --help"),
        ("node", "m --role decode --no-enable-prefix-caching", "kvrelay coordinator --help"),
    ],
)
def test_a_bad_line_says_what_to_change(served, command, line, words):
    with pytest.raises(StartupError, match=words):
        served(line, command)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_variables_and_a_file_agree(served, tmp_path, encoding):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding, newline="\r\n")
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}', encoding)
    overrides = {"rope_theta": 1e6, "Nested": {"a": {"b": {"c": [1, None]}}}}
    given = {
        "chat_template": tmp_path / "chat.jinja",
        "generation_config": tmp_path,
        "tokenizer": tmp_path,
        "download_dir": tmp_path / "models",
        "hf_overrides": json.dumps(overrides),
        "allowed_origins": '["http://a", "http://b"]',
        "seed": 7,
    }
    flags = " ".join(f"--{name} {shlex.quote(str(value))}" for name, value in given.items())
    from_flags = served(f"m {flags} --no-enable-prefix-caching", "coordinator")
    assert (from_flags["chat_template"], from_flags["generation_config"]) == (TEMPLATE, {"top_k": 3})
    assert from_flags["hf_overrides"] == overrides
    variables = {f"KVRELAY_{name.upper()}": str(value) for name, value in given.items()}
    assert served("m", **variables, KVRELAY_ENABLE_PREFIX_CACHING="false") == from_flags
    (file := tmp_path / "config.yaml").write_text(
        """
        model: m
        chat-template: chat.jinja
        generation-config: .
        tokenizer: .
        download-dir: models
        rope-theta: 1e6
        hf-overrides: {Nested: {a: {b: {c: [1, null]}}}}
        allowed-origins: [http://a, http://b]
        seed: 7
        enable-prefix-caching: false
        trust-remote-code: true
        uvicorn-log-level: info
        """,
        encoding,
    )
    assert served(f"--config {file}") == from_flags
    assert served(f"--config {file} --served-model-name a b")["model"] == "m"


def test_a_file_lists_all_that_it_cannot_have(served, tmp_path):
    (file := tmp_path / "config.yaml").write_text(
        "model: m\nenable-sleep-mode: true\nswap-space: 4\nprot: 1\n"
    )
    with pytest.raises(
        StartupError, match=r"line 2: enable_sleep_mode.*\n.*line 3: swap_space.*\n.*line 4.*'port'"
    ):
        served(f"--config {file}")
