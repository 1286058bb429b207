"""Batches, sorted into the softmax's tails on the host, so that the device never reports a count.

A packed batch is three rows of integers, with a column per token and then `capacities[i]` columns for tail `i`:

    row   a token's column          a tail's column
    0     the input id              the token's index
    1     the target in the head    the target in the tail
    2     1                         1 unless the column is spare
"""

import math

import numpy as np
from numpy.typing import NDArray

from .work import Work

Ids = NDArray[np.int64]


def static_capacities(work: Work, tokens: int) -> list[int]:
    """Room in each tail for four standard deviations more than a Zipf batch's mean."""
    cumulative = np.cumsum(1 / np.arange(1, work.vocab_size + 1))
    capacities = []
    for tail in work.tails:
        share = (cumulative[tail.end - 1] - cumulative[tail.start - 1]) / cumulative[-1]
        likely = tokens * share + 4 * math.sqrt(tokens * share * (1 - share))
        capacities.append(min(tokens, math.ceil(likely / 8) * 8))
    return capacities


def tail_members(work: Work, targets: Ids) -> list[Ids]:
    """The indices of the tokens whose target is in each tail."""
    flat = targets.ravel()
    return [((flat >= tail.start) & (flat < tail.end)).nonzero()[0] for tail in work.tails]


def fitted_capacities(members: list[Ids]) -> list[int]:
    """Just enough room. Large counts are rounded up because the libraries plan anew for each size of product."""
    return [len(tail) if len(tail) <= 64 else math.ceil(len(tail) / 16) * 16 for tail in members]


def pack(work: Work, inputs: Ids, targets: Ids, members: list[Ids], capacities: list[int], packed: Ids) -> None:
    """Fills `packed`, which is `[3, tokens + sum(capacities)]`."""
    flat, column = targets.ravel(), targets.size
    packed[0, :column] = inputs.ravel()
    packed[1, :column] = flat
    packed[2, :column] = 1
    packed[:, column:] = 0
    for index, (tail, rows, capacity) in enumerate(zip(work.tails, members, capacities, strict=True)):
        packed[1, rows] = work.head_words + index
        used = slice(column, column + len(rows))
        packed[0, used], packed[1, used], packed[2, used] = rows, flat[rows] - tail.start, 1
        column += capacity
