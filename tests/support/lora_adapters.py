"""Random LoRA adapters that peft writes, and what peft computes with them."""

import copy
import functools
import tempfile
import warnings
from pathlib import Path

import torch

from tests.support.reference import reference_model

_FOLDERS = tempfile.TemporaryDirectory(prefix="kvrelay-adapters-")
_MODELS = {}  # by an adapter's folder: the model that peft saved it from
# Those of other names are not plain linears here.
_NO_TARGETS = ("lm_head", "kv_b_proj", "gate", "router")

# They differ in every way that adapters in one batch can.
KINDS = {
    "all": {"r": 8, "lora_alpha": 16},
    "qv": {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    "rs": {
        "r": 20,
        "lora_alpha": 8,
        "use_rslora": True,
        "target_modules": ["k_proj", "up_proj", "down_proj"],
    },
    "patterns": {
        "r": 4,
        "lora_alpha": 4,
        "rank_pattern": {"k_proj": 17, r"layers\.0\.mlp\.gate_proj": 1},
        "alpha_pattern": {"o_proj": 12, r"1\.self_attn\.[qk]_proj": 9},
    },
}


def save_adapter(model_folder, folder, seed=0, **options):
    """By default it changes all the plain linears, a vision tower's too."""
    import peft
    from transformers.pytorch_utils import Conv1D

    base = copy.deepcopy(reference_model(model_folder))
    options.setdefault(
        "target_modules",
        [
            name
            for name, module in base.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and not {"experts", *_NO_TARGETS} & {*name.split(".")}
            and not name.endswith("mixer.out_proj")  # peft refuses it
        ],
    )
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        model = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name:  # peft's zeros would change nothing
                weight.data.normal_(std=0.2 / weight.shape[-1] ** 0.5)
        model.save_pretrained(folder, save_embedding_layers=False)
    _MODELS[folder] = model
    return folder


@functools.cache
def adapter(model_folder, kind="all", seed=0):
    """A folder that tests share: copy it before changing it."""
    return save_adapter(
        model_folder, Path(tempfile.mkdtemp(dir=_FOLDERS.name)), seed, **copy.deepcopy(KINDS[kind])
    )


def adapters_root():
    return _FOLDERS.name


def peft_model(adapter_folder):
    return _MODELS[adapter_folder]


def peft_logprobs(model_folder, adapter_folder, prompt, tokens):
    """At each of `tokens`. Without an adapter, they are the base model's."""
    model = peft_model(adapter_folder) if adapter_folder else reference_model(model_folder)
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([[*prompt, *tokens[:-1]]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1)


def assert_as_peft(model_folder, adapter_folder, prompt, result, tolerance=1e-3):
    """For a result with logprobs. They must also be far from the base model's, or nothing was shown."""
    for choice in result.choices:
        tokens = list(choice.token_ids)
        ids = torch.tensor([[each.token_id, *each.top_token_ids] for each in choice.logprobs])
        scores = torch.tensor([[each.logprob, *each.top_logprobs] for each in choice.logprobs])
        expected = peft_logprobs(model_folder, adapter_folder, prompt, tokens).gather(1, ids)
        torch.testing.assert_close(scores, expected, atol=tolerance, rtol=0)
        if adapter_folder:
            base = peft_logprobs(model_folder, None, prompt, tokens).gather(1, ids)
            assert (base - expected).abs().max() > 3 * tolerance


def assert_greedy_as_peft(model_folder, adapter_folder, prompt, tokens):
    assert list(tokens) == peft_logprobs(model_folder, adapter_folder, prompt, tokens).argmax(-1).tolist()


def put_in_slot(runner, folder, slot):
    """What a node's pager does, for a test that drives a model runner itself."""
    from coordinator.cluster.adapters import AdapterImage
    from kvrelay_common.lora.peft_folder import PeftFolder

    image, content = AdapterImage.copy_of(PeftFolder(folder)), bytearray()
    while len(content) < image.size:
        content += image.chunk(len(content)).data
    runner.lora.stage(image.routed.digest, memoryview(content))
    runner.lora.copy_to_slot(image.routed.digest, slot)
