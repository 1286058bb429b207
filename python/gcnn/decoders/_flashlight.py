"""The adapter for flashlight-text."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from flashlight.lib.text.decoder import LM, LexiconDecoder, LexiconFreeDecoder, LMState

from .._arguments import PathLike
from .._model import Model
from .._native import Prefix
from ._scorer import Adapter

# The index that stands for the end of the sentence.
END = -1
# A state is forgotten once it has gone unasked for as many questions as this many frames can bring at most.
FRAMES_REMEMBERED = 4
FEWEST_REMEMBERED = 1 << 13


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


class Memory(NamedTuple):
    """flashlight never says that a state has died, so those it no longer asks about are forgotten in two stages."""

    hypotheses: dict[LMState, Hypothesis]
    answers: dict[tuple[LMState, int], tuple[LMState, float]]
    """A decoder asks the same again at every frame for which a hypothesis lives."""


class FlashlightLM(Adapter, LM):  # type: ignore[misc]
    """A language model for flashlight-text's decoders. Its scores are natural logarithms, where KenLM's have base 10.

    `lm` is a model or its path. `dictionary` says what the decoder's indices stand for, as a flashlight `Dictionary` or
    a list of strings.

    For a `LexiconDecoder` those are words. For a `LexiconFreeDecoder`, or with `is_token_lm`, they are the recogniser's
    letters or pieces, and `separator` is what parts words in them, such as "|" or "▁", or what joins pieces, "##" or
    "@@". An unfinished word then pays for its spelling as it grows, and for the rest of its score when it ends.

    One instance serves one utterance at a time.
    """

    def __init__(
        self, lm: Model | PathLike, dictionary: Dictionary | Sequence[str], separator: str | None = None
    ) -> None:
        LM.__init__(self)
        if separator == "":
            raise ValueError("separator must not be empty")
        if isinstance(dictionary, Sequence):
            self._entries = list(dictionary)
        else:
            self._entries = [dictionary.get_entry(index) for index in range(dictionary.index_size())]
        self._separator = separator
        self._open(lm)
        self._texts = [self._spaced(entry) for entry in self._entries]
        self._scorer.set_labels(self._texts)
        self._check_separator()
        self._most_answers: int | None = None
        self.start(False)

    def _settings(self) -> dict[str, Any]:
        return {"dictionary": self._entries, "separator": self._separator}

    def _spaced(self, entry: str) -> str:
        """Returns an entry's text, with a space wherever a word ends."""
        if self._separator is None:
            return f"{entry} "
        if self._separator == "##":
            text = entry[2:] if entry.startswith("##") else f" {entry}"
        elif self._separator == "@@":
            text = entry[:-2] if entry.endswith("@@") else f"{entry} "
        else:
            text = entry.replace(self._separator, " ")
        return f"{text} " if self._scorer.reads_letter_by_letter(text) else text

    def _check_separator(self) -> None:
        """Letters or pieces that are never joined, or never parted, would be scored as nonsense."""
        if self._separator is not None:
            if not any(" " in text for text in self._texts):
                raise ValueError(f"the separator {self._separator!r} is in none of the dictionary's entries")
            return
        entries = [entry for entry in self._entries if not entry.startswith(("<", "["))]
        letters = sum(len(entry) == 1 and self._scorer.count_words(2 * entry) == 1 for entry in entries)
        pieces = sum(entry.startswith(("▁", "Ġ", "##")) or entry.endswith("@@") for entry in entries)
        if (letters > 9 and 2 * letters > len(entries)) or 10 * pieces > len(entries):
            raise ValueError("the dictionary has letters or pieces, not words: give the separator, such as '|' or '▁'")

    def start(self, start_with_nothing: bool) -> LMState:
        """Returns the state at the start of a sentence, and forgets the last utterance."""
        state = LMState()
        self._recent = Memory({state: Hypothesis(self._scorer.start())}, {})
        self._older = Memory({}, {})
        return state

    def score(self, state: LMState, usr_token_idx: int) -> tuple[LMState, float]:
        """Returns the state after the dictionary's entry of this index, and that entry's score."""
        answer = self._recent.answers.get((state, usr_token_idx))
        if answer is not None:
            return answer
        if not 0 <= usr_token_idx < len(self._entries):
            raise IndexError(f"the index {usr_token_idx} is outside the dictionary of {len(self._entries)} entries")
        return self._answer(state, usr_token_idx)

    def finish(self, state: LMState) -> tuple[LMState, float]:
        """Returns a last state, and the score of ending any unfinished word and then the sentence."""
        return self._recent.answers.get((state, END)) or self._answer(state, END)

    def _answer(self, state: LMState, index: int) -> tuple[LMState, float]:
        hypothesis = self._hypothesis(state)
        answer = self._older.answers.get((state, index))
        if answer is None:
            *words, letters = (" " if index == END else self._texts[index]).split(" ")
            hypothesis, logprob = self._extend(hypothesis, words, letters)
            answer = LMState(), logprob + (self._scorer.end(hypothesis.words) if index == END else 0.0)
        else:
            hypothesis = self._older.hypotheses[answer[0]]
        self._recent.hypotheses[answer[0]] = hypothesis
        self._recent.answers[state, index] = answer
        if self._most_answers is not None and len(self._recent.answers) > self._most_answers:
            self._older, self._recent = self._recent, Memory({}, {})
        return answer

    def _hypothesis(self, state: LMState) -> Hypothesis:
        hypothesis = self._recent.hypotheses.get(state) or self._older.hypotheses.get(state)
        if hypothesis is None:
            raise ValueError(
                "the state is not of this utterance: each decoder that runs needs a FlashlightLM of its own"
            )
        self._recent.hypotheses[state] = hypothesis
        return hypothesis

    def _serve(self, decoder: Any, options: Any) -> None:
        """Stays alive for as long as `decoder`, and remembers as much as its beam needs."""
        weakref.finalize(decoder, id, self)
        per_frame = options.beam_size * min(options.beam_size_token, len(self._entries))
        self._most_answers = max(self._most_answers or FEWEST_REMEMBERED, FRAMES_REMEMBERED * per_frame)

    def _extend(self, hypothesis: Hypothesis, endings: list[str], letters: str) -> tuple[Hypothesis, float]:
        """Finishes a word with each of `endings`, and goes on with `letters`. Returns what that adds to the score."""
        prefix, unfinished, charged = hypothesis
        logprob = -charged
        for ending in endings:
            of_word, prefix = self._scorer.word(prefix, unfinished + ending)
            logprob += of_word
            unfinished = ""
        unfinished += letters
        charged = self._scorer.unfinished(prefix, unfinished) if unfinished else 0.0
        return Hypothesis(prefix, unfinished, charged), logprob + charged


def _introduce_adapters_to(decoder_class: Any) -> None:
    """A decoder holds only the C++ half of its language model, so an adapter that is passed inline would be freed."""
    initialize = decoder_class.__init__

    def initialize_and_introduce(decoder: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(decoder, *arguments, **keywords)
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, FlashlightLM):
                argument._serve(decoder, arguments[0] if arguments else keywords["options"])

    decoder_class.__init__ = initialize_and_introduce


_introduce_adapters_to(LexiconDecoder)
_introduce_adapters_to(LexiconFreeDecoder)
