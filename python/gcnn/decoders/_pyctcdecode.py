"""The adapter for pyctcdecode. It calls only methods, so this module imports it only to load a decoder."""

import math
import sys
from pathlib import Path
from typing import Any

from .._arguments import PathLike
from .._model import Model
from .._native import Prefix
from ._scorer import Adapter

# pyctcdecode keeps only the better of two hypotheses that end alike. Words further back than this seldom matter.
LONGEST_ORDER = 4


class PyctcdecodeLM(Adapter):
    """A language model for `pyctcdecode.BeamSearchDecoderCTC`.

        >>> decoder = BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), PyctcdecodeLM(lm, alpha=0.8, beta=1.5))

    `lm` is a model or its path. A word scores `alpha` times its natural-log probability, plus `beta`, as with KenLM. An
    unknown word pays for its spelling, and for `unk_score_offset`, which has base 10. Without `score_boundary` the end
    of the sentence is not scored.
    """

    def __init__(
        self,
        lm: Model | PathLike,
        alpha: float = 0.5,
        beta: float = 1.5,
        unk_score_offset: float = 0.0,
        score_boundary: bool = True,
    ) -> None:
        self.alpha, self.beta, self.unk_score_offset, self.score_boundary = 0.0, 0.0, 0.0, True
        self.reset_params(alpha=alpha, beta=beta, unk_score_offset=unk_score_offset, score_boundary=score_boundary)
        self._open(lm)
        self._start = self._scorer.start()
        self._alphabet: Any = None

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("alpha", "beta", "unk_score_offset", "score_boundary")}

    def reset_params(self, **params: float | bool | None) -> None:
        """Changes the constructor's settings. Cached states stay valid, so tuning needs only one decoder."""
        for name, value in params.items():
            name = name.removeprefix("lm_")
            if name not in self._settings():
                raise ValueError(f"only {', '.join(self._settings())} can be set, not {name}")
            if value is None:
                continue
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite, not {value}")
            setattr(self, name, bool(value) if name == "score_boundary" else float(value))

    @property
    def order(self) -> int:
        """One more than the words by which the decoder tells hypotheses apart."""
        return min(LONGEST_ORDER, (self.model.context or LONGEST_ORDER) + 1)

    def get_start_state(self) -> Prefix:
        """Returns the state at the start of a sentence."""
        self._learn_labels()
        return self._start

    def score_partial_token(self, partial_token: str) -> float:
        """Returns the charge for an unfinished word: a guess at its cost, from frequencies and from its spelling.

        In a script without spaces, that is the sentence so far. It gets its real score, and each letter is a word.
        """
        if self._alphabet is None:
            self._learn_labels()
        finished_words = max(self._scorer.count_words(partial_token) - 1, 0)
        return self.alpha * self._scorer.unfinished(self._start, partial_token) + self.beta * finished_words

    def score(self, prev_state: Prefix, word: str, is_last_word: bool = False) -> tuple[float, Prefix]:
        """Returns the score of `word`, with the end of the sentence if it is the last, and the state after the word."""
        logprob, state = self._scorer.word(prev_state, word)
        if self.unk_score_offset and not self._scorer.knows(word):
            logprob += self.unk_score_offset * math.log(10)
        if is_last_word and self.score_boundary:
            logprob += self._scorer.end(state)
        # An utterance that ends on a space has an empty last word, which earns nothing.
        return self.alpha * logprob + self.beta * self._scorer.count_words(word), state

    def _learn_labels(self) -> None:
        """pyctcdecode tells its language model nothing of the labels, so they are read from the decoder that calls."""
        alphabet = getattr(sys._getframe(2).f_locals.get("self"), "_alphabet", self._alphabet)
        if alphabet is not self._alphabet:
            self._scorer.set_labels(alphabet.labels)
            self._alphabet = alphabet


def load_pyctcdecode(folder: PathLike, **options: Any) -> Any:
    """Opens the `BeamSearchDecoderCTC` that its `save_to_dir` wrote. The `options` are those of `gcnn.load`."""
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC

    alphabet = Alphabet.loads((Path(folder) / "alphabet.json").read_text(encoding="utf-8"))
    return BeamSearchDecoderCTC(alphabet, PyctcdecodeLM.load_from_dir(Path(folder) / "language_model", **options))
