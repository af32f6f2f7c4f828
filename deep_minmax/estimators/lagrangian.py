"""The weight side of the game: minimax weight learning and DICE, as presets of one Lagrangian.

    max over w ≥ 0, min over Q of   (1−γ)·Q(s₀, π(s₀)) − ℓ̂(w, Q) + α_Q·Q²/2 − α_w·w²/2

The critic enforces the flow equation, so w tends to d^π/ρ whatever the penalties.
The value is the mean of w·r.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deep_minmax.estimators.settings import Lagrangian
from deep_minmax.fitting.critics import Critics, fits_from
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.ratio import check_infinite_horizon, on_rows
from deep_minmax.learning.loop import ROUND, Learner, by_step
from deep_minmax.learning.networks import LogRatio
from deep_minmax.learning.objectives import bellman_residual, damping, effective_share, flow_sum, lagrangian
from deep_minmax.learning.optimizers import Player

STARTS = 32  # In each batch.
WEIGHT_PACE = 0.3  # Of the critic's learning rate: the inner player must be the faster one.
CRITIC_SCALE = 0.3  # Small, so that the critic's jitter does not drown the imbalance that it measures.
# The players circle the saddle point, so w is averaged over about the last fifth of training.
AVERAGING = 5
check = check_infinite_horizon


class _Rows(NamedTuple):
    pair: Tensor
    next_pair: Tensor
    reward: Tensor
    discount: Tensor
    start: Tensor


def fit(settings: Lagrangian, problem: Problem) -> list[Fit]:
    log, steps = problem.log, settings.steps or problem.log.default_steps
    critics = Critics(problem, settings.width, steps, settings.batch)
    critic, batches = critics.network, critics.batches()
    critic.scale = CRITIC_SCALE
    critic.biases[-1].data.zero_()
    sizes = [problem.input_size, settings.width // 2 + 1, settings.width // 2 + 1, 1]
    log_weight = LogRatio(critics.seeds("weight"), sizes).to(problem.run.device)

    averaged = log_weight.frozen_copy()

    def weight_of(batch: _Rows) -> Tensor:
        # Scaled so that as much flow leaves as enters, which the game itself learns only slowly.
        weight: Tensor = log_weight(batch.pair).exp()
        return weight / (log.effective_horizon * weight * (1 - batch.discount)).mean(-1, keepdim=True)

    def loss(batch: _Rows, _: int) -> Tensor:
        weight, q, start_q = weight_of(batch), critic(batch.pair), critic(batch.start)
        residual = bellman_residual(
            q, batch.reward * settings.use_reward, batch.discount, critic(batch.next_pair)
        )
        for_critic = lagrangian(
            start_q, weight.detach(), residual, log.effective_horizon
        ) + settings.critic_penalty * damping(q)
        for_weight = lagrangian(start_q.detach(), weight, residual.detach(), log.effective_horizon)
        return for_critic - for_weight + settings.weight_penalty * damping(weight)

    def readings(batch: _Rows) -> dict[str, Tensor]:
        weight = weight_of(batch)
        value = log.returns(0) + log.reward_unit * flow_sum(weight, batch.reward, batch.discount)
        return {"value": value, "effective_sample_share": effective_share(weight)}

    players = {
        "critic": Player(critic, settings.learning_rate, momentum=0.0),
        "weight": Player(
            log_weight, WEIGHT_PACE * settings.learning_rate, 0.0, averaged, min(1, AVERAGING / steps)
        ),
    }
    learner = Learner(
        players, lambda i: _Rows(*batches(i), by_step(critics.some_starts(ROUND * STARTS, i))), loss, readings
    )
    curves = problem.run.train("weights", learner, steps)
    weight = on_rows(problem, averaged, torch.arange(len(log), device=problem.storage)).exp()
    return fits_from(problem, flow_sum(weight, log.reward, log.discount), curves)
