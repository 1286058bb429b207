"""Times `gcnn prepare` beside `wc -w`, and perhaps another build.

`prepare.py GCNN MEGABYTES... [--tokenizer UNIT] [--baseline GCNN] [--formats TOKENIZER_JSON]`.

The text is seeded. It has 800,000 distinct words with Zipf's frequencies, the frequent ones short, in lines of 25 words
on average. It is written to the temporary folder, and both programs read it from the page cache. Needs NumPy.

`--formats` times other files instead: the text as JSON Lines and as Parquet, which needs pyarrow, and as many bytes of
16-bit ids with Zipf's frequencies, beside `cp`. The tokenizer must have 50,000 to 65,536 ids, as GPT-2's has.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

DISTINCT_WORDS = 800_000
RUNS = 3
HEADER = "| Program | Text | Time | CPU time | Peak memory |\n| --- | --: | --: | --: | --: |"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def write_text(path: Path, megabytes: int) -> None:
    # Imported here, in a process of its own, because a child's peak memory starts from its parent's.
    import numpy as np

    rng = np.random.default_rng(0)
    ranks = np.arange(DISTINCT_WORDS)
    # A word starts with its rank in base 26, in lower case, which makes it distinct. Capitals fill it to its length.
    digits = 1 + np.searchsorted(26 ** np.arange(1, 5), ranks, side="right")
    lengths = (digits + rng.integers(0, 3 * digits))[:, None]
    columns = np.arange(lengths.max() + 1)
    letters = rng.integers(ord("A"), ord("Z") + 1, (DISTINCT_WORDS, len(columns)), dtype=np.uint8)
    for place in range(digits.max()):
        letters[:, place] = np.where(place < digits, ord("a") + ranks // 26**place % 26, letters[:, place])
    letters[columns == lengths] = ord(" ")
    letters[columns > lengths] = 0

    # Every word comes once, in case the text is too short to draw it.
    words = rng.permutation(DISTINCT_WORDS)
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            rows = letters.take(words, axis=0)
            line_ends = np.flatnonzero(rng.random(len(words)) < 1 / 25)
            rows[line_ends, lengths[words[line_ends], 0]] = ord("\n")
            file.write(rows.tobytes().translate(None, b"\0"))
            words = (DISTINCT_WORDS ** rng.random(100_000)).astype(np.int64) - 1
        file.flush()
        os.fsync(file.fileno())


def write_formats(folder: Path, megabytes: int) -> None:
    import numpy as np
    import pyarrow.parquet

    write_text(folder / "text", megabytes)
    lines = (folder / "text").read_text().splitlines(keepends=True)
    documents = ["".join(lines[first : first + 20]) for first in range(0, len(lines), 20)]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    pyarrow.parquet.write_table(pyarrow.table({"text": documents}), folder / "text.parquet")
    ids = 50_000 ** np.random.default_rng(0).random(megabytes * 10**6 // 2, dtype=np.float32)
    ids.astype("<u2").tofile(folder / "ids.bin")


def measure(command: list[str]) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def measure_prepare(gcnn: str, text: Path, *flags: str) -> Cost:
    with tempfile.TemporaryDirectory() as data:
        return measure([gcnn, "prepare", "--train", str(text), "--out", data, *flags])


def row(name: str, text: Path, costs: list[Cost]) -> str:
    """The best time of each kind, and the most memory if that was measured."""
    seconds, cpu_seconds, peaks = zip(*costs, strict=True)
    memory = f"{max(peaks):.0f} MB" if max(peaks) else ""
    megabytes = text.stat().st_size / 1e6
    return f"| {name} | {megabytes:,.0f} MB | {min(seconds):.2f} s | {min(cpu_seconds):.2f} s | {memory} |"


def compare(builds: dict[str, str], megabytes: int, tokenizer: str) -> None:
    """The programs take turns, so that other work on the machine falls on all of them."""
    costs: dict[str, list[Cost]] = {name: [] for name in [*builds, "`wc -w`"]}
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        with ProcessPoolExecutor(1) as writer:
            writer.submit(write_text, text, megabytes).result()
        for _ in range(RUNS):
            costs["`wc -w`"].append(measure(["wc", "-w", str(text)]))
            for name, gcnn in builds.items():
                costs[name].append(measure_prepare(gcnn, text, "--tokenizer", tokenizer))
        for name, runs in costs.items():
            print(row(name, text, runs), flush=True)


def compare_formats(gcnn: str, megabytes: int, tokenizer: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ProcessPoolExecutor(1) as writer:
            writer.submit(write_formats, folder, megabytes).result()
        files = {"text.jsonl": "whitespace", "text.parquet": "whitespace", "ids.bin": tokenizer}
        costs: dict[str, list[Cost]] = {file: [] for file in [*files, "cp ids.bin"]}
        for _ in range(RUNS):
            for file, unit in files.items():
                costs[file].append(measure_prepare(gcnn, folder / file, "--threads=1", "--tokenizer", unit))
            costs["cp ids.bin"].append(measure(["cp", str(folder / "ids.bin"), str(folder / "copy")]))
        for file, runs in costs.items():
            print(row(f"`{file}`", folder / "text", runs), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gcnn")
    parser.add_argument("megabytes", type=int, nargs="+")
    parser.add_argument("--tokenizer", default="whitespace")
    parser.add_argument("--baseline", metavar="GCNN", help="another build to time")
    parser.add_argument("--formats", metavar="TOKENIZER_JSON", help="time tables and ids, on one thread")
    args = parser.parse_args()
    builds = {"`gcnn prepare`": args.gcnn} | ({"the baseline": args.baseline} if args.baseline else {})
    print(HEADER)
    for megabytes in args.megabytes:
        if args.formats:
            compare_formats(args.gcnn, megabytes, args.formats)
        else:
            compare(builds, megabytes, args.tokenizer)


if __name__ == "__main__":
    main()
