"""Holds kvrelay against the makers of quantised checkpoints, on a CPU. It takes minutes for each format.

Each maker's tool quantises a model. kvrelay must then dequantise the files to the maker's weights, and its
perplexity must be within 1% of transformers' on those weights. Install the tools beside kvrelay, in an
environment of their own: pip install . llmcompressor nvidia-modelopt autoawq gptqmodel
"""

from __future__ import annotations

import argparse
import gc
import math
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

os.environ |= dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on a small machine, it refuses its own default

import torch
from quantizers import WRITERS, Passages, Weights, save, tensors_of
from transformers import AutoModelForCausalLM

from kvrelay.tools.bench.quality import read_passages, score_passages
from kvrelay_common.model_files import resolve_model, tokenizer_files
from kvrelay_common.tensor_names import usual_name
from node_runtime.models.registry import resolve_architecture
from node_runtime.models.shard import MatrixPart
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_loader import open_weights

PASSAGE_TOKENS = 512
CALIBRATION_PASSAGES = 2
STACK = re.compile(r"(.*\.)(experts\.(?:gate_up|down)_proj|(?:in|out)put_linear\.weight)")


def unequal_weights(folder: Path, theirs: Weights) -> list[str]:
    """Some makers dequantise to 16 bits, and round more than once on the way."""
    checkpoint = open_weights(resolve_architecture(folder), "auto", torch.device("cpu"))
    unequal = []
    for name, expected in theirs.items():
        ours = torch.empty(expected.shape)
        if expected.ndim == 2:
            checkpoint.read_into(ours, usual_name(name), tuple(ours.shape), (slice(None),))
        for expert, matrix in enumerate(ours if expected.ndim == 3 else ()):
            part = MatrixPart(name, matrix.mT.shape, range(0), range(0), (expert, len(ours)), transposed=True)
            matrix.copy_(checkpoint.packed(part).dequantize().mT)
        if not torch.allclose(ours, expected.float(), rtol=2 * torch.finfo(expected.dtype).eps, atol=1e-7):
            unequal.append(name)
    return unequal


def with_weights(tensors: Weights, theirs: Weights) -> Weights:
    """Quantisers save a tensor for each expert, even where the source stacks them, and may rename it."""
    if any(".w1." in name for name in tensors):
        for usual, own in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            theirs = {name.replace(usual, own): each for name, each in theirs.items()}
    for name in tensors:
        if name in theirs or not (stack := STACK.fullmatch(name)) or tensors[name].ndim != 3:
            continue
        projections = (
            ("down",) if stack[2] in ("experts.down_proj", "output_linear.weight") else ("gate", "up")
        )
        for expert, matrix in enumerate(tensors[name]):
            matrix.copy_(
                torch.cat([theirs[f"{stack[1]}experts.{expert}.{each}_proj.weight"] for each in projections])
            )
    return tensors | {name: each for name, each in theirs.items() if name in tensors}


def transformers_logprobs(source: Path, theirs: Weights, passages: Passages) -> torch.Tensor:
    """With the maker's dequantised weights, in float32, and with no activation quantised."""
    with tempfile.TemporaryDirectory() as plain, torch.no_grad():
        save(source, Path(plain), with_weights(tensors_of(source), theirs), None)
        model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
        ids = [torch.tensor(passage) for passage in passages]
        return torch.cat(
            [model(each[None]).logits[0, :-1].log_softmax(-1).gather(1, each[1:, None])[:, 0] for each in ids]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("writers", nargs="+", choices=WRITERS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--corpus", type=Path, required=True, help="Some pages of prose.")
    parser.add_argument("--tokens", type=int, default=2048, help="How many of its tokens are scored.")
    parser.add_argument("--output", type=Path, default=Path("quantized"), help="Where the checkpoints stay.")
    options = parser.parse_args()

    source, failed = resolve_model(options.model), False
    tokens = options.tokens + CALIBRATION_PASSAGES * PASSAGE_TOKENS
    passages = read_passages(source, options.corpus.read_text("utf-8-sig"), tokens, PASSAGE_TOKENS)
    calibration, scored = passages[:CALIBRATION_PASSAGES], passages[CALIBRATION_PASSAGES:]
    sizes = dict.fromkeys(("max_model_len", "max_num_batched_tokens"), PASSAGE_TOKENS)
    settings = EngineSettings(threads=torch.get_num_threads(), max_num_seqs=1, **sizes)
    for name in options.writers:
        (folder := options.output / name).mkdir(parents=True, exist_ok=True)
        theirs = WRITERS[name](source, folder, calibration)
        for file in tokenizer_files(source):  # so that the folder can be served
            shutil.copyfile(file, folder / file.name)
        unequal, expected = unequal_weights(folder, theirs), transformers_logprobs(source, theirs, scored)
        gc.collect()
        found = torch.from_numpy(score_passages(folder, settings, scored).logprobs)
        ours, reference = (math.exp(-each.mean()) for each in (found, expected))
        print(
            f"RESULT {name}: {len(theirs) - len(unequal)} of {len(theirs)} weights are equal. Perplexity is "
            f"{ours:.3f} against {reference:.3f} ({ours / reference - 1:+.2%}), and a logprob differs "
            f"by {(found - expected).abs().mean():.1e}.",
            flush=True,
        )
        failed |= bool(unequal) or not theirs or abs(ours / reference - 1) > 0.01
    sys.exit(failed)


if __name__ == "__main__":
    main()
