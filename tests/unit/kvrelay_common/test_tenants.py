import json

import pytest

from kvrelay.launch.cluster_file import read_cluster_file
from kvrelay.launch.secrets import with_made_secrets
from kvrelay_common.settings.cluster import read_settings
from kvrelay_common.settings.tenants import key_hash
from kvrelay_proto.errors import StartupError
from tests.support.commands import kvrelay_here

ONE, TWO = key_hash("one"), key_hash("two")
TEAMS = f"""version: 1
teams:
  Search-EU: &usual
    keys: {ONE.upper()}
    weight: 2.5
    Tokens-per-minute: 1e6

  007:
    <<: *usual
    keys: [{TWO}]
  no:
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_at_once_and_travels_as_json(tmp_path, encoding):
    (file := tmp_path / "teams.yaml").write_bytes(TEAMS.replace("\n", "\r\n").encode(encoding))
    settings = read_settings(tenants=str(file), host="0.0.0.0")
    file.unlink()
    teams = settings.tenants.teams
    assert {name: (team.keys, team.weight, team.tokens_per_minute) for name, team in teams.items()} == {
        "Search-EU": ((ONE,), 2.5, 1e6),
        "007": ((TWO,), 2.5, 1e6),
        "no": ((), 1, None),
    }
    assert read_settings(**json.loads(json.dumps(settings.model_dump(exclude_unset=True)))) == settings
    assert with_made_secrets(settings).admin_key


def test_a_cluster_file_names_the_file_or_holds_it(tmp_path):
    (tmp_path / "teams.yaml").write_text(TEAMS)
    (cluster := tmp_path / "cluster.yaml").write_text("tenants: teams.yaml")
    named = read_settings(**read_cluster_file(cluster))
    cluster.write_text("tenants:\n" + "".join(f"  {line}\n" for line in TEAMS.splitlines()))
    assert named.tenants and read_settings(**read_cluster_file(cluster)) == named
    assert "Search-EU" in kvrelay_here("config", "check", cluster)
    cluster.write_text("tenants:\n")  # a template that left them out must not open the cluster
    with pytest.raises(StartupError, match="line 1: tenants"):
        read_cluster_file(cluster)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must have `teams:`"),
        ("teams: {}", "must have `teams:`"),
        ("a: {weight: 1}", "must have `teams:`"),
        ("version: 2\nteams: {a: {}}", "reads version 1"),
        ("teams: {a: {keys: [s3cret]}}", "keys of a must be hashes"),
        ("teams: {a: s3cret}", "team a must hold keys and values"),
        ("teams:\n  a: {keys: s3cret\n", "Line 3 is not valid YAML"),
        ("teams:\n\ta: {}", "Line 2 is not valid YAML. Indent with spaces"),
        ("teams: {a: {wieght: 1}}", "nearest is 'weight'"),
        ("teams: {a: {weight:2}}", "a space after each colon"),
        ("teams: {a: {tokens_per_minute: 100,000}}", "no comma in a number"),
        (f"teams: {{a: {{keys: {ONE}, {TWO}}}}}", "several keys in brackets"),
        ("teams: {a: {weight: 1, Weight: 2}}", "given twice"),
        ("teams:\n  a:\nb:", "must have `teams:`"),
        ("teams: {a: {weight: 0}}", "weight of a must be greater"),
        ("teams: {a: {weight: .nan}}", "weight of a must be"),
        ("teams: {a: {requests_per_minute: lots}}", "requests_per_minute of a must be a valid number"),
        ("teams: {'a:b': {}}", "Rename 'a:b'"),
        ("teams:\n  a: {}\n  a: {}", "Line 3 repeats a name"),
        (f"teams: {{a: {{keys: '{ONE}'}}, b: {{keys: '{ONE}'}}}}", "a and b have the same key"),
        ("teams: &t {a: *t}", "must be a single value"),
    ],
)
def test_a_fault_is_named_and_no_key_is_shown(tmp_path, text, words):
    (file := tmp_path / "teams.yaml").write_text(text)
    with pytest.raises(StartupError, match=f"--tenants is .*{words}") as caught:
        read_settings(tenants=str(file))
    assert "s3cret" not in str(caught.value)


def test_the_key_command_makes_a_key_or_hashes_one(tmp_path):
    made = json.loads(kvrelay_here("key", "--json"))
    assert made["hash"] == key_hash(made["key"]) and made["key"] not in kvrelay_here("key")
    (file := tmp_path / "key").write_bytes(f"{made['key']}\r\n".encode("utf-16"))
    assert kvrelay_here("key", "--from", file) == f"hash: {made['hash']}\n"
