"""Weights as padded f32 parameters, and as the operands of products. Each is named `ID.FIELD`.

Padded channels hold zero and get no gradient, so padding changes no result, in training either.
"""

from typing import BinaryIO

import torch
from torch import Tensor
from torch.nn import functional

from .work import Work

Weights = dict[str, Tensor]

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}

# A logit that gives a padded word no probability, and that f16 can hold.
MASKED = -1e4


def receive(work: Work, source: BinaryIO) -> Weights:
    """Reads gcnn's weights. A matrix is `[outputs, taps * inputs]`, with the current position as its last tap."""
    stored: Weights = {}
    for id, matrix in enumerate(work.matrices):
        outputs = matrix.parts * matrix.width
        fields = ["weight"] + ["gain"] * matrix.normalized + ["bias"] * matrix.biased
        for field in fields:
            tensor = torch.empty((outputs, matrix.taps * matrix.inputs) if field == "weight" else (outputs,))
            source.readinto(tensor.numpy())  # type: ignore[attr-defined]
            stored[f"{id}.{field}"] = tensor
    return stored


def align(width: int, padded: bool) -> int:
    """The width that tensor cores run well at. Narrow tails are bound by memory, so they are padded less."""
    multiple = 1 if not padded else 64 if width > 64 else 16
    return -(-width // multiple) * multiple


def lay_out(work: Work, stored: Weights, padded: bool, device: torch.device) -> Weights:
    """Pads a copy of the weights. A cluster without a bias that gains words also gains a `mask` in its place."""
    laid_out: Weights = {}
    for name, tensor in stored.items():
        id, field = name.split(".")
        matrix, is_cluster = work.matrices[int(id)], int(id) in work.clusters
        tensor = tensor.to(device, copy=True)
        if not (padded and matrix.is_multiplied):
            laid_out[name] = tensor
            continue
        rows, columns = (align(width, padded) - width for width in (matrix.width, matrix.inputs))
        if field == "weight":
            tensor = functional.pad(tensor.unflatten(1, (matrix.taps, -1)), (0, columns))
        # A padded row that is normalised needs a norm to divide by. Its gain of zero cancels it.
        fill = {"weight": float(matrix.normalized), "gain": 0.0, "bias": MASKED * is_cluster}[field]
        tensor = functional.pad(tensor.reshape(matrix.parts, matrix.width, -1), (0, 0, 0, rows), value=fill)
        laid_out[name] = tensor.flatten(0, 1) if field == "weight" else tensor.flatten()
        if is_cluster and rows and not matrix.biased:
            laid_out[f"{id}.mask"] = functional.pad(tensor.new_zeros(matrix.width), (0, rows), value=MASKED)
    return laid_out


def fold(work: Work, parameters: Weights, dtype: torch.dtype) -> Weights:
    """Applies weight normalisation and rounds to `dtype`. `lookup` is not rounded, since few of its rows are read."""
    operands: Weights = {}
    for id, matrix in enumerate(work.matrices):
        weight = parameters[f"{id}.weight"]
        if matrix.normalized:
            weight = torch._weight_norm(weight, parameters[f"{id}.gain"][:, None])
        if matrix.is_multiplied:
            operands[f"{id}.weight"] = weight.to(dtype)
        for name in (f"{id}.bias", f"{id}.mask"):
            if name in parameters:
                operands[name] = parameters[name].to(dtype)
    (table,) = work.ops[0].weights
    operands["lookup"] = parameters[f"{table}.weight"]
    if table == work.head and work.tails:
        rare = [parameters[f"{tail.words}.weight"][: tail.end - tail.start] for tail in work.tails]
        operands["lookup"] = torch.cat([operands["lookup"][: work.head_words], *rare])
    return operands
