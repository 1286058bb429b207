"""The softmax as operators of PyTorch. None of them holds all logits at once.

`summed_loss` computes its gradients along with the loss, and its backward pass only scales them. Each token's own
log-probability may get any gradient, so the backward pass of `logprobs` has to compute the logits again.

Inputs are [tokens, channels]. `roles` has a letter for each of the `parameters`, the head's first: `p` for a tail's
projection, `w` for a cluster's words and `b` for their biases.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _calls
from ._calls import check_floats, result_like

# A cluster's words, the width of its projection, and whether it has biases.
Cluster = tuple[int, int | None, bool]


def _clusters(x: Tensor, targets: Tensor, parameters: Sequence[Tensor], roles: str) -> tuple[Cluster, ...]:
    """Checks the arguments, and describes the head and each tail."""
    check_floats(x, *parameters)
    if targets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"the targets are class indices, in int64 or int32, not {targets.dtype}")
    if x.dim() != 2 or targets.shape != x.shape[:1] or targets.device != x.device:
        raise ValueError(f"an input of {list(x.shape)} needs a target for each row, on its device, {x.device}")
    if len(roles) != len(parameters) or not re.fullmatch("wb?(p?wb?)*", roles):
        raise ValueError(f"{roles!r} does not describe {len(parameters)} parameters of a softmax")
    clusters: list[Cluster] = []
    projected, words = None, 0
    for role, tensor in zip(roles, parameters, strict=True):
        rows = tensor.shape[0] if tensor.dim() else 0
        shape = (words,) if role == "b" else (rows, x.shape[1] if projected is None else projected)
        if tensor.shape != shape:
            raise ValueError(f"a parameter has the shape {list(tensor.shape)}, and {list(shape)} is needed")
        if role == "p":
            projected = rows
        elif role == "w":
            # The head's last rows stand for the tails.
            clusters.append((rows if clusters else max(rows - roles.count("w") + 1, 0), projected, False))
            projected, words = None, rows
        else:
            clusters[-1] = (*clusters[-1][:2], True)
    return tuple(clusters)


def _score(
    x: Tensor,
    targets: Tensor,
    parameters: Sequence[Tensor],
    roles: str,
    ignored: int,
    *,
    learns: bool,
    weights: Tensor | None = None,
) -> list[Tensor]:
    """Returns the log-probabilities, and perhaps the gradients of `x` and the parameters. All are in f32."""
    operation = _calls.softmax(x.shape[-1], _clusters(x, targets, parameters, roles))
    scores, *gradients = (result_like(x, shape, torch.float32) for shape in _shapes(x, parameters, learns))
    _calls.run(
        operation,
        x,
        output=scores,
        output_gradient=weights,
        input_gradient=gradients[0] if learns else None,
        parameters=parameters,
        gradients=gradients[1:],
        targets=targets,
        ignored_target=ignored,
    )
    return [scores, *gradients]


def _shapes(x: Tensor, parameters: Sequence[Tensor], learns: bool) -> list[torch.Size]:
    return [x.shape[:1], *(tensor.shape for tensor in (x, *parameters) if learns)]


@torch.library.custom_op("gcnn::summed_loss", mutates_args=())
def summed_loss(x: Tensor, targets: Tensor, parameters: list[Tensor], roles: str, ignored: int) -> list[Tensor]:
    """Returns the loss, which alone is differentiable, then the log-probabilities and the loss's gradients."""
    results = _score(x, targets, parameters, roles, ignored, learns=True)
    return [-results[0].sum(), *results]


@summed_loss.register_fake
def _(x: Tensor, targets: Tensor, parameters: list[Tensor], roles: str, ignored: int) -> list[Tensor]:
    _clusters(x, targets, parameters, roles)
    return [x.new_empty(shape, dtype=torch.float32) for shape in [(), *_shapes(x, parameters, True)]]


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    of_x, *of_parameters = (saved * gradients[0] for saved in ctx.saved_tensors)
    return of_x, None, of_parameters, None, None


summed_loss.register_autograd(_scale_gradients, setup_context=_keep_gradients)


@torch.library.custom_op("gcnn::logprobs", mutates_args=())
def logprobs(
    x: Tensor, targets: Tensor, parameters: list[Tensor], roles: str, ignored: int, known: Tensor | None
) -> Tensor:
    """Returns each target's log-probability. If `summed_loss` has made them `known`, this only adds their gradient."""
    return _score(x, targets, parameters, roles, ignored, learns=False)[0] if known is None else known.clone()


@logprobs.register_fake
def _(x: Tensor, targets: Tensor, parameters: list[Tensor], roles: str, ignored: int, known: Tensor | None) -> Tensor:
    _clusters(x, targets, parameters, roles)
    return x.new_empty(x.shape[:1], dtype=torch.float32)


@torch.library.custom_op("gcnn::logprobs_backward", mutates_args=())
def logprobs_backward(
    gradient: Tensor, x: Tensor, targets: Tensor, parameters: list[Tensor], roles: str, ignored: int
) -> list[Tensor]:
    """Returns the gradients of `x` and of the parameters."""
    check_floats(x, gradient)
    if gradient.shape != targets.shape:
        raise ValueError(f"the gradient has the shape {list(gradient.shape)}, and {list(targets.shape)} is needed")
    return _score(x, targets, parameters, roles, ignored, learns=True, weights=-gradient)[1:]


@logprobs_backward.register_fake
def _(gradient: Tensor, x: Tensor, targets: Tensor, parameters: list[Tensor], roles: str, ignored: int) -> list[Tensor]:
    return [x.new_empty(shape, dtype=torch.float32) for shape in _shapes(x, parameters, True)[1:]]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, targets, parameters, ctx.roles, ctx.ignored, _ = inputs
    ctx.save_for_backward(x, targets, *parameters)


def _score_again(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, targets, *parameters = ctx.saved_tensors
    of_x, *of_parameters = logprobs_backward(gradient, x, targets, parameters, ctx.roles, ctx.ignored)
    return of_x, None, of_parameters, None, None, None


logprobs.register_autograd(_score_again, setup_context=_keep_inputs)
