"""The command line: turns arguments into jobs, and prints a JSON line for each."""

import argparse
import dataclasses
import itertools
import json
import math
import re

from . import supervisor
from .forms import kernel_forms, model_forms, onnx_forms
from .jobs import Job, KernelJob, ModelJob, Settings
from .shapes import PRESETS, Shape, parse_layers

# Batch and length. A sentence's 20 words are followed by `</s>`.
CASES = {"sentence": (1, 21), "throughput": (750, 20), "token": (1, 1), "responsiveness": (1, 15_000)}
LATENCY_MODELS = ["gcnn-8b", "gcnn-9", "lstm-2048"]
PASSES = ["forward", "dgrad", "wgrad"]
KERNEL_SIZES = {
    "conv": ["rows", "inputs", "width", "taps"],
    "softmax": ["rows", "width", "words"],
    "bottleneck": ["rows", "width", "inner", "taps"],
    "update": ["parameters"],
}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def counts(text: str) -> tuple[int, ...]:
    return tuple(map(count, text.split(",")))


def cutoffs(text: str) -> tuple[int, ...]:
    return () if text == "none" else counts(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and a million")
    return float(text)


def names(text: str) -> list[str]:
    return text.split(",")


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


def build_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("--device", type=device, required=True, help="cpu, cuda or cuda:N")
    add("--threads", type=count, help="CPU threads")
    add("--forms", type=names, default=["*"], help="modes or globs, such as eager,graph,'compile*-matmul-bf16'")
    add("--budget", type=seconds, default=600, help="seconds for the whole command, compilation included (600)")
    add("--form-budget", type=seconds, default=math.inf, help="seconds after which one form is given up")
    add("--seconds", type=seconds, default=1, help="time each form for at least this long (1)")
    add("--repeats", type=count, default=3, help="time each form at least this often (3)")
    model = argparse.ArgumentParser(add_help=False, parents=[common])
    model.add_argument("--vocab-size", type=count, help="a preset drops the cutoffs that do not fit")
    model.add_argument("--embed", type=count)
    model.add_argument("--layers", help="such as '[(850,6)]*3+[(850,1)]'")
    model.add_argument("--lstm", type=counts, help="widths; with --layers too, each applies to presets of its kind")
    model.add_argument("--cutoffs", type=cutoffs, help="A,B,... or none")
    model.add_argument("--chunk", type=count, help="logits held at a time")

    parser = argparse.ArgumentParser(prog="peer", description="Times PyTorch in every form, and prints JSON Lines.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in [("train", "time training steps"), ("score", "time scoring")]:
        command = commands.add_parser(name, parents=[model], help=purpose)
        command.add_argument("--preset", choices=PRESETS, default="small")
        command.add_argument("--batch", type=counts, default=(8,), help="sequences (8); a list sweeps")
        command.add_argument("--length", type=counts, default=(256,), help="tokens in each (256); a list sweeps")
    latency = commands.add_parser("latency", parents=[model], help="time the paper's cases, a sentence and a token")
    latency.add_argument("presets", nargs="*", metavar="PRESET", default=LATENCY_MODELS)
    latency.add_argument("--cases", type=names, default=[*CASES, "sweep"], help=f"of {','.join(CASES)},sweep")
    latency.add_argument("--batch", type=counts, help="adds the case sweep at these batch sizes (1)")
    latency.add_argument("--length", type=counts, help="adds the case sweep at these lengths (20)")
    kernels = commands.add_parser("kernel", help="time one kernel").add_subparsers(dest="kernel", required=True)
    for name, sizes in KERNEL_SIZES.items():
        command = kernels.add_parser(name, parents=[common])
        for size in sizes:
            command.add_argument(f"--{size}", type=counts, required=True, help="a list sweeps")
        if name in ("conv", "softmax"):
            command.add_argument("--pass", dest="passes", type=names, help=f"of {','.join(PASSES)}")
        command.set_defaults(passes=[None if name == "update" else "forward"], chunk=None)
    return parser


def check_names(kind: str, given: list[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")


def resolve_shape(preset: str, args: argparse.Namespace) -> Shape:
    """The preset with the shape flags applied."""
    shape = PRESETS[preset]
    if args.layers is not None and (shape.layers or not args.lstm):
        shape = dataclasses.replace(shape, layers=parse_layers(args.layers), lstm=())
    elif args.lstm:
        shape = dataclasses.replace(shape, layers=(), lstm=args.lstm)
    vocab_size = args.vocab_size or shape.vocab_size
    fitting = tuple(cutoff for cutoff in shape.cutoffs if cutoff < vocab_size)
    chosen = fitting if args.cutoffs is None else args.cutoffs
    return dataclasses.replace(shape, vocab_size=vocab_size, embed=args.embed or shape.embed, cutoffs=chosen)


def model_jobs(args: argparse.Namespace, gpu: bool) -> list[Job]:
    cases: list[tuple[str | None, tuple[int, int]]]
    if args.command == "latency":
        check_names("preset", args.presets, list(PRESETS))
        check_names("case", args.cases, [*CASES, "sweep"])
        sweep = itertools.product(args.batch or [1], args.length or [20]) if args.batch or args.length else []
        every = [*CASES.items(), *(("sweep", size) for size in sweep)]
        presets, cases = args.presets, [(case, size) for case, size in every if case in args.cases]
    else:
        presets, cases = [args.preset], [(None, size) for size in itertools.product(args.batch, args.length)]
    shapes = {preset: resolve_shape(preset, args) for preset in presets}
    deployed = onnx_forms() if args.command == "score" and not gpu else []
    return [
        ModelJob(args.command, preset, shape, batch, length, form, case)
        for case, (batch, length) in cases
        for preset, shape in shapes.items()
        for form in model_forms(shape, length, gpu, training=args.command == "train") + deployed
    ]


def kernel_jobs(args: argparse.Namespace, gpu: bool) -> list[Job]:
    if args.kernel != "update":
        check_names("pass", args.passes, PASSES)
    keys = KERNEL_SIZES[args.kernel]
    return [
        KernelJob(args.kernel, direction, dict(zip(keys, sizes, strict=True)), form)
        for sizes in itertools.product(*(getattr(args, key) for key in keys))
        for direction in args.passes
        for form in kernel_forms(args.kernel, direction, gpu)
    ]


def plan(args: argparse.Namespace) -> list[Job]:
    """The jobs, cheap forms first, so that every case has a result before any has a compiled one."""
    every = (kernel_jobs if args.command == "kernel" else model_jobs)(args, args.device != "cpu")
    if not every:
        raise ValueError("the case sweep needs --batch or --length")
    jobs = [job for job in every if job.form.matches(args.forms)]
    if not jobs:
        raise ValueError(f"--forms matches none of {', '.join(dict.fromkeys(job.form.name for job in every))}")
    return sorted(jobs, key=lambda job: job.form.rank)


def main() -> int:
    """Succeeds if any form was measured."""
    parser = build_parser()
    args = parser.parse_args()
    try:
        jobs = plan(args)
    except ValueError as error:
        parser.error(str(error))
    settings = Settings(args.device, args.threads, args.seconds, args.repeats, args.chunk)
    measured = False
    for record in supervisor.run(jobs, settings, args.budget, args.form_budget):
        print(json.dumps(record), flush=True)
        measured |= "error" not in record
    return 0 if measured else 1
