"""Clipping and gcnn's three optimisers, in the fewest passes over memory and without waiting for the device."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from .weights import Weights
from .work import Step, Work


def nesterov(weight: Tensor, velocity: Tensor, gradient: Tensor, rate: Tensor, momentum: Tensor, keep: Tensor) -> None:
    step = rate * gradient
    new_velocity = momentum * velocity - step
    weight.copy_(keep * weight + momentum * new_velocity - step)
    velocity.copy_(new_velocity)


def orthogonalize(stack: Tensor, step: Step) -> Tensor:
    """Muon's iterations on matrices of one shape. `torch.optim.Muon` takes them one at a time, and always in bf16."""
    is_tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if is_tall else stack
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    a, b, c = step.newton_schulz
    for _ in range(step.iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Update:
    """Updates `parameters` in place. Muon's products are in `dtype`.

    With `compiler`, Nesterov's step is gcnn's. Otherwise it is that of `torch.optim.SGD(fused=True)`, which differs
    only in passing the weight decay through the momentum.
    """

    def __init__(
        self, work: Work, parameters: Weights, dtype: torch.dtype, compiler: Callable[..., Callable[..., None]] | None
    ) -> None:
        assert work.step
        self.step, self.dtype = work.step, dtype
        self.weights = {name: parameter.detach() for name, parameter in parameters.items()}
        self.means = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        # AdamW's parameters by their learning rate, and Muon's by their shape and the factor of their step.
        self.by_rate: dict[float, list[str]] = defaultdict(list)
        self.by_shape: dict[tuple[torch.Size, float], list[str]] = defaultdict(list)
        for name, weight in self.weights.items() if self.step.optimizer != "nesterov" else ():
            matrix, is_matrix = work.matrices[int(name.split(".")[0])], name.endswith("weight")
            if is_matrix and self.step.optimizer == "muon" and not matrix.is_table:
                longer_side = max(matrix.parts * matrix.width, matrix.taps * matrix.inputs)
                self.by_shape[weight.shape, 0.2 * longer_side**0.5].append(name)
            else:
                scale = self.step.table_lr_scale if is_matrix and matrix.is_table else 1
                self.by_rate[self.step.lr * scale].append(name)
        self.squares = {name: torch.zeros_like(self.weights[name]) for name in chain(*self.by_rate.values())}
        first = next(iter(self.weights.values()))
        self.count = first.new_zeros(())
        # Flat tensors of any size and tensors for constants let one compilation serve all parameters.
        self.nesterov = compiler and compiler(nesterov, dynamic=True)
        self.constants = [first.new_tensor(x) for x in (self.step.momentum, 1 - self.step.lr * self.step.weight_decay)]
        self.muon = compiler(self.take_muon_step) if compiler else self.take_muon_step

    @torch.no_grad()
    def __call__(self, gradients: Weights) -> Tensor:
        """Returns the gradient's norm before clipping. May overwrite `gradients`."""
        gradients = {name: gradient.contiguous() for name, gradient in gradients.items()}
        flat = [gradient.view(-1).detach() for gradient in gradients.values()]
        if flat[0].is_cuda:
            norm = torch.stack(torch._foreach_norm(flat)).square().sum().sqrt()
        else:
            # On the CPU this is one call to BLAS, vectorised and threaded.
            norm = torch.stack([gradient.dot(gradient) for gradient in flat]).sum().sqrt()
        divisor = ((norm + 1e-6) / self.step.clip).clamp_min(1) if self.step.clip else torch.ones_like(norm)
        if self.step.optimizer == "nesterov":
            self.take_nesterov_step(flat, divisor)
        self.count += 1
        for rate, names in self.by_rate.items():
            self.take_adamw_step(rate, names, gradients, divisor)
        for (_, scale), names in self.by_shape.items():
            weights, velocities = ([store[name] for name in names] for store in (self.weights, self.means))
            self.muon(weights, velocities, [gradients[name] for name in names], divisor, scale)
        return norm

    def take_nesterov_step(self, gradients: list[Tensor], divisor: Tensor) -> None:
        step = self.step
        weights, velocities = ([x.view(-1).detach() for x in store.values()] for store in (self.weights, self.means))
        if self.nesterov:
            rate = step.lr / divisor
            for tensors in zip(weights, velocities, gradients, strict=True):
                self.nesterov(*tensors, rate, *self.constants)
            return
        torch._fused_sgd_(
            weights,
            gradients,
            velocities,
            weight_decay=step.weight_decay,
            momentum=step.momentum,
            lr=step.lr,
            dampening=0.0,
            nesterov=True,
            maximize=False,
            is_first_step=False,
            grad_scale=divisor,
        )

    def take_adamw_step(self, rate: float, names: list[str], gradients: Weights, divisor: Tensor) -> None:
        torch._fused_adamw_(
            [self.weights[name] for name in names],
            [gradients[name] for name in names],
            [self.means[name] for name in names],
            [self.squares[name] for name in names],
            [],
            [self.count] * len(names),
            lr=rate,
            beta1=self.step.betas[0],
            beta2=self.step.betas[1],
            weight_decay=self.step.weight_decay,
            eps=self.step.epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )

    def take_muon_step(
        self, weights: list[Tensor], velocities: list[Tensor], gradients: list[Tensor], divisor: Tensor, scale: float
    ) -> None:
        step, clipped = self.step, torch._foreach_div(gradients, divisor)
        torch._foreach_mul_(velocities, step.momentum)
        torch._foreach_add_(velocities, clipped)
        directions = torch.stack(torch._foreach_add(clipped, velocities, alpha=step.momentum))
        directions = orthogonalize(directions.to(self.dtype), step).to(torch.float32).contiguous()
        torch._foreach_mul_(weights, 1 - step.lr * step.weight_decay)
        torch._foreach_add_(weights, directions.unbind(), alpha=-step.lr * scale)
