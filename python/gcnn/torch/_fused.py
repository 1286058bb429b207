"""The plain model, with gcnn's operations in place of its convolutions, scans and softmax."""

from typing import Any

import torch
from torch import Tensor

from ._calls import TYPES
from ._operations import continued_conv, continued_scan, target_logprobs
from ._plain import LanguageModel


def _has_kernels(x: Tensor) -> bool:
    """An exported graph has to run without gcnn, and other types and devices have no kernels."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    return x.dtype in TYPES and x.device.type in ("cpu", "cuda")


class FusedLanguageModel(LanguageModel):
    """It computes as its base class does wherever the operations cannot go."""

    def gated_convolution(self, x: Tensor, weights: Any, history: Tensor | None) -> Tensor:
        if not _has_kernels(x):
            return super().gated_convolution(x, weights, history)
        return continued_conv(x, weights.matrix(), weights.bias, self.gate, history)

    def scanned_convolution(
        self, x: Tensor, weights: Any, history: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if not _has_kernels(x):
            return super().scanned_convolution(x, weights, history, memory)
        return continued_scan(continued_conv(x, weights.matrix(), weights.bias, "linear", history), self.gate, memory)

    def pick(self, features: Tensor, targets: Tensor) -> Tensor:
        if not _has_kernels(features):
            return super().pick(features, targets)
        head, tails = self._softmax_parts()
        parameters, roles = [], ""
        for cluster in [head, *tails]:
            if self.has_narrow_tails and cluster is not head:
                projection, _, cluster = cluster
                parameters.append(projection.matrix())
                roles += "p"
            parameters += [cluster.matrix()] if cluster.bias is None else [cluster.matrix(), cluster.bias]
            roles += "w" if cluster.bias is None else "wb"
        return target_logprobs(self._softmax_input(features), targets, parameters, roles)
