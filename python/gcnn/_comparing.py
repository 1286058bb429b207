"""Runs side by side."""

import json
import os
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from . import _native
from ._arguments import PathLike


class Row(NamedTuple):
    """Runs that differ only in their seeds. Each figure is their mean."""

    runs: list[str]
    seeds: list[int]
    settings: dict[str, Any]
    """Its values of the settings in which the rows differ."""
    status: str
    """`finished`, `unfinished` or `diverged`."""
    parameters: int
    multiply_adds: int | None
    steps: int
    seconds: float | None
    valid_perplexity: float | None
    bits_per_byte: float | None
    spread: list[float] | None
    """The lowest and the highest bits per byte, if there are several runs."""


class Comparison(list[Row]):
    """A list of rows that prints as the command's table."""

    def __init__(self, rows: Iterable[Row], table: str) -> None:
        super().__init__(rows)
        self._table = table

    def __str__(self) -> str:
        return self._table

    def _repr_markdown_(self) -> str:
        return self._table


def compare(
    runs: PathLike | Iterable[PathLike],
    *more: PathLike,
    out: PathLike | None = None,
    against: Literal["steps", "time"] = "steps",
) -> Comparison:
    """Sets runs side by side, as `gcnn compare` does, and plots their validation curves into the SVG file `out`.

    It warns if some of their figures do not compare, as when they were validated on different text.
    """
    folders = [runs] if isinstance(runs, str | os.PathLike) else runs
    found = json.loads(_native.compare([*folders, *more], out, against))
    for warning in found["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return Comparison((Row(**row) for row in found["rows"]), found["table"])
