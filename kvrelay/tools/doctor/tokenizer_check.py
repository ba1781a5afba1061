"""Whether the coordinator could load a model's tokenizer."""

from __future__ import annotations

from pathlib import Path

from kvrelay.tools.doctor.findings import Finding
from kvrelay_common.model_files import has_vocabulary
from kvrelay_common.tokenizer import load_tokenizer


def check_tokenizer(folder: Path) -> Finding:
    """Raises the StartupError that the coordinator would. A configuration may also be judged alone."""
    if not has_vocabulary(folder):
        return Finding("model", "tokenizer", True, "Not checked, as there is none here. Serving needs one.")
    return Finding("model", "tokenizer", True, f"{len(load_tokenizer(folder)):,} tokens.")
