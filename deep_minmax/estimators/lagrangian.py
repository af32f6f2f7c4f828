"""The weight side of the game: minimax weight learning and DICE, as presets of one Lagrangian.

    max over w, min over Q of   (1−γ)·Q(s₀, π(s₀)) − ℓ̂(w, Q) + α_Q·Q²/2 − α_w·w²/2

The critic enforces the flow equation, so w tends to d^π/ρ. The value is the mean of w·r.

That holds only if the critics include Q^π, so they are the linear functions of a fitted critic's last hidden
layer. The inner minimum then has a closed form, and Gauss-Newton steps find the outer maximum.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from deep_minmax.core.hardware import chunk_rows
from deep_minmax.estimators import fqe
from deep_minmax.estimators.settings import Lagrangian
from deep_minmax.fitting.critics import at_starts, expected_inputs, fits_from
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.ratio import check_infinite_horizon, occupancy_ratios
from deep_minmax.learning.exact import regularized
from deep_minmax.learning.networks import Critic, envelope
from deep_minmax.learning.objectives import flow_sum
from deep_minmax.learning.sampling import thin, uniforms

MOST_ROWS = 2**17
RATIO_SHARE, RATIO_BOUND = 0.8, 100.0  # Of the envelope m, which is the first guess at w.
# The least penalty on either player, in units of the curvature of the slowest mode: 1/(effective horizon)².
RIDGE = 1e-3
NEWTON_STEPS, HALVINGS = 10, 12
check = check_infinite_horizon


@dataclass(frozen=True)
class Flow:
    """One policy's flow equation on a critic's features φ, which are whitened under the envelope."""

    mass: Tensor  # [n]: each row's share of the envelope.
    features: Tensor  # [n, F] φ(s, a).
    differences: Tensor  # [n, F] φ(s, a) − γ·φ(s′, π(s′)).
    start: Tensor  # [F] φ(s₀, π(s₀)).
    theta: Tensor  # [F]: the critic itself is φᵀθ.
    reward: Tensor
    discount: Tensor
    effective_horizon: float

    @classmethod
    @torch.no_grad()
    def of(cls, problem: Problem, critics: Critic, k: int) -> Self:
        log, device, key = problem.log, problem.run.device, ("flow", problem.run.seed)
        critic, offset = critics.members(slice(k, k + 1)), problem.offsets()[k : k + 1]
        m = envelope(occupancy_ratios(problem)[k].values, log.base_density, RATIO_SHARE, RATIO_BOUND)
        rows, mass = thin(m.nan_to_num(1), MOST_ROWS, *key)
        uniform = uniforms((len(log),), problem.storage, *key)
        mass, (reward, discount), now, onward = mass.to(device), problem.outcome(rows, offset, None), [], []
        for part in rows.split(chunk_rows(device)):
            listed = expected_inputs(problem, log.next_state[part][None], offset, uniform[part], None, 1)
            onward.append(torch.stack([critic.basis(x)[0] * chance.T for x, chance in listed]).sum(0))
            now.append(critic.basis(problem.logged_inputs(part[None], offset))[0])
        features = torch.cat(now)
        differences = features - discount[:, None] * torch.cat(onward)
        start = torch.cat(list(at_starts(problem, offset, critic.basis)), 1)[0].mean(0)
        gram = torch.stack([x.T @ x for x in (mass.sqrt()[:, None] * features).double().split(2**14)]).sum(0)
        root = torch.linalg.cholesky_ex(regularized(gram), upper=True)[0]
        whitening = torch.linalg.inv_ex(root)[0].float()
        whitened = features @ whitening, differences @ whitening, start @ whitening
        theta = (root @ critic.last_layer()[0].double()).float()
        return cls(mass, *whitened, theta, reward, discount, log.effective_horizon)


def best_weights(flow: Flow, settings: Lagrangian) -> Tensor:
    """w·ρ on the flow's rows, with w = m·exp(φᵀβ), or m·(1 + φᵀβ) where it may be negative.

    The best critic is −imbalance/α_Q. That leaves ‖imbalance‖²/2 + α_Q·(α_w·w²/2 − w·r) to minimise.
    """
    ridge = RIDGE / flow.effective_horizon**2
    alpha_q, alpha_w = settings.critic_penalty + ridge, settings.weight_penalty
    features, mass, reward = flow.features, flow.mass, flow.reward * settings.use_reward

    def at(beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """w/m, the imbalance, and the loss."""
        tilt = (features @ beta).exp() if settings.nonnegative else 1 + features @ beta
        imbalance = flow.start / flow.effective_horizon - (mass * tilt) @ flow.differences
        penalties = alpha_q * mass @ (tilt * (alpha_w * tilt / 2 - reward)) + ridge * beta @ beta / 2
        return tilt, imbalance, imbalance @ imbalance / 2 + penalties

    beta, identity = torch.zeros_like(flow.start), torch.eye(len(flow.start), device=mass.device)
    tilt, imbalance, loss = at(beta)
    for _ in range(NEWTON_STEPS if settings.nonnegative else 1):
        slopes = tilt[:, None] * features  # Of w/m in β.
        weighted = mass[:, None] * slopes
        jacobian = (flow.differences.T @ weighted).double()
        gain = alpha_q * (reward - alpha_w * tilt) @ weighted - ridge * beta
        descent = imbalance.double() @ jacobian + gain
        curvature = jacobian.T @ jacobian + alpha_q * alpha_w * slopes.T @ weighted + ridge * identity
        step = torch.linalg.solve_ex(curvature, descent)[0].float()
        trials = (beta + step / 2**halvings for halvings in range(HALVINGS))
        if (better := next((each for each in trials if at(each)[2] < loss), None)) is None:
            break
        beta, (tilt, imbalance, loss) = better, at(better)
    return mass * tilt


def fit(settings: Lagrangian, problem: Problem) -> list[Fit]:
    critics, curves = fqe.train(settings, problem)
    flows = (Flow.of(problem, critics.network, k) for k in range(len(problem.policies)))
    values = [flow_sum(best_weights(flow, settings), flow.reward, flow.discount) for flow in flows]
    return fits_from(problem, torch.stack(values), curves)
