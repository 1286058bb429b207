"""Gated convolutional language models on hand-written CUDA and CPU kernels.

    >>> import gcnn
    >>> run = gcnn.train("book.txt")
    >>> gcnn.load(run.path).score(["It was a dark night."])[0].logprob

`gcnn.decoders` plugs a model into speech decoders, and `gcnn.torch` gives it as a PyTorch module. Logarithms are
natural. A missing file raises `OSError`, a bad argument or a damaged file `ValueError` or `TypeError`, and a device
that fails or a model that diverges `RuntimeError`.
"""

import importlib
from typing import TYPE_CHECKING

from ._comparing import Comparison, compare
from ._model import Candidate, Evaluation, Generated, Model, Score, WordScore, load
from ._native import VERSION, State
from ._training import Plan, Prepared, Progress, Run, prepare, train

__all__ = [
    "Candidate",
    "Comparison",
    "Evaluation",
    "Generated",
    "Model",
    "Plan",
    "Prepared",
    "Progress",
    "Run",
    "Score",
    "State",
    "WordScore",
    "compare",
    "load",
    "prepare",
    "train",
]
__version__ = VERSION

if TYPE_CHECKING:
    from . import decoders as decoders
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        """Imports the modules that need other libraries when they are first used."""
        if name in ("decoders", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
