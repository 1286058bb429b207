"""A trained model: scores, perplexity, generated text and states."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, overload

from . import _native
from ._arguments import PathLike, Text, as_file, as_json, from_json
from ._hub import folder_of
from ._native import State

# The command does not wait for NumPy to load.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Mode: TypeAlias = Literal["sentence", "stream"]
Token: TypeAlias = int | str

# How tokenizers mark a piece's place in its word.
PIECE_MARKS = ("Ġ", "▁", "##")


class WordScore(NamedTuple):
    """A word, which is `text[start:end]`, and its log-probability. The end of a line is an empty word."""

    word: str
    start: int
    end: int
    logprob: float


class _ScoreFields(NamedTuple):
    logprob: float
    """The natural-log probability of the whole text."""
    token_logprobs: NDArray[np.float32]
    """That of each token. An unknown word's includes its spelling."""
    ids: NDArray[np.uint32]
    """The tokens, as indices into `Model.vocabulary`."""
    oov: int
    """How many of them are unknown words."""
    bytes: int
    """The size of the text in UTF-8, with one byte for its end."""


class Score(_ScoreFields):
    """What a model makes of one text."""

    word_logprobs: list[WordScore] | None = None
    """With `words=True`, each word's score. They sum to `logprob`."""
    likeliest: list[bool] | None = None
    """With `likeliest=True`, whether each token was the likeliest in its place."""

    @property
    def bits_per_byte(self) -> float:
        """The figure that ranks texts of different lengths. Lower is likelier."""
        return -self.logprob / math.log(2) / self.bytes if self.bytes else math.nan


class Evaluation(NamedTuple):
    """How well a model predicts a text. The fields are the keys of `gcnn eval --json`."""

    tokens: int
    lines: int
    oov: int
    loss: float
    perplexity: float
    bits_per_byte: float | None
    word_perplexity: float | None


class Generated(NamedTuple):
    """The continuation of a prompt, with the model's own log-probability of each of its tokens."""

    text: str
    token_logprobs: NDArray[np.float32]
    ids: NDArray[np.uint32]


class Candidate(NamedTuple):
    """A token that may come next."""

    word: str
    logprob: float
    id: int


def load(
    path: PathLike,
    *,
    device: str = "auto",
    precision: Literal["auto", "f32", "bf16", "int16", "int8"] = "auto",
    threads: int | None = None,
    kernels: Literal["auto", "portable"] = "auto",
    tuning: PathLike | None = None,
) -> Model:
    """Opens the folder of a run, an imported model or an export for transformers, or `owner/name` on the Hub.

    `device` is "auto", "cpu", "cuda" or "cuda:N". On a CPU, "int8" is the fastest precision, and `threads` is by
    default one for each core. `tuning` is a table from `gcnn tune`.
    """
    table = Path(tuning).absolute() if tuning is not None else None
    return Model(folder_of(path), device=device, precision=precision, threads=threads, kernels=kernels, tuning=table)


class Model:
    """A language model on a device. `gcnn.load` makes one.

    Threads can share it, and other threads run while it computes. It pickles as its path and its options, and refuses
    to unpickle if the weights there have changed. On the CPU, a forked process can use it, on one thread.
    """

    path: Path
    """The model's folder."""
    device: str
    """"cpu" or "cuda:N"."""
    precision: str
    """The number format in use."""
    mode: Mode
    """The mode that it was trained in."""
    context: int | None
    """How many tokens a prediction depends on. An LSTM has no limit."""
    parameters: int
    """The number of trained values."""
    tokenizer: str
    """What a token is: "whitespace", "words", "chars", "bpe" or "file"."""

    def __init__(self, path: PathLike, **options: Any) -> None:
        self._native = _native.Model(path, as_json(options))
        self._options = options
        self.path = Path(path).absolute()
        facts = json.loads(self._native.describe())
        self.device = facts["device"]["device"]
        self.precision = facts["device"]["precision"]
        self.mode = facts["mode"]
        self.context = facts["context"]
        self.parameters = facts["parameters"]
        self.tokenizer = facts["tokenizer"]
        self._vocab_size: int = facts["vocab_size"]
        self._checksum: str = facts["checksum"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._options, self._checksum)

    def __copy__(self) -> Model:
        """A model never changes, so it is its own copy."""
        return self

    def __deepcopy__(self, memo: object) -> Model:
        return self

    def __repr__(self) -> str:
        return f"<gcnn.Model {str(self.path)!r} on {self.device}, {self.parameters:,} parameters>"

    @cached_property
    def vocabulary(self) -> tuple[str, ...]:
        """The tokens by id: `<s>`, `<pad>`, `</s>`, `<unk>`, and then the most frequent first."""
        return tuple(self._native.words())

    def save(self, folder: PathLike) -> None:
        """Writes the model into `folder`, for `gcnn.load`."""
        self._native.save(folder)

    def encode(self, line: str) -> list[int]:
        """Returns the ids of a line's tokens, without `</s>`."""
        return self._native.encode(line)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns readable text, with `</s>` as a line break."""
        return self._native.decode(list(map(self._id, ids)))

    def score(
        self,
        lines: Iterable[str],
        *,
        context: str | Iterable[str] = "",
        exact_context: bool = False,
        eos: bool = True,
        mode: Mode = "sentence",
        oov: Literal["spell", "unk"] = "spell",
        words: bool = False,
        likeliest: bool = False,
        batch_tokens: int | None = None,
    ) -> list[Score]:
        """Scores each of `lines`, in as few batches as they fit.

        `context` is read before each line and is not scored: one string for all, or one for each. A line starts a new
        word, unless `exact_context` joins the two as they are. `eos` says whether the end of a line is scored. Each
        string starts afresh, and stream mode joins the lines within one. With `oov="unk"`, an unknown word does not pay
        for its spelling. `words` and `likeliest` add `Score.word_logprobs` and `Score.likeliest`.
        """
        if isinstance(lines, str | bytes):
            raise TypeError("score takes a list of strings: write score([line])")
        texts = list(lines)
        contexts = [context] * len(texts) if isinstance(context, str) else list(context)
        _check_pairs(texts, "lines", contexts, "contexts")
        switches = [bool(switch) for switch in (eos, exact_context, words, likeliest)]
        plain, details = self._native.score(texts, contexts, (mode, oov, batch_tokens), switches)
        scores = list(map(Score._make, plain))
        for score, (of_words, of_tokens) in zip(scores, details, strict=False):
            score.word_logprobs = list(map(WordScore._make, of_words)) if words else None
            score.likeliest = of_tokens if likeliest else None
        return scores

    def evaluate(
        self,
        text: Text,
        *,
        split: Literal["train", "valid", "test"] | None = None,
        mode: Mode | None = None,
        field: str | None = None,
        batch_tokens: int | None = None,
    ) -> Evaluation:
        """Measures perplexity on a file, on a `split` of a folder, or on an iterable of strings.

        The mode is by default the one that the model was trained in. `field` names the text in a file of records.
        """
        settings = as_json({"split": split, "mode": mode, "field": field, "batch_tokens": batch_tokens})
        with as_file(text, "text") as path:
            if path is None:
                raise TypeError("text must be a path or an iterable of strings, not None")
            return Evaluation(**from_json(self._native.evaluate(path, settings)))

    @overload
    def generate(self, prompt: str = ..., **settings: Any) -> Generated: ...
    @overload
    def generate(self, prompt: Iterable[str], **settings: Any) -> list[Generated]: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: str | Iterable[str] = "",
        *,
        tokens: int = 50,
        stop: str | Iterable[str] = (),
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 1,
        mode: Mode | None = None,
    ) -> Generated | list[Generated]:
        """Continues a prompt, or several in one batch. A text ends before the first `stop` that it comes to.

        A temperature of 0 takes the likeliest tokens, and the same seed gives the same text.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        prompts, stops = ([texts] if isinstance(texts, str) else list(texts) for texts in (prompt, stop))
        found = self._native.generate(prompts, stops, as_json({"tokens": tokens, "mode": mode, **sampling}))
        return Generated(*found[0]) if isinstance(prompt, str) else list(map(Generated._make, found))

    def start(self, prompt: str = "") -> State:
        """Returns the state at the start of a sentence, or after `prompt`."""
        return self._native.start(prompt)

    def advance(self, states: Iterable[State], tokens: Iterable[Token]) -> list[State]:
        """Returns each state after its token, which is an id, or text such as a word.

        All are computed in one batch. A state may come several times, and stays as it is.
        """
        return self._native.advance(*self._steps(states, tokens))

    def score_next(self, states: Iterable[State], tokens: Iterable[Token]) -> NDArray[np.float32]:
        """Returns the log-probability of each id or text after its state. An unknown word pays for its spelling."""
        return self._native.score_next(*self._steps(states, tokens))

    @overload
    def top_k(self, after: str | State = ..., k: int = ...) -> list[Candidate]: ...
    @overload
    def top_k(self, after: Iterable[State], k: int = ...) -> list[list[Candidate]]: ...
    def top_k(self, after: str | State | Iterable[State] = "", k: int = 10) -> list[Candidate] | list[list[Candidate]]:
        """Returns the `k` likeliest tokens, best first: after a prompt, after a state, or after each of some states."""
        if k < 0:
            raise ValueError(f"k must be 0 or more, not {k}")
        if isinstance(after, str | State):
            return self.top_k([self.start(after) if isinstance(after, str) else after], k)[0]
        found = self._native.top_k(list(after), min(k, len(self.vocabulary)))
        return [[Candidate(self.vocabulary[id], logprob, id) for id, logprob in best] for best in found]

    def distribution(self, state: State) -> NDArray[np.float32]:
        """Returns the log-probability of every token after `state`, by id."""
        return self._native.distribution(state)

    def _steps(self, states: Iterable[State], tokens: Iterable[Token]) -> tuple[list[State], list[Token]]:
        if isinstance(tokens, str):
            raise TypeError("tokens must be a list, with one for each state")
        states = list(states)
        checked: list[Token] = [self._text(token) if isinstance(token, str) else self._id(token) for token in tokens]
        _check_pairs(states, "states", checked, "tokens")
        return states, checked

    def _id(self, token: int) -> int:
        if not 0 <= operator.index(token) < self._vocab_size:
            raise ValueError(f"the token id {token} is outside the vocabulary of {self._vocab_size} words")
        return token

    def _text(self, token: str) -> str:
        if token.startswith(PIECE_MARKS) and self.tokenizer in ("bpe", "file") and token in self.vocabulary:
            raise ValueError(f"{token!r} is a piece, and a string is read as text; give the piece's id")
        return token


def _reopen(path: Path, options: dict[str, Any], checksum: str) -> Model:
    model = Model(path, **options)
    if model._checksum != checksum:
        raise ValueError(f"{path} holds other weights than the model that was pickled; save that one to keep it")
    return model


def _check_pairs(first: Sequence[object], first_name: str, second: Sequence[object], second_name: str) -> None:
    if len(first) != len(second):
        raise ValueError(f"there are {len(first)} {first_name} and {len(second)} {second_name}")
