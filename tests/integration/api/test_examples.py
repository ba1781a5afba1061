import re

from tests.support.programs import run_example


def test_llm_api(smollm_cluster):
    printed = run_example("llm_api.py", smollm_cluster.url)
    assert "'The capital of France is' -> ' Paris" in printed
    assert "Tokyo" in printed


def test_llm_batch(smollm_cluster):
    first, second = run_example("llm_batch.py", "--url", smollm_cluster.url, "--max-tokens", 4).splitlines()
    assert re.fullmatch(r"'A paged KV cache is' -> .+ \([1-4] tokens\)", first)
    assert re.fullmatch(r"'用一句话介绍长城。' -> .+ \([1-4] tokens\)", second)


def test_client(smollm_cluster):
    printed = run_example("client.py", smollm_cluster.url)
    assert printed.startswith(" Paris")
    assert "decoded on decode-0" in printed
    assert "Japan: Tokyo (16 prompt tokens were cached)" in printed


def test_async_client(smollm_cluster):
    printed = run_example("async_client.py", smollm_cluster.url)
    for line, city in zip(printed.splitlines(), ("Paris", "Rome", "Tokyo", "Madrid"), strict=True):
        assert city in line


def test_grpc_stubs(smollm_cluster):
    printed = run_example("grpc_stubs.py", smollm_cluster.grpc_address)
    assert printed.startswith(" Paris")
    assert printed.endswith("8 tokens, finish reason: length\n")
