"""Compares `gcnn train` on a book with a model of its words, and with `xz -9`: `book.py GCNN BOOK`.

Every twentieth passage is kept from all three, and its bits per byte count. `train` holds out other passages for its
own validation, so it never chooses a model by these.
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PASSAGE_LINES = 20
ONE_IN = 20


def divide(book: str) -> tuple[bytes, bytes]:
    """The training text and the test text."""
    train: list[str] = []
    test: list[str] = []
    for number, line in enumerate(book.splitlines(keepends=True)):
        is_kept = number // PASSAGE_LINES % ONE_IN == ONE_IN // 2
        (test if is_kept else train).append(line)
    return "".join(train).encode(), "".join(test).encode()


def result(*command: str | Path) -> Any:
    return json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)


def xz_bytes(text: bytes) -> int:
    return len(lzma.compress(text, preset=9))


def main(gcnn: str, book: Path, folder: Path) -> None:
    train, test = divide(book.read_text(encoding="utf-8-sig"))
    (folder / "train").write_bytes(train)
    (folder / "test").write_bytes(test)

    print(f"| Model | Vocabulary | Bits per byte on {len(test):,} bytes |\n| --- | --: | --: |")
    for name, flags in [("no flags", []), ("`--tokenizer words`", ["--tokenizer=words"])]:
        run = folder / f"run-{len(flags)}"
        result(gcnn, "train", folder / "train", "--out", run, *flags)
        size = result(gcnn, "info", run)["vocab_size"]
        bits = result(gcnn, "eval", run, folder / "test")["bits_per_byte"]
        print(f"| {name} | {size:,} | {bits:.3f} |", flush=True)

    # xz learns too: it pays only for what the test text adds to the training text.
    added = xz_bytes(train + test) - xz_bytes(train)
    print(f"| `xz -9`, after the training text | | {8 * added / len(test):.3f} |")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(sys.argv[2]), Path(scratch))
