"""Any model as a plain PyTorch module, to fine-tune or to export to ONNX. Only this module needs PyTorch."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._arguments import PathLike
from ._native import read_parameters

__all__ = ["LanguageModel", "load"]

END_ID = 2

Parameters = Mapping[str, Tensor]

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "glu": functional.glu,
    "gtu": lambda x: x.chunk(2, -1)[0].tanh() * x.chunk(2, -1)[1].sigmoid(),
    "bilinear": lambda x: x.chunk(2, -1)[0] * x.chunk(2, -1)[1],
    "relu": functional.relu,
    "tanh": torch.tanh,
    "linear": lambda x: x,
}


def load(path: PathLike, *, dropout: float = 0.0) -> "LanguageModel":
    """Returns the model in the folder `path`, on the CPU and in evaluation mode.

    In training mode it drops this share of channels, at the places where gcnn does.
    """
    shape, arrays = read_parameters(path)
    parameters = {name.removeprefix("decoder."): torch.from_numpy(array) for name, array in arrays}
    return LanguageModel(json.loads(shape), parameters, dropout).eval()


class LanguageModel(nn.Module):
    """The function of a gcnn model. Ids come from `Model.encode`, and a sentence's input starts with `</s>`."""

    def __init__(self, shape: Mapping[str, Any], parameters: Parameters, dropout: float) -> None:
        super().__init__()
        table = parameters["embed_tokens.weight"]
        self.embedding = nn.Embedding(len(table), table.shape[1], _weight=table)
        self.dropout = nn.Dropout(dropout)
        self.layers: nn.Module
        if "lstm" in shape["layers"]:
            self.layers = Recurrences(len(shape["layers"]["lstm"]), parameters, self.dropout)
        else:
            self.layers = Convolutions(shape["layers"]["gcnn"], shape["gate"], parameters, self.dropout)
        self.softmax: AdaptiveSoftmax | FullSoftmax
        if shape["cutoffs"]:
            self.softmax = AdaptiveSoftmax(shape["cutoffs"], parameters)
        else:
            self.softmax = FullSoftmax(self.embedding if shape["tied"] else None, parameters, self.dropout)

    def forward(self, ids: Tensor) -> Tensor:
        """Returns every token's log-probability after each of `ids`: [batch, time] to [batch, time, vocabulary]."""
        logprobs: Tensor = self.softmax(self.features(ids))
        return logprobs

    def features(self, ids: Tensor) -> Tensor:
        """Returns the last layer's output, [batch, time, channels]."""
        hidden: Tensor = self.layers(self.dropout(self.embedding(ids)))
        return hidden

    def score(self, targets: Tensor) -> Tensor:
        """Returns the log-probability of each token of some sentences, [batch, time]. Minus its mean is the loss.

        A sentence is its ids and then `</s>`, and any padding comes after that. An adaptive softmax computes only the
        tails that it needs, so this is the way to train a large vocabulary.
        """
        inputs = functional.pad(targets[:, :-1], (1, 0), value=END_ID)
        return self.softmax.pick(self.features(inputs), targets)


class Affine(nn.Module):
    """A linear map or a causal convolution, over [batch, time, channels], with any weight normalisation."""

    def __init__(self, name: str, parameters: Parameters) -> None:
        super().__init__()
        gain = parameters.get(f"{name}.weight_g")
        weight = parameters[f"{name}.weight" if gain is None else f"{name}.weight_v"]
        # Files hold a convolution as [taps, inputs, outputs].
        self.weight = nn.Parameter(weight.permute(2, 1, 0).contiguous() if weight.dim() == 3 else weight)
        self.gain = None if gain is None else nn.Parameter(gain.flatten())
        self.bias = nn.Parameter(parameters[f"{name}.bias"])

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if self.gain is not None:
            rows = functional.normalize(weight.flatten(1), dim=1, eps=1e-30)
            weight = (self.gain[:, None] * rows).reshape(weight.shape)
        if weight.dim() == 2:
            return functional.linear(x, weight, self.bias)
        padded = functional.pad(x.transpose(1, 2), (self.weight.shape[2] - 1, 0))
        return functional.conv1d(padded, weight, self.bias).transpose(1, 2)


class Layer(nn.Module):
    """A gated convolution. If a residual block ends with it, it adds the input of the layer `back` - 1 before."""

    def __init__(self, index: int, back: int, gate: str, parameters: Parameters) -> None:
        super().__init__()

        def optional(name: str) -> Affine | None:
            return Affine(name, parameters) if f"{name}.bias" in parameters else None

        self.back = back
        self.gate = gate
        self.convolution = Affine(f"convolutions.{index}", parameters)
        self.output = optional(f"outputs.{index}")
        self.projection = optional(f"projections.{index}")

    def forward(self, x: Tensor, inputs: list[Tensor]) -> Tensor:
        x = GATES[self.gate](self.convolution(x))
        if self.output is not None:
            x = self.output(x)
        if self.back == 0:
            return x
        skip = inputs[-self.back]
        x = x + (skip if self.projection is None else self.projection(skip))
        # A projected block does not scale its sum.
        return x * math.sqrt(0.5) if self.output is None else x


class Convolutions(nn.Module):
    def __init__(self, layers: list[list[int]], gate: str, parameters: Parameters, dropout: nn.Dropout) -> None:
        super().__init__()
        self.entry = Affine("fc1", parameters)
        self.dropout = dropout
        self.layers = nn.ModuleList(
            Layer(index, back, gate, parameters) for index, (_, _, back, _) in enumerate(layers)
        )

    def forward(self, words: Tensor) -> Tensor:
        x: Tensor = self.entry(words)
        inputs: list[Tensor] = []
        for layer in self.layers:
            inputs.append(x)
            x = layer(self.dropout(x), inputs)
        return x


class Recurrences(nn.Module):
    def __init__(self, count: int, parameters: Parameters, dropout: nn.Dropout) -> None:
        super().__init__()
        self.dropout = dropout
        self.layers = nn.ModuleList()
        for index in range(count):
            names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            tensors = {f"{name}_l0": parameters[f"layers.{index}.{name}"] for name in names}
            layer = nn.LSTM(tensors["weight_ih_l0"].shape[1], tensors["weight_hh_l0"].shape[1], batch_first=True)
            layer.load_state_dict(tensors)
            self.layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.dropout(layer(x)[0])
        return x


class FullSoftmax(nn.Module):
    def __init__(self, tied_to: nn.Embedding | None, parameters: Parameters, dropout: nn.Dropout) -> None:
        super().__init__()
        self.narrow = Affine("fc2", parameters)
        self.dropout = dropout
        self.words = Affine("fc3" if tied_to is None else "embed_tokens", parameters)
        if tied_to is not None:
            self.words.register_parameter("weight", tied_to.weight)  # type: ignore[arg-type]

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.log_softmax(self.words(self.dropout(self.narrow(hidden))), -1)

    def pick(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return _gather(self(hidden), targets)


class AdaptiveSoftmax(nn.Module):
    def __init__(self, cutoffs: list[int], parameters: Parameters) -> None:
        super().__init__()

        def linear(name: str) -> nn.Linear:
            weight = parameters[f"adaptive_softmax.{name}.weight"]
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            layer.weight = nn.Parameter(weight)
            return layer

        self.cutoffs = cutoffs
        self.head = linear("head")
        tails = (nn.Sequential(linear(f"tail.{index}.0"), linear(f"tail.{index}.2")) for index in range(len(cutoffs)))
        self.tails = nn.ModuleList(tails)

    def forward(self, hidden: Tensor) -> Tensor:
        head = functional.log_softmax(self.head(hidden), -1)
        parts = [head[..., : self.cutoffs[0]]]
        for entry, tail in enumerate(self.tails, self.cutoffs[0]):
            parts.append(head[..., entry : entry + 1] + functional.log_softmax(tail(hidden), -1))
        return torch.cat(parts, -1)

    def pick(self, hidden: Tensor, targets: Tensor) -> Tensor:
        clusters = torch.bucketize(targets.contiguous(), targets.new_tensor(self.cutoffs), right=True)
        # The head predicts a tail's class in place of its words.
        entries = torch.where(clusters == 0, targets, self.cutoffs[0] + clusters - 1)
        logprobs = _gather(functional.log_softmax(self.head(hidden), -1), entries)
        for cluster, (first, tail) in enumerate(zip(self.cutoffs, self.tails, strict=True), 1):
            inside = clusters == cluster
            within = _gather(functional.log_softmax(tail(hidden[inside]), -1), targets[inside] - first)
            logprobs = logprobs.index_put((inside,), within, accumulate=True)
        return logprobs


def _gather(logprobs: Tensor, entries: Tensor) -> Tensor:
    return logprobs.gather(-1, entries.unsqueeze(-1)).squeeze(-1)
