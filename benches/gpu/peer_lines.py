"""The peer's command lines, by subject, and the jobs that they stand for."""

from peer import cli
from peer.jobs import Job, Settings

from .sizes import Case, Scale

Line = list[str]

CHEAP, COMPILED, AUTOTUNED = ["bare", "eager", "graph"], ["compile*"], ["autotune*"]


def size_flags(case: Case, *keys: str) -> Line:
    return [word for key in keys for word in (f"--{key}", str(case[key]))]


def kernel_line(case: Case) -> Line:
    return ["kernel", case["kernel"], *size_flags(case, *cli.KERNEL_SIZES[case["kernel"]])]


def model_line(case: Case, scale: Scale) -> Line:
    return [case["bench"], "--preset", case["model"], *size_flags(case, "batch", "length"), *scale.shape_flags.split()]


def latency_line(presets: list[str], scale: Scale, *flags: str) -> Line:
    return ["latency", *presets, *flags, *scale.latency_shape.split(), *scale.latency_flags.split()]


def subjects(scale: Scale) -> dict[str, list[Line]]:
    """In the order of their importance. Each is compiled by a process of its own."""
    passes = {"conv": ["--pass", ",".join(cli.PASSES)], "softmax": ["--pass", ",".join(cli.PASSES)]}
    kernels = [case for cases in scale.kernels.values() for case in cases]
    cases = ",".join(scale.latency_cases)
    return {
        **{name: [model_line(case, scale)] for name, case in scale.models.items()},
        "kernels": [[*kernel_line(case), *passes.get(case["kernel"], []), "--seconds", "0.2"] for case in kernels],
        **{f"latency-{name}": [latency_line([name], scale, "--cases", cases)] for name in scale.latency_models},
        "sentence": [latency_line([scale.quick, scale.lstm], scale, "--cases", "sentence")],
        "deep": [latency_line([scale.deep], scale, "--cases", "sentence")],
        "sweep": [latency_line(scale.latency_models, scale, "--cases", "sweep", "--length", scale.sweep)],
    }


def common_flags(scale: Scale, modes: list[str]) -> Line:
    forms = ",".join(f"{mode}-*-{scale.peer_precision}" for mode in modes)
    return ["--device", scale.peer_device, "--forms", forms, *scale.peer_flags.split()]


def plan(lines: list[Line]) -> list[tuple[Job, Settings]]:
    """Needs no PyTorch. Exits if a line does not parse."""
    planned = []
    for args in map(cli.build_parser().parse_args, lines):
        patterns, args.forms = args.forms, ["*"]  # Not every line has a form of every mode.
        settings = Settings(args.device, args.threads, args.seconds, args.repeats, args.chunk)
        planned += [(job, settings) for job in cli.plan(args) if job.form.matches(patterns)]
    return planned
