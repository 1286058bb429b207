"""Hands PyTorch's tensors to the engine's operations, by address. Whoever calls `run` has checked their shapes."""

import functools
import platform
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .._native import Operation

# The native module numbers the types in this order.
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# For f32 tensors `auto` is not the engine's, which would be bf16 on a processor with AMX.
FAST_AND_FINE = "int16" if platform.machine().lower() in ("x86_64", "amd64") else "f32"

_precision = "auto"

convolution = functools.lru_cache(256)(Operation.convolution)
scan = functools.lru_cache(256)(Operation.scan)
softmax = functools.lru_cache(256)(Operation.softmax)


def set_precision(precision: Literal["auto", "f32", "int16", "bf16"]) -> None:
    """Sets the number format in which the operations multiply on the CPU. A GPU always multiplies in 16 bits."""
    global _precision
    if precision not in ("auto", "f32", "int16", "bf16"):
        raise ValueError(f"the precision is auto, f32, int16 or bf16, not {precision!r}")
    _precision = precision


def check_floats(first: Tensor, *others: Tensor | None) -> None:
    """Refuses tensors that no kernel takes, or that are not all on one device."""
    if first.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"gcnn's operations run on the CPU and on CUDA, not on {first.device}")
    for tensor in (first, *others):
        if tensor is not None and tensor.dtype not in TYPES:
            raise TypeError(f"gcnn's operations take float32, bfloat16 and float16, not {tensor.dtype}")
        if tensor is not None and tensor.device != first.device:
            raise ValueError(f"the tensors are on two devices, {first.device} and {tensor.device}")


def result_like(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns memory for a result. On the CPU that is in f32, and the caller converts it."""
    # A call without tokens runs nothing, and its gradients are zero.
    make = torch.empty if x.numel() else torch.zeros
    return make(shape, dtype=torch.float32 if x.is_cpu else dtype, device=x.device)


def run(
    operation: Operation,
    x: Tensor,
    *,
    output: Tensor | None = None,
    kept: Tensor | None = None,
    output_gradient: Tensor | None = None,
    input_gradient: Tensor | None = None,
    parameters: Sequence[Tensor] = (),
    gradients: Sequence[Tensor] = (),
    starts: Tensor | None = None,
    targets: Tensor | None = None,
    ignored_target: int = 0,
) -> None:
    """Runs one pass. It writes the tensors that `gcnn::operation::Call` says, which come from `result_like`."""
    if not x.numel():
        return
    is_cpu = x.is_cpu
    # The engine gets only addresses, so this keeps the copies alive.
    held: list[Tensor] = []

    def address(tensor: Tensor, dtype: torch.dtype) -> int:
        held.append((tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous())
        return held[-1].data_ptr()

    def lend(tensor: Tensor) -> tuple[int, int]:
        dtype = torch.float32 if is_cpu else tensor.dtype
        return address(tensor, dtype), TYPES[dtype]

    tokens = x.numel() // x.shape[-1]
    sequences = 1 if targets is not None else tokens // x.shape[-2] if starts is None else len(starts) - 1
    call = (
        tokens,
        sequences,
        None if starts is None else address(starts, torch.int32),
        None if targets is None else address(targets, torch.int64),
        ignored_target,
        [None if port is None else lend(port) for port in (x, output, kept, output_gradient, input_gradient)],
        [lend(parameter) for parameter in parameters],
        [lend(gradient) for gradient in gradients],
    )
    if is_cpu:
        precision = FAST_AND_FINE if _precision == "auto" and x.dtype == torch.float32 else _precision
        operation.run_on_cpu(call, torch.get_num_threads(), precision)
        return
    device = x.get_device()
    workspace = torch.empty(operation.workspace_bytes(call, device), dtype=torch.uint8, device=x.device)
    operation.enqueue(call, device, torch.cuda.current_stream(device).cuda_stream, workspace.data_ptr())
