"""What differs between a CPU and a GPU: settings, CUDA graphs, clocks and peak memory."""

import ctypes
import gc
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import torch._dynamo
import torch._inductor.config

T = TypeVar("T")

HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def open_device(name: str, threads: int) -> torch.device:
    """Makes the process-wide settings."""
    device = torch.device(name)
    torch.set_num_threads(threads)
    # Otherwise the compiler's cache would serve code that was made for another number of threads.
    torch._inductor.config.cpp.threads = threads
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    # Each model and batch shape is compiled on its own.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        # The default stream cannot be captured, and a backward pass runs on the stream of its forward pass.
        torch.cuda.set_stream(torch.cuda.Stream())
    return device


def precisions(device: torch.device) -> list[str]:
    """Where bf16 has no kernels of its own, PyTorch falls back on slow ones that would only use up time."""
    if device.type == "cuda":
        return ["bf16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["f16"]
    return ["bf16", "f32"] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ["f32"]


def release(device: torch.device) -> None:
    """Frees what the previous form left."""
    # Frozen graphs hold copies of their weights.
    torch._dynamo.reset()
    gc.collect()
    torch.cuda.empty_cache()


def freeze_weights(frozen: bool) -> None:
    """Whether the compiler takes parameters for constants from now on, so that oneDNN packs them only once."""
    torch._inductor.config.freezing = frozen


def captured(function: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """On a GPU, runs `function` a few times and returns its replay as a CUDA graph. On the CPU, returns it as it is.

    `function` must not wait for the device, and its inputs must stay where they are. Each replay overwrites the result.
    """
    if device.type != "cuda":
        return function
    # Compilation, cuDNN's search and the libraries' workspaces all come before the capture.
    for _ in range(3):
        function()
    torch.cuda.synchronize()
    reset_peak_bytes(device)  # A replay allocates nothing, so the capture's peak is the one to report.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = function()

    # A graph does not keep the tensors that it reads alive, so the replay holds on to the function that does.
    def replay(_owner: object = function) -> T:
        graph.replay()
        return result

    return replay


def device_seconds(function: Callable[[], object], device: torch.device) -> float:
    """The time that the device spends on one call."""
    if device.type != "cuda":
        started = time.perf_counter()
        function()
        return time.perf_counter() - started
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    function()  # Keeps the device busy while the timed call is launched.
    start.record()
    function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def reset_peak_bytes(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int:
    """Since the last reset: of tensors on a GPU, and on the CPU of resident memory, or 0 if that is unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 if HAS_GLIBC else 0
