"""The adaptive or full softmax, a chunk of logits at a time. Training takes each chunk's gradient at once, so that no
logits wait for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .weights import Weights
from .work import Tail, Work

# Fewer rows in a chunk would not repay reading its weights.
MIN_ROWS = 256


def join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def matrix_and_bias(operands: Weights, id: int) -> tuple[Tensor, Tensor | None]:
    return operands[f"{id}.weight"], operands.get(f"{id}.bias", operands.get(f"{id}.mask"))


def project(operands: Weights, tail: Tail, hidden: Tensor) -> Tensor:
    return hidden if tail.projection is None else functional.linear(hidden, operands[f"{tail.projection}.weight"])


class Softmax:
    """Holds about `chunk` logits at a time. Batches are as `batch.pack` makes them.

    It is written for the compiler if it `is_compiled`. `each_pass` may compile each pass over a chunk's logits.
    """

    def __init__(self, work: Work, is_compiled: bool, chunk: int, each_pass: Callable[[Any], Any]) -> None:
        self.work, self.is_compiled, self.chunk = work, is_compiled, chunk
        ids = work.clusters + [tail.projection for tail in work.tails]
        # The operands that it may read.
        self.names = [f"{id}.{field}" for id in ids for field in ("weight", "bias", "mask")]
        self.pick, self.normalise, self.derive = map(each_pass, (self.logprobs, self.log_sum, self.logprobs_and_slopes))

    def log_softmax(self, logits: Tensor) -> Tensor:
        """By the fastest route: on the CPU `logsumexp` is several times slower than the fused kernel."""
        if self.is_compiled:
            return logits.float().log_softmax(1)
        # CUDA's kernel gives each row one block, which leaves most of the card idle on a few long rows.
        if logits.is_cuda and len(logits) < 32 and logits.shape[1] > 100_000:
            logits = logits.float()
            return logits - logits.logsumexp(1, keepdim=True)
        return logits.log_softmax(1)

    def logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.log_softmax(logits).gather(1, targets[:, None])[:, 0].float()

    def log_sum(self, logits: Tensor) -> Tensor:
        return logits[:, 0].float() - self.log_softmax(logits)[:, 0]

    def logprobs_and_slopes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' log-probabilities, and the gradient of their negative sum by the logits."""
        targets = targets[:, None]
        if self.is_compiled:
            logprobs = self.log_softmax(logits)
            is_target = torch.arange(logits.shape[1], device=logits.device) == targets
            return logprobs.gather(1, targets)[:, 0], (logprobs.exp() - is_target.float()).to(logits.dtype)
        probabilities = logits.softmax(1)
        picked = probabilities.gather(1, targets)
        return picked[:, 0].float().clamp_min(1e-38).log(), probabilities.scatter_(1, targets, picked - 1)

    def score(self, operands: Weights, hidden: Tensor, batch: Tensor, capacities: list[int]) -> Tensor:
        """Each token's log-probability."""
        head, *tails = batch.split([len(hidden), *capacities], dim=1)
        logprobs = self.score_cluster(operands, self.work.head, hidden, head[1])
        for tail, (rows, targets, is_used), capacity in zip(self.work.tails, tails, capacities, strict=True):
            if capacity:
                narrow = project(operands, tail, hidden.index_select(0, rows))
                logprobs.index_add_(0, rows, self.score_cluster(operands, tail.words, narrow, targets) * is_used)
        return logprobs

    def score_cluster(self, operands: Weights, id: int, hidden: Tensor, targets: Tensor) -> Tensor:
        """The targets' log-probabilities in the head or in one tail."""
        weight, bias = matrix_and_bias(operands, id)
        rows = min(len(hidden), max(MIN_ROWS, self.chunk // len(weight)))
        words = max(1, self.chunk // rows // 64) * 64
        if words >= len(weight):
            chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
            return join([self.pick(functional.linear(x, weight, bias), ids) for x, ids in chunks])
        # A row is too long for a chunk, so its normaliser is put together from tiles of words.
        tiles = [
            (weight[start : start + words], None if bias is None else bias[start : start + words])
            for start in range(0, len(weight), words)
        ]
        normalisers = [
            torch.stack([self.normalise(functional.linear(x, *tile)) for tile in tiles]).logsumexp(0)
            for x in hidden.split(rows)
        ]
        logits = (hidden * weight[targets]).sum(1, dtype=torch.float32)
        return (logits if bias is None else logits + bias[targets]) - join(normalisers)

    def distribution(self, operands: Weights, hidden: Tensor) -> Tensor:
        """Every word's log-probability after one token."""
        head = self.log_softmax(functional.linear(hidden, *matrix_and_bias(operands, self.work.head)))[0].float()
        pieces = [head[: self.work.head_words]]
        for entry, tail in enumerate(self.work.tails, self.work.head_words):
            logits = functional.linear(project(operands, tail, hidden), *matrix_and_bias(operands, tail.words))
            pieces.append(self.log_softmax(logits)[0, : tail.end - tail.start].float() + head[entry])
        return join(pieces)

    def differentiate(
        self, operands: Weights, hidden: Tensor, batch: Tensor, capacities: list[int]
    ) -> tuple[Tensor, Tensor, Weights]:
        """The mean loss, and its gradients by `hidden` and by the operands that the batch touches."""
        head, *tails = batch.split([len(hidden), *capacities], dim=1)
        count = len(hidden)
        gradients: Weights = {}
        loss, by_hidden = self.derive_cluster(operands, self.work.head, hidden, head[1], head[2] / count, gradients)
        for tail, (rows, targets, is_used), capacity in zip(self.work.tails, tails, capacities, strict=True):
            if capacity:
                members = hidden.index_select(0, rows)
                narrow = project(operands, tail, members)
                within, slopes = self.derive_cluster(operands, tail.words, narrow, targets, is_used / count, gradients)
                loss = loss + within
                if tail.projection is not None:
                    gradients[f"{tail.projection}.weight"] = slopes.T @ members
                    slopes = slopes @ operands[f"{tail.projection}.weight"]
                by_hidden.index_add_(0, rows, slopes)
        return loss, by_hidden, gradients

    def derive_cluster(
        self, operands: Weights, id: int, hidden: Tensor, targets: Tensor, shares: Tensor, gradients: Weights
    ) -> tuple[Tensor, Tensor]:
        """The loss, in which row `i` counts `shares[i]`, and its gradient by `hidden`. Adds to `gradients`."""
        weight, bias = matrix_and_bias(operands, id)
        rows = max(MIN_ROWS, self.chunk // len(weight) // 64 * 64)
        # The shares scale the narrow matrices, which spares a pass over the logits.
        scales = shares[:, None].to(hidden.dtype)
        logprobs, by_hidden = [], []

        def accumulate(key: str, left: Tensor, right: Tensor) -> None:
            gradients[key] = gradients[key].addmm_(left, right) if key in gradients else left @ right

        for x, ids, scale in zip(hidden.split(rows), targets.split(rows), scales.split(rows), strict=True):
            picked, slopes = self.derive(functional.linear(x, weight, bias), ids)
            logprobs.append(picked)
            by_hidden.append((slopes @ weight).mul_(scale))
            accumulate(f"{id}.weight", slopes.T, x * scale)
            if f"{id}.bias" in operands:
                accumulate(f"{id}.bias", slopes.T, scale)
        return -(join(logprobs) * shares).sum(), join(by_hidden)
