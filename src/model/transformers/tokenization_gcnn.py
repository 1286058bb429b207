"""gcnn's tokenizers for transformers. This gives the ids of gcnn's `Model.encode`, from the same `vocabulary.json`."""

import base64
import importlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import tokenizers
from transformers import PreTrainedTokenizer

MARKERS = ("<s>", "<pad>", "</s>", "<unk>")
PAD_ID, END_ID, UNKNOWN_ID = 1, 2, 3

# Unicode's whitespace. Python's own also has four control characters.
SPACES = "\t\n\v\f\r \x85\xa0\u1680" + "".join(map(chr, range(0x2000, 0x200B))) + "\u2028\u2029\u202f\u205f\u3000"
FIELD = re.compile(f"[^{SPACES}]+")
OPENING_MARKER = re.compile(f"\\A[{SPACES}]*<s>([{SPACES}]+|\\Z)")

# Each kind of quotation mark, in the order in which its marks suit the start of a quotation, and then anywhere else.
QUOTES = [("\u2018'\u2019\u02bc", "\u2019'\u02bc\u2018"), ('\u201c"\u201e\u201d', '\u201d"\u201c\u201e')]
BEFORE_A_QUOTATION = SPACES + "([{\u2014\u201c\u2018"


class GcnnTokenizer(PreTrainedTokenizer):
    """A line break is the token `</s>`, so that token is spelled as one here. No special token is added to a text.

    `punctuation` has the marks that are words of their own, each with whether a space stands before and after it.
    """

    vocab_files_names: ClassVar = {"vocab_file": "vocabulary.json"}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str, punctuation: dict[str, list[bool]], **options: Any) -> None:
        self.file = Path(vocab_file).read_bytes()
        stored = json.loads(self.file)
        self.unit, self.lowercase, self.quotes = stored["tokenizer"], stored["lowercase"], stored["quotes"]
        self.trims_lines = stored["trims_lines"]
        self.punctuation = punctuation
        self.words: list[str] = stored["words"]
        self.ids = {word: id for id, word in enumerate(self.words)}
        self.ids |= {marker: id for id, marker in enumerate(MARKERS)} | {"\n": END_ID}
        self.subwords = Subwords(stored["subwords"]) if "subwords" in stored else None
        special = {"bos_token": "\n", "eos_token": "\n", "pad_token": "<pad>", "unk_token": "<unk>"}
        super().__init__(punctuation=punctuation, **(special | {"split_special_tokens": True} | options))

    @property
    def vocab_size(self) -> int:
        return len(self.words)

    def __len__(self) -> int:
        return len(self.words)

    def get_vocab(self) -> dict[str, int]:
        return {word: id for word, id in self.ids.items() if word != "</s>"}

    def _convert_token_to_id(self, token: str) -> int:
        return self.ids.get(token, UNKNOWN_ID)

    def _convert_id_to_token(self, index: int) -> str:
        return self.words[index]

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        if unknown := [str(token) for token in new_tokens if str(token) not in self.ids]:
            raise ValueError(f"a gcnn model's vocabulary is fixed, so {unknown} cannot be added")
        return int(super()._add_tokens(new_tokens, special_tokens))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-vocabulary.json" if filename_prefix else "vocabulary.json")
        path.write_bytes(self.file)
        return (str(path),)

    def _tokenize(self, text: str, **options: Any) -> list[str]:
        tokens = []
        for line in text.split("\n"):
            # Of the markers, text can spell only `<unk>`.
            pieces = self._cut(self._with_known_quotes(_without_markers(line.rstrip("\r"))))
            tokens += [piece if self.ids.get(piece, 0) > UNKNOWN_ID else "<unk>" for piece in pieces] + ["\n"]
        return tokens[:-1]

    def _with_known_quotes(self, line: str) -> str:
        """Reads a mark that the training text never had as the kind that it had."""
        letters = list(line)
        for opening, other in QUOTES:
            for found in re.finditer(f"[{opening}]", line):
                at = found.start()
                if found[0] not in self.quotes:
                    choices = opening if at == 0 or line[at - 1] in BEFORE_A_QUOTATION else other
                    letters[at] = next((mark for mark in choices if mark in self.quotes), found[0])
        return "".join(letters)

    def _cut(self, line: str) -> Iterable[str]:
        line = line.lower() if self.lowercase else line
        if self.subwords:
            return self.subwords.cut(line.strip(SPACES) if self.trims_lines else line)
        fields = FIELD.findall(line.lstrip("\ufeff"))
        if self.unit == "chars":
            letters = " ".join(map(self._spellable, fields))
            return map(self._with_known_accents, letters)
        words = fields if self.unit == "whitespace" else (word for field in fields for word in self._split(field))
        return map(self._with_known_accents, words)

    def _with_known_accents(self, word: str) -> str:
        if word in self.ids:
            return word
        return next((form for form in _forms(word) if form in self.ids), word)

    def _spellable(self, word: str) -> str:
        """Returns the word composed, unless the vocabulary's characters can spell it only in another form."""
        forms = _forms(word)
        return next((form for form in forms if all(letter in self.ids for letter in form)), forms[0])

    def _split(self, field: str) -> Iterator[str]:
        """Yields the words, markers and punctuation marks of some text without whitespace."""
        start = 0
        while start < len(field):
            marker = next((marker for marker in MARKERS if field.startswith(marker, start)), "")
            end = start + (len(marker) or 1)
            if field[start] not in self.punctuation:
                while end < len(field) and self._goes_on(field[end - 1], field[end], field[end + 1 : end + 2]):
                    end += 1
            yield field[start:end]
            start = end

    def _goes_on(self, previous: str, letter: str, following: str) -> bool:
        if letter in "'\u2019-\u2010":
            return following != "" and following not in self.punctuation
        if letter in ".,:":
            return "0" <= previous <= "9" and "0" <= following <= "9"
        return letter not in self.punctuation

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **options: Any) -> str:
        """Skipping special tokens keeps `<unk>`, and the line breaks inside a text."""
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        kept = [id for id in ids if id > PAD_ID or not skip_special_tokens]
        text = self.convert_tokens_to_string(self.convert_ids_to_tokens(kept))
        return text.removeprefix("\n").removesuffix("\n") if skip_special_tokens else text

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """The first word keeps its space, because pipelines put the text of new tokens straight after their prompt."""
        anchor = list(self._cut("a"))
        runs = itertools.groupby([*anchor, *tokens], lambda token: token == "\n")
        text = "".join("".join(run) if are_breaks else self._join(list(run)) for are_breaks, run in runs)
        return text.removeprefix(self._join(anchor))

    def _join(self, tokens: list[str]) -> str:
        if self.subwords:
            text = self.subwords.join(tokens)
            # gcnn's own BPE puts a space before each line.
            return text.removeprefix(" ") if self.unit == "bpe" else text
        if self.unit != "words":
            return ("" if self.unit == "chars" else " ").join(tokens)
        text, space_is_due = "", False
        open_quotes: set[str] = set()
        for token in tokens:
            before, after = self.punctuation.get(token, (True, True))
            if token in ('"', "'", "_"):
                open_quotes ^= {token}
                before, after = token in open_quotes, token not in open_quotes
            text += " " * (space_is_due and before) + token
            space_is_due = after
        return text


class Subwords:
    """A `tokenizer.json` or a SentencePiece model. Its ids are not the model's, so the two meet in their pieces."""

    def __init__(self, definition: dict[str, str]) -> None:
        self.is_json = "json" in definition
        if self.is_json:
            file = json.loads(definition["json"])
            file |= {"truncation": None, "padding": None, "decoder": file.get("decoder") or _implied_decoder(file)}
            file["model"].pop("dropout", None)
            self.library: Any = tokenizers.Tokenizer.from_str(json.dumps(file))
            self.ids: dict[str, Any] = self.library.get_vocab()
            self.unknown = file["model"].get("unk_id", self.ids.get(file["model"].get("unk_token")))
        else:
            # transformers would ask every model's users for a package that is imported by a statement.
            sentencepiece = importlib.import_module("sentencepiece")
            (encoded,) = definition.values()
            self.library = sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(encoded))
            self.ids = {self.library.id_to_piece(id): id for id in range(len(self.library))}
            self.unknown = self.library.unk_id()
        self.pieces = {id: piece for piece, id in self.ids.items()} | {self.unknown: "<unk>"}
        self.ids |= dict.fromkeys(MARKERS) | {"<unk>": self.unknown}
        self.fates: dict[str, bool] = {}

    def cut(self, line: str) -> list[str]:
        """A word is followed by `<unk>` if the tokenizer deletes some of its characters."""
        pieces, start = [], 0
        for word in FIELD.finditer(line):
            if any(map(self._deletes, word[0])):
                pieces += self._cut_part(line[start : word.end()], start == 0)
                # An accent that belongs to a letter is only folded away, as case is.
                pieces += ["<unk>"] * any(map(self._deletes, _forms(word[0])[0]))
                start = word.end()
        return pieces + self._cut_part(line[start:], start == 0)

    def _cut_part(self, text: str, starts_line: bool) -> list[str]:
        if text and not starts_line:
            # After a word, the tokenizer does not take the text for the start of a line.
            anchor, anchored = self._pieces("a"), self._pieces("a" + text)
            if anchored[: len(anchor)] == anchor and (anchored != anchor or not text.strip(SPACES)):
                return anchored[len(anchor) :]
        return self._pieces(text) if text else []

    def _pieces(self, text: str) -> list[str]:
        ids = self.library.encode(text, add_special_tokens=False).ids if self.is_json else self.library.encode(text)
        return [self.pieces[id] for id in ids]

    def _deletes(self, letter: str) -> bool:
        if letter not in self.fates:
            once = self._pieces(letter)
            self.fates[letter] = "<unk>" not in once and once == self._pieces(letter * 4)
        return self.fates[letter]

    def join(self, tokens: list[str]) -> str:
        options = {"skip_special_tokens": False} if self.is_json else {}
        text = ""
        for is_foreign, run in itertools.groupby(tokens, lambda token: self.ids.get(token) is None):
            pieces = list(run)
            text += (
                "".join(pieces) if is_foreign else self.library.decode([self.ids[piece] for piece in pieces], **options)
            )
        return text


def _implied_decoder(file: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the decoder that undoes how pieces are marked, for a `tokenizer.json` that was saved without one."""
    first = file.get("pre_tokenizer") or {}
    for step in [first, *first.get("pretokenizers", [])]:
        if step.get("type") in ("ByteLevel", "Metaspace"):
            return dict(step)
    if prefix := file["model"].get("continuing_subword_prefix"):
        return {"type": "WordPiece", "prefix": prefix, "cleanup": False}
    if suffix := file["model"].get("end_of_word_suffix"):
        return {"type": "BPEDecoder", "suffix": suffix}
    return None


def _without_markers(line: str) -> str:
    """Drops a `<s>` that opens the line and a `</s>` that closes it."""
    line = OPENING_MARKER.sub("", line.lstrip("\ufeff"))
    rest, marker, end = line.rpartition("</s>")
    is_closed = marker and not end.strip(SPACES) and rest[-1:] in SPACES
    return rest.rstrip(SPACES) if is_closed else line


def _forms(word: str) -> list[str]:
    """Returns the word with its accents composed, as they are, and decomposed."""
    return [unicodedata.normalize("NFC", word), word, unicodedata.normalize("NFD", word)]
