"""Preparing text, and training on it."""

import numbers
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from . import _native
from ._arguments import PathLike, Text, as_file, as_json, from_json

# What schedulers and terminals send to end a job.
ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Prepared(NamedTuple):
    """A folder of token shards. It can be passed wherever a path can."""

    path: Path
    vocab_size: int
    tokens: dict[str, int]
    """The tokens of each split, by its name."""

    def __fspath__(self) -> str:
        return str(self.path)


class Progress(NamedTuple):
    """A step that has ended, or a validation. Only a validation has a perplexity, and only a step the rest."""

    step: int
    last_step: int
    """The step at which training will end. In sentence mode it is an estimate."""
    loss: float | None = None
    lr: float | None = None
    tokens_per_second: float | None = None
    valid_perplexity: float | None = None


class Run(NamedTuple):
    """A run that has ended. It can be passed wherever a path can, as to `gcnn.load`."""

    path: Path
    parameters: int
    steps: int
    model_step: int
    """The step after which the run's model was saved."""
    resumed_from: int | None
    valid_perplexity: float | None
    bits_per_byte: float | None

    def __fspath__(self) -> str:
        return str(self.path)


class Plan(NamedTuple):
    """What `train` would train."""

    parameters: int
    multiply_adds: int
    """Those of scoring one token."""
    vocab_size: int
    tokenizer: str
    train_tokens: int
    valid_tokens: int | None
    settings: dict[str, Any]
    """The shape and the recipe, as keyword arguments of `train`."""


def prepare(
    train: Text, out: PathLike, *, valid: Text | None = None, test: Text | None = None, **settings: Any
) -> Prepared:
    """Encodes text into the folder `out`, as `gcnn prepare` does.

    Each text is a path or any iterable of strings, which is read once and never held whole. A string of several
    lines is a document, which training keeps apart from the others. The `settings` are the
    command's flags, with underscores: `tokenizer`, `lowercase`, `max_vocab`, `min_count`, `vocab`, `field`, `ids`,
    `mode` and `threads`.
    """
    if train is None:
        raise TypeError("train must be a path or an iterable of strings, not None")
    with as_file(train, "train") as first, as_file(valid, "valid") as second, as_file(test, "test") as third:
        assert first is not None
        return Prepared(Path(out), **from_json(_native.prepare(first, second, third, out, as_json(settings))))


@overload
def train(
    data: Text | None = None,
    out: PathLike | None = None,
    *,
    progress: Callable[[Progress], object] | None = None,
    dry_run: Literal[False] = False,
    **settings: Any,
) -> Run: ...
@overload
def train(
    data: Text | None = None, out: PathLike | None = None, *, dry_run: Literal[True], **settings: Any
) -> Plan: ...
def train(
    data: Text | None = None,
    out: PathLike | None = None,
    *,
    progress: Callable[[Progress], object] | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Run | Plan:
    """Trains a model into the folder `out`, by default the next free `runs/N`, as `gcnn train` does.

    `data` is a text file, a folder of splits, a prepared folder, or an iterable of strings, which is taken as a file of
    prose. The `settings` are the command's flags, with underscores, such as `preset="small"`, `epochs=3`, `time="10m"`,
    `cutoffs=[2000]`, `weight_norm=False`, `like=run` and `resume=True`. With `dry_run=True` nothing is trained.

    `progress` hears of every step and validation. If it raises, or on Ctrl-C, the run is saved and then the exception
    goes on. SIGTERM does the same with `SystemExit`. `resume=True` continues from there.
    """
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not {type(progress).__name__}")

    def report(record: str) -> None:
        fields = from_json(record)
        if fields and progress is not None:
            progress(Progress(**fields))

    if isinstance(settings.get("time"), numbers.Real):
        settings["time"] = f"{settings['time']:f}s"
    with as_file(data, "data") as path:
        if dry_run:
            return Plan(**from_json(_native.plan(path, out, as_json(settings))))
        with _exiting_on_signals():
            outcome = from_json(_native.train(path, out, as_json(settings), report))
    return Run(Path(outcome.pop("path")), **outcome)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turns the signals that would end the process at once into an exception, so that the run is saved first."""
    is_main = threading.current_thread() is threading.main_thread()
    known = [getattr(signal, name) for name in ENDING_SIGNALS if is_main and hasattr(signal, name)]
    unhandled = [number for number in known if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
