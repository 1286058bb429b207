"""One part of a network alone, as `gcnn bench kernel` times it. Each builder makes fresh weights and returns a call."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch._functorch.config
from torch import Tensor

from .device import captured, device_seconds, freeze_weights
from .layers import Layers, as_image
from .steps import Setup
from .update import orthogonalize
from .weights import DTYPES, Weights, align
from .work import Matrix

Call = Callable[[], object]

# Sets of operands take turns until this much lies between two uses of one. gcnn puts as much between its own.
ROTATION_BYTES, MAX_ROTATION = 1 << 28, 32


class Builder:
    """Builds calls in one form, and counts the bytes of their operands."""

    def __init__(self, setup: Setup, stored: Weights) -> None:
        assert setup.work.kernel
        self.setup, self.stored, self.work, self.kernel = setup, stored, setup.work, setup.work.kernel
        self.rows, self.bytes = self.work.size[0] * self.work.size[1], 0
        # On the CPU, the layer before has just left the input in cache. So all calls share theirs.
        self.activations = self.random if setup.device.type == "cuda" else functools.cache(self.random)

    def random(self, *size: int) -> Tensor:
        """Not zeros, on which a GPU draws less power and runs faster."""
        tensor = torch.empty(size, dtype=DTYPES[self.setup.form.precision], device=self.setup.device).normal_(std=0.1)
        self.bytes += tensor.nbytes
        return tensor

    def widths(self, matrix: Matrix) -> tuple[int, int]:
        """Its input channels, and all of its outputs."""
        padded = self.setup.form.for_gpu
        return align(matrix.inputs, padded), matrix.parts * align(matrix.width, padded)

    def call(self) -> Call:
        if self.setup.form.mode == "bare":
            products = [self.bare(self.work.matrices[id]) for id in self.kernel.matrices]
            return lambda: [product() for product in products]
        return {"softmax": self.softmax, "update": self.update, "muon": self.muon}.get(self.kernel.name, self.layers)()

    def bare(self, matrix: Matrix) -> Call:
        """The library's product for this pass, without a gate or a softmax."""
        (inputs, outputs), taps, direction = self.widths(matrix), matrix.taps, self.kernel.direction
        if self.setup.form.operator == "conv" and taps > 1:
            window = as_image(self.activations(1, self.rows + taps - 1, inputs))
            filters = as_image(self.random(outputs, taps, inputs))
            if direction == "forward":
                return functools.partial(torch.conv2d, window, filters)
            slopes = as_image(self.activations(1, self.rows, outputs))
            # Stride, padding, dilation, whether it is transposed, the padding for that, and groups.
            geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
            wanted = [direction == "dgrad", direction == "wgrad", False]
            return lambda: torch.ops.aten.convolution_backward(slopes, window, filters, None, *geometry, wanted)
        x, slopes = self.activations(self.rows, taps * inputs), self.activations(self.rows, outputs)
        if direction == "wgrad":
            return functools.partial(torch.mm, slopes.T, x)
        weight = self.random(outputs, taps * inputs)
        left, right = (x, weight.T) if direction == "forward" else (slopes, weight)
        is_recurrent = self.kernel.name == "lstm" and matrix is self.work.matrices[self.kernel.matrices[-1]]
        steps = left.chunk(self.work.size[1] if is_recurrent else 1)
        return lambda: [torch.mm(rows, right) for rows in steps]

    def operands(self) -> Weights:
        operands = self.setup.scoring_operands(self.stored)
        self.bytes += sum(operands[f"{id}.weight"].nbytes for id in self.kernel.matrices)
        return operands

    def layers(self) -> Call:
        """The operations that are timed are the tape's last."""
        kind = self.kernel.name if self.kernel.name in ("scan", "lstm") else "conv"
        id = self.kernel.matrices[0]
        first = next(index for index, op in enumerate(self.work.ops) if op.kind == kind and id in op.weights)
        inputs, outputs = self.widths(self.work.matrices[id])
        x, operands = self.activations(*self.work.size, outputs if kind == "scan" else inputs), self.operands()
        run = self.setup.compiled_layers(Layers(self.work, self.setup.form).run_from)
        if self.kernel.direction == "forward":
            return functools.partial(run, first, operands, x)
        with torch.enable_grad():
            y = run(first, operands, x.requires_grad_())
        return functools.partial(torch.autograd.grad, y, x, self.activations(*y.shape), retain_graph=True)

    def softmax(self) -> Call:
        (id,) = self.kernel.matrices
        matrix = self.work.matrices[id]
        targets = torch.randint(matrix.width, (self.rows,), device=self.setup.device)
        score = self.setup.compiled(self.setup.softmax().score_cluster)
        return functools.partial(
            score, self.operands(), id, self.activations(self.rows, self.widths(matrix)[0]), targets
        )

    def update(self) -> Call:
        update = self.setup.update(self.setup.parameters(self.stored))
        return functools.partial(update, {name: self.random(*weight.shape) for name, weight in update.weights.items()})

    def muon(self) -> Call:
        inputs, outputs = self.widths(self.work.matrices[self.kernel.matrices[0]])
        return functools.partial(self.setup.compiled(orthogonalize), self.random(1, outputs, inputs), self.work.step)


@torch.no_grad()
def timer(setup: Setup, stored: Weights) -> Callable[[], float]:
    """Returns a function that gives the time of one call. A GPU times all sets of operands as one graph."""
    freeze_weights(False)
    # A backward pass is timed many times on one forward pass, whose saved tensors must therefore last.
    torch._functorch.config.donated_buffer = False
    builder, calls = Builder(setup, stored), list[Call]()
    while builder.bytes < ROTATION_BYTES and len(calls) < MAX_ROTATION:
        calls.append(torch.no_grad()(builder.call()))

    def rotate() -> None:
        for call in calls:
            call()

    if setup.device.type == "cpu":
        calls[0]()
        turns = itertools.cycle(calls)
        return lambda: device_seconds(next(turns), setup.device)
    replay = captured(rotate, setup.device)
    return lambda: device_seconds(replay, setup.device) / len(calls)
