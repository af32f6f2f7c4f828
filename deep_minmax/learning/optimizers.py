"""How weights follow their gradients. torch.optim's classes would import the compiler, which is slow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from deep_minmax.core.hardware import hidden_dtype

WEIGHT_DECAY = 0.1
_CURVATURE_RATE, _CURVATURE_PERIOD = 0.05, 3
_EARLY_ROUNDS = 8  # After these the curvature changes slowly, and its eigenvectors are renewed less often.


@dataclass(frozen=True)
class Player:
    """A network and how it is trained."""

    network: nn.Module
    learning_rate: float
    momentum: float = 0.9
    target: nn.Module | None = None  # A Polyak average of the network.
    target_rate: float = 0.0
    decaying: Sequence[Tensor] = ()  # Weights that shrink by WEIGHT_DECAY times the learning rate.
    preconditioned: bool = False


class Adam:
    """Fused Adam, and the target network."""

    square_momentum = 0.999

    def __init__(self, player: Player) -> None:
        self.player = player
        self.parameters: list[Tensor] = list(player.network.parameters())
        self.targets: list[Tensor] = list(player.target.parameters()) if player.target else []
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.counts = [parameter.new_zeros(()) for parameter in self.parameters]
        self.rate = self.parameters[0].new_zeros(())

    def tensors(self) -> list[Tensor]:
        """Everything that a resumed run needs."""
        return [*self.parameters, *self.targets, *self.means, *self.squares, *self.counts]

    @torch.no_grad()
    def begin_round(self, index: int, pace: float, steps: int) -> None:
        rate = pace * self.player.learning_rate
        self.rate.fill_(rate)
        for weight in self.player.decaying:
            weight.mul_(math.exp(-WEIGHT_DECAY * rate * steps))

    @torch.no_grad()
    def step(self, index: int) -> None:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not gradients:  # This player sat the step out.
            return
        self._descend(self.parameters, gradients, index)
        for parameter in self.parameters:
            parameter.grad = None
        if self.targets:
            torch._foreach_lerp_(self.targets, self.parameters, self.player.target_rate)

    def _descend(self, points: list[Tensor], gradients: list[Tensor], index: int) -> None:
        adam(
            points, gradients, self.means, self.squares, [], self.counts,
            fused=True, amsgrad=False, maximize=False, weight_decay=0.0,
            lr=self.rate, beta1=self.player.momentum, beta2=self.square_momentum, eps=1e-8,
        )  # fmt: skip


class Soap(Adam):
    """Adam in the eigenbasis of each weight matrix's gradients (SOAP; Vyas and others, 2024).

    In equal time, it fits dynamics with a fifth less error.
    """

    square_momentum = 0.99

    def __init__(self, player: Player) -> None:
        super().__init__(player)
        self.matrices = [i for i, parameter in enumerate(self.parameters) if parameter.shape[1] > 1]
        # For each matrix, its rows' side and its columns' side.
        self.bases = {
            i: [torch.eye(size, device=self.rate.device).repeat(members, 1, 1) for size in sizes]
            for i in self.matrices
            for members, *sizes in [self.parameters[i].shape]
        }
        self.curvatures = {i: [torch.zeros_like(basis) for basis in own] for i, own in self.bases.items()}
        self._dtype = hidden_dtype(self.rate)
        self.bases = {i: [basis.to(self._dtype) for basis in own] for i, own in self.bases.items()}

    def tensors(self) -> list[Tensor]:
        return super().tensors() + [
            each for i in self.matrices for each in self.bases[i] + self.curvatures[i]
        ]

    @torch.no_grad()
    def begin_round(self, index: int, pace: float, steps: int) -> None:
        # The first round is plain Adam, which would wreck a trained network at the full rate.
        super().begin_round(index, pace if index else pace / 10, steps)
        for i in self.matrices if index and (index < _EARLY_ROUNDS or index % 2 == 0) else ():
            before = [basis.float().clone() for basis in self.bases[i]]
            for basis, curvature in zip(self.bases[i], self.curvatures[i], strict=True):
                scaled = (curvature / curvature.amax((1, 2), keepdim=True)).nan_to_num(0, 0, 0).cpu()
                # A GPU takes longer over matrices this small than the host does.
                basis.copy_(torch.linalg.eigh(scaled + 1e-6 * torch.eye(scaled.shape[1]))[1])
            left, right = (old.mT @ new.float() for old, new in zip(before, self.bases[i], strict=True))
            self.means[i].copy_(left.mT @ self.means[i] @ right)
            if index == 1:  # What was measured along the axes says little about the eigenvectors.
                self.squares[i].copy_(left.mT.square() @ self.squares[i] @ right.square())

    def _descend(self, points: list[Tensor], gradients: list[Tensor], index: int) -> None:
        moves = list(points)
        for i in self.matrices:
            gradient, (left, right) = gradients[i], self.bases[i]
            if index % _CURVATURE_PERIOD == 0:
                self.curvatures[i][0].lerp_(gradient.bmm(gradient.mT), _CURVATURE_RATE)
                self.curvatures[i][1].lerp_(gradient.mT.bmm(gradient), _CURVATURE_RATE)
            gradients[i] = left.mT.bmm(gradient.to(self._dtype)).bmm(right).float()
            moves[i] = torch.zeros_like(gradient)
        super()._descend(moves, gradients, index)
        for i in self.matrices:
            points[i].add_(self.bases[i][0].bmm(moves[i].to(self._dtype)).bmm(self.bases[i][1].mT))


def optimizer_for(player: Player) -> Adam:
    return Soap(player) if player.preconditioned else Adam(player)
