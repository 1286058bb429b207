"""The adapter for pyctcdecode. It calls only methods, so this module does not import it."""

import math
from typing import Any

from .._arguments import PathLike
from .._model import Model
from .._native import Prefix
from ._scorer import open_scorer

# pyctcdecode keeps only the better of two hypotheses that end alike. Words further back than this seldom matter.
LONGEST_ORDER = 4


class PyctcdecodeLM:
    """A language model for `pyctcdecode.BeamSearchDecoderCTC`.

        >>> decoder = BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), PyctcdecodeLM(lm, alpha=0.8, beta=1.5))

    `lm` is a model or its path. A word scores `alpha` times its natural-log probability, plus `beta`, as with KenLM. An
    unknown word pays for its spelling, so there is no `unk_score_offset`.
    """

    def __init__(self, lm: Model | PathLike, alpha: float = 0.5, beta: float = 1.5) -> None:
        self.reset_params(alpha=alpha, beta=beta)
        self.model, self._scorer = open_scorer(lm)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.alpha, self.beta)

    def reset_params(self, *, alpha: float | None = None, beta: float | None = None, **others: object) -> None:
        """Changes the weights. Cached states stay valid, so tuning needs only one decoder."""
        if others:
            raise ValueError(f"only alpha and beta can be set, not {', '.join(others)}")
        if alpha is not None:
            self.alpha = _finite("alpha", alpha)
        if beta is not None:
            self.beta = _finite("beta", beta)

    @property
    def order(self) -> int:
        """One more than the words by which the decoder tells hypotheses apart."""
        return min(LONGEST_ORDER, (self.model.context or LONGEST_ORDER) + 1)

    def get_start_state(self) -> Prefix:
        """Returns the state at the start of a sentence."""
        return self._scorer.start()

    def score_partial_token(self, partial_token: str) -> float:
        """Returns the charge for an unfinished word: a guess at its cost, from frequencies and from its spelling."""
        return self.alpha * self._scorer.unfinished(partial_token)

    def score(self, prev_state: Prefix, word: str, is_last_word: bool = False) -> tuple[float, Prefix]:
        """Returns the score of `word`, with the end of the sentence if it is the last, and the state after the word."""
        logprob, state = self._scorer.word(prev_state, word)
        if is_last_word:
            logprob += self._scorer.end(state)
        # An utterance that ends on a space has an empty last word, which earns nothing.
        return self.alpha * logprob + (self.beta if word else 0.0), state

    def save_to_dir(self, filepath: str) -> None:
        """Refuses, since pyctcdecode would read the folder back as KenLM's."""
        raise NotImplementedError("pyctcdecode can load only KenLM from a folder: pickle the PyctcdecodeLM instead")


def _finite(name: str, weight: float) -> float:
    if not math.isfinite(weight):
        raise ValueError(f"{name} must be finite, not {weight}")
    return float(weight)
