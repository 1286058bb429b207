"""Times `gcnn prepare` with a `tokenizer.json` beside Python's `tokenizers`: `subwords.py GCNN TOKENIZER TEXT`.

gcnn's time is that of its whole process, which reads the tokenizer and the text, and writes a shard. The peer's is that
of `encode_batch` alone, on lines that are in memory. The last row is TEXT ten times over. Needs `tokenizers`, of a
version before or after 1.0.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from prepare import HEADER, RUNS, Cost, measure_prepare, row

# The peer is slower with one list of all lines, whose results it has to keep.
BATCH_LINES = 4096


def measure_peer(tokenizer_path: str, text: Path) -> tuple[Cost, str]:
    """Its time, without a figure for memory, and its version."""
    # Imported here, in a process of its own, because a child's peak memory starts from its parent's.
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path)
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    lines = text.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    start = time.perf_counter()
    cpu_start = time.process_time()
    for first in range(0, len(lines), BATCH_LINES):
        tokenizer.encode_batch(lines[first : first + BATCH_LINES], add_special_tokens=False)
    return Cost(time.perf_counter() - start, time.process_time() - cpu_start, 0), tokenizers.__version__


def main(gcnn: str, tokenizer: str, text: Path, folder: Path) -> None:
    ours, theirs = [], []
    for _ in range(RUNS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
            cost, version = peer.submit(measure_peer, tokenizer, text).result()
        theirs.append(cost)
        ours.append(measure_prepare(gcnn, text, "--tokenizer", tokenizer))
    print(HEADER)
    print(row(f"`encode_batch` of `tokenizers` {version}", text, theirs))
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
