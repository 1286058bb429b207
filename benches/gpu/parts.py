"""The parts of a run: their command lines, their order and their time limits."""

import enum
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from . import peer_lines
from .bundle import Bundle
from .peer_lines import AUTOTUNED, CHEAP, COMPILED, Line, kernel_line, latency_line, model_line, size_flags
from .sizes import Case, Scale

FAMILIES = {"portable": "portable", "hopper": "auto"}
# `bench latency` times twenty words and their end.
SENTENCE_TOKENS = 21
HEADLINES = ["train-14", "score-8b", "sentence"]


class Stage(enum.Enum):
    """In order of worth, so that a run which is cut off at any second has spent its time best."""

    DOCTOR = enum.auto()
    HEADLINES = enum.auto()
    JOB = enum.auto()
    # Nothing in this one is timed, so its parts run all at once.
    CHECKS = enum.auto()
    COMPILED = enum.auto()
    KERNELS = enum.auto()
    # The other models and sizes, the portable kernels, and the peer's other forms.
    REST = enum.auto()
    TUNING = enum.auto()
    SANITIZERS = enum.auto()


@dataclass(frozen=True)
class Part:
    name: str
    stage: Stage
    # Seconds for all of its commands, which run in turn even if one fails.
    limit: float
    commands: list[Line]
    # Whose work it is: portable, hopper, tuned, peer, or none that the report's tables take figures from.
    family: str = ""
    # What it needs and this machine lacks.
    missing: str | None = None
    # A pattern that each command's output must hold.
    proof: str = ""
    # The part that this one prepares. They are selected together.
    prepares: str | None = None
    # A part that makes this one needless, if it has passed.
    unless: str | None = None
    svg: Path | None = None


@dataclass(frozen=True)
class Site:
    """Where things are on this machine."""

    bundle: Bundle
    scratch: Path
    corpus: Path
    sanitizer: Line | None
    has_torch: bool

    @property
    def peer_results(self) -> Path:
        return self.scratch / "peer.jsonl"

    def gcnn(self, *arguments: str, family: str = "hopper", device: str = "cuda") -> Line:
        return [str(self.bundle.gcnn), *arguments, "--device", device, "--kernels", FAMILIES[family], "--json"]


def all_parts(scale: Scale, site: Site) -> list[Part]:
    parts = [*checks(scale, site), recipe(scale, site), training(scale, site), *tunings(scale, site)]
    for family in reversed(FAMILIES):
        parts += timings(scale, site, family)
    parts += [*portable_tiles(scale, site), *peer_parts(scale, site), plot(scale, site)]

    def rank(part: Part) -> tuple[int, int]:
        """Each headline is followed by the peer's figure for it."""
        headlines = (index for index, name in enumerate(HEADLINES) if name in part.name)
        return part.stage.value, next(headlines, -1) if part.stage is Stage.HEADLINES else 0

    return sorted(parts, key=rank)


def checks(scale: Scale, site: Site) -> list[Part]:
    # Not as JSON, which comes only at the end: the text shows how far a kernel that hangs has let it get.
    parts = [Part("doctor", Stage.DOCTOR, 90, [[str(site.bundle.gcnn), "doctor", "--device", "cuda"]], "hopper")]
    # The test binary also succeeds if it has no GPU, or if the filter matches nothing.
    proof, tests = r"test result: ok\. [1-9]\d* passed", str(site.bundle.tests)
    memcheck = [*(site.sanitizer or []), "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no"]
    missing = None if site.sanitizer else "no compute-sanitizer"
    for family in FAMILIES:
        suite = [tests, "--test-threads", "4", f"{family}::{scale.tests}"]
        small = [[*memcheck, tests, "--test-threads", "1", f"{family}::{name}"] for name in scale.sanitized[family]]
        parts.append(Part(f"tests-{family}", Stage.CHECKS, 120, [suite], family, proof=proof))
        parts.append(Part(f"sanitizer-{family}", Stage.SANITIZERS, 240, small, family, missing, proof))
    return parts


def kernel_commands(cases: list[Case], variants: str, scale: Scale, site: Site, family: str) -> list[Line]:
    commands = []
    for case in cases:
        flags = ["--variant", variants, *scale.kernel_flags.split()]
        flags += ["--cluster", case["cluster"]] if "cluster" in case else []
        flags += [] if case["kernel"] == "update" else ["--pass", "forward,dgrad,wgrad"]
        commands.append(site.gcnn("bench", *kernel_line(case), *flags, family=family))
    return commands


def stage_of(subject: str, scale: Scale) -> Stage:
    if subject in HEADLINES:
        return Stage.HEADLINES
    return Stage.KERNELS if subject in ("kernels", *scale.kernels) else Stage.REST


def recipe(scale: Scale, site: Site) -> Part:
    """A step of the kind of model that `gcnn train` picks by itself."""
    flags = ["--optimizer", "muon", "--profile", *scale.timing_flags.split()]
    command = site.gcnn("bench", *model_line(scale.recipe, scale), *flags)
    return Part("recipe-hopper", Stage.HEADLINES, 40, [command], "hopper")


def timings(scale: Scale, site: Site, family: str) -> list[Part]:
    def part(name: str, limit: float, commands: list[Line], svg: Path | None = None) -> Part:
        stage = stage_of(name, scale) if family == "hopper" else Stage.REST
        return Part(f"{name}-{family}", stage, limit, commands, family, svg=svg)

    def bench(*arguments: str) -> Line:
        return site.gcnn("bench", *arguments, family=family)

    parts = [
        part(name, 40, [bench(*model_line(case, scale), "--profile", *scale.timing_flags.split())])
        for name, case in scale.models.items()
    ]
    out, cases = site.scratch / f"latency-{family}", ",".join(scale.latency_cases)
    table = latency_line(scale.latency_models, scale, "--cases", cases, "--length", scale.sweep, "--out", str(out))
    deep = latency_line([scale.deep], scale, "--cases", "sentence")
    parts.append(part("sentence", 40, [bench(*latency_line([scale.quick, scale.lstm], scale, "--cases", "sentence"))]))
    parts.append(part("latency", 60, [bench(*table), bench(*deep)], out / "latency.svg"))
    for name, shapes in scale.kernels.items():
        variants = "auto,all" if family == "hopper" and name in scale.tiled else "auto"
        parts.append(part(name, 30 + 15 * len(shapes), kernel_commands(shapes, variants, scale, site, family)))
    return parts


def portable_tiles(scale: Scale, site: Site) -> list[Part]:
    """Hopper's parts time the portable tiles too, but only up to the first kernel that fails."""
    commands = {name: kernel_commands(scale.kernels[name], "all", scale, site, "portable") for name in scale.tiled}
    return [
        Part(f"{name}-tiles-portable", Stage.REST, 45, lines, "portable", unless=f"{name}-hopper")
        for name, lines in commands.items()
    ]


def tunings(scale: Scale, site: Site) -> list[Part]:
    """Each makes a table, and repeats a benchmark with it."""

    def part(name: str, tune: Line, bench: Line) -> Part:
        table = str(site.scratch / f"{name}.json")
        commands = [site.gcnn("tune", *tune, "--out", table), site.gcnn("bench", *bench, "--tuning", table)]
        return Part(f"tune-{name}", Stage.TUNING, 240, commands, "tuned")

    sentence = [scale.quick, "--task", "score", "--batch", "1", "--length", str(SENTENCE_TOKENS)]
    sentence += scale.latency_shape.split()
    parts = [part("sentence", sentence, latency_line([scale.quick], scale, "--cases", "sentence"))]
    for name in scale.tuned:
        case = scale.models[name]
        tune = [case["model"], "--task", case["bench"], *size_flags(case, "batch", "length")]
        bench = [*model_line(case, scale), "--profile", *scale.timing_flags.split()]
        parts.append(part(name, tune + scale.shape_flags.split(), bench))
    return parts


def training(scale: Scale, site: Site) -> Part:
    """The main job."""
    run, test = str(site.scratch / "ptb-run"), str(site.corpus / "test.txt")
    flags = ["--preset", scale.recipe["model"], *scale.training_flags.split()]
    commands = [
        site.gcnn("train", str(site.corpus), *flags, "--out", run),
        site.gcnn("eval", run, test),
        # As text, since a record for each sentence would swamp the results.
        [str(site.bundle.gcnn), "score", run, test, "--device", "cuda"],
    ]
    missing = None if site.corpus.is_dir() else "Penn Treebank is not in the bundle"
    return Part("ptb", Stage.JOB, 150, commands, "hopper", missing)


def plot(scale: Scale, site: Site) -> Part:
    """Only gcnn draws the plot, and it accepts the peer's times only from its own kind of device."""
    out = site.scratch / "plot"
    flags = ["--length", scale.sweep, "--peer", str(site.peer_results), "--out", str(out)]
    command = site.gcnn("bench", *latency_line(scale.latency_models, scale, *flags), device=scale.peer_device)
    missing = None if site.has_torch else "no PyTorch"
    return Part("plot", Stage.REST, 30, [command], missing=missing, svg=out / "latency.svg")


def peer_parts(scale: Scale, site: Site) -> list[Part]:
    subjects, missing = peer_lines.subjects(scale), None if site.has_torch else "no PyTorch"

    def lines(names: list[str], modes: list[str]) -> list[Line]:
        return [line + peer_lines.common_flags(scale, modes) for name in names for line in subjects[name]]

    def batch(names: list[str], modes: list[str], form_budget: float, *flags: str) -> list[Line]:
        quoted = map(shlex.join, lines(names, modes))
        limits = ["--form-budget", str(form_budget), "--measured", str(site.peer_results)]
        return [[sys.executable, "-m", "gpu.peer_batch", *limits, *flags, *quoted]]

    cheap = {name: [name] for name in [*HEADLINES, "kernels"]}
    cheap["models"] = [name for name in scale.models if name not in cheap]
    cheap["latency"] = [name for name in subjects if name.startswith("latency")] + ["deep", "sweep"]
    parts = [
        Part(f"peer-{name}", stage_of(name, scale), 150, batch(names, CHEAP, 45), "peer", missing)
        for name, names in cheap.items()
    ]
    # The memory target has no ratio, and the sweep would need a compilation for every length.
    groups = {name: [name] for name in subjects if name not in ("memory-14", "sweep")}
    if scale.rehearsal:
        groups = {"all": list(groups)}  # Starting PyTorch is most of a rehearsal's time.
    for group, names in groups.items():
        # `compile+static` reuses the code of `compile+graph`, and on the CPU is the only one of the two.
        timed, warm = f"compiled-{group}", batch(names, ["compile+static"], 120, "--warm")
        is_headline = group in HEADLINES or scale.rehearsal
        if is_headline:
            parts.append(Part(f"warm-{group}", Stage.CHECKS, 120, warm, missing=missing, prepares=timed))
        parts.append(
            Part(
                timed, Stage.COMPILED if is_headline else Stage.REST, 300, batch(names, COMPILED, 200), "peer", missing
            )
        )
    # Autotuning times its candidates, so it cannot be done ahead on a shared GPU.
    for group, names in groups.items():
        if peer_lines.plan(lines(names, AUTOTUNED)):
            parts.append(Part(f"autotuned-{group}", Stage.TUNING, 480, batch(names, AUTOTUNED, 400), "peer", missing))
    return parts
