"""Finds a model by its name on the Hugging Face Hub."""

import re
from pathlib import Path

from ._arguments import PathLike

NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>.+))?")
# Nothing else is downloaded, so no code is.
FILES = ["config.json", "vocabulary.json", "model.safetensors"]


def folder_of(model: PathLike) -> PathLike:
    """Returns `model`, unless it is a string `owner/name` and no folder here is called `owner`. That is downloaded."""
    name = NAME.fullmatch(model) if isinstance(model, str) else None
    if name is None or Path(name["owner"]).exists():
        return model
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name["repository"], revision=name["revision"], allow_patterns=FILES))
    except ImportError as cause:
        raise FileNotFoundError(f"{model}: no such folder; a name on the Hub needs huggingface_hub") from cause
    except (OSError, ValueError) as cause:
        raise FileNotFoundError(f"{model}: no such folder, and the Hub gave no such model: {cause}") from cause
