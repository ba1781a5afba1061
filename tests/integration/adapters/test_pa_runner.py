import re

import pytest
import torch

from kvrelay.adapters.pa_runner import PARunner
from tests.support.programs import run_example
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def runner(tiny_cluster):
    with PARunner(model_path=tiny_cluster.folder, url=tiny_cluster.url) as runner:
        yield runner


def expected_text(runner, prompt_ids, count):
    return runner.tokenizer.decode(greedy_tokens(tiny_model(), prompt_ids, count))


def test_every_constructor_argument_reaches_a_cluster_of_its_own():
    ranks = {"rank": 0, "local_rank": 0, "world_size": 1}
    sizes = {"max_batch_size": 8, "max_input_length": 512, "max_output_length": 512, "block_size": 128}
    limits = {"max_prefill_tokens": -1, "max_position_embeddings": 1024}
    one_node = {"device": "cpu", "prompt_nodes": 0, "kv_blocks": 16}
    with PARunner(
        model_path=tiny_model(), is_bf16=False, use_refactor=True, **one_node, **ranks, **sizes, **limits
    ) as runner:
        runner.warm_up()
        nodes = runner.llm.client.status()["nodes"]
        assert {node["blocks"]["size"] for node in nodes} == {128}
        assert sum(node["prefill_tokens"] for node in nodes) >= 512
        assert runner.llm.client.model_info()["max_model_len"] == 1024

        texts, token_nums, seconds = runner.infer(
            input_texts=["a tale"], batch_size=1, max_output_length=12, ignore_eos=True, input_ids=None
        )
        assert texts == [expected_text(runner, runner.tokenizer.encode("a tale"), 12)]
        assert token_nums == [(0, 12)] and seconds > 0
        with pytest.raises(ValueError, match="maximum context length is 1024"):
            runner.infer(["a tale"], 1, 1024, False)


def test_one_input_is_repeated_and_several_are_not(runner):
    texts, token_nums, _ = runner.infer([[5, 6]], 3, 4, True)
    assert (texts, token_nums) == ([expected_text(runner, [5, 6], 4)] * 3, [(0, 4), (1, 8), (2, 12)])
    texts, token_nums, _ = runner.infer(inputs=[[5, 6], [7]], batch_size=3, ignore_eos=True)
    assert (texts[1], token_nums) == (expected_text(runner, [7], 20), [(0, 20), (1, 40)])


@pytest.mark.parametrize(
    "input_ids", [[[5, 6]], [5, 6], torch.tensor([[5, 6]]), [torch.tensor([5, 6])], [torch.tensor([[5, 6]])]]
)
def test_input_ids_come_before_texts(runner, input_ids):
    assert runner.infer(["unused"], 1, 4, True, input_ids)[0] == [expected_text(runner, [5, 6], 4)]


def test_the_end_of_text_and_chat(smollm_cluster):
    question = "What is the capital of France?"
    with PARunner(url=smollm_cluster.url) as runner:
        (forced,), [(_, total)], _ = runner.infer([question], 1, 12, True, True)
        assert total == 12
        (text,), [(_, total)], _ = runner.infer([[{"role": "user", "content": question}]], 1, 12, False)
    assert text == "The capital of France is Paris.<|im_end|>"
    assert forced.startswith(text) and total < 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 2}, "Start the program with `torchrun --nproc-per-node 2`"),
        ({"world_size": 0}, "world_size is 0"),
        ({"rank": 1}, "rank is 1. It must be from 0 to 0"),
        ({"local_rank": 1}, "on one host"),
        ({"max_batch_size": 0}, "max_batch_size is 0"),
        ({"max_prefill_tokens": -2}, "max_prefill_tokens is -2"),
        ({"block_size": 100}, "block_size is 100"),
        ({"chat_template": "{{ x }}"}, "chat_template is not supported"),
        ({"blocksize": 16}, "The nearest is 'block_size'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        PARunner(model_path=tiny_model(), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], 1, 4), "there is no input"),
        ((["a"], 0, 4), "batch_size is 0"),
        ((["a"], 1, 0), "max_output_length is 0"),
        (([{"prompt": "a", "adapter": "mine"}], 1, 4), "'mine' does not exist"),
    ],
)
def test_bad_inputs(runner, arguments, message):
    with pytest.raises(ValueError, match=message):
        runner.infer(*arguments)


def test_the_example(smollm_cluster):
    printed = run_example("pa_runner.py", "--url", smollm_cluster.url)
    assert printed.startswith("'The capital of France is' -> ' Paris")
    assert re.findall(r"(\d+) tokens so far", printed) == ["8", "16"]
