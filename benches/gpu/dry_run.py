"""Checks every command line of a real run without running it. It is a part of each rehearsal."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from . import peer_lines
from .bundle import Bundle
from .parts import Site, all_parts
from .sizes import FULL


def last_words(command: list[str]) -> str:
    """With the GPU hidden, gcnn checks its flags, presets and sizes, and then stops for want of a device."""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ending = subprocess.run(command, env=hidden, capture_output=True, text=True, check=False)
    return ending.stderr[ending.stderr.find("error") :].strip()


def problem(command: list[str], site: Site, no_device: str) -> str | None:
    if str(site.bundle.tests) in command:
        listing = [*command[command.index(str(site.bundle.tests)) :], "--list"]
        return None if subprocess.run(listing, capture_output=True, check=False).stdout.strip() else "matches no test"
    if "gpu.peer_batch" in command:
        jobs = peer_lines.plan([shlex.split(word) for word in command if "--device" in word])
        return None if jobs else "has no form to time"
    # These have no sizes, so a rehearsal runs them as they are.
    if command[1] in ("doctor", "eval", "score"):
        return None
    # The table does not exist yet.
    if "--tuning" in command:
        flag = command.index("--tuning")
        command = command[:flag] + command[flag + 2 :]
    words = last_words(command)
    return None if words == no_device else words or "ran without a GPU"


def main(bundle: Path, scratch: Path, corpus: Path) -> int:
    site = Site(Bundle(bundle), scratch, corpus, ["compute-sanitizer"], has_torch=True)
    scratch.mkdir()
    site.peer_results.write_text(
        '{"bench": "latency", "model": "gcnn-9", "case": "token", "batch": 1, "length": 1, "form": "eager", '
        '"device": "cuda", "median_seconds": 1, "p99_seconds": 1}\n'
    )
    no_device = last_words(site.gcnn("bench", "score"))
    commands = [command for part in all_parts(FULL, site) for command in part.commands]
    problems = [
        f"{shlex.join(command)}: {found}" for command in commands if (found := problem(command, site, no_device))
    ]
    print(*problems, f"{len(commands) - len(problems)} of {len(commands)} checks passed", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
