"""What a cluster file would change, and how that is shown."""

import json
import os

import pytest

from kvrelay.launch.changes.plan import make_plan, needs_new_node, with_access_of
from kvrelay.launch.changes.revisions import first_revision
from kvrelay.launch.cluster_file import plain_values, portable_values
from kvrelay_common.settings.changes import NEEDS, Needs
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_common.settings.sections import EngineSection, NodeSection, ServerSection
from kvrelay_common.settings.tenants import key_hash
from kvrelay_proto.errors import StartupError

FILE = {"model": "org/one", "prompt_nodes": 1, "decode_nodes": 1}


def running(file=FILE, sizes=(1, 1), **flags):
    first = first_revision(ServeSettings(**file | flags), plain_values(ServeSettings(**file)))
    first.sizes = dict(zip(("prompt", "decode"), sizes, strict=True))
    return first


def shown(plan):
    return {each.setting: each.change for each in plan.differences}


def test_every_setting_has_a_class():
    """A new setting goes into kvrelay_common/settings/changes.py."""
    assert NEEDS.keys() == ServeSettings.model_fields.keys()


def test_whatever_a_node_is_started_with_needs_new_nodes():
    for section in (EngineSection, NodeSection, ServerSection):
        for name in section.model_fields:
            assert NEEDS[name] & (Needs.NEW_NODES | Needs.NEW_VERSION | Needs.NEW_DEPLOYMENT), name


def test_the_same_file_changes_nothing_however_it_is_spelt_and_wherever_it_is_read(tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "a.yaml").write_text("model: weights\ndisk_cache_dir: kv\ndtype: bf16\n")
    (tmp_path / "b.yaml").write_text("Model: ./weights/\ndisk-cache-dir: ./kv\ndtype: bfloat16\n", "utf-16")
    monkeypatch.chdir(tmp_path)
    current = running({"model": "weights", "disk_cache_dir": "kv", "dtype": "bf16"})
    assert current.settings.model_names == ("weights",)
    monkeypatch.chdir("elsewhere")
    for name in ("a.yaml", "b.yaml"):
        plan = make_plan(current, portable_values(tmp_path / "elsewhere" / ".." / name), 2)
        assert (plan.differences, plan.notes, plan.goal.version) == ([], [], 0)


def test_no_secret_is_shown():
    teams = {"a": {"keys": [key_hash("hunter-a")]}, "b": {"keys": [key_hash("hunter-b")]}}
    old = FILE | {"api_key": "hunter-1", "admin_key": "hunter-2", "tenants": {"teams": teams}}
    teams = {"a": {"keys": [key_hash("hunter-c")], "weight": 2}, "c": {"keys": [key_hash("hunter-d")]}}
    new = FILE | {"api_key": ["hunter-1", "hunter-3"], "admin_key": "hunter-4", "tenants": {"teams": teams}}
    new |= {"cluster_token": "hunter-5", "otlp_traces_endpoint": "http://me:hunter-6@127.0.0.1:1/v1"}
    plan = make_plan(running(old), new, 2)
    assert shown(plan) == {
        "otlp_traces_endpoint": "(not set) -> http://127.0.0.1:1/v1",
        "cluster_token": "1 added",
        "api_key": "1 added, 1 kept",
        "tenants.a.keys": "1 added, 1 removed",
        "tenants.a.weight": "1.0 -> 2.0",
        "tenants.b": "removed",
        "tenants.c": "added",
        "admin_key": "1 added, 1 removed",
    }
    assert "hunter" not in repr(plan) and "sha256" not in repr(plan)
    keyed = with_access_of(running(old), plan.goal, 1)
    assert (keyed.given.admin_key, keyed.given.cluster_token, keyed.version) == ("hunter-4", None, 0)
    assert make_plan(keyed, new, 3).differences == plan.differences[:2]


def test_a_flag_stays_until_the_file_changes_that_setting_and_does_not_come_back():
    file = FILE | {"kv_blocks": 64, "port": 8000}
    current = running(file, kv_blocks=128, port=9000, api_key="from-a-variable")
    same = make_plan(current, file, 2)
    assert not same.differences and "overrules the file's kv_blocks, port" in same.notes[0]
    edited = make_plan(current, file | {"kv_blocks": 32, "api_key": "new"}, 2)
    assert shown(edited) == {"kv_blocks": "128 -> 32", "api_key": "1 added, 1 removed"}
    opened = make_plan(edited.goal, FILE | {"port": 8000}, 4)
    assert shown(opened) == {"kv_blocks": "32 -> (not set)", "api_key": "1 removed"}
    assert "everyone who reaches the port" in opened.notes[-1]


def test_made_secrets_stay_the_same():
    current = running(FILE | {"port": 0})
    keyed = make_plan(current, FILE | {"port": 0, "api_key": "one"}, 2).goal
    rotated = make_plan(keyed, FILE | {"port": 0, "api_key": "two"}, 4).goal
    assert keyed.made_secrets == rotated.made_secrets == with_access_of(current, keyed, 1).made_secrets
    assert keyed.made_secrets.keys() == {"admin_key", "cluster_token"}


def test_pools_return_to_the_files_sizes_unless_the_autoscaler_or_nobody_has_set_them():
    assert shown(make_plan(running(sizes=(0, 3)), FILE, 2)) == {
        "prompt_nodes": "0 -> 1",
        "decode_nodes": "3 -> 1",
    }
    silent = {"model": "org/one"}
    assert not make_plan(running(silent, sizes=(0, 3)), silent, 2).differences
    scaled = FILE | {"autoscale": True, "max_prompt_nodes": 4, "max_decode_nodes": 4}
    assert not make_plan(running(scaled, sizes=(0, 3)), scaled, 2).differences
    assert make_plan(running(scaled, sizes=(0, 3)), scaled | {"decode_nodes": 2}, 2).goal.sizes == {
        "prompt": 0,
        "decode": 2,
    }


def test_adapters_that_were_loaded_by_hand_stay_while_the_file_lists_none_and_the_model_stays():
    file = FILE | {"enable_lora": True}
    current = running(file)
    current.adapters = {"trial": "/adapters/trial"}
    assert not make_plan(current, file, 2).differences
    assert make_plan(current, file | {"lora_modules": {"sql": "org/sql"}}, 2).goal.adapters == {
        "sql": "org/sql"
    }
    assert make_plan(current, file | {"model": "org/two"}, 2).goal.adapters == {}


def test_only_the_pool_whose_settings_change_gets_new_nodes():
    current = running()
    for change in ({"pools": {"decode": {"kv_blocks": 9}}}, {"decode_tensor_parallel_size": 2}):
        goal = make_plan(current, FILE | change, 2).goal
        assert [needs_new_node(current, goal, role) for role in ("prompt", "decode")] == [False, True]
        assert needs_new_node(goal, goal, "decode", old_role="prompt")
        assert goal.version == 0


def test_a_new_model_answers_to_the_old_name_too():
    plan = make_plan(running(), FILE | {"model": "org/two"}, 2)
    assert (plan.goal.version, plan.goal.settings.model_names) == (2, ("org/two", "org/one"))
    assert plan.notes == ["Requests for org/one go to the new model."]
    named = make_plan(running(), FILE | {"served_model_name": "chat"}, 2)
    assert named.goal.version == 0 and "org/one will be refused" in named.notes[0]


def test_weights_that_were_replaced_in_their_folder_are_a_new_version(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"one")
    file = {"model": str(tmp_path)}
    current = running(file)
    (tmp_path / "notes.txt").write_text("not the model's")
    assert not make_plan(current, file, 2).differences
    os.utime(tmp_path / "model.safetensors", ns=(1, 1))
    plan = make_plan(current, file, 2)
    assert (shown(plan), plan.goal.version) == ({"model": "its files have changed"}, 2)


def test_a_link_that_moves_to_other_weights_is_a_new_version_whatever_their_times(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
        os.utime(tmp_path / name / "model.safetensors", ns=(0, 0))
    link = tmp_path / "current"
    link.symlink_to("one")
    current = running({"model": str(link)})
    link.unlink()
    link.symlink_to("two")
    assert make_plan(current, {"model": str(link)}, 2).goal.version == 2


@pytest.mark.parametrize(
    ("setting", "content"),
    [
        ("generation_config", '{"password": "hunter"}'),
        ("chat_template", "{{ hunter }}"),
        ("tenants", json.dumps({"teams": {"hunter": {"keys": [key_hash("key")]}}})),
    ],
)
def test_the_command_reads_a_named_file_and_the_launcher_does_not(tmp_path, setting, content):
    (tmp_path / "private").write_text(content)
    with pytest.raises(StartupError, match=f"{setting} must be the file's content"):
        make_plan(running(), FILE | {setting: str(tmp_path / "private")}, 2)
    (tmp_path / "cluster.yaml").write_text(json.dumps(FILE | {setting: "private"}))
    assert "hunter" in str(shown(make_plan(running(), portable_values(tmp_path / "cluster.yaml"), 2)))


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (FILE | {"port": 8001, "coordinators": 2}, "port cannot change from 8000 to 8001, and coordinators"),
        (FILE | {"tls_dir": "/certs"}, "TLS cannot be turned on or off"),
        ({"decode_nodes": 1}, "no longer names a model"),
        (FILE | {"api_key": "same", "extra_admin_keys": ["same"]}, "its own secret"),
        (FILE | {"autoscale": True}, "needs a limit"),
        (FILE | {"tool_call_parser": "none-such"}, "none-such"),
        (FILE | {"kv_block": 3}, "kv_blocks"),
        (FILE | {"lora_modules": {"sql": "org/sql"}}, "--enable-lora"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(file, words):
    with pytest.raises(StartupError, match=words):
        make_plan(running(), json.loads(json.dumps(file)), 2)


def test_a_cluster_beyond_loopback_keeps_its_last_key():
    file = FILE | {"host": "0.0.0.0"}
    with pytest.raises(StartupError, match="other machines could reach"):
        make_plan(running(file | {"api_key": "last"}), file, 2)
