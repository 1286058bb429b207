"""Times `gcnn prepare` with a `tokenizer.json` beside Python's `tokenizers`: `subwords.py GCNN TOKENIZER TEXT`.

gcnn's time is that of its whole process, which reads the tokenizer and the text, and writes a shard. The peer's is that
of `encode_batch` alone, on lines that are in memory, and then with its reading; it keeps no ids. The last row is TEXT
ten times over. Needs `tokenizers`, of a version before or after 1.0.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from prepare import HEADER, RUNS, Cost, measure_prepare, row

# Enough to keep all cores busy, and few enough that the peer's results stay in the cache.
BATCH_LINES = 4096


def clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def cost_since(start: tuple[float, float]) -> Cost:
    seconds, cpu_seconds = clocks()
    return Cost(seconds - start[0], cpu_seconds - start[1], peak_megabytes=0)


def measure_peer(tokenizer_path: str, text: Path) -> tuple[str, Cost, Cost]:
    """Its version, its time for encoding, and its time with reading."""
    # Imported here, in a process of its own, because a child's peak memory starts from its parent's.
    import tokenizers

    before_reading = clocks()
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path)
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    with text.open(encoding="utf-8") as file:
        lines = [line.removesuffix("\n") for line in file]
    before_encoding = clocks()
    for first in range(0, len(lines), BATCH_LINES):
        tokenizer.encode_batch(lines[first : first + BATCH_LINES], add_special_tokens=False)
    return tokenizers.__version__, cost_since(before_encoding), cost_since(before_reading)


def main(gcnn: str, tokenizer: str, text: Path, folder: Path) -> None:
    ours, encodings, wholes = [], [], []
    for _ in range(RUNS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
            version, encoding, whole = peer.submit(measure_peer, tokenizer, text).result()
        encodings.append(encoding)
        wholes.append(whole)
        ours.append(measure_prepare(gcnn, text, "--tokenizer", tokenizer))
    print(HEADER)
    print(row(f"`encode_batch` of `tokenizers` {version}", text, encodings))
    print(row("the same, with reading its files", text, wholes))
    print(row("`gcnn prepare`", text, ours), flush=True)

    longer = folder / "longer"
    with longer.open("wb") as file:
        for _ in range(10):
            with text.open("rb") as lines:
                file.writelines(lines)
    print(row("`gcnn prepare`", longer, [measure_prepare(gcnn, longer, "--tokenizer", tokenizer)]))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(scratch))
