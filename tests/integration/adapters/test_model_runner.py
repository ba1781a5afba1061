import copy
import pickle
import re
import runpy

import numpy as np
import pytest
import torch

from kvrelay.adapters.model_runner import ModelRunner, ModelRunnerCpp, SamplingConfig
from tests.support.programs import EXAMPLES
from tests.support.reference import all_logits, greedy_tokens
from tests.support.tiny_models import tiny_model

PROMPTS = [list(range(20, 45)), [300, 301, 302]]
BATCH = [torch.tensor(prompt, dtype=torch.int32) for prompt in PROMPTS]
AS_DICT = {"return_dict": True, "output_sequence_lengths": True}
SAMPLED = {"max_new_tokens": 8, "temperature": 1.5, "top_k": 50, "end_id": -1}


@pytest.fixture(scope="module")
def runner(tiny_cluster):
    limits = {"max_batch_size": 2, "max_input_len": 32, "max_output_len": 32}
    with ModelRunnerCpp.from_dir(tiny_cluster.folder, url=tiny_cluster.url, **limits) as runner:
        yield runner


@pytest.fixture(scope="module")
def greedy():
    return [greedy_tokens(tiny_model(), prompt, 20) for prompt in PROMPTS]


def answers(result):
    """Each prompt's first sequence, without the prompt and the padding."""
    rows = zip(PROMPTS, result["output_ids"], result["sequence_lengths"], strict=True)
    return [ids[0, len(prompt) : lengths[0]].tolist() for prompt, ids, lengths in rows]


def test_from_dir_starts_a_cluster_of_its_own(greedy):
    limits = {"max_input_len": 40, "max_output_len": 24, "max_tokens_in_paged_kv_cache": 320}
    with ModelRunnerCpp.from_dir(
        engine_dir=str(tiny_model()),
        lora_dir=None,
        rank=0,
        debug_mode=False,
        device="cpu",
        prompt_nodes=0,
        **limits,
    ) as runner:
        output_ids = runner.generate(BATCH, max_new_tokens=6, end_id=2, pad_id=0)
        assert runner.llm.client.status()["nodes"][0]["blocks"]["total"] == 20
    assert (output_ids.shape, output_ids.dtype, runner.vocab_size) == ((2, 1, 64), torch.int32, 512)
    for row, prompt, tokens in zip(output_ids, PROMPTS, greedy, strict=True):
        assert row[0].tolist() == prompt + tokens[:6] + [2] * (64 - len(prompt) - 6)


def test_each_runner_has_its_own_defaults(runner, tiny_cluster, greedy):
    assert answers(runner.generate(BATCH, temperature=5.0, **AS_DICT)) == [each[:1] for each in greedy]
    with ModelRunner.from_dir(url=tiny_cluster.url) as python_runner:
        result = python_runner.generate(BATCH, end_id=-1, pad_id=0, top_p=0.9, **AS_DICT)
    assert result["output_ids"].shape == (2, 1, 25 + 20)
    assert answers(result) == greedy


def test_numbers_may_come_from_numpy_or_torch(runner, greedy):
    counts = {"max_new_tokens": torch.tensor(3), "num_return_sequences": np.int64(2)}
    result = runner.generate(BATCH, end_id=np.int32(-1), **counts, **AS_DICT)
    assert result["output_ids"].shape[:2] == (2, 2) and answers(result) == [each[:3] for each in greedy]


def test_keywords_override_a_sampling_config(runner, greedy):
    config = SamplingConfig(end_id=-1, pad_id=0, max_new_tokens=9, **AS_DICT)
    assert answers(runner.generate(BATCH, sampling_config=config, max_new_tokens=3)) == [
        g[:3] for g in greedy
    ]


def test_the_end_token_is_not_counted_and_min_length_holds_it_back(runner, greedy):
    end_id = greedy[0][2]
    result = runner.generate(BATCH, max_new_tokens=6, end_id=end_id, **AS_DICT)
    assert answers(result)[0] == greedy[0][:2]
    assert set(result["output_ids"][0, 0, 27:].tolist()) == {end_id}
    for least, stops_there in ((2, True), (3, False)):
        result = runner.generate(BATCH, max_new_tokens=6, end_id=end_id, min_length=least, **AS_DICT)
        assert (answers(result)[0] == greedy[0][:2]) == stops_there


def test_stop_words_and_bad_words(runner, greedy, tiny_cluster):
    first, second = greedy[0][3:6], greedy[1][1:2]
    packed = np.array([[first, [3, -1, -1]], [[*second, 0, 0], [1, -1, -1]]])
    for words in ([[first], [second]], packed):
        result = runner.generate(BATCH, max_new_tokens=20, end_id=-1, stop_words_list=words, **AS_DICT)
        assert answers(result) == [greedy[0][:6], greedy[1][:2]]
    result = runner.generate(BATCH, max_new_tokens=4, bad_words_list=[[greedy[0][:1]], []], **AS_DICT)
    assert greedy[0][0] not in answers(result)[0] and answers(result)[1] == greedy[1][:4]
    tiny_cluster.wait_idle()


def test_either_seed_repeats_a_sampled_run(runner):
    def after_manual_seed(seed, **more):
        torch.manual_seed(seed)
        return runner.generate(BATCH, **SAMPLED, **more).tolist()

    assert after_manual_seed(1) == after_manual_seed(1) != after_manual_seed(2)
    assert after_manual_seed(1, random_seed=0) == after_manual_seed(2, random_seed=0)
    assert after_manual_seed(1, random_seed=0) != after_manual_seed(1, random_seed=1)


def test_several_sequences_and_values_for_each_prompt(runner, greedy):
    options = SAMPLED | {"top_k": torch.tensor([50, 1]), "num_return_sequences": 3, "random_seed": 7}
    sampled, repeated = runner.generate(BATCH, **options).tolist()
    assert len({tuple(sequence) for sequence in sampled}) == 3
    assert [sequence[3:11] for sequence in repeated] == [greedy[1][:8]] * 3


def test_log_probs_are_those_of_transformers(runner, greedy):
    asked = {"return_dict": True, "output_log_probs": True, "output_cum_log_probs": True}
    result = runner.generate(torch.tensor(PROMPTS[1:]), max_new_tokens=5, **asked)
    expected = all_logits(tiny_model(), PROMPTS[1] + greedy[1][:4]).log_softmax(-1)[2:].max(-1).values
    torch.testing.assert_close(result["log_probs"], expected.view(1, 1, 5), atol=1e-3, rtol=0)
    torch.testing.assert_close(result["cum_log_probs"], expected.sum().view(1, 1), atol=1e-3, rtol=0)


def test_a_stream_grows_to_the_whole_result(runner, greedy, tiny_cluster):
    steps = list(runner.generate(BATCH, max_new_tokens=20, end_id=-1, streaming=True, **AS_DICT))
    assert answers(steps[-1]) == greedy
    for step in steps:
        assert step["output_ids"].shape == (2, 1, 64)
        assert all(whole[: len(part)] == part for part, whole in zip(answers(step), greedy, strict=True))

    before = tiny_cluster.wait_idle()["decode-0"]["generated_tokens"]
    with ModelRunnerCpp.from_dir(url=tiny_cluster.url) as unlimited:
        for step in unlimited.generate(BATCH[:1], max_new_tokens=2000, end_id=-1, streaming=True, **AS_DICT):
            assert step["sequence_lengths"].item() < 2025
            break
        assert tiny_cluster.wait_idle()["decode-0"]["generated_tokens"] - before < 1999


def test_common_mistakes_name_their_fix(runner, tmp_path):
    with pytest.raises(TypeError, match="the nearest is 'gpu_weights_percent'"):
        ModelRunnerCpp.from_dir(tiny_model(), gpu_weights_per_partition=False)
    (tmp_path / "rank0.engine").touch()
    with pytest.raises(ValueError, match="original Hugging Face checkpoint"):
        ModelRunnerCpp.from_dir(tmp_path)
    with pytest.raises(ValueError, match="rank=0"):
        ModelRunner.from_dir(tiny_model(), rank=1)

    output_ids = runner.generate(BATCH)
    with pytest.raises(TypeError, match="Pass return_dict=True"):
        output_ids["output_ids"]
    for derived in (output_ids[:], copy.deepcopy(output_ids), pickle.loads(pickle.dumps(output_ids))):
        assert type(derived) is torch.Tensor and torch.equal(derived, output_ids)


@pytest.mark.parametrize(
    ("batch", "options", "error", "message"),
    [
        (BATCH * 2, {}, RuntimeError, "max_batch_size of 2"),
        ([[5] * 33], {}, RuntimeError, "max_input_len of 32"),
        (BATCH, {"max_new_tokens": 40}, RuntimeError, "max_seq_len of 64"),
        (BATCH[0], {}, ValueError, "Put a single prompt in a list"),
        ([[512]], {}, ValueError, "outside the vocabulary"),
        (BATCH, {"num_beams": 4}, ValueError, "num_beams=4 is not supported"),
        (BATCH, {"no_repeat_ngram_size": 2}, ValueError, "not supported"),
        (BATCH, {"temprature": 2}, ValueError, "Use temperature"),
        (BATCH, {"bad_words_list": [[[1, 2]]]}, ValueError, "words of one token"),
        (BATCH, {"stop_words_list": ["stop"]}, ValueError, "lists of token ids"),
        (BATCH, {"max_new_tokens": 0}, ValueError, "max_new_tokens is 0"),
        (BATCH, {"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        (BATCH, {"top_k": [1, 2, 3]}, ValueError, "3 items for 2 prompts"),
    ],
)
def test_bad_input(runner, batch, options, error, message):
    with pytest.raises(error, match=message):
        runner.generate(batch, **options)


def test_the_example_finds_paris_twice_within_its_length(smollm_cluster, monkeypatch, capsys):
    # Here, because a process of its own would spend seconds on importing torch and transformers.
    monkeypatch.setattr("sys.argv", ["model_runner.py", "--url", smollm_cluster.url])
    runpy.run_path(str(EXAMPLES / "model_runner.py"))["runner"].shutdown()
    first, second = capsys.readouterr().out.splitlines()
    assert first == second and "Paris" in first
    assert 0 < int(re.search(r"\((\d+) tokens\)$", first)[1]) <= 16
