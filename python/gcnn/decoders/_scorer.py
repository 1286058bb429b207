"""What the decoders' adapters share."""

from .._arguments import PathLike
from .._model import Model, load
from .._native import WordScorer


def open_scorer(lm: Model | PathLike) -> tuple[Model, WordScorer]:
    """Returns the model, which is loaded if `lm` is a path, and a new scorer on it."""
    model = lm if isinstance(lm, Model) else load(lm)
    return model, WordScorer(model._native)
