"""Measures a model in speech recognition, beside KenLM: `speech.py MODEL DATA [--kenlm ARPA]`. It needs the package.

DATA has `labels.json`, the recogniser's labels. For `dev` and for `test` it has `SPLIT.npz`, each utterance's
log-probabilities as frames by labels; `SPLIT.ref`; and `SPLIT.nbest.jsonl.gz`, with the scores `am` and `ngram`.
"""

import argparse
import gzip
import itertools
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gcnn
from gcnn.decoders import PyctcdecodeLM

Record = dict[str, Any]
Weights = tuple[float, float]

ROUNDS = 3
# The search for alpha and beta starts here, and moves by these steps.
FIRST_WEIGHTS = (0.8, 1.5)
STRIDES = (0.2, 1.5)
FRAMES_PER_SECOND = 50


def command(*arguments: object) -> list[Record]:
    line = [sys.executable, "-m", "gcnn", *map(str, arguments), "--device=cpu", "--json"]
    return [json.loads(record) for record in subprocess.check_output(line, stderr=subprocess.DEVNULL).splitlines()]


def best_times(*works: Callable[[], object]) -> list[float]:
    """The works take turns, so that other load on the machine falls on all."""
    rounds = [[timeit.timeit(work, number=1) for work in works] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def rescoring(args: argparse.Namespace, scratch: Path) -> None:
    def rescore(split: str, *flags: str) -> Record:
        files = (args.data / f"{split}.nbest.jsonl.gz", "--references", args.data / f"{split}.ref")
        return command("rescore", args.model, *files, *flags)[-1]

    tuned = rescore("dev", "--scores=am,ngram", "--tune")
    weights = f"--weights={tuned['weights']}"
    print(f"dev: {tuned}\ntest: {rescore('test', weights)}")

    # Shuffled, the same words share next to no prefixes.
    with gzip.open(args.data / "test.nbest.jsonl.gz", "rt", encoding="utf-8") as file:
        hypotheses = [json.loads(line)["text"].split() for line in file]
    rng = random.Random(0)
    unshared = write_lines(scratch / "unshared.txt", (" ".join(rng.sample(words, len(words))) for words in hypotheses))
    shared, separate = best_times(
        partial(rescore, "test", weights), partial(command, "score", args.model, unshared, "--brief")
    )
    print(f"{len(hypotheses):,} hypotheses: rescore {shared:.2f} s, score {separate:.2f} s, {separate / shared:.2f}x")


def binding(args: argparse.Namespace, scratch: Path) -> None:
    lm = gcnn.load(args.model, device="cpu")
    lines = [text for _, text in references(args.data, "test").items()] * 20
    many, one = write_lines(scratch / "many.txt", lines), write_lines(scratch / "one.txt", lines[:1])
    by_command = (partial(command, "score", args.model, path, "--brief") for path in (many, one))
    in_python, whole, start = best_times(partial(lm.score, lines), *by_command)
    print(f"{len(lines):,} lines: Python {in_python:.3f} s, the command {whole - start:.3f} s without its start")
    # A line without a token to score passes through all of a call but the device.
    empty = min(timeit.repeat(partial(lm.score, [""], eos=False), number=1000)) / 1000
    print(f"a call that computes nothing: {empty * 1e6:.1f} us")


def references(data: Path, split: str) -> dict[str, str]:
    lines = (data / f"{split}.ref").read_text(encoding="utf-8").splitlines()
    return {name: text for name, _, text in (line.partition(" ") for line in lines)}


def edit_distance(said: list[str], heard: list[str]) -> int:
    row = list(range(len(heard) + 1))
    for word in said:
        above, row = row, [row[0] + 1]
        for column, other in enumerate(heard):
            row.append(min(above[column] + (word != other), above[column + 1] + 1, row[column] + 1))
    return row[-1]


class Split:
    def __init__(self, data: Path, name: str) -> None:
        frames = np.load(data / f"{name}.npz")
        self.utterances: list[tuple[list[str], NDArray[np.float32]]] = [
            (text.split(), frames[utterance].astype(np.float32)) for utterance, text in references(data, name).items()
        ]

    def decode(self, decoders: list[Any]) -> list[tuple[float, float]]:
        """Each decoder's word error rate and seconds. They take turns at every utterance."""
        errors, seconds = [0] * len(decoders), [0.0] * len(decoders)
        for said, frames in self.utterances:
            for index, decoder in enumerate(decoders):
                start = time.perf_counter()
                heard = decoder.decode(frames, beam_width=100)
                seconds[index] += time.perf_counter() - start
                errors[index] += edit_distance(said, heard.lower().split())
        words = sum(len(said) for said, _ in self.utterances)
        return [(count / words, taken) for count, taken in zip(errors, seconds, strict=True)]


def tune(decoder: Any, dev: Split) -> None:
    """Moves to the best neighbour until none is better, and leaves the decoder there."""
    rates: dict[Weights, float] = {}

    def rate(weights: Weights) -> float:
        if weights not in rates:
            decoder.reset_params(alpha=weights[0], beta=weights[1])
            rates[weights] = dev.decode([decoder])[0][0]
        return rates[weights]

    best, earlier = FIRST_WEIGHTS, None
    while best != earlier:
        earlier = alpha, beta = best
        neighbours = [(round(alpha + sign * STRIDES[0], 2), beta) for sign in (1, -1)]
        neighbours += [(alpha, beta + sign * STRIDES[1]) for sign in (1, -1)]
        best = min([earlier, *neighbours], key=rate)
    decoder.reset_params(alpha=best[0], beta=best[1])
    print(f"alpha {best[0]}, beta {best[1]}: {rates[best]:.2%} on dev, after {len(rates)} tries")


def decoding(args: argparse.Namespace, _scratch: Path) -> None:
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC, build_ctcdecoder

    labels = json.loads((args.data / "labels.json").read_text(encoding="utf-8"))
    lm = gcnn.load(args.model, device="cpu", precision=args.precision, threads=1)
    decoders = {"gcnn": BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), PyctcdecodeLM(lm))}
    if args.kenlm:
        decoders["KenLM"] = build_ctcdecoder(labels, args.kenlm, unigrams=lm.vocabulary[4:])
    for name, decoder in decoders.items():
        print(name, end=": ")
        tune(decoder, Split(args.data, "dev"))
    for name, (rate, seconds) in zip(decoders, Split(args.data, "test").decode([*decoders.values()]), strict=True):
        print(f"{name}: {rate:.2%} on test, in {seconds:.1f} s")


def capitals(args: argparse.Namespace, _scratch: Path) -> None:
    """Decodes with labels in upper case, as most recognisers have them."""
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC

    labels = json.loads((args.data / "labels.json").read_text(encoding="utf-8"))
    alphabet = Alphabet.build_alphabet([label.upper() if len(label) == 1 else label for label in labels])
    lm = gcnn.load(args.model, device="cpu", precision=args.precision, threads=1)
    ((rate, _),) = Split(args.data, "test").decode([BeamSearchDecoderCTC(alphabet, PyctcdecodeLM(lm, *FIRST_WEIGHTS))])
    print(f"labels in upper case: {rate:.2%} on test")


def streaming(args: argparse.Namespace, _scratch: Path) -> None:
    """Follows peak memory through an hour of audio, with a beam of 20. flashlight gets it as one stream."""
    from flashlight.lib.text import decoder as flashlight
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC

    labels = json.loads((args.data / "labels.json").read_text(encoding="utf-8"))
    lm = gcnn.load(args.model, device="cpu", precision=args.precision, threads=1)
    by_utterance = BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), PyctcdecodeLM(lm, *FIRST_WEIGHTS))
    options = flashlight.LexiconFreeDecoderOptions(20, 4, 15, FIRST_WEIGHTS[0], 0, False, flashlight.CriterionType.CTC)
    adapter = gcnn.decoders.FlashlightLM(lm, labels, separator="|")
    stream = flashlight.LexiconFreeDecoder(options, adapter, labels.index("|"), labels.index("<pad>"), [])
    stream.decode_begin()

    def go_on(frames: NDArray[np.float32]) -> None:
        for second in np.split(frames, range(FRAMES_PER_SECOND, len(frames), FRAMES_PER_SECOND)):
            stream.decode_step(second.ctypes.data, *second.shape)
            stream.prune(0)

    utterances = itertools.cycle(frames for _, frames in Split(args.data, "test").utterances)
    decoders: dict[str, Callable[..., object]] = {
        "pyctcdecode": partial(by_utterance.decode, beam_width=20),
        "flashlight": go_on,
    }
    for name, decode in decoders.items():
        heard = 0
        for minutes in (10, 30, 60):
            while heard < minutes * 60 * FRAMES_PER_SECOND:
                decode(frames := next(utterances))
                heard += len(frames)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(f"{name}: {peak / 1e6:.0f} MB after {minutes} minutes", flush=True)


PARTS = {part.__name__: part for part in (rescoring, binding, decoding, capitals, streaming)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--kenlm", metavar="ARPA", help="an n-gram model of the same training text")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--precision", default="auto", help="of the model inside the decoder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            PARTS[part](args, Path(scratch))


if __name__ == "__main__":
    main()
