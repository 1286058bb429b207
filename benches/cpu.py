"""Times gcnn and its peers in turn on the CPU, and prints Markdown tables. It needs PyTorch and ONNX Runtime.

The first round tries every form of the peer. Later ones alternate gcnn with the fastest, and each side's best counts.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]


class Work(NamedTuple):
    task: str
    shape: str
    batch: int
    length: int
    flags: str = ""  # These are for gcnn alone.
    forms: str = ""  # The peer's forms, where they are not all of PyTorch's.


def in_int8(preset: str, batch: int, length: int) -> Work:
    return Work("score", f"--preset {preset}", batch, length, "--precision=int8", "onnx")


WORK = {
    "train-small": Work("train", "--preset small", 8, 256),
    "train-8": Work("train", "--preset gcnn-8", 8, 256),
    "score-8b": Work("score", "--preset gcnn-8b", 750, 20),
    "sentence-8b": Work("score", "--preset gcnn-8b", 1, 21),
    "sentence-small": Work("score", "--preset small", 1, 21),
    "score-lstm": Work("score", "--preset lstm-2048", 750, 20),
    "score-8b-int8": in_int8("gcnn-8b", 750, 20),
    "score-small-int8": in_int8("small", 750, 20),
    "sentence-8b-int8": in_int8("gcnn-8b", 1, 21),
    # Nothing was tuned for these, and no size is a multiple of a tile's.
    "train-odd": Work("train", "--embed 100 --layers [(333,3)]*3", 37, 19),
    "score-odd": Work("score", "--embed 100 --layers [(333,3)]*3", 3, 401),
}
BARE_PRODUCT = "kernel conv --rows 2048 --inputs 1024 --width 512 --taps 1 --gate linear --pass forward --repeats 50"
# These hold PyTorch's own kernels, oneDNN's and MKL's to the instructions of one of gcnn's variants.
PYTORCH_LIMITS = {
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
    "avx512vnni": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI", "MKL_ENABLE_INSTRUCTIONS": "AVX512_E1"},
}
# Kernels with less of a batch's time are left out of the second table.
LEAST_SHARE = 0.01


class Limits(NamedTuple):
    """What the machine can do."""

    register_tflops: float
    product_tflops: float
    bytes_per_second: float


def time_gcnn(args: argparse.Namespace, arguments: list[str]) -> Record:
    """Its peak memory is the process's, as the peer's is."""
    command = [args.gcnn, "bench", *arguments, "--device=cpu", f"--threads={args.threads}", "--json"]
    if args.variant:
        command.append(f"--variant={args.variant}")
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit("gcnn failed")
    record: Record = json.loads(output)
    return record | {"peak_bytes": usage.ru_maxrss * 1024}


def time_peer(args: argparse.Namespace, arguments: list[str], forms: str) -> list[Record]:
    """The forms that ran. Those that did not are named on stderr."""
    flags = ["--device=cpu", f"--threads={args.threads}", "--repeats=1", f"--forms={forms}", "--budget=3600"]
    command = [sys.executable, str(Path(__file__).with_name("peer")), *arguments, *flags]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    records = [json.loads(line) for line in output.splitlines()]
    for record in records:
        print(f"peer, {record['form']}: {record.get('error') or record['seconds']}", file=sys.stderr)
    return [record for record in records if "error" not in record]


def measure_limits(args: argparse.Namespace) -> Limits:
    peak, bare = time_gcnn(args, ["peak"]), time_gcnn(args, BARE_PRODUCT.split())
    return Limits(peak["tflops"], bare["tflops"], peak["bytes_per_second"])


def fastest(records: list[Record]) -> Record:
    return min(records, key=lambda record: record["seconds"])


def compare(work: Work, args: argparse.Namespace) -> tuple[Record, Record]:
    """The best result of gcnn, with a profile, and that of the peer."""
    sizes = [f"--batch={work.batch}", f"--length={work.length}", f"--seconds={args.seconds}"]
    arguments = [work.task, *work.shape.split(), *sizes]
    own = [*arguments, "--profile", *work.flags.split()]
    ours = [time_gcnn(args, own)]
    theirs = time_peer(args, arguments, work.forms or args.forms)
    for _ in range(args.rounds - 1):
        ours.append(time_gcnn(args, own))
        theirs += time_peer(args, arguments, fastest(theirs)["form"])
    return fastest(ours), fastest(theirs)


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def work_row(name: str, own: Record, peer: Record) -> str:
    speeds = (f"{side['tokens_per_second']:,.0f}" for side in (own, peer))
    ratio = f"{peer['seconds'] / own['seconds']:.2f}"
    memory = (f"{side['peak_bytes'] / 1e6:,.0f}" for side in (own, peer))
    return row(f"`{name}`", *speeds, ratio, *memory, f"`{peer['form']}`")


def kernel_rows(name: str, profile: list[Record], limits: Limits) -> list[str]:
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for launch in profile:
        for key in ("flops", "bytes", "seconds", "share"):
            totals[f"{launch['kernel']}, {launch['pass']}"][key] += launch[key]
    rows = []
    for kernel, total in sorted(totals.items(), key=lambda item: -item[1]["share"]):
        arithmetic = total["flops"] / total["seconds"] / (limits.register_tflops * 1e12)
        memory = total["bytes"] / total["seconds"] / limits.bytes_per_second
        if total["share"] >= LEAST_SHARE:
            rows.append(row(f"`{name}`", kernel, *(f"{share:.0%}" for share in (total["share"], arithmetic, memory))))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gcnn", help="a release build")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--forms", default="*", help="PyTorch's forms, such as eager,compile")
    parser.add_argument("--variant", choices=PYTORCH_LIMITS, help="holds gcnn and PyTorch to these instructions")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if args.variant:
        if any(WORK[name].forms for name in args.work):
            parser.error("ONNX Runtime cannot be held to --variant: choose --work without it")
        os.environ.update(PYTORCH_LIMITS[args.variant])

    samples, results = [measure_limits(args)], {}
    for name in args.work:
        own, peer = results[name] = compare(WORK[name], args)
        print(f"{name}: {own['seconds']} against {peer['seconds']}", file=sys.stderr)
        samples.append(measure_limits(args))
    # The best of each, since a limit that was measured in a busy moment would flatter every share of it.
    limits = Limits(*map(max, zip(*samples, strict=True)))

    setting = time_gcnn(args, ["peak"])
    print(
        f"{setting['device_name']}, {setting['kernels']}, {setting['precision']}, {setting['threads']} threads: "
        f"{limits.register_tflops * 1e3:.0f} GFLOP/s in registers, {limits.product_tflops * 1e3:.0f} in a bare "
        f"product, {limits.bytes_per_second / 1e9:.0f} GB/s from memory.\n"
    )
    headings = ["Work", "gcnn, tokens/s", "Peer, tokens/s", "Ratio", "gcnn, MB", "Peer, MB", "The peer's fastest form"]
    print(row(*headings), row("---", *["--:"] * 5, "---"), sep="\n")
    for name, (own, peer) in results.items():
        print(work_row(name, own, peer))
    headings = ["Work", "Kernel", "Of the time", "Of the arithmetic peak", "Of the memory peak"]
    print("", row(*headings), row("---", "---", *["--:"] * 3), sep="\n")
    for name, (own, _) in results.items():
        # The limits were measured in the default format.
        if not WORK[name].flags:
            print(*kernel_rows(name, own["profile"], limits), sep="\n")


if __name__ == "__main__":
    main()
