"""The min-max game where it can be solved exactly: over linear classes, and over finite lists."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from deep_minmax.learning.objectives import minimax_loss

_FLAT = 1e-5  # Directions in which the features vary less than this are not fitted.


@dataclass(frozen=True)
class LinearGame:
    """Critics with δ = δ₀ + differencesᵀθ, against weights w = ψᵀβ with mean w² ≤ 1.

    The inner maximum is ‖cross·θ + imbalance‖ in the metric gram⁻¹, so the game is least squares.
    Games on separate rows add up.
    """

    gram: Tensor  # Σ mass·ψψᵀ
    cross: Tensor  # Σ mass·ψ·(φ − γφ′)ᵀ
    imbalance: Tensor  # Σ mass·ψ·δ₀

    @classmethod
    def on(cls, mass: Tensor, tests: Tensor, differences: Tensor, residual: Tensor) -> Self:
        """mass [B], ψ [B, P], φ − γφ′ [B, F] and δ₀ [B]."""
        weighted = (mass[:, None] * tests).T
        return cls(*((weighted @ part).double() for part in (tests, differences, residual)))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.gram + other.gram, self.cross + other.cross, self.imbalance + other.imbalance)

    def response(self, penalty: Tensor) -> Tensor:
        """The matrix [F, P] that takes the imbalance to the best θ, with θᵀ·penalty·θ added to the game."""
        whitened = torch.linalg.solve_ex(regularized(self.gram), self.cross)[0]
        solved: Tensor = torch.linalg.solve_ex(self.cross.T @ whitened + penalty, -whitened.T)[0]
        return solved

    def solve(self, penalty: Tensor) -> Tensor:
        return self.response(penalty) @ self.imbalance


def regularized(gram: Tensor) -> Tensor:
    return gram + _FLAT * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)


def ridge(x: Tensor, y: Tensor) -> Tensor:
    """The coefficients of y [B] on x [B, P], with a penalty of one row."""
    x = x.double()
    fitted: Tensor = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1], device=x.device), x.T @ y.double())
    return fitted.float()


def solve_finite_game(residuals: Tensor, weights: Tensor) -> tuple[int, float]:
    """The index of the best critic and the game's value, from each critic's δ [F, N] and each w [W, N].

    Every weight is also tried negated, which makes the class symmetric.
    """
    worst = torch.stack([minimax_loss(weight, residuals).abs() for weight in weights]).amax(0)
    return int(worst.argmin()), float(worst.min())
