"""Checks and times gcnn beside PyTorch on a GPU machine, which needs no Rust. docs/gpu-run.md describes it."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from pack import REPOSITORY, pack
from parts import PARTS, Part

# Of the time allowed, this much is kept for the report.
RESERVE_SECONDS = 10


def command_of(part: Part, bundle: Path, out: Path, scratch: str, rehearses: bool) -> list[str]:
    places = {"TESTS": bundle / "gpu-tests", "DATA": bundle / "shared/data/ptb", "OUT": out, "SCRATCH": scratch}
    words = [re.sub("|".join(places), lambda name: str(places[name[0]]), word) for word in part.words(rehearses)]
    if "TESTS" in part.command:
        return words
    # The doctor's text shows how far a kernel that hangs has let it get. Its JSON would come only at the end.
    flags = ["--device", "cuda"] * ("--device" not in words) + ["--json"] * (words[0] == "bench")
    return [str(bundle / "gcnn"), *words, *flags]


def run_part(part: Part, command: list[str], out: Path, seconds: float) -> bool:
    """Whether it passed. Its records and its log are written as they come, so they outlast a time limit."""
    log = out / f"{part.name}.log"
    log.write_text("")
    with log.open("a") as errors, (out / f"{part.name}.jsonl" if "--json" in command else log).open("a") as results:
        try:
            process = subprocess.Popen(command, stdout=results, stderr=errors, start_new_session=True)
        except OSError as error:
            print(error, file=errors)
            return False
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        finally:
            # This also ends a peer that it has started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    # The tests also succeed if they find no GPU, or if their filter matches nothing.
    has_tested = "TESTS" not in part.command or re.search(r"test result: ok\. [1-9]", log.read_text(errors="replace"))
    return process.returncode == 0 and bool(has_tested)


def run(args: argparse.Namespace) -> bool:
    """Whether every part that was asked for has passed."""
    deadline = time.monotonic() + args.seconds - RESERVE_SECONDS
    if unknown := [glob for glob in args.parts if not any(fnmatchcase(part.name, glob) for part in PARTS)]:
        sys.exit(f"error: no part is named {unknown[0]}: there are {', '.join(part.name for part in PARTS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # GCNN_REQUIRE_CUDA would fail the tests whose optional data was not brought.
    data = {"GCNN_FIXTURES": str(args.bundle / "fixtures"), "GCNN_SHARED": str(args.bundle / "shared")}
    os.environ.update(data, GCNN_REQUIRE_CUDA="0", GCNN_PYTHON=sys.executable)
    all_passed = True
    for part in PARTS:
        marker = args.out / f"{part.name}.passed"
        if args.rehearse and "TESTS" not in part.command:
            # The parser refuses a wrong flag before it comes to this one.
            full_size = command_of(part, args.bundle, args.out, "", rehearses=False)
            subprocess.run([*full_size, "--help"], check=True, stdout=subprocess.DEVNULL)
        if not any(fnmatchcase(part.name, glob) for glob in args.parts) or (args.resume and marker.exists()):
            continue
        started = time.monotonic()
        if started >= deadline:
            print("out of time: go on with --resume")
            return False
        marker.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            command = command_of(part, args.bundle, args.out, scratch, args.rehearse)
            passed = run_part(part, command, args.out, min(part.seconds, deadline - started))
        if passed:
            marker.touch()
        all_passed &= passed
        print(f"{part.name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s", flush=True)
    return all_passed


def report(args: argparse.Namespace) -> None:
    if records := [file for file in sorted(args.out.glob("*.jsonl")) if file.stat().st_size]:
        command = [args.bundle / "gcnn", "bench", "report", *records, "--out", args.out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"wrote {args.out / 'report.md'}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    packing = commands.add_parser("pack", help="build the bundle, on a machine that has Rust and nvcc")
    running = commands.add_parser("run", help="run the bundle, and write the report")
    reporting = commands.add_parser("report", help="write the report again")
    for command in (packing, running, reporting):
        command.add_argument("--bundle", type=Path, default=REPOSITORY / "gpu-bundle", help="its folder (gpu-bundle)")
    for command in (running, reporting):
        command.add_argument("out", type=Path, metavar="OUT", help="the folder for the results")
    add = packing.add_argument
    add("--binaries", type=Path, nargs=2, metavar=("GCNN", "GPU_TESTS"), help="take these instead of building")
    add("--shared", type=Path, default=REPOSITORY.parent / "shared", help="holds fairseq/ and data/ptb (../shared)")
    add = running.add_argument
    add("--parts", type=lambda text: text.split(","), default=["*"], help="names or globs, such as 'doctor,peer-*'")
    add("--resume", action="store_true", help="leave out the parts that have passed in OUT")
    add("--seconds", type=int, default=580, help="for the whole call, the report included (580)")
    add("--rehearse", action="store_true", help="tiny sizes, and the peer on the CPU; it measures nothing")
    args = parser.parse_args()
    args.bundle = args.bundle.resolve()
    if args.command == "pack":
        print(f"wrote {args.bundle}, {pack(args.bundle, args.binaries, args.shared) / 1e6:.1f} MB")
        return 0
    if not (args.bundle / "gcnn").is_file():
        sys.exit(f"error: {args.bundle} is not a bundle: make one with `pack`, on a machine that has Rust")
    try:
        return 0 if args.command == "report" or run(args) else 1
    finally:
        report(args)


if __name__ == "__main__":
    sys.exit(main())
