"""Times the operations of gcnn.torch beside plain PyTorch, forward and backward, in turns.

python benches/operations.py --widths 128,512 --forms eager,compiled
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import gcnn.torch as fused
from gcnn.torch import _plain

LENGTH = 100
WORDS = 50_000
OPERATIONS = ("conv", "scan", "block", "adaptive", "loss")

Function = Callable[[], Tensor]


def causal(x: Tensor, conv: nn.Conv1d) -> Tensor:
    return functional.conv1d(functional.pad(x.mT, (conv.kernel_size[0] - 1, 0)), conv.weight, conv.bias).mT


def stepwise_scan(value: Tensor, rate: Tensor) -> Tensor:
    """On a CPU this loop is faster than a scan of logarithmic depth."""
    memories = [torch.zeros_like(value[:, 0])]
    for new, taken in zip(value.unbind(1), rate.sigmoid().unbind(1), strict=True):
        memories.append(torch.lerp(memories[-1], new, taken))
    return torch.stack(memories[1:], 1)


def contenders(operation: str, width: int, tokens: int, device: str) -> tuple[Function, Function, list[Tensor]]:
    """Returns gcnn's function, PyTorch's, and the tensors that both give gradients to."""
    torch.manual_seed(1)
    torch.set_default_device(device)
    x = torch.randn(max(tokens // LENGTH, 1), min(tokens, LENGTH), width, requires_grad=True)
    rows = x.flatten(0, 1).detach().requires_grad_()
    # The words follow Zipf's law, as those of a text do.
    targets = torch.multinomial(1 / torch.arange(1.0, WORDS + 1), len(rows), replacement=True)
    plain_scan: Callable[[Tensor, Tensor], Tensor] = stepwise_scan if device == "cpu" else _plain.scan
    if operation == "conv":
        conv = fused.GatedConv(width, width, 4)
        return lambda: conv(x), lambda: functional.glu(causal(x, conv)), [x, *conv.parameters()]
    if operation == "scan":
        rate = torch.randn_like(x, requires_grad=True)
        return lambda: fused.scan(x, rate), lambda: plain_scan(x, rate), [x, rate]
    if operation == "block":
        block = fused.RememberingBlock(width)
        block.output.reset_parameters()

        def by_hand() -> Tensor:
            value, rate, gate = causal(x, block.conv).chunk(3, -1)
            return x + functional.linear(plain_scan(value, rate) * gate.sigmoid(), *block.output.parameters())

        return lambda: block(x), by_hand, [x, *block.parameters()]
    if operation == "adaptive":
        softmax = fused.AdaptiveSoftmax(width, WORDS, [2000, 10_000])
        base = nn.AdaptiveLogSoftmaxWithLoss.forward
        return (
            lambda: softmax(rows, targets).loss,
            lambda: base(softmax, rows, targets).loss,
            [rows, *softmax.parameters()],
        )
    weight = nn.Linear(width, WORDS).weight
    return (
        lambda: fused.linear_cross_entropy(rows, weight, targets),
        lambda: functional.cross_entropy(rows @ weight.T, targets),
        [rows, weight],
    )


def both_passes(function: Function, leaves: list[Tensor], *, is_half: bool = False) -> tuple[Tensor, ...]:
    with torch.autocast(leaves[0].device.type, torch.bfloat16, enabled=is_half):
        result = function()
    return torch.autograd.grad(result, leaves, torch.ones_like(result))


def clock(device: str) -> float:
    """On the CPU this is processor time, which other work on the machine does not disturb."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def compare(operation: str, width: int, options: Any) -> str:
    ours, theirs, leaves = contenders(operation, width, options.tokens, options.device)
    torch.compiler.reset()
    forms = {"gcnn": ours} | {form: torch.compile(theirs) if "compiled" in form else theirs for form in options.forms}
    expected = both_passes(theirs, leaves)
    for form, function in forms.items():
        for found, wanted in zip(both_passes(function, leaves, is_half="bf16" in form), expected, strict=True):
            if not (found - wanted).norm() <= 0.05 * wanted.norm():
                raise SystemExit(f"{operation} at width {width}: {form} gives other gradients than eager PyTorch")
    seconds: dict[str, list[float]] = {form: [] for form in forms}
    while not seconds["gcnn"] or sum(map(sum, seconds.values())) < options.seconds:
        for form, function in forms.items():
            started = clock(options.device)
            both_passes(function, leaves, is_half="bf16" in form)
            seconds[form].append(clock(options.device) - started)
    own, *others = (statistics.median(times) for times in seconds.values())
    leads = ", ".join(f"{other / own:.2f} times {form}" for form, other in zip(options.forms, others, strict=True))
    return f"{operation:9}{width:5}: {1e3 * own:9.3f} ms, {leads}"


def peak_kilobytes() -> int:
    """`getrusage` would start from the peak of the process that began this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def added_megabytes(side: int, width: int, tokens: int) -> float:
    """How far one pass of the loss raises a new process's peak, the weight's gradient included."""
    *functions, leaves = contenders("loss", width, tokens, "cpu")
    before = peak_kilobytes()
    both_passes(functions[side], leaves)
    return (peak_kilobytes() - before) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", default=[*OPERATIONS, "memory"], help=f"{OPERATIONS} or memory")
    parser.add_argument("--widths", type=lambda text: list(map(int, text.split(","))), default=[128, 256, 512, 1024])
    parser.add_argument("--forms", type=lambda text: text.split(","), default=["eager", "compiled", "compiled-bf16"])
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=3, help="the least time for each row")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for operation in options.operations:
        if operation not in (*OPERATIONS, "memory"):
            parser.error(f"{operation!r} is not an operation")
        for width in options.widths:
            if operation != "memory":
                print(compare(operation, width, options), flush=True)
                continue
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
                own, eager = pool.map(added_megabytes, [0, 1], [width] * 2, [options.tokens] * 2)
            print(f"memory   {width:5}: {own:9.0f} MB, {own / eager:.2f} of eager's {eager:.0f}", flush=True)


if __name__ == "__main__":
    main()
