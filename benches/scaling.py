"""Measures `eval` on ever longer texts, and large models' first answer and private memory: `scaling.py GCNN`.

The models are made by one step of training, in the temporary folder, and are read from the page cache. That takes 5 GB
of disk and 5 GB of memory.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prepare import RUNS, measure

LINE_WORDS = 20


def write_lines(path: Path, ids: list[int]) -> None:
    with path.open("w") as file:
        for start in range(0, len(ids), LINE_WORDS):
            print(*(f"w{index:06}" for index in ids[start : start + LINE_WORDS]), file=file)


def zipf(count: int, words: int) -> list[int]:
    rng = random.Random(0)
    return [int(words ** rng.random()) - 1 for _ in range(count)]


def make_model(gcnn: str, folder: Path, preset: str, words: int) -> str:
    text, data, model = (str(folder / f"{preset}.{kind}") for kind in ("txt", "data", "model"))
    write_lines(Path(text), list(range(words)))
    measure([gcnn, "prepare", "--train", text, "--out", data])
    recipe = ["--steps=1", "--mode=sentence", "--batch-tokens=32", "--device=cpu"]
    measure([gcnn, "train", data, "--preset", preset, "--out", model, *recipe])
    return model


def first_answer(gcnn: str, model: str, sentence: bytes) -> float:
    """From starting `score` to its first line, with its input still open."""
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen([gcnn, "score", model, "--device=cpu"], stdin=pipe, stdout=pipe, bufsize=0) as process:
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(sentence)
        if not process.stdout.readline():
            sys.exit("gcnn failed")
        return time.perf_counter() - start


def private_megabytes(command: list[str]) -> float:
    """The most memory that no file backs, looked at every 10 ms. It needs Linux."""
    kilobytes = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            kilobytes = max(kilobytes, int(found[1]) if found else 0)
            time.sleep(0.01)
    if process.returncode != 0:
        sys.exit("gcnn failed")
    return kilobytes * 1024 / 1e6


def main(gcnn: str, folder: Path) -> None:
    text = folder / "text"
    model = make_model(gcnn, folder, "small", 10_000)
    for words in (20_000, 200_000):
        write_lines(text, zipf(words, 10_000))
        cost = min(measure([gcnn, "eval", model, str(text), "--device=cpu"]) for _ in range(RUNS))
        print(f"`eval` of {words:,} words with `small`: {cost.seconds:.2f} s, {cost.peak_megabytes:.0f} MB", flush=True)

    words = 267_735
    model = make_model(gcnn, folder, "gcnn-14", words)
    # The sentence reaches every tail of the softmax.
    write_lines(text, [*zipf(LINE_WORDS - 3, words), 15_000, 100_000, words - 1])
    times = sorted(first_answer(gcnn, model, text.read_bytes()) for _ in range(RUNS))
    print("First answer of `score` with `gcnn-14`:", ", ".join(f"{seconds:.2f} s" for seconds in times))

    words = 793_471
    model = make_model(gcnn, folder, "gcnn-8b", words)
    write_lines(text, zipf(750 * LINE_WORDS, words))
    for precision in ("auto", "int8"):
        megabytes = private_megabytes([gcnn, "score", model, str(text), "--device=cpu", f"--precision={precision}"])
        print(f"Private memory of `score` with `gcnn-8b`, at --precision {precision}: {megabytes:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
