"""Tiny drafters with random weights, and what their published definitions compute, in plain torch.

A reference takes the tokens up to a row's newest and the drafts after it, and gives each draft's logits.
It keeps no cache, and reads the target's hidden states from transformers.
"""

import functools
import json
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.saved_models import saved_model
from tests.support.tiny_models import VOCAB_SIZE

_FOLDERS = tempfile.TemporaryDirectory(prefix="kvrelay-drafters-")
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, INNER, RANK, SMALL_VOCAB = 64, 4, 2, 16, 48, 8, 200
LAYERS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "max_position_embeddings": 2048,
}


@functools.cache
def _transformers_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _random(name, *shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return 1 + noise / 5 if len(shape) == 1 else 1.5 * noise / shape[-1] ** 0.5


def _norm(states, weight, epsilon=LAYERS["rms_norm_eps"]):
    return functional.rms_norm(states, states.shape[-1:], weight, epsilon)


class _Separate:
    """A drafter with a checkpoint of its own, for a target of three layers or more."""

    feature_layers = (2, 0, 3)

    def __init__(self, target, method, layers, options, shapes):
        self.target, self.options, self.layers = target, options, LAYERS | layers
        vocab_size = options.get("draft_vocab_size", VOCAB_SIZE)
        shapes = {"fc": (HIDDEN, 3 * HIDDEN), "norm": (HIDDEN,), **shapes}
        if method == "eagle3" or vocab_size < VOCAB_SIZE:
            shapes["lm_head"] = vocab_size, HIDDEN
        inputs = 2 * HIDDEN if method == "eagle3" else HIDDEN
        for index in range(layers["num_hidden_layers"]):
            own = {
                "input_layernorm": (HIDDEN,),
                "post_attention_layernorm": (HIDDEN,),
                "self_attn.q_proj": (HEADS * HEAD_DIM, inputs),
                "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
                **{f"self_attn.{kind}_proj": (KV_HEADS * HEAD_DIM, inputs) for kind in "kv"},
                **{f"self_attn.{kind}_norm": (HEAD_DIM,) for kind in "qk" if layers["model_type"] == "qwen3"},
                **{f"mlp.{kind}_proj": (INNER, HIDDEN) for kind in ("gate", "up")},
                "mlp.down_proj": (HIDDEN, INNER),
            }
            shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
        self.weights = {name: _random(name, *shape) for name, shape in shapes.items()}
        self.token_ids = torch.arange(vocab_size) * (VOCAB_SIZE // vocab_size)
        self.folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
        self.config = {"speculators_model_type": method, "transformer_layer_config": self.layers, **options}
        self.save()

    def save(self, rename=lambda name: name):
        tensors = {
            rename(name) + ".weight" * ("bias" not in name): each for name, each in self.weights.items()
        }
        offsets = self.token_ids - torch.arange(len(self.token_ids))
        save_file(tensors | {"d2t": offsets}, self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(self.config))

    def features(self, tokens):
        model = _transformers_model(self.target).model
        before_norm = []
        hook = model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
        states = [*model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1], *before_norm]
        hook.remove()
        return [states[layer][0] for layer in self.feature_layers]

    def embed(self, tokens):
        return _transformers_model(self.target).model.embed_tokens.weight[tokens]

    def layer(self, index, residual, queries_from, context, visible):
        """The queries are those of the last positions of `context`."""
        weights = {
            name.split(".")[-1]: each for name, each in self.weights.items() if f"layers.{index}." in name
        }
        frequencies = LAYERS["rope_theta"] ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = (torch.arange(len(context))[:, None] * frequencies).repeat(1, 2)

        def heads(kind, states):
            split = (states @ weights[f"{kind}_proj"].T).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            if kind == "v":
                return split
            split = _norm(split, weights[f"{kind}_norm"]) if f"{kind}_norm" in weights else split
            (first, second), own = split.chunk(2, -1), angles[-len(states) :]
            return split * own.cos() + torch.cat((-second, first), -1) * own.sin()

        qkv = heads("q", queries_from), heads("k", context), heads("v", context)
        attended = functional.scaled_dot_product_attention(*qkv, visible, enable_gqa=True)
        residual = residual + attended.transpose(0, 1).flatten(1) @ weights["o_proj"].T
        normed = _norm(residual, weights["post_attention_layernorm"])
        inner = functional.silu(normed @ weights["gate_proj"].T) * (normed @ weights["up_proj"].T)
        return residual + inner @ weights["down_proj"].T

    def logits(self, normed, bias=0):
        head = self.weights.get("lm_head", _transformers_model(self.target).lm_head.weight)
        whole = torch.full((len(normed), VOCAB_SIZE), -torch.inf)
        return whole.index_copy(1, self.token_ids, normed @ head.T + bias)


class TinyEagle3(_Separate):
    def __init__(self, target, family="llama", **options):
        shapes = {"layers.0.hidden_norm": (HIDDEN,), "input_norm": (3 * HIDDEN,)}
        shapes |= {f"fc_norm.{index}": (HIDDEN,) for index in range(3)}
        options["eagle_aux_hidden_state_layer_ids"] = self.feature_layers
        super().__init__(target, "eagle3", {"model_type": family, "num_hidden_layers": 1}, options, shapes)

    def as_its_authors_save_it(self):
        self.config = self.layers | {"draft_vocab_size": len(self.token_ids), "eagle_config": self.options}
        self.save(lambda name: name.replace("layers.0", "midlayer"))
        return self

    def __call__(self, tokens, drafts):
        weights, options, features = self.weights, self.options, self.features(tokens[:-1])
        if options.get("fc_norm"):
            features = [_norm(each, weights[f"fc_norm.{index}"]) for index, each in enumerate(features)]
        joined = torch.cat(features, 1)
        states = (
            _norm(joined, weights["input_norm"]) if options.get("norm_before_fc") else joined
        ) @ weights["fc"].T
        normed_outputs = []
        for depth in range(len(drafts)):
            embeddings = _norm(
                self.embed([*tokens[1:], *drafts[:depth]]), weights["layers.0.input_layernorm"]
            )
            normed = _norm(states, weights["layers.0.hidden_norm"])
            inputs, residual = (
                torch.cat((embeddings, normed), 1),
                normed if options.get("norm_before_residual") else states,
            )
            output = self.layer(0, residual[-1:], inputs[-1:], inputs, None)
            normed_outputs.append(_norm(output, weights["norm"]))
            states = torch.cat((states, normed_outputs[-1] if options.get("norm_output") else output))
        return self.logits(torch.cat(normed_outputs))


class TinyBlockDrafter(_Separate):
    def __init__(self, target, method, sliding=False, **options):
        layers = {"model_type": "qwen3", "num_hidden_layers": 2}
        if sliding:
            layers |= {"layer_types": ["sliding_attention"] * 2, "sliding_window": 512}
        shapes = {"hidden_norm": (HIDDEN,)}
        if method == "dspark":
            options["markov_rank"] = RANK
            shapes |= {
                "markov_head.markov_w1": (VOCAB_SIZE, RANK),
                "markov_head.markov_w2": (options.get("draft_vocab_size", VOCAB_SIZE), RANK),
                "markov_head.gate_proj": (RANK, HIDDEN + RANK),
                "markov_head.gate_proj.bias": (RANK,),
            }
        options |= {"aux_hidden_state_layer_ids": self.feature_layers, "block_size": 5, "mask_token_id": 9}
        self.is_dspark, self.is_causal = method == "dspark", sliding
        super().__init__(target, method, layers, options, shapes)

    def as_its_authors_save_it(self):
        own = {"mask_token_id": 9, "target_layer_ids": [layer - 1 for layer in self.feature_layers]}
        self.config = self.layers | {"block_size": 5, "dflash_config": own}
        self.save()
        return self

    def __call__(self, tokens, drafts):
        weights = self.weights
        context = _norm(torch.cat(self.features(tokens[:-1]), 1) @ weights["fc"].T, weights["hidden_norm"])
        states = self.embed([tokens[-1], *[9] * (len(drafts) - self.is_dspark)])
        visible = torch.ones(len(states), len(context) + len(states), dtype=torch.bool)
        for index in range(2):
            normed = _norm(states, weights[f"layers.{index}.input_layernorm"])
            mask = visible.tril(len(context)) if self.is_causal else visible
            states = self.layer(index, states, normed, torch.cat((context, normed)), mask)
        normed = _norm(states, weights["norm"])[-len(drafts) :]
        if not self.is_dspark:
            return self.logits(normed)
        previous = weights["markov_head.markov_w1"][[tokens[-1], *drafts[:-1]]]
        if self.options.get("markov_head_type") == "gated":
            gate = weights["markov_head.gate_proj"], weights["markov_head.gate_proj.bias"]
            previous = previous * functional.linear(torch.cat((normed, previous), 1), *gate).sigmoid()
        return self.logits(normed, previous @ weights["markov_head.markov_w2"].T)


class TinyMtp:
    """Adds a head to a copy of a checkpoint. transformers computes its layer, as a model of one layer."""

    def __init__(self, config, **one_layer):
        target, hidden, is_qwen = saved_model(config), config["hidden_size"], "qwen" in config["model_type"]
        self.body = saved_model(config | {"num_hidden_layers": 1} | one_layer)
        layer = "mtp.layers.0" if is_qwen else f"model.layers.{config['num_hidden_layers']}"
        own = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        if not is_qwen:
            own = "enorm", "hnorm", "eh_proj", "shared_head.norm"
        *names, final_norm = (f"{'mtp' if is_qwen else layer}.{name}.weight" for name in own)
        self.parts = [
            _random(name, *shape)
            for name, shape in zip(names, ([hidden], [hidden], [hidden, 2 * hidden]), strict=True)
        ]
        body = load_file(self.body / "model.safetensors")
        head = {
            name.replace("model.layers.0", layer): each for name, each in body.items() if ".layers.0." in name
        }
        head |= dict(zip(names, self.parts, strict=True)) | {final_norm: body["model.norm.weight"]}
        self.original, self.norm_offset = target, int(is_qwen)
        self.target = shutil.copytree(target, Path(tempfile.mkdtemp(dir=_FOLDERS.name)) / "model")
        save_file(
            load_file(target / "model.safetensors") | head,
            self.target / "model.safetensors",
            {"format": "pt"},
        )
        (self.target / "config.json").write_text(
            json.dumps(config | ({} if is_qwen else {"num_nextn_predict_layers": 1}))
        )

    def __call__(self, tokens, drafts):
        target, body = _transformers_model(self.original), _transformers_model(self.body).model
        embedding_norm, hidden_norm, projection = self.parts
        norm = functools.partial(_norm, epsilon=target.config.rms_norm_eps)
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        for depth in range(len(drafts)):
            embeddings = target.model.embed_tokens.weight[[*tokens[1:], *drafts[:depth]]]
            normed = (
                norm(embeddings, embedding_norm + self.norm_offset),
                norm(states, hidden_norm + self.norm_offset),
            )
            output = body(
                inputs_embeds=(torch.cat(normed, 1) @ projection.T)[None], use_cache=False
            ).last_hidden_state
            states = torch.cat((states, output[0, -1:]))
        return target.lm_head(states[-len(drafts) :])


def config_for(drafter, **more):
    """--speculative-config, which leaves the method to be found."""
    return {
        "adaptive": False,
        **({} if isinstance(drafter, TinyMtp) else {"model": str(drafter.folder)}),
        **more,
    }


def assert_drafts_as_published(runner, drafter, requests, count, plain=None, tolerance=2e-3):
    """Random weights draft wrongly, so some drafts are replaced by right ones once their logits are noted."""
    from node_runtime.scheduler.speculation import Speculator
    from tests.support.speculation import assert_same_text, run_streams

    answers = run_streams(plain or runner, requests, count)[0]
    texts = {tuple(prompt): [*prompt, *answer] for (prompt, _), answer in zip(requests, answers, strict=True)}
    proposer, table, noted = runner.launcher.proposer, runner._input_batch.tables.tokens, []
    propose, head, logits = proposer._draft, proposer.sampler.head, {}
    proposer.sampler._graphs.clear()  # a replay would note nothing

    def noting_head(states, previous):
        rows = head(states, previous)
        for slot, row in zip(proposer.sampler._slots.tolist(), rows, strict=False):
            logits.setdefault(slot, []).append(row.float().cpu())
        return rows

    def noting(rows):
        logits.clear()
        propose(rows)
        starts = rows.starts + runner._input_batch.offsets.cpu().numpy()[rows.slots]
        for slot, start, length in zip(
            rows.slots.tolist(), starts.tolist(), rows.lengths.tolist(), strict=True
        ):
            tokens = table[slot, : start + 1 + length].tolist()
            noted.append((tokens[: start + 1], tokens[start + 1 :], torch.stack(logits[slot])))
            text = next(each for prompt, each in texts.items() if tuple(tokens[: len(prompt)]) == prompt)
            right = text[start + 1 :][: len(noted) % (length + 1)]
            if not runner.parallel.ranks > 1:
                table[slot, start + 1 : start + 1 + len(right)] = torch.tensor(right)

    proposer._draft, proposer.sampler.head = noting, noting_head
    speculator = assert_same_text(runner, plain or runner, requests, count, Speculator)
    assert len(noted) > 2 and (speculator.accepted_tokens or runner.parallel.ranks > 1)
    with torch.no_grad():
        for tokens, drafts, logits in noted[:: max(1, len(noted) // 5)]:
            torch.testing.assert_close(logits, drafter(tokens, drafts), atol=tolerance, rtol=0)
