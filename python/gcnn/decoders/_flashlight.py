"""The adapter for flashlight-text."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from flashlight.lib.text.decoder import LM, LMState

from .._arguments import PathLike
from .._model import Model
from .._native import Prefix
from ._scorer import open_scorer

# The child of a state that stands for the end of the sentence.
END = -1


class Dictionary(Protocol):
    """What is used of `flashlight.lib.text.dictionary.Dictionary`."""

    def index_size(self) -> int: ...
    def get_entry(self, index: int, /) -> str: ...


class Hypothesis(NamedTuple):
    words: Prefix
    letters: str = ""
    """The word that is being spelled."""
    charged: float = 0.0
    """What those letters have cost so far."""


class FlashlightLM(LM):  # type: ignore[misc]
    """A language model for flashlight-text's decoders. Its scores are natural logarithms, where KenLM's have base 10.

    `lm` is a model or its path. `dictionary` says what the decoder's indices stand for, as a flashlight `Dictionary` or
    a list of strings.

    For a `LexiconDecoder` those are words. For a `LexiconFreeDecoder`, or with `is_token_lm`, they are the recogniser's
    letters or pieces, and `separator` is what parts words in them, such as "|" or "▁". An unfinished word then pays for
    its spelling as it grows, and for the rest of its score when it ends.

    One instance serves one utterance at a time. Keep a reference to it for as long as its decoder lives.
    """

    def __init__(
        self, lm: Model | PathLike, dictionary: Dictionary | Sequence[str], separator: str | None = None
    ) -> None:
        super().__init__()
        if separator == "":
            raise ValueError("separator must not be empty")
        if isinstance(dictionary, Sequence):
            self._entries = list(dictionary)
        else:
            self._entries = [dictionary.get_entry(index) for index in range(dictionary.index_size())]
        self.model, self._scorer = open_scorer(lm)
        self._separator = separator
        self._hypotheses: dict[LMState, Hypothesis] = {}
        # A decoder asks the same again at every frame for which a hypothesis lives.
        self._answers: dict[tuple[LMState, int], tuple[LMState, float]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self._entries, self._separator)

    def start(self, start_with_nothing: bool) -> LMState:
        """Returns the state at the start of a sentence, and forgets the last utterance."""
        state = LMState()
        self._hypotheses = {state: Hypothesis(self._scorer.start())}
        self._answers = {}
        return state

    def score(self, state: LMState, usr_token_idx: int) -> tuple[LMState, float]:
        """Returns the state after the dictionary's entry of this index, and that entry's score."""
        answer = self._answers.get((state, usr_token_idx))
        if answer is not None:
            return answer
        if not 0 <= usr_token_idx < len(self._entries):
            raise IndexError(f"the index {usr_token_idx} is outside the dictionary of {len(self._entries)} entries")
        entry = self._entries[usr_token_idx]
        *words, letters = [entry, ""] if self._separator is None else entry.split(self._separator)
        hypothesis, logprob = self._extend(self._hypothesis(state), words, letters)
        child = state.child(usr_token_idx)
        self._hypotheses[child] = hypothesis
        self._answers[state, usr_token_idx] = (child, logprob)
        return child, logprob

    def finish(self, state: LMState) -> tuple[LMState, float]:
        """Returns a last state, and the score of ending any unfinished word and then the sentence."""
        hypothesis, logprob = self._extend(self._hypothesis(state), [""], "")
        return state.child(END), logprob + self._scorer.end(hypothesis.words)

    def _hypothesis(self, state: LMState) -> Hypothesis:
        if state not in self._hypotheses:
            raise ValueError(
                "the state is not of this utterance: each decoder that runs needs a FlashlightLM of its own"
            )
        return self._hypotheses[state]

    def _extend(self, hypothesis: Hypothesis, endings: list[str], letters: str) -> tuple[Hypothesis, float]:
        """Finishes a word with each of `endings`, and goes on with `letters`. Returns what that adds to the score."""
        prefix, unfinished, charged = hypothesis
        logprob = -charged
        for ending in endings:
            of_word, prefix = self._scorer.word(prefix, unfinished + ending)
            logprob += of_word
            unfinished = ""
        unfinished += letters
        charged = self._scorer.unfinished(unfinished) if unfinished else 0.0
        return Hypothesis(prefix, unfinished, charged), logprob + charged
