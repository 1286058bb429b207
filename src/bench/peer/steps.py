"""What is timed: a batch or a token, from ids on the host to a result on the host."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from .batch import Ids, fitted_capacities, pack, static_capacities, tail_members
from .device import captured, freeze_weights
from .forms import Form
from .layers import Layers, flatten_lstm
from .softmax import Softmax, join
from .update import Update
from .weights import DTYPES, Weights, fold, lay_out
from .work import Work

T = TypeVar("T")

# Logits at a time: on a GPU enough to fill it, and on the CPU what stays in a core's cache.
LARGE_CHUNK, CHUNK_PER_THREAD = 1 << 28, 1 << 19

# The CPU scores a batch in pieces of this many tokens, so that activations stay in cache between layers.
TOKENS_PER_THREAD = 2048


@dataclass(frozen=True)
class Setup:
    """Some work in one form on one device. A check runs the form's own code, but neither compiles nor captures it."""

    work: Work
    form: Form
    device: torch.device
    is_check: bool = False

    @property
    def cache_sized(self) -> bool:
        """Static forms are compiled whole, which rules out loops over many small pieces."""
        return self.device.type == "cpu" and not self.form.static

    def compiled(self, function: Callable[..., T], dynamic: bool = False) -> Callable[..., T]:
        """`function`, compiled if the form says so. A graph break is an error, not a slow result."""
        if self.is_check or not self.form.compiled:
            return function
        mode = "max-autotune-no-cudagraphs" if self.form.mode.startswith("autotune") else None
        return torch.compile(function, fullgraph=True, dynamic=dynamic, mode=mode)

    def compiled_layers(self, function: Callable[..., T]) -> Callable[..., T]:
        """The compiler would unroll `nn.LSTM`'s kernel into cells."""
        return function if self.form.operator == "lstm" else self.compiled(function)

    def captured(self, function: Callable[[], T]) -> Callable[[], T]:
        return captured(function, self.device) if self.form.captured and not self.is_check else function

    def softmax(self) -> Softmax:
        chunk = CHUNK_PER_THREAD * torch.get_num_threads() if self.cache_sized else LARGE_CHUNK
        each_pass = (lambda function: function) if self.form.static else functools.partial(self.compiled, dynamic=True)
        return Softmax(self.work, self.form.compiled, chunk, each_pass)

    def parameters(self, stored: Weights) -> Weights:
        return lay_out(self.work, stored, self.form.for_gpu, self.device)

    def update(self, parameters: Weights) -> Update:
        learnt = {name: parameter for name, parameter in parameters.items() if not name.endswith("mask")}
        return Update(self.work, learnt, DTYPES[self.form.precision], self.compiled if self.form.compiled else None)

    def scoring_operands(self, stored: Weights) -> Weights:
        """Operands folded once. They are parameters so that the compiler may take them for constants and pack them."""
        dtype = DTYPES[self.form.precision]
        folded = fold(self.work, self.parameters(stored), dtype)
        operands: Weights = {name: torch.nn.Parameter(x.to(dtype), requires_grad=False) for name, x in folded.items()}
        flatten_lstm(self.work, operands)
        return operands


class Feeder:
    """Brings batches of one size to `run(ids, packed batch, capacities)`, and its result to the host."""

    def __init__(self, setup: Setup, run: Callable[[Tensor, Tensor, list[int]], Tensor]) -> None:
        self.setup, self.run = setup, run
        self.tokens = setup.work.size[0] * setup.work.size[1]
        self.capacities = static_capacities(setup.work, self.tokens)
        columns = self.tokens + sum(self.capacities)
        self.staged = torch.zeros(3, columns, dtype=torch.int64, pin_memory=setup.device.type == "cuda")
        self.batch = self.staged.to(setup.device, copy=True)
        self.replay: Callable[[], Tensor] | None = None

    def __call__(self, inputs: Ids, targets: Ids) -> Tensor:
        work, form, device = self.setup.work, self.setup.form, self.setup.device
        members = tail_members(work, targets)
        # The rare batch that overflows a static tail runs outside the graph, at its own sizes.
        if not form.static or any(len(tail) > room for tail, room in zip(members, self.capacities, strict=True)):
            capacities = fitted_capacities(members)
            batch = torch.empty(3, self.tokens + sum(capacities), dtype=torch.int64)
            pack(work, inputs, targets, members, capacities, batch.numpy())
            return self.launch(batch.to(device, non_blocking=True), capacities).cpu()
        # The previous call waited for its result, so the device has finished reading `staged`.
        pack(work, inputs, targets, members, self.capacities, self.staged.numpy())
        self.batch.copy_(self.staged, non_blocking=True)
        if self.replay is None:
            self.replay = self.setup.captured(functools.partial(self.launch, self.batch, self.capacities))
        return self.replay().cpu()

    def launch(self, batch: Tensor, capacities: list[int]) -> Tensor:
        # Detached, the ids are no view of the batch, whose size the compiler would otherwise specialise on.
        return self.run(batch[0, : self.tokens].view(self.setup.work.size).detach(), batch, capacities)


def scorer(setup: Setup, stored: Weights) -> Feeder:
    """Gives each token's log-probability."""
    freeze_weights(setup.device.type == "cpu")
    operands, softmax = setup.scoring_operands(stored), setup.softmax()
    forward = setup.compiled_layers(Layers(setup.work, setup.form).forward)
    score = setup.compiled(softmax.score) if setup.form.static else softmax.score
    pieces, (sequences, length) = 1, setup.work.size
    if setup.cache_sized and not setup.work.has("lstm"):
        pieces = min(sequences, max(1, sequences * length // (TOKENS_PER_THREAD * torch.get_num_threads())))

    @torch.no_grad()
    def run(ids: Tensor, batch: Tensor, capacities: list[int]) -> Tensor:
        hidden = join([forward(operands, piece) for piece in ids.tensor_split(pieces)])
        return score(operands, hidden, batch, capacities)

    return Feeder(setup, run)


def trainer(setup: Setup, stored: Weights) -> Feeder:
    """Makes one update, and gives the loss and the gradient's norm. A check has no dropout: its masks differ."""
    work, form, softmax = setup.work, setup.form, setup.softmax()
    assert work.step
    freeze_weights(False)
    layers, parameters = Layers(work, form, 0.0 if setup.is_check else work.step.dropout), setup.parameters(stored)
    update = setup.update(parameters)
    learnt = [parameters[name].requires_grad_() for name in update.weights]

    def fold_and_run(ids: Tensor) -> tuple[Tensor, Weights]:
        operands = fold(work, parameters, DTYPES[form.precision])
        return layers.forward(operands, ids), {name: operands[name] for name in softmax.names if name in operands}

    forward = setup.compiled_layers(fold_and_run)
    differentiate = setup.compiled(softmax.differentiate) if form.static else softmax.differentiate

    def run(ids: Tensor, batch: Tensor, capacities: list[int]) -> Tensor:
        hidden, operands = forward(ids)
        with torch.no_grad():
            loss, by_hidden, by_operand = differentiate(operands, hidden, batch, capacities)
        outputs = [hidden, *(operands[name] for name in by_operand)]
        slopes = [by_hidden, *(slope.view_as(operands[name]) for name, slope in by_operand.items())]
        # A tail that the batch does not touch still moves with its momentum, so its gradient is zero, not missing.
        gradients = torch.autograd.grad(outputs, learnt, slopes, materialize_grads=True)
        return torch.stack([loss, update(dict(zip(update.weights, gradients, strict=True)))])

    return Feeder(setup, run)


def generator(setup: Setup, stored: Weights) -> Callable[[Ids, Ids], Tensor]:
    """Advances one sequence by a token, computes the whole distribution, and fetches only the target's entry."""
    freeze_weights(setup.device.type == "cpu")
    operands, layers = setup.scoring_operands(stored), Layers(setup.work, setup.form)
    forward, distribution = setup.compiled_layers(layers.forward), setup.compiled(setup.softmax().distribution)
    state, token = layers.start(operands), torch.zeros(1, 1, dtype=torch.int64, device=setup.device)
    replay = setup.captured(torch.no_grad()(lambda: distribution(operands, forward(operands, token, state))))
    for history in state.values():
        history.zero_()

    def advance(inputs: Ids, targets: Ids) -> Tensor:
        token.fill_(inputs.item())
        logprobs: Tensor = replay()
        return logprobs[targets.item()].cpu()

    return advance
