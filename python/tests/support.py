"""Small models for the tests, which run against the installed package."""

import atexit
import functools
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gcnn

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
COMMAND = str(Path(sys.executable).with_name("gcnn"))
QUICK = {"embed": 16, "window": 16, "batch_tokens": 128, "device": "cpu", "threads": 1}

SCRATCH = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)


def new_path():
    return Path(tempfile.mkdtemp(dir=SCRATCH)) / "out"


def command(*arguments, text=""):
    done = subprocess.run([COMMAND, *map(str, arguments), "--json"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def sentences(count):
    """Each subject has its own verb, and some of them sound alike."""
    choose = random.Random(1).choice
    pairs = ["cat sat", "cap sank", "dog ran", "bat rang"]
    return [f"{choose(['the', 'a'])} {choose(pairs)} {choose(['down', 'off'])}" for _ in range(count)]


@functools.cache
def imported(name="adaptive"):
    """A model that real fairseq trained."""
    folder, out = FIXTURES / "fairseq" / name, new_path()
    command("import", folder / "checkpoint.pt", folder / "dict.txt", "--out", out)
    return out


def fixture_lines():
    return (FIXTURES / "fairseq/adaptive/text.txt").read_text().splitlines()


@functools.cache
def trained(tokenizer, lines=None):
    """A model that knows `lines`, or else `sentences`."""
    recipe = {"optimizer": "muon", "lr": 0.02, "dropout": 0, "steps": 150, "schedule": "linear", "mode": "sentence"}
    size = {"max_vocab": 275} if tokenizer == "bpe" else {}
    text = lines or sentences(300)
    run = gcnn.train(
        text, new_path(), tokenizer=tokenizer, layers="[P(16,4)]*3", **recipe, **size, **QUICK | {"window": None}
    )
    return gcnn.load(run, device="cpu", precision="f32")
