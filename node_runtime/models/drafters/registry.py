"""Finds the code for a drafter from its config.json.

That is in the format of the speculators library, or as EAGLE-3's and DFlash's authors save theirs.
"""

from __future__ import annotations

from pathlib import Path

from kvrelay_common.model_files import read_config
from kvrelay_proto.errors import StartupError
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ConfigValues
from node_runtime.models.drafters.base import Drafter
from node_runtime.models.drafters.dflash import DFlash, DSpark
from node_runtime.models.drafters.eagle3 import Eagle3
from node_runtime.models.drafters.mtp import MtpHead

_DRAFTERS: dict[str, type[Eagle3 | DFlash]] = {"eagle3": Eagle3, "dflash": DFlash, "dspark": DSpark}


def check_method(asked: str, folder: Path) -> str:
    """The method for the checkpoint in `folder`. Raises StartupError if that is not the one `asked` for."""
    values = read_config(folder)
    plain = (
        "dflash" if "dflash_config" in values else "eagle3" if "draft_vocab_size" in values else "draft_model"
    )
    method = str(values.get("speculators_model_type") or plain)
    if method not in (*_DRAFTERS, "draft_model"):
        supported = ", ".join(_DRAFTERS)
        raise StartupError(
            f"the model in --speculative-config is of type {method}. Choose one of {supported}."
        )
    if asked not in ("auto", method):
        raise StartupError(
            f"--speculative-config has the method {asked}, but its model is for {method}. Use that."
        )
    return method


def build_drafter(method: str, folder: Path, target: CausalLM) -> Drafter:
    if method == "mtp":
        return MtpHead(target)
    values = read_config(folder)
    try:
        if "speculators_model_type" in values:
            return _DRAFTERS[method](values, target)
        values = values | {"transformer_layer_config": values}
        if method == "eagle3":
            return Eagle3(values | (values.get("eagle_config") or {}), target, name="midlayer")
        return DFlash(values | _dflash_keys(values["dflash_config"]), target)
    except KeyError as error:
        raise StartupError(f"its config.json lacks {error}. Restore it from the drafter.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise StartupError(
            f"its config.json cannot be read ({error}). Restore it from the drafter."
        ) from None


def _dflash_keys(values: ConfigValues) -> ConfigValues:
    """Its authors number a layer's output, where speculators numbers the next one's input."""
    return values | {"aux_hidden_state_layer_ids": [layer + 1 for layer in values["target_layer_ids"]]}
