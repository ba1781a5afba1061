"""What is fetched from the hub, what loads without it, and which tokenizer files tell models apart."""

import json
import os
import subprocess
import sys

import pytest

from kvrelay_common.model_files import tokenizer_fingerprint
from tests.support.small_hub import MODEL, TOKEN, SmallHub
from tests.support.tiny_models import tiny_model

RESOLVE = f"from kvrelay_common.model_files import resolve_model; print(resolve_model({MODEL!r}), end='')"


def resolve(hub, cache, offline=False):
    """In a process of its own, because the hub's client reads its variables once."""
    variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(cache)}
    variables["HF_HUB_OFFLINE"] = str(int(offline))
    command = [sys.executable, "-c", RESOLVE]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def test_only_the_model_is_fetched_and_what_transformers_caches_loads_offline(tmp_path):
    with SmallHub(tiny_model()) as hub:
        shard = "model.safetensors-00001-of-00001.safetensors"
        hub.files[shard] = hub.files.pop("model.safetensors")
        hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"any": shard}}).encode()
        hub.files |= {"vocab.json": b"{}", "merges.txt": b"a b", "tekken.json": b"[]"}
        wanted = set(hub.files)
        hub.files |= {"original/params.json": b"1", "consolidated.safetensors": b"2"}
        online = resolve(hub, tmp_path)
        (folder,) = tmp_path.glob("*/snapshots/*")
        assert online.stdout == str(folder) and {path.name for path in folder.iterdir()} == wanted

        for unread in ("vocab.json", "merges.txt", "tekken.json"):
            (folder / unread).unlink()
        asked = len(hub.requests)
        assert resolve(hub, tmp_path, offline=True).stdout == str(folder)
        (folder / shard).unlink()
        assert "is not cached" in resolve(hub, tmp_path, offline=True).stderr
        assert len(hub.requests) == asked


@pytest.mark.parametrize(
    "vocabulary",
    [["tokenizer.json"], ["tekken.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"]],
    ids=str,
)
def test_each_file_of_a_tokenizer_counts(tmp_path, vocabulary):
    (tmp_path / "additional_chat_templates").mkdir()
    names = [*vocabulary, "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"]
    names += ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    seen = set()
    for content in (b"one\n", b"two\n"):
        for name in names:
            (tmp_path / name).write_bytes(content)
            seen.add(last := tokenizer_fingerprint(tmp_path))
    assert len(seen) == 2 * len(names)
    (tmp_path / "tokenizer_config.json").write_bytes(b"\xef\xbb\xbftwo\r\n")
    assert tokenizer_fingerprint(tmp_path) == last
