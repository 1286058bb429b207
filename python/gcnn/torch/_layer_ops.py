"""The convolution and the scan as operators of PyTorch, each with a second one for its backward pass.

Inputs are [..., time, channels], and a matrix is [outputs, taps, inputs]. `starts` bounds packed sequences.
"""

from typing import Any

import torch
from torch import Tensor

from . import _calls
from ._calls import check_floats, result_like
from ._plain import GATES, PAIRED_GATES


def gate_parts(gate: str) -> int:
    """Returns how many of a convolution's outputs make one channel."""
    if gate not in GATES:
        raise ValueError(f"{gate!r} is not a gate: use one of {', '.join(GATES)}")
    return 2 if gate in PAIRED_GATES else 1


def _check_sequences(x: Tensor, starts: Tensor | None) -> None:
    if x.dim() < 2:
        raise ValueError(f"the input is [batch, time, channels], not {list(x.shape)}")
    if starts is None:
        return
    if starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens holds int32 or int64, not {starts.dtype}")
    if starts.dim() != 1 or starts.shape[0] < 2 or starts.device != x.device:
        raise ValueError(f"cu_seqlens lists 0 and then each sequence's end, on the input's device, {x.device}")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"the {name} has the shape {list(tensor.shape)}, and {list(shape)} is needed")


def _convolution_width(x: Tensor, matrix: Tensor, bias: Tensor | None, starts: Tensor | None, gate: str) -> int:
    """Checks the arguments, and returns the channels after the gate."""
    check_floats(x, matrix, bias)
    _check_sequences(x, starts)
    outputs, _, inputs = matrix.shape
    if x.shape[-1] != inputs:
        raise ValueError(f"the input is {list(x.shape)}, and its last dimension must be the weight's {inputs} inputs")
    if outputs % gate_parts(gate):
        raise ValueError(f"the gate {gate} needs an even number of outputs, not {outputs}")
    if bias is not None:
        _check_shape("bias", bias, (outputs,))
    return outputs // gate_parts(gate)


def _kept_shape(x: Tensor, width: int, gate: str, learns: bool) -> tuple[int, ...]:
    """The pre-activations are kept in the engine's own order, with each part padded."""
    return (*x.shape[:-1], gate_parts(gate) * ((width + 31) // 32 * 32) if learns else 0)


def _kept_type(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_cpu else torch.bfloat16


@torch.library.custom_op("gcnn::convolution", mutates_args=())
def convolution(
    x: Tensor, matrix: Tensor, bias: Tensor | None, starts: Tensor | None, gate: str, learns: bool
) -> tuple[Tensor, Tensor]:
    """Returns the output and, if it `learns` through a gate that is not linear, what the backward pass needs."""
    width = _convolution_width(x, matrix, bias, starts, gate)
    keeps = learns and gate != "linear"
    y = result_like(x, (*x.shape[:-1], width), x.dtype)
    kept = result_like(x, _kept_shape(x, width, gate, keeps), _kept_type(x))
    _calls.run(
        _calls.convolution(matrix.shape[2], width, matrix.shape[1], gate, bias is not None),
        x,
        output=y,
        kept=kept if keeps else None,
        parameters=[matrix] if bias is None else [matrix, bias],
        starts=starts,
    )
    return y.to(x.dtype), kept


@convolution.register_fake
def _(
    x: Tensor, matrix: Tensor, bias: Tensor | None, starts: Tensor | None, gate: str, learns: bool
) -> tuple[Tensor, Tensor]:
    width = _convolution_width(x, matrix, bias, starts, gate)
    kept = x.new_empty(_kept_shape(x, width, gate, learns and gate != "linear"), dtype=_kept_type(x))
    return x.new_empty((*x.shape[:-1], width)), kept


@torch.library.custom_op("gcnn::convolution_backward", mutates_args=())
def convolution_backward(
    gradient: Tensor, kept: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None, starts: Tensor | None, gate: str
) -> list[Tensor]:
    """Returns the gradients of `x`, of the matrix and of any bias."""
    width = _convolution_width(x, matrix, bias, starts, gate)
    check_floats(x, gradient, kept)
    _check_shape("gradient", gradient, (*x.shape[:-1], width))
    _check_shape("kept tensor", kept, _kept_shape(x, width, gate, gate != "linear"))
    inputs = [x, matrix] if bias is None else [x, matrix, bias]
    results = [result_like(x, tensor.shape, tensor.dtype) for tensor in inputs]
    _calls.run(
        _calls.convolution(matrix.shape[2], width, matrix.shape[1], gate, bias is not None),
        x,
        kept=None if gate == "linear" else kept,
        output_gradient=gradient,
        input_gradient=results[0],
        parameters=inputs[1:],
        gradients=results[1:],
        starts=starts,
    )
    return [result.to(tensor.dtype) for result, tensor in zip(results, inputs, strict=True)]


@convolution_backward.register_fake
def _(
    gradient: Tensor, kept: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None, starts: Tensor | None, gate: str
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, matrix, bias) if tensor is not None]


def _keep_convolution(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.gate, _ = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _reverse_convolution(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = [] if gradient is None else convolution_backward(gradient, *ctx.saved_tensors, ctx.gate)
    return (*gradients, *[None] * (6 - len(gradients)))


convolution.register_autograd(_reverse_convolution, setup_context=_keep_convolution)


def _scan_width(parts: Tensor, starts: Tensor | None, gate: str) -> int:
    check_floats(parts)
    _check_sequences(parts, starts)
    count = 1 + gate_parts(gate)
    if parts.shape[-1] % count:
        raise ValueError(f"a scan with the gate {gate} reads {count} equal parts, not {parts.shape[-1]} channels")
    return parts.shape[-1] // count


@torch.library.custom_op("gcnn::scan", mutates_args=())
def scan(parts: Tensor, starts: Tensor | None, gate: str) -> Tensor:
    """`parts` holds the value, the rate and, for a paired gate, the gate, side by side."""
    width = _scan_width(parts, starts, gate)
    y = result_like(parts, (*parts.shape[:-1], width), parts.dtype)
    _calls.run(_calls.scan(width, gate), parts, output=y, starts=starts)
    return y.to(parts.dtype)


@scan.register_fake
def _(parts: Tensor, starts: Tensor | None, gate: str) -> Tensor:
    return parts.new_empty((*parts.shape[:-1], _scan_width(parts, starts, gate)))


@torch.library.custom_op("gcnn::scan_backward", mutates_args=())
def scan_backward(gradient: Tensor, parts: Tensor, starts: Tensor | None, gate: str) -> Tensor:
    width = _scan_width(parts, starts, gate)
    check_floats(parts, gradient)
    _check_shape("gradient", gradient, (*parts.shape[:-1], width))
    result = result_like(parts, parts.shape, parts.dtype)
    _calls.run(_calls.scan(width, gate), parts, output_gradient=gradient, input_gradient=result, starts=starts)
    return result.to(parts.dtype)


@scan_backward.register_fake
def _(gradient: Tensor, parts: Tensor, starts: Tensor | None, gate: str) -> Tensor:
    return parts.new_empty(parts.shape)


def _keep_scan(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.gate = inputs
    ctx.save_for_backward(*tensors)


def _reverse_scan(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return scan_backward(gradient, *ctx.saved_tensors, ctx.gate), None, None


scan.register_autograd(_reverse_scan, setup_context=_keep_scan)
