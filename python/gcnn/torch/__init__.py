"""gcnn's kernels for any PyTorch model, and any gcnn model as a PyTorch module. Only this package needs PyTorch."""

import json
import tempfile
from pathlib import Path

import torch
from torch import nn

from .._arguments import PathLike
from .._hub import folder_of
from .._native import read_parameters, write_parameters
from ._calls import set_precision
from ._fused import FusedLanguageModel
from ._operations import AdaptiveSoftmax, GatedConv, RememberingBlock, gated_conv, linear_cross_entropy, scan
from ._plain import LanguageModel

__all__ = [
    "AdaptiveSoftmax",
    "GatedConv",
    "LanguageModel",
    "RememberingBlock",
    "gated_conv",
    "linear_cross_entropy",
    "load",
    "save",
    "scan",
    "set_precision",
]

# What a model's file puts before the name of each parameter.
PREFIX = "decoder."
# All of a model's files but its weights.
DESCRIPTION = ("config.json", "vocabulary.json")


def load(path: PathLike, *, dropout: float = 0.0, plain: bool = False) -> LanguageModel:
    """Returns the model that `gcnn.load` would open, on the CPU and in evaluation mode.

    In training mode it drops this share of channels, at the places where gcnn does. It runs on gcnn's
    kernels unless it is `plain`, or is being exported.
    """
    folder = folder_of(path)
    shape, vocab_size, arrays = read_parameters(folder)
    module = (LanguageModel if plain else FusedLanguageModel)(json.loads(shape), vocab_size, dropout)
    module.load_state_dict({name.removeprefix(PREFIX): torch.from_numpy(array) for name, array in arrays})
    # The module carries these along, so that it can be saved whatever becomes of its folder.
    vars(module)["description"] = {name: Path(folder, name).read_bytes() for name in DESCRIPTION}
    return module.eval()


def save(module: nn.Module, folder: PathLike) -> None:
    """Writes a module that `load` gave, from any device and precision, as a model that gcnn loads.

    The module may be wrapped, as by `torch.compile`. An earlier save of the same shape and vocabulary is replaced
    atomically, and any other model in `folder` is refused.
    """
    parts = module.modules() if isinstance(module, nn.Module) else []
    loaded = [part for part in parts if isinstance(part, LanguageModel) and "description" in vars(part)]
    if len(loaded) != 1:
        raise TypeError(
            f"save needs one module from gcnn.torch.load, and this {type(module).__name__} has {len(loaded)}"
        )
    (model,) = loaded
    arrays = [(PREFIX + name, tensor.float().cpu().numpy()) for name, tensor in model.state_dict().items()]
    with tempfile.TemporaryDirectory(prefix="gcnn-") as description:
        for name, content in vars(model)["description"].items():
            Path(description, name).write_bytes(content)
        write_parameters(description, arrays, folder)
