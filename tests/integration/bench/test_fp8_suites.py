"""The quality and fp8 suites of `kvrelay bench`."""

import contextlib
import json
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.tools.bench import engine, fp8
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import connect_grpc
from kvrelay_common.settings.cluster import read_settings
from tests.support.fp8_reference import fp8_logits
from tests.support.in_process import Lab
from tests.support.reference import all_logits
from tests.support.tiny_models import tiny_model

TEXT = "The tide came in twice a day,\nand each time it left the harbour a little different.\n" * 5


def bench(*arguments):
    model = ("--model", tiny_model(max_position_embeddings=64), "--device", "cpu", "--dtype", "float32")
    return CliRunner().invoke(app, [*map(str, ("bench", *arguments, *model, "--json"))])


def test_quality_is_what_transformers_finds_over_the_same_passages(tmp_path):
    file, folder = tmp_path / "prose.txt", tiny_model(max_position_embeddings=64)
    file.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    run = bench("quality", "--corpus", file, "--corpus-tokens", 100)
    figures = {figure["name"]: figure for figure in json.loads(run.stdout)["figures"]}
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids

    def score(logits_of):
        rows = [
            (row.log_softmax(-1)[token], row.argmax())
            for passage in (tokens[:64], tokens[64:100])
            for row, token in zip(logits_of(folder, passage), passage[1:], strict=False)
        ]
        return float((-sum(row[0] for row in rows) / 98).exp()), [row[1] for row in rows]

    (plain, tops), (rounded, rounded_tops) = score(all_logits), score(fp8_logits)
    agreement = 100 * sum(bool(a == b) for a, b in zip(tops, rounded_tops, strict=True)) / 98
    assert figures["perplexity"]["details"]["tokens"] == 98
    assert figures["perplexity"]["value"] == pytest.approx(plain, rel=1e-4)
    weights = figures["perplexity_fp8_weights"]
    assert weights["value"] == pytest.approx(rounded, rel=0.02)
    assert weights["details"]["top_token_agrees_percent"] == pytest.approx(agreement, abs=4)
    assert len({figure["value"] for figure in figures.values()}) == 4


def test_quality_needs_a_text_and_real_weights(tmp_path):
    (blank := tmp_path / "blank.txt").write_text(" \n")
    assert "--corpus FILE" in str(bench("quality").exception)
    assert "too little" in str(bench("quality", "--corpus", blank).exception)
    assert "real weights" in str(bench("quality", "--corpus", blank, "--load-format", "dummy").exception)


async def test_speed_is_measured_with_and_without_fp8(monkeypatch):
    started = []

    @contextlib.asynccontextmanager
    async def in_process(harness):
        async with contextlib.AsyncExitStack() as stack:
            lab, own = Lab(stack), harness.settings.model_dump(include={"quantization", "kv_cache_dtype"})
            await lab.start_coordinator()
            for role in ["prompt"] * harness.settings.prompt_nodes + ["decode"]:
                started.append((await lab.node(role, max_num_batched_tokens=256, **own)).info.layout.dtype)
            async with connect_grpc(lab.coordinator.grpc_address) as client:
                yield client, SimpleNamespace(), 0.0

    monkeypatch.setattr(Harness, "cluster", in_process)
    sizes = engine.Sizes(8, 8, 2, 90, 32, 1, 2, 0, 0, 0, 1, (2,), (32,))
    harness = Harness(read_settings(quantization="fp8"), lambda *_: None, lambda: None)
    figures = [figure async for figure in fp8.figures(harness, sizes)]
    assert started == ["float32"] * 3 + ["float8_e4m3fn"] * 3
    assert [figure.name for figure in figures] == ["fp8_decode_alone", "fp8_decode_batch", "fp8_prefill"]
    assert all(each.details["times_as_fast"] == each.value / each.details["without_fp8"] for each in figures)
