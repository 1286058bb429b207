"""Runs parts in order, within their own limits and the run's deadline."""

import json
import re
import shlex
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from .bundle import Refusal
from .parts import Part, Stage
from .process import POLL_SECONDS, Ending, execute
from .results import Results, Status, parse_record

# The lines with which the doctor, the tests and the sanitizer sum up.
SUMMARY = re.compile(
    r"\d+ of \d+ checks passed|This is a debug build|\d+ passed; \d+ failed; \d+ ignored|ERROR SUMMARY.*"
)

# The families whose parts run Hopper's kernels.
ON_HOPPER = ("hopper", "tuned")


def select(parts: list[Part], patterns: list[str], results: Results, resume: bool) -> list[Part]:
    for pattern in patterns:
        if not any(fnmatchcase(part.name, pattern) for part in parts):
            raise Refusal(f"{pattern!r} matches none of the parts: {', '.join(part.name for part in parts)}")
    names = {part.name for part in parts if any(fnmatchcase(part.name, pattern) for pattern in patterns)}
    if resume:
        names -= {part.name for part in parts if part.prepares or results.has_passed(part.name)}
    return [part for part in parts if part.name in names or part.prepares in names]


@dataclass
class Schedule:
    results: Results
    environment: Mapping[str, str]
    # On the clock of `time.monotonic`. Lowering it stops the run.
    deadline: float
    # Kept up to date for `gcnn bench latency --peer`, and so that no form of the peer is timed twice.
    peer_results: Path
    # Timed parts at a time. Only a rehearsal, which measures nothing, may have more than one.
    lanes: int = 1
    has_hopper_hung: bool = False
    postponed: list[Part] = field(default_factory=list)

    def run(self, parts: list[Part]) -> None:
        """Once one of Hopper's parts has hung the others go last, so that their limits cannot use up the time."""
        for stage in Stage:
            with ThreadPoolExecutor(len(parts) + 1 if stage is Stage.CHECKS else self.lanes) as pool:
                await_all([pool.submit(self.consider, part) for part in parts if part.stage is stage])
        for part in self.postponed:
            self.attempt(part)

    def consider(self, part: Part) -> None:
        if part.family in ON_HOPPER and self.has_hopper_hung:
            self.postponed.append(part)
        elif not self.results.has_passed(part.unless):
            self.attempt(part)

    def attempt(self, part: Part) -> None:
        started, obstacle = time.monotonic(), None
        if part.missing:
            obstacle = Status.MISSING, part.missing
        elif started >= self.deadline:
            obstacle = Status.UNFINISHED, "not started"
        if obstacle and part.name in self.results.parts:
            return  # An earlier call's result stands.
        self.results.add(start=part.name, family=part.family)
        # Parts that run side by side must never find half of this file.
        draft = self.peer_results.with_suffix(f".{part.name}")
        draft.write_text("".join(json.dumps(record) + "\n" for record in self.results.records("peer")))
        draft.replace(self.peer_results)
        status, detail = obstacle or self.run_commands(part, started + part.limit)
        self.has_hopper_hung |= part.family in ON_HOPPER and status is Status.TIMED_OUT
        seconds = round(time.monotonic() - started, 1)
        svg = part.svg.read_text() if part.svg and part.svg.exists() else None
        self.results.add(end=part.name, status=status.value, detail=detail, seconds=seconds, svg=svg)
        print(f"{status.value:11}{part.name:28}{seconds:6.1f} s  {detail}".rstrip() + "\n", end="", flush=True)

    def run_commands(self, part: Part, limit: float) -> tuple[Status, str]:
        def keep(line: str) -> None:
            if record := parse_record(line):
                self.results.add(part=part.name, record=record)

        def must_stop() -> bool:
            return time.monotonic() >= min(limit, self.deadline)

        log, status, details = "", Status.PASSED, []
        for command in part.commands:
            ending = execute(command, self.environment, must_stop, keep)
            log += f"$ {shlex.join(command)}\n{ending.stdout}{ending.stderr}[exit status {ending.code}]\n\n"
            details += SUMMARY.findall(ending.stdout)
            if ending.code is None:
                is_own_limit = limit <= self.deadline
                details.append(f"stopped after {part.limit:g} s" if is_own_limit else "stopped when the run ended")
                if is_own_limit or status is Status.PASSED:
                    status = Status.TIMED_OUT if is_own_limit else Status.UNFINISHED
                break
            if problem := fault(ending, part.proof):
                status = Status.FAILED
                details.append(problem)
        self.results.add_log(part.name, log)
        return status, "; ".join(dict.fromkeys(details))


def await_all(futures: list[Future[None]]) -> None:
    """Polls, since only the main thread runs signal handlers, and a signal that a worker receives does not wake it."""
    while wait(futures, POLL_SECONDS).not_done:
        pass
    for future in futures:
        future.result()


def fault(ending: Ending, proof: str) -> str | None:
    if ending.code:
        last_words = (ending.stderr.strip() or ending.stdout.strip()).rpartition("\n")[2]
        return f"exit status {ending.code}: {last_words[:200]}"
    return None if re.search(proof, ending.stdout) else "no test ran"
