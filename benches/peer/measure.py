"""Times one job."""

import math
import statistics
import time
from collections.abc import Callable

import torch

from . import kernels
from .batch import Ids, Zipf
from .device import captured, device_seconds, peak_bytes, reset_peak_bytes
from .jobs import Job, KernelJob, ModelJob, Record, Settings
from .shapes import Shape
from .steps import Generator, Setup, Trainer, scorer
from .weights import Weights, fold, lay_out, random_weights


def measure(job: Job, settings: Settings, device: torch.device) -> Record:
    torch.manual_seed(0)
    return measure_kernel(job, settings, device) if isinstance(job, KernelJob) else measure_model(job, settings, device)


def sample(timed_call: Callable[[], float], settings: Settings) -> list[float]:
    """Warms up, then returns the times of as many calls as the settings ask for, sorted."""

    def repeat(seconds: float, least: int) -> list[float]:
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < deadline:
            times.append(timed_call())
        return times

    repeat(settings.seconds / 4, 1)
    return sorted(repeat(settings.seconds, settings.repeats))


def onnx_scorer(shape: Shape, stored: Weights, size: str) -> Callable[[Ids, Ids], torch.Tensor]:
    # A machine that times only PyTorch need not have ONNX Runtime.
    from .deployed import SIZES, Scorer

    operands = fold(lay_out(stored, padded=False), torch.float32)
    score = Scorer(shape, {name: x.numpy() for name, x in operands.items()}, SIZES[size], torch.get_num_threads())
    return lambda inputs, targets: torch.from_numpy(score(inputs, targets))


def model_call(job: ModelJob, setup: Setup) -> Callable[[], float]:
    """Returns a function that draws a fresh batch, and times the model on it."""
    weights, size, zipf = random_weights(job.shape, setup.device), (job.batch, job.length), Zipf(job.shape.vocab_size)
    if job.case == "token":
        generator = Generator(setup, weights)

        def timed_token() -> float:
            token = int(zipf.draw(1, 1)[1].item())
            started = time.perf_counter()
            generator(token)
            return time.perf_counter() - started

        return timed_token
    step: Callable[[Ids, Ids], torch.Tensor]
    if job.form.mode == "onnx":
        step = onnx_scorer(job.shape, weights, job.form.operator)
    else:
        step = Trainer(setup, weights, size).step if job.bench == "train" else scorer(setup, weights, size)

    def timed_batch() -> float:
        inputs, targets = zipf.draw(*size)
        started = time.perf_counter()
        result = step(inputs, targets)
        seconds = time.perf_counter() - started
        if not math.isfinite(result.numpy().sum()):
            raise ArithmeticError("the result is not finite")
        return seconds

    return timed_batch


def measure_model(job: ModelJob, settings: Settings, device: torch.device) -> Record:
    timed_call = model_call(job, Setup(job.shape, job.form, device, settings.chunk))
    timed_call()  # Compiles and captures.
    if job.bench != "latency" and not job.form.captured:
        reset_peak_bytes(device)
    times = sample(timed_call, settings)
    median = statistics.median(times)
    if job.bench == "latency":
        return {"median_seconds": median, "p99_seconds": times[math.ceil(0.99 * len(times)) - 1], "repeats": len(times)}
    rate = job.batch * job.length / median
    return {"seconds": median, "tokens_per_second": rate, "peak_bytes": peak_bytes(device), "repeats": len(times)}


@torch.no_grad()
def measure_kernel(job: KernelJob, settings: Settings, device: torch.device) -> Record:
    calls = kernels.rotation(job.kernel, job.direction, job.sizes, job.form, device)

    def rotate() -> None:
        for call in calls:
            call()

    replay = captured(rotate, device)
    replay()
    times = sample(lambda: device_seconds(replay, device) / len(calls), settings)
    seconds = statistics.median(times)
    return {"seconds": seconds, **kernels.rate(job.kernel, job.sizes, seconds), "repeats": len(times)}
