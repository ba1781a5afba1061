"""Gives a transformers model its weights, with never more than one copy of them on the device."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from kvrelay_common.model_files import without_provenance
from kvrelay_proto.errors import StartupError
from node_runtime.models.checkpoint import Checkpoint, DummyCheckpoint, report_unused
from node_runtime.models.transformers import interface
from node_runtime.models.transformers.architecture import (
    BUILDING,
    TEXT_ONLY_TYPES,
    TransformersArchitecture,
    build_without_weights,
    summarise,
)
from node_runtime.models.transformers.model import TransformersModel
from node_runtime.models.transformers.probe import probe
from node_runtime.models.weight_digests import fingerprint

# Where multimodal checkpoints keep their text decoder.
_TEXT_DECODER_NAMES = {
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
_VISION_MODULES = {"vision_tower", "multi_modal_projector"}


def load_generic(
    architecture: TransformersArchitecture, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
) -> TransformersModel:
    with BUILDING, _quiet(), refusing_on_failure(architecture), torch.no_grad():
        interface.register()
        if isinstance(checkpoint, DummyCheckpoint):
            model = _with_random_weights(architecture, checkpoint, dtype, device)
        else:
            trial_without_weights(architecture, dtype)
            model = _with_saved_weights(architecture, dtype)
            if device.type == "cpu":
                # transformers leaves tensors mapped, so a file that is written over would change the model.
                for tensor in itertools.chain(model.parameters(), model.buffers()):
                    tensor.data = tensor.data.clone()
        model.to(device).eval().requires_grad_(False)
        return TransformersModel(model, probe(architecture, model, device), dtype)


def trial_without_weights(
    architecture: TransformersArchitecture, dtype: torch.dtype
) -> TransformersModel | None:
    """Refuses what the trial run would, on tensors that have only shapes. None means it cannot tell."""
    interface.register()
    # In bfloat16, because that is the only dtype in which grouped GEMMs of experts take such tensors.
    model = build_without_weights(architecture.model_class, architecture.text_config, torch.bfloat16).eval()
    try:
        with torch.no_grad():
            return TransformersModel(model, probe(architecture, model, torch.device("meta")), dtype)
    except StartupError:
        raise
    except Exception:  # its code reads a value, as dynamic rope does, and raises what it likes
        return None


def generic_fingerprint(architecture: TransformersArchitecture, checkpoint: Checkpoint) -> str:
    """Any key of the configuration may change what the model computes."""
    if getattr(architecture.text_config, "tie_word_embeddings", False):
        checkpoint.tie_head()  # a second copy of the embeddings is not another model
    return fingerprint(without_provenance(architecture.written), checkpoint.digests())


@contextlib.contextmanager
def refusing_on_failure(architecture: TransformersArchitecture) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # each model's code raises what it likes
        if "out of memory" in str(error):
            raise
        raise architecture.refusal(f"failed in a trial run ({summarise(error)})") from error


def _with_saved_weights(architecture: TransformersArchitecture, dtype: torch.dtype) -> Any:
    """transformers maps the files, and knows how each model's tensors have been renamed and merged."""
    multimodal = architecture.written["model_type"] in TEXT_ONLY_TYPES
    model, report = architecture.model_class.from_pretrained(
        architecture.folder,
        config=architecture.text_config,
        dtype=dtype,
        attn_implementation="eager",
        key_mapping=_TEXT_DECODER_NAMES if multimodal else None,
        use_safetensors=True,
        local_files_only=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # It would go on with random numbers in place of these.
    if missing := report["missing_keys"]:
        raise StartupError(
            f"the weights in {architecture.folder} lack {min(missing)}, which config.json calls for."
        )
    if mismatched := report["mismatched_keys"]:
        name, saved, wanted = min(mismatched)
        raise StartupError(
            f"{name} in {architecture.folder} has the shape {list(saved)}, "
            f"but config.json calls for {list(wanted)}."
        )
    unused = report["unexpected_keys"]
    if multimodal:
        unused = [name for name in unused if _VISION_MODULES.isdisjoint(name.split("."))]
    report_unused(architecture.folder, unused)
    return model


def _with_random_weights(
    architecture: TransformersArchitecture, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
) -> Any:
    model = build_without_weights(architecture.model_class, architecture.text_config, dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # computes the buffers, such as rope's frequencies

    made: dict[torch.Tensor, torch.nn.Parameter] = {}  # so that tied weights stay tied
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if empty not in made:
            weight = torch.empty_like(empty, device=device)
            filled = weight.flatten(0, -2) if weight.dim() > 1 else weight.view(-1)
            # A vector of weights is a norm's, whatever the model calls it.
            seed = f"{name}.norm.weight" if filled.dim() == 1 and name.endswith("weight") else name
            checkpoint.read_into(filled, seed, tuple(filled.shape), (slice(None),))
            made[empty] = torch.nn.Parameter(weight, requires_grad=False)
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, made[empty])
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps progress bars, and tables of the unused tensors of a vision tower, out of a node's log."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
