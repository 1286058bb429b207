"""Hands Python's arguments to the library: settings as JSON, and strings as files."""

import json
import math
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

PathLike: TypeAlias = str | os.PathLike[str]
Text: TypeAlias = PathLike | Iterable[str]

# A longer run of lines goes on in another record.
MOST_RECORD_CHARACTERS = 1 << 22


def as_json(settings: Mapping[str, Any]) -> str:
    """Leaves out the settings that are None."""
    for name, value in settings.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}")
    # A run is a tuple too, which JSON would take for a list.
    plain = {name: os.fspath(value) if is_path(value) else value for name, value in settings.items()}
    return json.dumps({name: value for name, value in plain.items() if value is not None}, default=_plain)


def _plain(value: Any) -> Any:
    """Converts one of NumPy's numbers or arrays."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} cannot be a setting")


def from_json(result: str) -> dict[str, Any]:
    """Parses a result of the library, and issues the warnings that it holds."""
    fields: dict[str, Any] = json.loads(result)
    for warning in fields.pop("warnings", []):
        warnings.warn(warning, stacklevel=3)
    if count := fields.pop("bad_records", 0):
        warnings.warn(f"{count} of the records had no text and are left out", stacklevel=3)
    return fields


def is_path(text: object) -> TypeGuard[PathLike]:
    return isinstance(text, str | os.PathLike)


@contextmanager
def as_file(text: Text | None, name: str) -> Iterator[PathLike | None]:
    """Yields a path as it is. An iterable is written out as JSON Lines, which hold any string unchanged.

    A pipe is copied first, since a fork waits for the library, and the pipe's writer may be what is being forked.
    """
    if text is None or (is_path(text) and text != "-" and not Path(text).is_fifo()):
        yield text
        return
    with tempfile.TemporaryDirectory(prefix="gcnn-") as folder:
        if is_path(text):
            path = Path(folder) / Path(text).name
            with nullcontext(sys.stdin.buffer) if text == "-" else open(text, "rb") as pipe, path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        elif isinstance(text, Iterable):
            path = Path(folder) / f"{name}.jsonl"
            # Half of a surrogate pair is written as JSON's own escape.
            with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
                for document in _documents(text, name):
                    print(json.dumps({"text": document}, ensure_ascii=False), file=file)
        else:
            raise TypeError(f"{name} must be a path or an iterable of strings, not {type(text).__name__}")
        yield path


def _documents(strings: Iterable[object], name: str) -> Iterator[str]:
    """A string of several lines is a document. Single lines run on, as those of a file do."""
    lines: list[str] = []
    size = 0
    for index, string in enumerate(strings):
        if not isinstance(string, str):
            raise TypeError(f"item {index} of {name} must be a string, not {type(string).__name__}")
        line = string.removesuffix("\n")
        is_document = "\n" in line
        if lines and (is_document or size > MOST_RECORD_CHARACTERS):
            yield "".join(lines)
            lines, size = [], 0
        if is_document:
            yield string
        else:
            lines.append(line + "\n")
            size += len(line) + 1
    if lines:
        yield "".join(lines)
