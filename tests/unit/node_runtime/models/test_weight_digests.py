"""Every byte of the weights counts, and a cached digest is never that of other bytes."""

import json
import os
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvrelay_common.built_engines import engine_model
from kvrelay_proto.errors import StartupError
from node_runtime.backends.trtllm.model import read_model
from node_runtime.models import weight_digests
from node_runtime.models.weight_digests import WeightDigests
from node_runtime.worker.model_loader import _check_ranks_agree
from tests.support.tiny_models import tiny_model


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A file that counts as large, has several chunks, and is old enough to be cached."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, value in {"_SMALLEST_CACHED_BYTES": 0, "_CHUNK_BYTES": 1000, "_SETTLE_NS": -(10**9)}.items():
        monkeypatch.setattr(weight_digests, name, value)
    save_file({"a": np.arange(700.0), "b": np.ones((3, 5)), "empty": np.ones(0)}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def digests_of(path):
    with WeightDigests([path]) as digests:
        return digests.finish()


def flip(path, from_end):
    """Changes one bit in place, and restores the mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-from_end, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(-from_end, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    while True:  # until the file system's clock has ticked
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if path.stat().st_ctime_ns != before.st_ctime_ns:
            return


def test_any_bit_counts_although_size_and_mtime_stay(weights):
    seen = [digests_of(weights)]
    for from_end in (1, 715 * 8, *random.Random(0).sample(range(2, 715 * 8), 20)):
        flip(weights, from_end)
        seen.append(digests_of(weights))
        assert seen[-1] not in seen[:-1]


def test_a_warm_start_reads_no_weights(weights, monkeypatch):
    cold, sizes, hash_chunk = digests_of(weights), [], weight_digests._File._hash
    monkeypatch.setattr(
        weight_digests._File, "_hash", lambda *each: sizes.append(each[2]) or hash_chunk(*each)
    )
    assert digests_of(weights) == cold and sum(sizes) == 0


def test_a_damaged_or_unwritable_cache_changes_nothing(weights, tmp_path, monkeypatch):
    cold = digests_of(weights)
    (entry,) = (tmp_path / "cache").rglob("*.json")
    for damage in ("", "[]", json.dumps(json.loads(entry.read_text()) | {"digests": {}})):
        entry.write_text(damage)
        assert digests_of(weights) == cold
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    assert digests_of(weights) == cold


def test_a_file_that_has_just_been_written_is_not_cached(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_digests, "_SETTLE_NS", 10**12)
    assert digests_of(weights) and not (tmp_path / "cache").exists()


def test_a_change_during_a_warm_start_is_refused(weights):
    digests_of(weights)
    with WeightDigests([weights]) as digests:
        flip(weights, 1)
        with pytest.raises(StartupError, match="changed while it was loading"):
            digests.finish()


def test_ranks_with_other_weights_are_refused(tmp_path):
    class Ranks:
        """Stands in for another rank, which gave the numbers in `theirs`."""

        def __init__(self, theirs=()):
            self.theirs, self.own = list(theirs), []

        def least_in_node(self, *numbers):
            self.own = list(numbers)
            return list(map(min, numbers, self.theirs or numbers))

    _check_ranks_agree(first := Ranks(), "one", tmp_path)
    _check_ranks_agree(Ranks(first.own), "one", tmp_path)
    with pytest.raises(StartupError, match="ranks loaded different weights"):
        _check_ranks_agree(Ranks(first.own), "two", tmp_path)


def trtllm_fingerprint(folder):
    return read_model(folder, "auto", "auto").layout(32, "1.2.1").model_fingerprint


def test_tensorrt_llm_counts_all_of_a_checkpoint(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    assert trtllm_fingerprint(folder) == trtllm_fingerprint(tiny_model())
    flip(folder / "model.safetensors", 3)
    assert trtllm_fingerprint(folder) != trtllm_fingerprint(tiny_model())

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    with pytest.raises(StartupError, match="stores its own lm_head"):
        trtllm_fingerprint(folder)
    shutil.copy(folder / "model.safetensors", folder / "model-00001-of-00001.safetensors")
    with pytest.raises(StartupError, match=r"would load .*model-00001"):
        trtllm_fingerprint(folder)


def test_tensorrt_llm_counts_all_of_an_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    build = {
        "max_seq_len": 8,
        "max_batch_size": 1,
        "max_input_len": 8,
        "plugin_config": {"tokens_per_block": 32},
    }
    shape = json.loads((tiny_model() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_config": shape, "build_config": build}))
    (tmp_path / "rank0.engine").write_bytes(bytes(1 << 20))
    before = trtllm_fingerprint(folder := engine_model(tmp_path, None))
    flip(tmp_path / "rank0.engine", 3)
    assert trtllm_fingerprint(folder) != before


def test_tensorrt_llm_refuses_a_rope_that_its_transformers_would_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "4.57.3")
    config = json.loads((tiny_model() / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta") * 50}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="transformers 4 does not read"):
        read_model(tmp_path, "auto", "dummy")
