"""The speeds that gcnn aims at on an H100, and the table that sets the figures beside them."""

from dataclasses import dataclass

from .figures import Figures
from .markdown import batch_size, number, ratio, table
from .results import Record
from .sizes import Case, Scale


@dataclass(frozen=True)
class Unit:
    key: str
    name: str
    factor: float = 1
    less_is_better: bool = False

    def of(self, record: Record) -> float:
        return float(record[self.key]) * self.factor

    def show(self, record: Record | None) -> str:
        if record is None:
            return ""
        return f"{number(self.of(record))} {self.name}" if record.get("ok", True) else "wrong result"

    def advantage(self, ours: float, other: float) -> float:
        return other / ours if self.less_is_better else ours / other


TOKENS, TFLOPS, TERABYTES = Unit("tokens_per_second", "tokens/s"), Unit("tflops", "TFLOP/s"), Unit("gbps", "TB/s", 1e-3)
MEMORY, LATENCY = Unit("peak_bytes", "GB", 1e-9, True), Unit("median_seconds", "µs", 1e6, True)
STEP = Unit("seconds", "µs", 1e6, True)


@dataclass(frozen=True)
class Target:
    work: str
    case: Case
    unit: Unit
    figure: float | None = None
    ratio: float | None = None
    # The start of the names of the peer's forms that count.
    against: str | tuple[str, ...] = ""


def targets(scale: Scale) -> list[Target]:
    def model(name: str, work: str, unit: Unit, figure: float, ratio: float | None = None) -> Target:
        case = scale.models[name]
        work = f"`{case['model']}` {work}, {batch_size(case)}"
        return Target(work, case, unit, figure, ratio)

    every = [
        Target(f"a step of `{scale.recipe['model']}`, with Muon", scale.recipe, STEP, 300),
        model("train-14", "training", TOKENS, 850_000, 1.6),
        model("train-14-short", "training", TOKENS, 450_000, 1.6),
        model("train-14b", "training", TOKENS, 330_000, 1.4),
        model("score-8b", "scoring", TOKENS, 8_300_000, 2),
    ]
    for case in scale.kernels["conv"] + scale.kernels["conv-long"]:
        work = f"gated convolution, {case['width']} wide, {case['taps']} taps, {case['rows']:,} rows, forward"
        every.append(Target(work, case | {"pass": "forward"}, TFLOPS, 580))
    every += [Target("the update", scale.kernels["update"][0], TERABYTES, 2.5)]
    every += [model("memory-14", "training memory", MEMORY, 4.22)]
    for name, microseconds in [(scale.quick, 100), (scale.deep, 250)]:
        work, case = f"`{name}`, one sentence", {"bench": "latency", "model": name, "case": "sentence"}
        every.append(Target(work, case, LATENCY, microseconds))
        every.append(Target(f"{work}, against eager PyTorch", case, LATENCY, ratio=5, against="eager"))
        graphs = ("graph", "compile+graph", "autotune+graph")
        every.append(Target(f"{work}, against a CUDA graph", case, LATENCY, ratio=1.5, against=graphs))
    for name in scale.latency_cases:
        case = {"bench": "latency", "model": scale.lstm, "case": name}
        every.append(Target(f"`{scale.lstm}`, {name}, against PyTorch's", case, LATENCY, ratio=1))
    return every


def row(target: Target, figures: Figures) -> list[str]:
    unit, ours, rivals = target.unit, figures.fastest(target.case), figures.rivals(target.case, target.against)
    peer, caveat = rivals.best(), rivals.caveat()
    if unit is MEMORY:
        peer = min(rivals.measured, key=unit.of, default=None)
    is_sound = ours is not None and ours.get("ok", True)
    lead = unit.advantage(unit.of(ours), unit.of(peer)) if ours and is_sound and peer else None
    is_slow = ours and target.figure and unit.advantage(unit.of(ours), target.figure) < 1
    is_behind = lead and target.ratio and lead < target.ratio
    if figures.scale.rehearsal:
        verdict = "rehearsal"
    elif ours is None:
        verdict = "not measured"
    elif not is_sound or is_slow or is_behind:
        verdict = "missed"
    else:
        # A form that was not measured may be the fastest.
        verdict = "open" if target.ratio and (caveat or not lead) else "met"
    aims = [target.figure and f"{number(target.figure)} {unit.name}", target.ratio and ratio(target.ratio)]
    return [
        target.work,
        " and ".join(aim for aim in aims if aim),
        unit.show(ours),
        unit.show(figures.ours(target.case, "portable")),
        unit.show(peer),
        peer["form"] if peer else "",
        ratio(lead) if lead else "",
        verdict,
        "; ".join(filter(None, ["with a tuning table" if ours and ours.get("tuning") else "", caveat])),
    ]


def targets_table(figures: Figures) -> str:
    headings = ["work", "target", "gcnn", "portable kernels", "best PyTorch", "its form", "ratio", "verdict", "note"]
    return table(headings, (row(target, figures) for target in targets(figures.scale)))
