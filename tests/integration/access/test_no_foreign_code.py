"""Neither a peer nor a checkpoint can make kvrelay run code."""

import ast
import json
import shutil
from pathlib import Path

import pytest
import torch

from kvrelay_common.model_files import resolve_model
from kvrelay_proto.errors import StartupError

ROOT = Path(__file__).parents[3]
PACKAGES = ("kvrelay", "coordinator", "prompt_node", "decode_node", "node_runtime", "kvrelay_common", "proto")
UNPICKLERS = ("pickle", "_pickle", "cloudpickle", "dill", "marshal", "shelve", "multiprocessing")


def test_the_source_unpickles_nothing_and_trusts_no_remote_code():
    loads = 0
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [getattr(node, "module", None) or "", *(each.name for each in node.names)]:
                    assert not set(name.split(".")) & set(UNPICKLERS), path
            elif isinstance(node, ast.Call):
                called = ast.unparse(node.func)
                options = {each.arg: ast.unparse(each.value) for each in node.keywords}
                assert called != "torch.load" or options.get("weights_only") == "True", path
                assert not called.endswith(("_object", "_object_list")) or "dist" not in called, path
                assert options.get("allow_pickle", "False") == "False", path
                if called.endswith(".from_pretrained"):
                    assert options.get("trust_remote_code") == "False", path
                    loads += 1
    assert loads


async def test_a_checkpoints_own_code_and_pickles_are_not_loaded(lab, tmp_path):
    folder, mark = shutil.copytree(lab.folder, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    for name, classes in (
        ("config.json", {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}),
    ):
        (folder / name).write_text(
            json.dumps(json.loads((folder / name).read_text()) | {"auto_map": classes})
        )
    lab.folder = folder
    await lab.start_coordinator()
    await lab.node("decode")
    assert len((await lab.greedy("a tale", 2)).choices[0].token_ids) == 2
    assert not mark.exists()

    for weights in folder.glob("*.safetensors*"):
        weights.unlink()
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="safetensors"):
        await lab.node("decode", resolve_model(str(folder)))
