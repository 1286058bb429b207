"""Writes `report.md` and `latency.svg` from whatever results there are."""

from pathlib import Path

from .bundle import Refusal
from .figures import Figures
from .markdown import table
from .results import Results
from .tables import kernel_table, latency_table, profile_table, training_table, tuning_table
from .targets import targets_table

REHEARSAL = (
    "**This is a rehearsal, and none of its figures is a measurement.** The sizes are tiny, parts ran side by side, "
    "and the peer ran on the CPU with its compiler turned off."
)

# The best first.
PLOTS = {
    "plot": "PyTorch's lines are its best uncompiled forms.",
    "latency-hopper": "The plot lacks PyTorch.",
    "latency-portable": "The plot shows the portable kernels, and lacks PyTorch.",
}


def setting(results: Results, figures: Figures) -> list[str]:
    """What was measured on what, and any reason to distrust it."""
    named = next((record for records in figures.gcnn.values() for record in records if "device_name" in record), {})
    card = named.get("device_name") or results.calls[0]["card"] or "an unknown card"
    text = [f"# Rehearsal on {card}", REHEARSAL] if figures.scale.rehearsal else [f"# Measured on {card}"]
    if named:
        text.append(f"gcnn {named['version']}, on a driver for CUDA {named['driver']}.")
    if "H100" not in card:
        text.append("The targets were set for an H100, which this is not.")
    checks = ["doctor", "tests-hopper", "tests-portable", "sanitizer-hopper", "sanitizer-portable"]
    if doubts := [f"`{name}`" for name in checks if not results.has_passed(name)]:
        text.append(f"**These checks have not passed, so the kernels may be wrong: {', '.join(doubts)}.**")
    if len({results.calls[part.call - 1]["build"] for part in results.parts.values() if part.family != "peer"}) > 1:
        text.append("**The parts come from different builds of gcnn.** The last table gives each one's call.")
    keys = ["date", "driver", "power", "cores", "build", "commit", "nvcc", "python"]
    rows = [
        [
            str(index),
            *(str(call[key] or "unknown") for key in keys),
            ", ".join(map(" ".join, call["libraries"].items())),
        ]
        for index, call in enumerate(results.calls, 1)
    ]
    return [*text, table(["call", *keys, "libraries"], rows)]


def write_plot(results: Results) -> list[str]:
    path = results.folder / "latency.svg"
    for name, caption in PLOTS.items():
        if name in results.parts and (svg := results.parts[name].svg):
            if results.calls[0]["rehearsal"]:
                svg = svg.replace("Scoring latency on", "Rehearsal, not a measurement, on")
            path.write_text(svg)
            return [f"![Latency against length]({path.name})", caption]
    path.unlink(missing_ok=True)
    return []


def write_report(results: Results) -> Path:
    if not results.calls:
        raise Refusal(f"{results.path} holds no results")
    figures = Figures(results)
    scale = figures.scale

    def heading(title: str) -> str:
        return f"## {title} (rehearsal)" if scale.rehearsal else f"## {title}"

    models = [
        figures.fastest(case) or figures.ours(case, "portable") for case in [scale.recipe, *scale.models.values()]
    ]
    outcomes = [
        [f"`{name}`", part.status.value, f"{part.seconds:g} s", str(part.call), part.detail]
        for name, part in results.parts.items()
    ]
    sections = [
        *setting(results, figures),
        heading("Targets"),
        "A ratio above 1 is in gcnn's favour. A target is open while a form of the peer that counts is unmeasured.",
        targets_table(figures),
        heading("Latency"),
        latency_table(figures),
        *write_plot(results),
        heading("Kernels"),
        "Rates count true widths. gcnn's kernels include the gate or the softmax, and the bare libraries do not.",
        *(kernel_table(case, figures) for cases in scale.kernels.values() for case in cases),
        heading("Profiles"),
        *(profile_table(record) for record in models if record),
        heading("Tuning"),
        tuning_table(figures),
        heading("Training" if scale.rehearsal else "Training on Penn Treebank"),
        training_table(results),
        heading("Parts"),
        table(["part", "result", "time", "call", "detail"], outcomes),
    ]
    path = results.folder / "report.md"
    path.write_text("\n\n".join(sections) + "\n")
    return path
