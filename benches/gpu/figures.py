"""Looks up gcnn's records and the peer's for one case."""

from dataclasses import dataclass

from . import peer_lines
from .results import Record, Results
from .sizes import FULL, TINY, Case

COMPILED_MODES = ("compile", "autotune")


def matches(record: Record, case: Case) -> bool:
    """The peer knows no clusters: to it, a tail is a softmax of the same size."""
    # A rehearsal changes each preset's shape, and gcnn's `model` then describes that shape.
    record = record | {"model": record.get("preset") or record.get("model")}
    return all(record.get(key) == value for key, value in case.items() if key != "cluster")


def seconds(record: Record) -> float:
    return float(record["median_seconds" if record["bench"] == "latency" else "seconds"])


@dataclass(frozen=True)
class Rivals:
    """The peer's forms for one case: those that were measured, and the names of those that were not."""

    measured: list[Record]
    lacking: set[str]

    def best(self, prefix: str | tuple[str, ...] = "") -> Record | None:
        return min((record for record in self.measured if record["form"].startswith(prefix)), key=seconds, default=None)

    def caveat(self) -> str:
        compiled = sum(form.startswith(COMPILED_MODES) for form in self.lacking)
        if not self.measured:
            return "the peer was not measured" if self.lacking else ""
        notes = [f"{len(self.lacking) - compiled} of the uncompiled forms"] if len(self.lacking) > compiled else []
        if compiled:
            notes.append(f"{compiled} of the compiled forms" if self.best(COMPILED_MODES) else "all compiled forms")
        return "lacks " + " and ".join(notes) if notes else ""


class Figures:
    def __init__(self, results: Results) -> None:
        self.scale = scale = TINY if results.calls[0]["rehearsal"] else FULL
        self.gcnn = {family: results.records(family) for family in ("hopper", "portable", "tuned")}
        # In the peer's records `error` marks a failed run. In gcnn's it is a distance, and `ok` says if it is too far.
        self.peer = [record for record in results.records("peer") if "error" not in record]
        flags = peer_lines.common_flags(scale, ["*"])
        jobs = peer_lines.plan([line + flags for lines in peer_lines.subjects(scale).values() for line in lines])
        self.forms = [job.label() | {"form": job.form.name} for job, _ in jobs]

    def ours(self, case: Case, family: str = "hopper") -> Record | None:
        """With the kernels that gcnn chooses by itself."""
        chosen = (record for record in self.gcnn[family] if record.get("variant", "auto") == "auto")
        return next((record for record in chosen if matches(record, case)), None)

    def fastest(self, case: Case) -> Record | None:
        """With a tuning table or without."""
        return min(filter(None, [self.ours(case), self.ours(case, "tuned")]), key=seconds, default=None)

    def rivals(self, case: Case, prefix: str | tuple[str, ...] = "") -> Rivals:
        def among(records: list[Record]) -> list[Record]:
            return [record for record in records if matches(record, case) and record["form"].startswith(prefix)]

        measured = among(self.peer)
        return Rivals(
            measured, {label["form"] for label in among(self.forms)} - {record["form"] for record in measured}
        )
