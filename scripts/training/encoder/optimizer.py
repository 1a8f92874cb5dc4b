"""Muon (Keller Jordan, 2024): momentum with orthogonalized updates.

Unlike `torch.optim.Muon`, this one accepts convolution kernels and uses float32, which is fast on every CPU.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.93


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return the Newton-Schulz approximation of the nearest semi-orthogonal matrix to each of a batch."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), matrices, beta=3.4445)
    return matrices


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            weights = group["params"]
            gradients, state = torch.stack([weight.grad for weight in weights]), self.state[weights[0]]
            state["momentum"] = gradients.lerp(state.get("momentum", gradients), _MOMENTUM)
            updates = orthogonalize_matrices(gradients.lerp(state["momentum"], _MOMENTUM).flatten(2))
            scale = 0.2 * group["lr"] * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates.reshape(gradients.shape), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=scale)
