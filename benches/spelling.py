"""Measures what charging for spelling gains and costs: `spelling.py GCNN MODEL TEXT`.

MODEL is a model of words, and TEXT has a sentence on each line, such as Penn Treebank's test split. Changes to the text
are seeded.
"""

import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path

from prepare import measure

CONVENTIONS = ("spell", "unk")
RUNS = 7
UNKNOWN_SHARE = 0.1


def with_letter(word: str, rng: random.Random) -> str:
    at = rng.randint(0, len(word))
    return word[:at] + rng.choice(string.ascii_lowercase) + word[at:]


def with_typo(words: list[str], rng: random.Random) -> list[str]:
    """One word gets one more letter. Marks, numbers and `<unk>` are left alone, unless there is nothing else."""
    places = [at for at, word in enumerate(words) if word.isalpha() and word.islower()]
    at = rng.choice(places or range(len(words)))
    return [*words[:at], with_letter(words[at], rng), *words[at + 1 :]]


def with_unknown_words(words: list[str], rng: random.Random) -> list[str]:
    """Two more letters make nearly any word unknown."""
    return [with_letter(with_letter(word, rng), rng) if rng.random() < UNKNOWN_SHARE else word for word in words]


def write(path: Path, sentences: list[list[str]]) -> Path:
    path.write_text("".join(" ".join(words) + "\n" for words in sentences), encoding="utf-8")
    return path


def score_command(gcnn: str, model: str, text: Path, convention: str) -> list[str]:
    return [gcnn, "score", model, str(text), f"--oov={convention}"]


def scores(command: list[str]) -> list[list[float]]:
    """Each line's log-probability, tokens and unknown words."""
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [[float(field) for field in row.split("\t")] for row in table.splitlines()]


def main(gcnn: str, model: str, text: Path, folder: Path) -> None:
    rng = random.Random(0)
    sentences = [words for line in text.read_text(encoding="utf-8").splitlines() if (words := line.split())]
    clean = write(folder / "clean", sentences)
    typos = write(folder / "typos", [with_typo(words, rng) for words in sentences])
    strange = write(folder / "strange", [with_unknown_words(words, rng) for words in sentences])

    # The conventions take turns, so that other work on the machine falls on both.
    commands = [score_command(gcnn, model, strange, convention) for convention in CONVENTIONS]
    rounds = [[measure(command).cpu_seconds for command in commands] for _ in range(RUNS)]
    rows = scores(commands[0])
    unknown = sum(oov for _, _, oov in rows) / sum(tokens - 1 for _, tokens, _ in rows)

    print(f"| `--oov` | The typo wins | CPU time with {unknown:.1%} of the words unknown |\n| --- | --: | --: |")
    for convention, times in zip(CONVENTIONS, zip(*rounds, strict=True), strict=True):
        right, wrong = (scores(score_command(gcnn, model, path, convention)) for path in (clean, typos))
        wins = sum(typo[0] > original[0] for original, typo in zip(right, wrong, strict=True))
        print(f"| `{convention}` | {wins:,} of {len(right):,}, {wins / len(right):.2%} | {min(times):.3f} s |")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(scratch))
