"""Hands Python's arguments to the library: settings as JSON, and strings as files."""

import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

PathLike: TypeAlias = str | os.PathLike[str]
Text: TypeAlias = PathLike | Iterable[str]


def as_json(settings: Mapping[str, Any]) -> str:
    """Leaves out the settings that are None."""
    for name, value in settings.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}")
    return json.dumps({name: value for name, value in settings.items() if value is not None}, default=_plain)


def _plain(value: Any) -> Any:
    """Converts a path, or one of NumPy's numbers or arrays."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} cannot be a setting")


def is_path(text: object) -> TypeGuard[PathLike]:
    return isinstance(text, str | os.PathLike)


@contextmanager
def as_file(text: Text | None, name: str) -> Iterator[PathLike | None]:
    """Yields a path as it is. An iterable is written out as JSON Lines, which hold any string unchanged."""
    if text is None or is_path(text):
        yield text
        return
    if not isinstance(text, Iterable):
        raise TypeError(f"{name} must be a path or an iterable of strings, not {type(text).__name__}")
    with tempfile.TemporaryDirectory(prefix="gcnn-") as folder:
        path = Path(folder) / f"{name}.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for index, line in enumerate(text):
                if not isinstance(line, str):
                    raise TypeError(f"item {index} of {name} must be a string, not {type(line).__name__}")
                print(json.dumps({"text": line}, ensure_ascii=False), file=file)
        yield path
