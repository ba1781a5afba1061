"""Cluster files: what they mean, what wins over them, and how their faults are reported."""

import json
import textwrap

import pytest
import typer
from typer.testing import CliRunner

from kvrelay.cli import serve
from kvrelay.cli.main import app
from kvrelay.launch import placement
from kvrelay.launch.cluster_file import json_schema, read_cluster_file
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import RelayError, StartupError

SAMPLE = """\
version: 1
model: some/model
revision: 0123456
split: always
enforce_eager: true
max_num_seqs: 8
port_range: 20000-20099
pools:
  prompt:
    resources: {GPU: 0.5, FastDisk: 1}
    max_num_seqs: 4
    kv_blocks: 100
"""


@pytest.fixture
def written(tmp_path):
    def write(content):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write


@pytest.fixture
def served(monkeypatch):
    """The settings that `kvrelay serve` would start with."""
    started = []
    monkeypatch.setattr(serve, "_run_coordinator", lambda settings, nodes: started.append(settings))

    def run(*arguments, **variables):
        CliRunner().invoke(app, ["serve", *map(str, arguments)], env=variables, catch_exceptions=False)
        return started.pop()

    return run


def test_flags_win_over_variables_and_those_over_the_file(written, served):
    config = ("--config", written(SAMPLE))
    settings = served(*config)
    assert (settings.model, settings.revision, settings.enforce_eager) == ("some/model", "0123456", True)
    assert settings.port_range == (20000, 20099)
    assert [settings.for_pool(role).max_num_seqs for role in ("prompt", "decode")] == [4, 8]

    variables = {"KVRELAY_SPLIT": "never", "KVRELAY_MAX_NUM_SEQS": "2", "KVRELAY_MODEL": "from/variable"}
    settings = served(*config, **variables)
    assert (settings.model, settings.split) == ("from/variable", "never")
    assert (settings.for_pool("prompt").max_num_seqs, settings.for_pool("prompt").kv_blocks) == (2, 100)

    flags = ("from/flag", "--split", "auto", "--no-enforce-eager", "--pools", "{decode: {max_num_seqs: 1}}")
    settings = served(*flags, KVRELAY_CONFIG=str(config[1]), **variables)
    assert (settings.model, settings.split, settings.enforce_eager) == ("from/flag", "auto", False)
    assert [settings.for_pool(role).max_num_seqs for role in ("prompt", "decode")] == [2, 1]


def test_every_flag_of_serve_is_a_key_and_a_variable():
    keys = set(json.loads(json_schema())["properties"]) - {"version"}
    parameters = typer.main.get_command(app).commands["serve"].params
    shown = {each.name: each.envvar for each in parameters if not getattr(each, "hidden", False)}
    assert shown == {name: f"KVRELAY_{name.upper()}" for name in {*keys, "config"}}


def test_the_local_launcher_gives_each_pool_its_settings(written):
    settings = ServeSettings(**read_cluster_file(written(SAMPLE + "device: cpu\n")))
    plans = placement.plan_nodes(settings, "127.0.0.1:1")
    assert [(plan.host.role, plan.engine.max_num_seqs, plan.engine.kv_blocks) for plan in plans] == [
        ("prompt", 4, 100),
        ("decode", 8, None),
    ]
    assert all(plan.host.ports == range(20000, 20100) for plan in plans)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("max_num_seqs", "Max-Num-Seqs").replace("always", "Always").replace("GPU", "gpu"),
        SAMPLE.replace("version: 1\n", "---\napi_key: null\nkv_cache_dtype:\n").replace("true", "yes"),
        SAMPLE.replace("20000-20099", "[20000, 20099]"),
        SAMPLE.replace("    kv_blocks: 100", "    <<: {kv_blocks: 100, max_num_seqs: 9}"),
        SAMPLE.replace(" ", "\xa0"),
    ],
    ids=["windows", "utf-16", "spelling", "no-version", "list", "merge", "web-page"],
)
def test_a_file_reads_the_same_however_it_was_saved(written, content):
    expected = ServeSettings(**read_cluster_file(written(SAMPLE)))
    assert ServeSettings(**read_cluster_file(written(content))) == expected
    assert expected.pools.prompt.resources == {"GPU": 0.5, "FastDisk": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: m\nkv_block: 3", "line 2: there is no setting 'kv_block'. The nearest is 'kv_blocks'"),
        ("\n\nsplit: allways", "line 3: split is 'allways'.* The nearest is 'always'"),
        ("device: gpu", "The nearest is 'cuda'"),
        ("port: 99999\nprompt_nodes: two", "(?s)line 1: port is '99999'.*line 2: prompt_nodes is 'two'"),
        ("pools:\n  decoder: {kv_blocks: 1}", "line 2: .*'decoder' in pools. The nearest is 'decode'"),
        ("pools:\n  decode:\n    max_seqs: 1", "line 3: .* in pools.decode. The nearest is 'max_num_seqs'"),
        ("pools:\n  decode:\n    kv_blocks: 0", "line 3: pools.decode.kv_blocks is '0'"),
        ("pools:\n  decode:\n    dtype: half", "line 3: 'dtype' cannot be set in pools.decode"),
        ("pools:\n  decode:\n    nodes: 2", "Set decode_nodes at the top"),
        ("pools:\n  decode:\n    resources: {GPU: 2}", "line 3: .*GPU must be at most 1"),
        ("pools:\n  - decode", "line 1: pools .* must hold keys and values"),
        ("port_range: 9-1", "line 1: port_range is '9-1'. It must be FIRST-LAST"),
        ("port: 1\nPort: 2", "line 2: port is also on line 1"),
        ("version: 2\nnew_key: 1", "line 1: the version is '2'.*upgrade"),
        ("pools:\n\tdecode: {}", "line 2: .*Indent with spaces"),
        ("model: m\napi_key:hunter2\nport: 1", "line 2: .*a space after the colon"),
        ("model: m\nadmin_key: [hunter2]", "line 2: admin_key must be text"),
        ("model: m\napi_key:", "line 2: api_key is empty"),
        ("model: m\napi_key: [hunter2, ' ']", "line 2: api_key is empty"),
        ("host:\n  api_key: hunter2", "line 1: host is a table"),
        ("pools: &loop {decode: *loop}", "must be a single value"),
        ("# nothing", "has no settings"),
        (b"model: \xff", "not UTF-8"),
    ],
)
def test_a_fault_is_reported_with_its_place(written, content, message):
    with pytest.raises((StartupError, RelayError), match=message) as raised:
        read_cluster_file(written(content))
    assert "cluster.yaml" in str(raised.value) and "hunter2" not in str(raised.value)


def test_relative_paths_start_at_the_file(written, tmp_path):
    (tmp_path / "weights").mkdir()
    values = read_cluster_file(written("model: weights\ntls_dir: certs\nprofiler_dir: /traces"))
    assert list(values.values()) == [str(tmp_path / "weights"), str(tmp_path / "certs"), "/traces"]


def test_check_prints_what_was_read_without_secrets(written):
    shown = CliRunner().invoke(app, ["config", "check", str(written(SAMPLE + "api_key: hunter2"))]).stdout
    assert "revision: '0123456'" in shown and "api_key: (not shown)" in shown and "hunter2" not in shown


def test_check_refuses_bounds_that_serve_would(written):
    path = written("version: 1\nmin_decode_nodes: 3\nmax_decode_nodes: 2\n")
    with pytest.raises(StartupError, match="is 3, above"):
        CliRunner().invoke(app, ["config", "check", str(path)], catch_exceptions=False)


def test_check_accepts_a_file_that_leaves_a_limit_to_a_flag(written):
    path = written("version: 1\nautoscale: true\nmax_prompt_nodes: 2\n")
    checked = CliRunner().invoke(app, ["config", "check", str(path)], catch_exceptions=False)
    assert checked.stdout == "version: 1\nautoscale: true\nmax_prompt_nodes: 2\n"
    assert "also needs --max-decode-nodes N." in checked.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "no model is named"),
        (("m", "--detach"), "--detach works only on Ray"),
        (("m", "--pools", "{decode: {kv_blocks: x}}"), "decode.kv_blocks in --pools is 'x'"),
        (("m", "--ray-address", "local"), "the head's HOST:PORT|needs Ray"),
        (("m", "--ray-address", "auto", "--host", "0.0.0.0"), "needs a cluster token"),
    ],
)
def test_serve_refuses_what_cannot_work(arguments, message):
    with pytest.raises(StartupError, match=message):
        CliRunner().invoke(app, ["serve", *arguments], catch_exceptions=False)
