"""Runs a tape's operations, from token ids to the input of the softmax. Activations are `[batch, length, channels]`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .forms import Form
from .scan import RunningMean
from .weights import DTYPES, Weights, align
from .work import Op, Work

# What the next token needs of those before it, by operation: a convolution's last inputs, a scan's memory, or an
# LSTM's `[h, c]`. It is updated in place.
State = dict[int, Tensor]

# Each takes the value, and the first three also the gate.
GATES: dict[str, Callable[..., Tensor]] = {
    "glu": lambda value, gate: value * gate.sigmoid(),
    "gtu": lambda value, gate: value.tanh() * gate.sigmoid(),
    "bilinear": torch.mul,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "linear": lambda value: value,
}


def as_image(x: Tensor) -> Tensor:
    """Views `[n, length, channels]` as the channels-last image `[n, channels, 1, length]`."""
    return x.unsqueeze(1).permute(0, 3, 1, 2)


def lstm_names(op: Op) -> list[str]:
    """In the order of `nn.LSTM`'s parameters."""
    return [f"{id}.{field}" for field in ("weight", "bias") for id in op.weights]


@dataclass(frozen=True)
class Layers:
    work: Work
    form: Form
    dropout: float = 0.0

    def forward(self, operands: Weights, ids: Tensor, state: State | None = None) -> Tensor:
        """Returns a row for each of `ids`."""
        x = functional.embedding(ids, operands["lookup"]).to(DTYPES[self.form.precision])
        if padding := align(x.shape[2], self.form.for_gpu) - x.shape[2]:
            x = functional.pad(x, (0, padding))
        return self.run_from(1, operands, x, state).flatten(0, 1)

    def run_from(self, first: int, operands: Weights, x: Tensor, state: State | None = None) -> Tensor:
        """`x` is the result of the operation before `first`."""
        results, ops = {first - 1: x}, self.work.ops
        for index, op in enumerate(ops[first:], first):
            x, carried = results[op.input], None if state is None else state.get(index)
            if op.kind == "dropout":
                x = functional.dropout(x, self.dropout) if self.dropout else x
            elif op.kind == "conv":
                x = self.gate(op, self.convolve(op, operands, x, carried))
            elif op.kind == "scan":
                x = self.scan(op, x, carried)
            elif op.kind == "lstm":
                x = self.recur([operands[name] for name in lstm_names(op)], x, carried)
            else:
                # These two units need their own result for their gradient, so it cannot be overwritten.
                x = x + results[op.skip] if ops[op.input].gate in ("relu", "tanh") else x.add_(results[op.skip])
                x = x if op.scale == 1 else x.mul_(op.scale)
            results[index] = x
            # What nothing reads any more is freed, so that its memory is used again while it is in cache.
            for source in (op.input, op.skip):
                if source in results and self.work.last_readers[source] == index:
                    del results[source]
        return x

    def start(self, operands: Weights) -> State:
        """The state of one sequence before its first token."""
        state: State = {}
        for index, op in enumerate(self.work.ops):
            if op.kind in ("conv", "scan", "lstm"):
                matrix, weight = self.work.matrices[op.weights[-1]], operands[f"{op.weights[-1]}.weight"]
                inputs, width = weight.shape[1] // matrix.taps, len(weight) // matrix.parts
                shapes = {"conv": (1, matrix.taps - 1, inputs), "scan": (1, 1, width), "lstm": (2, 1, width)}
                state[index] = weight.new_zeros(shapes[op.kind])
        return state

    def convolve(self, op: Op, operands: Weights, x: Tensor, history: Tensor | None) -> Tensor:
        (id,) = op.weights
        taps, weight, bias = self.work.matrices[id].taps, operands[f"{id}.weight"], operands.get(f"{id}.bias")
        if taps == 1:
            return functional.linear(x, weight, bias)
        window = functional.pad(x, (0, 0, taps - 1, 0)) if history is None else torch.cat([history, x], dim=1)
        if history is not None:
            history.copy_(window[:, 1 - taps :])
        if self.form.operator == "conv":
            filters = as_image(weight.unflatten(1, (taps, -1)))
            return functional.conv2d(as_image(window), filters, bias).permute(0, 2, 3, 1).squeeze(1)
        if self.form.compiled:
            # The compiler fuses slices into their neighbours, but derives `unfold` with atomic additions.
            unfolded = torch.cat([window[:, tap : tap + x.shape[1]] for tap in range(taps)], dim=2)
        else:
            unfolded = window.unfold(1, taps, 1).transpose(2, 3).contiguous().flatten(2)
        return functional.linear(unfolded, weight, bias)

    def gate(self, op: Op, x: Tensor) -> Tensor:
        if op.gate == "linear":
            return x
        if op.gate == "glu":
            return functional.glu(x)
        return GATES[op.gate](*x.chunk(self.work.matrices[op.weights[0]].parts, -1))

    def scan(self, op: Op, x: Tensor, memory: Tensor | None) -> Tensor:
        value, rate, *gate = x.chunk(self.work.matrices[op.weights[0]].parts, -1)
        if memory is None:
            mean: Tensor = RunningMean.apply(value, rate.sigmoid(), self.form.for_gpu)  # type: ignore[no-untyped-call]
        else:
            mean = memory.lerp_(value, rate.sigmoid())
        return GATES[op.gate](mean, *gate)

    def recur(self, weights: list[Tensor], x: Tensor, state: Tensor | None) -> Tensor:
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        h, c = (x.new_zeros(2, len(x), weight_hh.shape[1]) if state is None else state).unbind()
        if self.form.operator == "lstm":
            x, h, c = torch.lstm(x, (h[None], c[None]), weights, True, 1, 0.0, torch.is_grad_enabled(), False, True)
            h, c = h[0], c[0]
        else:
            outputs = []
            for from_input in functional.linear(x, weight_ih, bias_ih).unbind(1):
                i, f, g, o = (from_input + functional.linear(h, weight_hh, bias_hh)).chunk(4, dim=1)
                c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
                h = o.sigmoid() * c.tanh()
                outputs.append(h)
            x = torch.stack(outputs, dim=1)
        if state is not None:
            state.copy_(torch.stack([h, c]))
        return x


def flatten_lstm(work: Work, operands: Weights) -> None:
    """Moves each LSTM layer's operands into the one buffer that cuDNN reads, which it would otherwise fill per call."""
    # `nn.LSTM` runs bf16 on cuDNN, but flattens only the types in this set.
    torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
    for names in (lstm_names(op) for op in work.ops if op.kind == "lstm"):
        weight = operands[names[0]]
        module = nn.LSTM(weight.shape[1], len(weight) // 4, device=weight.device, dtype=weight.dtype)
        for name, parameter in zip(names, module.requires_grad_(False).parameters(), strict=True):
            operands[name] = parameter.copy_(operands[name])
        module.flatten_parameters()
