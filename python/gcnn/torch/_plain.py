"""Every gcnn model in plain PyTorch.

This file imports only PyTorch, because `gcnn export --to transformers` copies it beside the weights. Parameters have
the names and shapes of a model's file, less the prefix `decoder.`. Activations are [batch, time, channels].
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

END_ID = 2

# What one layer keeps of the tokens that it has read. Each tensor has a row for each sequence.
LayerState = list[Tensor]

# Each gate reads a value, and the first three also a second half of the convolution's outputs.
GATES: dict[str, Callable[..., Tensor]] = {
    "glu": lambda value, gate: value * gate.sigmoid(),
    "gtu": lambda value, gate: value.tanh() * gate.sigmoid(),
    "bilinear": torch.mul,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "linear": lambda value: value,
}
PAIRED_GATES = ("glu", "gtu", "bilinear")


class Weights(nn.Module):
    """A linear map, or with `taps` a convolution's parameters. They are zero until they are loaded."""

    def __init__(
        self, inputs: int, outputs: int, *, taps: int | None = None, normalized: bool = False, biased: bool = True
    ) -> None:
        super().__init__()
        self.normalized = normalized
        matrix = nn.Parameter(torch.zeros((outputs, inputs) if taps is None else (taps, inputs, outputs)))
        if normalized:
            self.weight_v = matrix
            self.weight_g = nn.Parameter(torch.zeros((outputs, 1) if taps is None else (1, 1, outputs)))
        else:
            self.weight = matrix
        self.bias = nn.Parameter(torch.zeros(outputs)) if biased else None

    def matrix(self) -> Tensor:
        """Returns the weights in use, laid out as those of `nn.Linear` or `nn.Conv1d`."""
        stored: Tensor = self.weight_v if self.normalized else self.weight
        matrix = stored.permute(2, 1, 0) if stored.dim() == 3 else stored
        if not self.normalized:
            return matrix
        directions = functional.normalize(matrix.flatten(1), dim=1, eps=1e-30)
        return (self.weight_g.reshape(-1, 1) * directions).reshape(matrix.shape)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix(), self.bias)


class LanguageModel(nn.Module):
    """The function of a gcnn model. Ids come from `Model.encode`, and a sentence's input starts with `</s>`.

    `shape` is that of the model's `config.json`, with each layer spelled out. A subclass can put faster operations in
    place of `gated_convolution`, `scanned_convolution` and `pick`.
    """

    def __init__(self, shape: Mapping[str, Any], vocab_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.gate: str = shape["gate"]
        self.cutoffs: list[int] = shape["cutoffs"]
        self.tied: bool = shape["tied"]
        self.blocks: list[dict[str, Any]] = shape["layers"].get("gcnn", [])
        self.dropout = nn.Dropout(dropout)
        embed, normalized = shape["embed"], shape["weight_norm"]

        # The head of the softmax has the frequent words, and then a class for each tail of rarer ones.
        head_size = self.cutoffs[0] + len(self.cutoffs) if self.cutoffs else vocab_size
        tail_sizes = [end - first for first, end in pairwise([*self.cutoffs, vocab_size])]
        self.embed_tokens = Weights(embed, head_size if self.tied else vocab_size, biased=self.tied)
        self.embed_tokens.tail = nn.ModuleList(Weights(embed, size) for size in tail_sizes if self.tied)

        if self.blocks:
            self._add_convolutions(embed, normalized)
            width = self.blocks[-1]["width"]
        else:
            widths = [embed, *shape["layers"]["lstm"]]
            self.layers = nn.ModuleList(nn.LSTMCell(inputs, cells) for inputs, cells in pairwise(widths))
            width = widths[-1]

        self.has_narrow_tails = bool(self.cutoffs) and not self.tied
        if self.has_narrow_tails:
            tails = nn.ModuleList(_narrow_tail(width, index, size) for index, size in enumerate(tail_sizes))
            self.adaptive_softmax = nn.ModuleDict({"head": Weights(width, head_size, biased=False), "tail": tails})
        else:
            self.fc2 = Weights(width, embed, normalized=normalized)
            if not self.tied:
                self.fc3 = Weights(embed, vocab_size, normalized=normalized)

    def _add_convolutions(self, embed: int, normalized: bool) -> None:
        input_widths = [block["width"] for block in [self.blocks[0], *self.blocks]]
        self.fc1 = Weights(embed, input_widths[0], normalized=normalized)
        self.convolutions, self.outputs, self.projections = nn.ModuleList(), nn.ModuleDict(), nn.ModuleDict()
        for index, block in enumerate(self.blocks):
            width, inner = block["width"], block["inner"]
            parts = 1 + (self.gate in PAIRED_GATES) + block["remembers"]
            outputs = parts * (inner or width)
            self.convolutions.append(
                Weights(input_widths[index], outputs, taps=block["taps"], normalized=normalized and not inner)
            )
            if inner:
                self.outputs[str(index)] = Weights(inner, width)
            skip_width = input_widths[index + 1 - block["back"]]
            if skip_width != width:
                self.projections[str(index)] = Weights(skip_width, width, normalized=normalized)

    def forward(self, ids: Tensor) -> Tensor:
        """Returns every token's log-probability after each of `ids`: [batch, time] to [batch, time, vocabulary]."""
        return self.distribution(self.features(ids))

    def score(self, targets: Tensor) -> Tensor:
        """Returns the log-probability of each token of some sentences, [batch, time]. Minus its mean is the loss.

        A sentence is its ids and then `</s>`, and any padding comes after that. An adaptive softmax computes only the
        tails that it needs, so this is the way to train a large vocabulary.
        """
        inputs = functional.pad(targets[:, :-1], (1, 0), value=END_ID)
        return self.pick(self.features(inputs), targets)

    def features(self, ids: Tensor) -> Tensor:
        """Returns the last layer's output, [batch, time, channels]."""
        return self.advance(ids)[0]

    def advance(self, ids: Tensor, state: Sequence[LayerState] | None = None) -> tuple[Tensor, list[LayerState]]:
        """Reads `ids` after those that gave `state`. Returns their features, and the state after them."""
        x = self.dropout(self._embed(ids))
        layers = self._convolve if self.blocks else self._recur
        return layers(x, state)

    def _embed(self, ids: Tensor) -> Tensor:
        head, tails = self._softmax_parts() if self.tied else (self.embed_tokens, [])
        # A tied softmax keeps each tail's words in a table of its own.
        found = []
        for first, tail in reversed(list(zip(self.cutoffs, tails, strict=False))):
            inside = ids >= first
            found.append((inside, functional.embedding((ids - first) * inside, tail.weight)))
            ids = ids * ~inside
        x = functional.embedding(ids, head.weight)
        for inside, vectors in found:
            x = torch.where(inside[..., None], vectors, x)
        return x

    def _convolve(self, x: Tensor, state: Sequence[LayerState] | None) -> tuple[Tensor, list[LayerState]]:
        x = self.fc1(x)
        inputs, new_state = [], []
        for index, block in enumerate(self.blocks):
            inputs.append(x)
            x = self.dropout(x)
            weights, name = self.convolutions[index], str(index)
            history = None if state is None else state[index][0]
            new_state.append([_last_rows(x, history, block["taps"] - 1)])
            if block["remembers"]:
                x, memory = self.scanned_convolution(x, weights, history, None if state is None else state[index][1])
                new_state[index].append(memory)
            else:
                x = self.gated_convolution(x, weights, history)
            if block["inner"]:
                x = self.outputs[name](x)
            if block["back"]:
                skip = inputs[-block["back"]]
                x = x + (self.projections[name](skip) if name in self.projections else skip)
                # A projected block does not scale its sum.
                x = x if block["inner"] else x * math.sqrt(0.5)
        return x, new_state

    def _recur(self, x: Tensor, state: Sequence[LayerState] | None) -> tuple[Tensor, list[LayerState]]:
        new_state = []
        cell: Any
        for index, cell in enumerate(self.layers):
            start = [x.new_zeros(x.shape[0], cell.hidden_size)] * 2 if state is None else state[index]
            # This is what `nn.LSTM` calls. That module would give the parameters other names.
            x, *end = torch.lstm(
                x,
                [part[None] for part in start],
                [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh],
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=self.training,
                bidirectional=False,
                batch_first=True,
            )
            new_state.append([part[0] for part in end])
            x = self.dropout(x)
        return x, new_state

    def gated_convolution(self, x: Tensor, weights: Any, history: Tensor | None) -> Tensor:
        """A causal convolution and the model's gate. `history` holds the rows before `x`, which are otherwise zero."""
        parts = _convolution(x, weights, history).chunk(1 + (self.gate in PAIRED_GATES), -1)
        return GATES[self.gate](*parts)

    def scanned_convolution(
        self, x: Tensor, weights: Any, history: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The same, but the gate reads a running mean of the value, which starts at `memory`. Also returns its end."""
        value, rate, *gate = _convolution(x, weights, history).chunk(2 + (self.gate in PAIRED_GATES), -1)
        memories = scan(value, rate, memory)
        return GATES[self.gate](memories.to(value.dtype), *gate), memories[:, -1]

    def distribution(self, features: Tensor) -> Tensor:
        """Returns the log-probability of every token after each row of `features`."""
        head, tails = self._softmax_parts()
        x = self._softmax_input(features)
        entries = _log_softmax(head(x))
        if not tails:
            return entries
        parts = [entries[..., : self.cutoffs[0]]]
        for entry, tail in enumerate(tails, self.cutoffs[0]):
            parts.append(entries[..., entry : entry + 1] + _log_softmax(tail(x)))
        return torch.cat(parts, -1)

    def pick(self, features: Tensor, targets: Tensor) -> Tensor:
        """Returns the log-probability of one target after each row of `features`."""
        head, tails = self._softmax_parts()
        x = self._softmax_input(features)
        if not tails:
            return _logprob_of(targets, head(x))
        clusters = torch.bucketize(targets.contiguous(), targets.new_tensor(self.cutoffs), right=True)
        # The head predicts a tail's class in place of its words.
        logprobs = _logprob_of(torch.where(clusters == 0, targets, self.cutoffs[0] + clusters - 1), head(x))
        for cluster, (first, tail) in enumerate(zip(self.cutoffs, tails, strict=True), 1):
            inside = clusters == cluster
            within = _logprob_of(targets[inside] - first, tail(x[inside]))
            logprobs = logprobs.index_put((inside,), within, accumulate=True)
        return logprobs

    def _softmax_input(self, features: Tensor) -> Tensor:
        return features if self.has_narrow_tails else self.dropout(self.fc2(features))

    def _softmax_parts(self) -> tuple[Any, Any]:
        """Returns the modules that give the logits of the head, and of each tail."""
        if self.has_narrow_tails:
            return self.adaptive_softmax["head"], self.adaptive_softmax["tail"]
        return (self.embed_tokens, self.embed_tokens.tail) if self.tied else (self.fc3, [])


def scan(value: Tensor, rate: Tensor, start: Tensor | None = None) -> Tensor:
    """Returns `m[t] = m[t-1] + sigmoid(rate[t]) * (value[t] - m[t-1])`, in at least f32, from `start` or from zero."""
    value, rate = _widened(value), _widened(rate)
    zeros = torch.zeros_like(value[:, :1])
    # A position's memory is `added + kept * (the memory at an earlier position)`. The first row is the start.
    added = torch.cat([zeros if start is None else start[:, None], rate.sigmoid() * value], 1)
    kept = torch.cat([zeros, (-rate).sigmoid()], 1)
    earlier = (torch.arange(added.shape[1], device=added.device) - 1).clamp(min=0)
    if not torch.compiler.is_exporting():
        # A trace for ONNX would unroll the loop for the length of its example. A script stays a loop.
        loop: Callable[..., Tensor] = torch.jit.script_if_tracing(_reach_the_start)
        return loop(added, kept, earlier)[:, 1:]
    # `torch.export` cannot record a loop that depends on the length, so it gets enough steps for any.
    for _ in range(31):
        added, kept, earlier = _reach_twice_as_far(added, kept, earlier)
    return added[:, 1:]


def _reach_twice_as_far(added: Tensor, kept: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return added + kept * added.index_select(1, earlier), kept * kept.index_select(1, earlier), earlier[earlier]


def _reach_the_start(added: Tensor, kept: Tensor, earlier: Tensor) -> Tensor:
    reach = 1
    while reach < added.size(1):
        added, kept, earlier = _reach_twice_as_far(added, kept, earlier)
        reach *= 2
    return added


def _convolution(x: Tensor, weights: Weights, history: Tensor | None) -> Tensor:
    matrix = weights.matrix()
    taps = (weights.weight_v if weights.normalized else weights.weight).shape[0]
    rows = functional.pad(x, (0, 0, taps - 1, 0)) if history is None else torch.cat([history, x], 1)
    return functional.conv1d(rows.transpose(1, 2), matrix, weights.bias).transpose(1, 2)


def _last_rows(x: Tensor, history: Tensor | None, count: int) -> Tensor:
    """Returns the history that follows `x`."""
    if count == 0:
        return x[:, :0]
    if history is None:
        history = x.new_zeros(x.shape[0], count, x.shape[2])
    return torch.cat([history, x[:, -count:]], 1)[:, -count:]


def _narrow_tail(width: int, index: int, size: int) -> nn.Module:
    """Each tail is a quarter as wide as the one before. Files number its matrices 0 and 2, as fairseq does."""
    narrow = width >> 2 * (index + 1)
    return nn.Sequential(Weights(width, narrow, biased=False), nn.Identity(), Weights(narrow, size, biased=False))


def _logprob_of(entries: Tensor, logits: Tensor) -> Tensor:
    return _log_softmax(logits).gather(-1, entries.unsqueeze(-1)).squeeze(-1)


def _log_softmax(logits: Tensor) -> Tensor:
    return _widened(logits).log_softmax(-1)


def _widened(x: Tensor) -> Tensor:
    """Half precision is too coarse for long sums and for log-probabilities."""
    return x if x.dtype == torch.float64 else x.float()
