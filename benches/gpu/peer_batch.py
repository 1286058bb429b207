"""Runs several of the peer's command lines in one worker, since PyTorch takes seconds to start."""

import argparse
import dataclasses
import json
import math
import os
import shlex
import sys
from pathlib import Path

from peer import supervisor
from peer.jobs import Job

from .peer_lines import plan


def unmeasured(jobs: list[Job], records: Path) -> list[Job]:
    """The jobs that have no time yet, the likeliest to win first."""
    measured = [record for record in map(json.loads, records.read_text().splitlines()) if "error" not in record]

    def is_new(job: Job) -> bool:
        return not any(record.items() >= (job.label() | {"form": job.form.name}).items() for record in measured)

    return sorted(filter(is_new, jobs), key=lambda job: job.form.rank)


def main() -> int:
    """Succeeds if every form was measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", nargs="+", type=shlex.split, help="all are timed for as long as the last one says")
    parser.add_argument("--form-budget", type=float, required=True, help="seconds after which one form is given up")
    parser.add_argument("--warm", action="store_true", help="only fill the compiler's caches, and print no times")
    parser.add_argument("--measured", type=Path, required=True, help="the records so far, whose forms are left out")
    args = parser.parse_args()
    planned = plan(args.lines)
    jobs, settings = unmeasured([job for job, _ in planned], args.measured), planned[-1][1]
    if args.warm:
        os.nice(10)
        settings = dataclasses.replace(settings, seconds=0, repeats=1)
    else:
        # Warming chose these launch settings on a busy GPU. The compiled code stays, and they are chosen again.
        for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
            choice.unlink(missing_ok=True)
    failures = []
    for record in supervisor.run(jobs, settings, math.inf, args.form_budget):
        if "error" in record:
            failures.append(f"{record['form']}: {record['error']}")
        if not args.warm:
            print(json.dumps(record), flush=True)
    if failures:
        print(f"{len(failures)} of {len(jobs)} forms failed, first {failures[0]}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
