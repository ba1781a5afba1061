"""Adapters over HTTP, from the command line, and in the Python interfaces, on real processes."""

import json
import shutil

import pytest

from kvrelay import LLM, LoraConfig, LoRARequest, SamplingParams
from kvrelay.adapters import vllm
from kvrelay.adapters.model_runner import ModelRunner, ModelRunnerCpp
from kvrelay.adapters.pa_runner import PARunner
from kvrelay.launch.cluster_file import read_cluster_file
from kvrelay.launch.preflight import check_adapters
from kvrelay.launch.requirements import require
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from tests.support.commands import kvrelay_here
from tests.support.http_calls import call
from tests.support.in_process import random_prompt
from tests.support.lora_adapters import adapter, adapters_root, assert_greedy_as_peft, peft_logprobs
from tests.support.tiny_models import tiny_model

PROMPT, COUNT = random_prompt(20, "interfaces"), 8
GREEDY = {"max_tokens": COUNT, "ignore_eos": True}
KEYS = {"api_key": "user-key", "admin_key": "admin-key"}
USER, ADMIN = ({"Authorization": f"Bearer {key}"} for key in KEYS.values())


def of(kind):
    return adapter(tiny_model(), kind)


def assert_from(kind, tokens):
    assert len(tokens) == COUNT
    assert_greedy_as_peft(tiny_model(), kind and of(kind), PROMPT, tokens)
    assert not kind or peft_logprobs(tiny_model(), None, PROMPT, tokens).argmax(-1).tolist() != list(tokens)


@pytest.fixture(scope="module")
def llm():
    with LLM(
        tiny_model(),
        device="cpu",
        prompt_nodes=0,
        served_model_name="base",
        lora_config=LoraConfig(max_lora_rank=20, max_loras=2, lora_target_modules=["attn_q"]),
        lora_modules=[f"first={of('all')}"],
        allowed_lora_dirs=adapters_root(),
        **KEYS,
    ) as llm:
        yield llm


def test_vllms_routes(llm):
    body = {"lora_name": "org/sql", "lora_path": str(of("rs"))}
    assert call(llm.url, "/v1/load_lora_adapter", body, USER).status == 401
    loaded = call(llm.url, "/v1/load_lora_adapter", body, ADMIN)
    assert (loaded.status, loaded.body) == (200, b"Success: LoRA adapter 'org/sql' added successfully.")
    assert call(llm.url, "/v1/load_lora_adapter", body, ADMIN).status == 400
    assert call(llm.url, "/v1/load_lora_adapter", body | {"load_inplace": True}, ADMIN).status == 200
    assert (
        call(
            llm.url, "/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(tiny_model())}, ADMIN
        ).status
        == 403
    )

    cards = {each["id"]: each for each in call(llm.url, "/v1/models", None, USER).json["data"]}
    assert (cards["org/sql"]["parent"], cards["org/sql"]["root"]) == ("base", str(of("rs")))
    assert (
        next(iter(cards)) == "base"
        and call(llm.url, "/v1/models/org/sql", None, USER).json == cards["org/sql"]
    )
    asked = {"model": "org/sql", "prompt": PROMPT, "temperature": 0, "return_token_ids": True, **GREEDY}
    reply = call(llm.url, "/v1/completions", asked, USER).json
    assert reply["model"] == "org/sql"
    assert_from("rs", reply["choices"][0]["token_ids"])
    messages = [{"role": "user", "content": "hi"}]
    for path, more in (
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 1}),
        ("/v1/messages", {"messages": messages, "max_tokens": 1}),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 16}),
    ):
        assert call(llm.url, path, {"model": "org/sql", **more}, USER).json["model"] == "org/sql"

    assert call(llm.url, "/v1/unload_lora_adapter", body, USER).status == 401
    assert [call(llm.url, "/v1/unload_lora_adapter", body, ADMIN).status for _ in range(2)] == [200, 404]
    assert call(llm.url, "/v1/completions", asked, USER).status == 404


def test_the_commands(llm):
    access = "--url", llm.url, "--admin-key", KEYS["admin_key"]
    assert "rank 17" in kvrelay_here("lora", "load", "a/b c", of("patterns"), *access)
    assert "rank 20" in kvrelay_here("lora", "load", "a/b c", of("rs"), "--replace", *access)
    generate = (
        "generate",
        "hello",
        "--json",
        "--max-tokens",
        COUNT,
        "--url",
        llm.url,
        "--api-key",
        KEYS["api_key"],
    )
    assert (
        kvrelay_here(*generate, "--lora", "a/b c").split('"route"')[0]
        != kvrelay_here(*generate).split('"route"')[0]
    )
    assert str(of("rs")) in kvrelay_here("lora", "list", *access)
    kvrelay_here("lora", "unload", "a/b c", *access)
    listed = json.loads(kvrelay_here("lora", "list", "--json", *access))["adapters"]
    assert "a/b c" not in [each["adapter"]["name"] for each in listed]


def test_lora_request_loads_from_wherever_its_program_can_read(llm, tmp_path):
    folder = shutil.copytree(of("rs"), tmp_path / "adapter")
    requests = [
        LoRARequest("mine", 1, folder),
        None,
        LoRARequest("mine", 2, of("patterns")),
        LoRARequest("first", 3),
    ]
    outputs = llm.generate([PROMPT] * 4, SamplingParams(**GREEDY), lora_request=requests)
    for kind, output in zip(("rs", None, "patterns", "all"), outputs, strict=True):
        assert_from(kind, output.outputs[0].token_ids)

    def answer(request):
        return llm.generate_async(PROMPT, lora_request=request, **GREEDY).result().outputs[0].token_ids

    shutil.copytree(of("all"), folder, dirs_exist_ok=True)
    assert_from("rs", answer(LoRARequest("mine", 1)))
    assert_from("all", answer(LoRARequest("mine", 1, folder, load_inplace=True)))
    for request, words in (
        (LoRARequest("mine", 1, of("qv")), "own id"),
        (LoRARequest("none", 7, tmp_path), "no adapter_config"),
        (LoRARequest("wide", 7, adapter(tiny_model("qwen3"), "qv")), "'wide' at .*another model"),
        (LoRARequest("nemo", 7, folder, lora_ckpt_source="nemo"), "nemo"),
    ):
        with pytest.raises(ValueError, match=words):
            answer(request)


def test_vllms_llm(llm):
    request, params = (
        vllm.LoRARequest("theirs", 1, str(of("rs"))),
        vllm.SamplingParams(temperature=0, **GREEDY),
    )
    with vllm.LLM(url=llm.url, enable_lora=True, **KEYS) as theirs:
        (output,) = theirs.generate({"prompt_token_ids": PROMPT}, params, lora_request=request)
    assert output.lora_request is request
    assert_from("rs", output.outputs[0].token_ids)
    with LLM(url=llm.url, api_key=KEYS["api_key"]) as user:  # what is loaded needs no admin key
        assert_from("rs", user.generate(PROMPT, lora_request=request, **GREEDY).outputs[0].token_ids)


@pytest.mark.parametrize("kind", [ModelRunner, ModelRunnerCpp])
def test_the_runners_take_lora_dir_and_lora_uids(llm, kind):
    with kind.from_dir(url=llm.url, lora_dir=[of("rs"), str(of("all"))], **KEYS) as runner:
        outputs = runner.generate(
            [PROMPT] * 3, lora_uids=["1", "-1", "0"], max_new_tokens=COUNT, end_id=-1, pad_id=0
        )
        for name, row in zip(("all", None, "rs"), outputs[:, 0].tolist(), strict=True):
            assert_from(name, row[len(PROMPT) :][:COUNT])
        for uids in (["2"], ["0", "1"], "0"):
            with pytest.raises(ValueError, match="lora_uids"):
                runner.generate([PROMPT], lora_uids=uids)


def test_pa_runner_takes_an_inputs_adapter(llm):
    with PARunner(url=llm.url, **KEYS) as runner:
        inputs = [{"prompt": "hello", "adapter": name} for name in ("first", "base")]
        texts, _, _ = runner.infer(inputs, max_output_length=COUNT, ignore_eos=True, skip_special_tokens=True)
    assert texts == [llm.generate("hello", model=name, **GREEDY).text for name in ("first", None)]
    assert texts[0] != texts[1]


def test_what_no_node_could_run_is_refused_at_the_start():
    modules = {"lora_modules": f"a={of('rs')}"}
    with pytest.raises(StartupError, match="needs --enable-lora"):
        require(read_settings(**modules))
    with pytest.raises(StartupError, match="trtllm does not support LoRA"):
        require(read_settings(enable_lora=True, backend="trtllm"))
    with pytest.raises(StartupError, match="has rank 20, and --max-lora-rank is 16"):
        check_adapters(read_settings(enable_lora=True, max_lora_rank=16, **modules), tiny_model())
    with pytest.raises(StartupError, match=r"'qkv'.*Choose from down_proj"):
        check_adapters(read_settings(enable_lora=True, lora_target_modules="qkv", **modules), tiny_model())


def test_a_cluster_files_paths_start_at_the_file(tmp_path):
    (tmp_path / "sql" / "v1").mkdir(parents=True)
    (file := tmp_path / "cluster.yaml").write_text(
        "lora-modules: {a: sql/v1, Hub-1: org/name, c: /c}\nallowed_lora_dirs: [sql]\n"
    )
    settings = read_settings(**read_cluster_file(file))
    assert settings.lora_modules == {"a": f"{tmp_path}/sql/v1", "Hub-1": "org/name", "c": "/c"}
    assert settings.allowed_lora_dirs == (f"{tmp_path}/sql",)
