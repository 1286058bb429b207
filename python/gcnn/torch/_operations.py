"""gcnn's kernels as functions and modules for any PyTorch model. `docs/pytorch.md` describes them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from . import _layer_ops, _softmax_ops
from ._layer_ops import gate_parts
from ._plain import GATES, _last_rows

# At this rate, a scan takes its value whole.
WIDE_OPEN = 30.0


def _autocast(x: Tensor) -> Tensor:
    """Under autocast the result takes its type. Weights need no cast, since they are converted as they are packed."""
    if not isinstance(x, Tensor):
        raise TypeError(f"the input is a tensor, not {type(x).__name__}")
    device = x.device.type
    casts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.dtype == torch.float32
    return x.to(torch.get_autocast_dtype(device)) if casts else x


def _learns(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def gated_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gate: str = "glu", cu_seqlens: Tensor | None = None
) -> Tensor:
    """A causal convolution of `x`, [batch, time, inputs], and its gate. `weight` is laid out as `nn.Conv1d`'s.

    `cu_seqlens` packs sequences: it lists 0 and then each one's end, counting through all of the batch's tokens.
    """
    if weight.dim() != 3:
        raise ValueError(f"the weight is [outputs, inputs, kernel_size], not {list(weight.shape)}")
    matrix = weight.permute(0, 2, 1).contiguous()
    x = _autocast(x)
    y: Tensor = _layer_ops.convolution(x, matrix, bias, cu_seqlens, gate, _learns(x, weight, bias))[0]
    return y


def scan(value: Tensor, rate: Tensor, state: Tensor | None = None, *, cu_seqlens: Tensor | None = None) -> Tensor:
    """Returns `m[t] = m[t-1] + sigmoid(rate[t]) * (value[t] - m[t-1])`. All three are [batch, time, channels].

    `state`, [batch, channels], is `m` before the first token, which is otherwise zero. `m[:, -1]` is the next state.
    """
    if value.shape != rate.shape:
        raise ValueError(f"the value is {list(value.shape)} and the rate {list(rate.shape)}: they must be alike")
    parts = torch.cat([value, rate], -1)
    if state is not None:
        if cu_seqlens is not None or value.dim() < 2 or state.shape != (*value.shape[:-2], value.shape[-1]):
            raise ValueError(f"a state is [batch, channels] and goes without cu_seqlens; this is {list(state.shape)}")
        # As the value of one more token in front, the state gets its gradient like any other.
        first = torch.cat([state, torch.full_like(state, WIDE_OPEN)], -1)
        parts = torch.cat([first.unsqueeze(-2).to(parts.dtype), parts], -2)
    memories: Tensor = _layer_ops.scan(parts, cu_seqlens, "linear")
    return memories if state is None else memories[..., 1:, :]


def continued_conv(x: Tensor, weight: Tensor, bias: Tensor | None, gate: str, history: Tensor | None) -> Tensor:
    """As `gated_conv`, after the rows of `history`."""
    if history is None:
        return gated_conv(x, weight, bias, gate=gate)
    return gated_conv(torch.cat([history, x], 1), weight, bias, gate=gate)[:, history.shape[1] :]


def continued_scan(parts: Tensor, gate: str, memory: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the gate of a scan that starts at `memory`, and the memory at its end."""
    value, rate, *gates = parts.chunk(1 + gate_parts(gate), -1)
    memories = scan(value, rate, memory)
    return GATES[gate](memories, *gates), memories[:, -1]


class GatedConv(nn.Conv1d):
    """`gated_conv` with the parameters of an `nn.Conv1d`, which for a paired gate has twice the `outputs`."""

    def __init__(
        self, inputs: int, outputs: int, kernel_size: int, *, gate: str = "glu", bias: bool = True, **factory: Any
    ) -> None:
        _check_factory(factory)
        super().__init__(inputs, gate_parts(gate) * outputs, kernel_size, bias=bias, **factory)
        self.gate = gate

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        return gated_conv(x, self.weight, self.bias, gate=self.gate, cu_seqlens=cu_seqlens)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels // gate_parts(self.gate)}, {self.kernel_size[0]}, {self.gate}"


class RememberingBlock(nn.Module):
    """The residual block `R(width, kernel_size, inner)`. It starts as the identity."""

    def __init__(
        self, width: int, kernel_size: int = 2, inner: int | None = None, *, gate: str = "glu", **factory: Any
    ) -> None:
        super().__init__()
        inner = (width + 1) // 2 if inner is None else inner
        self.gate = gate
        self.conv = GatedConv(width, (1 + gate_parts(gate)) * inner, kernel_size, gate="linear", **factory)
        self.output = nn.Linear(inner, width, **factory)
        nn.init.normal_(self.conv.weight, std=2 / (kernel_size * width) ** 0.5)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        assert self.conv.bias is not None
        with torch.no_grad():
            # The channels start with memories of 2 to about 20 tokens.
            self.conv.bias.zero_()[inner : 2 * inner] = -3 * torch.arange(inner) / inner

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        return self._add_to(x, _layer_ops.scan(self.conv(x, cu_seqlens), cu_seqlens, self.gate))

    def advance(self, x: Tensor, state: Sequence[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        """Reads `x` after the tokens that gave `state`. Returns its output, and the state after it."""
        history, memory = (None, None) if state is None else state
        parts = continued_conv(x, self.conv.weight, self.conv.bias, "linear", history)
        y, memory = continued_scan(parts, self.gate, memory)
        return self._add_to(x, y), [_last_rows(x, history, self.conv.kernel_size[0] - 1), memory]

    def _add_to(self, x: Tensor, y: Tensor) -> Tensor:
        return x + gated_conv(y, self.output.weight.unsqueeze(-1), self.output.bias, gate="linear")


def _check_factory(factory: dict[str, Any]) -> None:
    for name in factory.keys() - {"device", "dtype"}:
        raise TypeError(f"{name!r} is not an argument: the convolution is causal, and has no stride or dilation")


def _flatten(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    x = _autocast(x)
    if x.dim() < 1 or target.shape != x.shape[:-1]:
        raise ValueError(f"an input of {list(x.shape)} needs targets of {list(x.shape[:-1])}, not {list(target.shape)}")
    return x.reshape(target.numel(), x.shape[-1]), target.reshape(-1)


def target_logprobs(x: Tensor, target: Tensor, parameters: list[Tensor], roles: str, ignored: int = -100) -> Tensor:
    """Returns the log-probability of each target, under a softmax as `_softmax_ops` describes it."""
    logprobs: Tensor = _softmax_ops.logprobs(*_flatten(x, target), parameters, roles, ignored, None)
    return logprobs.reshape(target.shape)


def _logprobs_and_loss(
    x: Tensor, target: Tensor, parameters: list[Tensor], roles: str, ignored: int
) -> tuple[Tensor, Tensor]:
    """The same, with the summed loss, whose gradient takes one product less."""
    if not _learns(x, *parameters):
        logprobs = target_logprobs(x, target, parameters, roles, ignored)
        return logprobs, -logprobs.sum()
    arguments = (*_flatten(x, target), parameters, roles, ignored)
    loss, known, *_ = _softmax_ops.summed_loss(*arguments)
    return _softmax_ops.logprobs(*arguments, known).reshape(target.shape), loss


def _mean(loss: Tensor, target: Tensor, ignored: int) -> Tensor:
    """As in PyTorch, the mean of no targets is NaN, and its gradient zero."""
    count = (target != ignored).sum()
    return torch.where(count > 0, loss / count.clamp(min=1), torch.nan)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """Returns `F.cross_entropy(F.linear(x, weight, bias), target)` in f32, and never holds all of the logits.

    `x` is [..., channels], and `target` has its shape less the channels.
    """
    parameters, roles = ([weight], "w") if bias is None else ([weight, bias], "wb")
    if reduction == "none":
        return -target_logprobs(x, target, parameters, roles, ignore_index)
    if reduction not in ("mean", "sum"):
        raise ValueError(f"the reduction is mean, sum or none, not {reduction!r}")
    _, loss = _logprobs_and_loss(x, target, parameters, roles, ignore_index)
    return loss if reduction == "sum" else _mean(loss, target, ignore_index)


class SoftmaxOutput(NamedTuple):
    """Each target's log-probability, and the mean loss."""

    output: Tensor
    loss: Tensor


class AdaptiveSoftmax(nn.AdaptiveLogSoftmaxWithLoss):
    """Takes the place of its base class. It also has `ignore_index`, half precision, and inputs of any rank."""

    def __init__(self, *arguments: Any, ignore_index: int = -100, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.ignore_index = ignore_index

    def forward(self, input_: Tensor, target_: Tensor) -> SoftmaxOutput:  # type: ignore[override]
        parameters = [self.head.weight, self.head.bias] if self.head_bias else [self.head.weight]
        roles = "wb" if self.head_bias else "w"
        tail: Any
        for tail in self.tail:
            parameters += [tail[0].weight, tail[1].weight]
            roles += "pw"
        logprobs, loss = _logprobs_and_loss(input_, target_, parameters, roles, self.ignore_index)
        return SoftmaxOutput(logprobs, _mean(loss, target_, self.ignore_index))
