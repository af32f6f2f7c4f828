"""A neural critic's last move: with its hidden layers fixed the game is linear, and LSTD solves it."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_minmax.core.hardware import chunk_rows
from deep_minmax.fitting.critics import at_starts, expected_inputs, start_values
from deep_minmax.fitting.fit import Evidence
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.basis import CLOCK_COLUMNS, clock
from deep_minmax.learning.exact import LinearGame, regularized
from deep_minmax.learning.networks import Critic, time_inputs
from deep_minmax.learning.objectives import bellman_residual
from deep_minmax.learning.sampling import thin, uniforms

FEWEST_ROWS, MOST_ROWS = 2**16, 2**18
# Towards the trained critic, in units of the curvature of the game's slowest mode: 1/(effective horizon)².
PULL = 0.1


class _Part(NamedTuple):
    tests: Tensor
    differences: Tensor
    residual: Tensor


@torch.no_grad()
def solve_last_layer(
    problem: Problem,
    critic: Critic,
    offset: Tensor,
    density: Tensor,
    ratio: Tensor | None = None,
    more_tests: Callable[[Tensor], Tensor] | None = None,
    pull: float = PULL,
    moves: bool = True,
) -> Evidence:
    """Move one critic's last layer to the min-max point, against weights `density` [N] times any linear
    function of its own features and of `more_tests`.

    True weights are never negative. So given a learned `ratio` [N] to fall back on, the critic goes only
    (Σw / Σ|w|)² of the way: less, the more the game's weights cancel each other.
    """
    log, device, key = problem.log, problem.run.device, ("last layer", problem.run.seed)
    rows, mass = thin(density, min(max(len(log) // 6, FEWEST_ROWS), MOST_ROWS), *key)
    rows, mass = rows[mass > 0], mass[mass > 0]
    if log.horizon is not None:  # Each row stands for every time, so a small log is read at several.
        times = max(1, min(FEWEST_ROWS // len(rows), log.horizon))
        rows, mass = rows.repeat(times), mass.repeat(times)
    uniform = uniforms((2, len(rows)), problem.storage, *key)
    remaining, mass = problem.time_left(rows, uniform[1]), (mass / mass.sum()).to(device)
    theta = pad(critic.last_layer()[0], (0, CLOCK_COLUMNS))

    def with_clock(basis: Tensor, state: Tensor, left: Tensor | None) -> Tensor:
        time = clock(log.state_step[state])
        if left is not None and log.horizon is not None:  # Like the critic, it is 0 when time is up.
            time = time * time_inputs(left[0], log.gamma, log.horizon)[:, -1:]
        return torch.cat([basis, time.to(device)], -1)

    parts, games, spread = [], [], theta.new_zeros(len(theta), len(theta), dtype=torch.float64)
    for first in range(0, len(rows), chunk_rows(device)):
        span = slice(first, first + chunk_rows(device))
        own, now = rows[None, span], None if remaining is None else remaining[None, span]
        x, then = problem.logged_inputs(own, offset, now), None if now is None else now - 1
        listed = expected_inputs(problem, log.next_state[own], offset, uniform[0, span], then, draws=1)
        basis = with_clock(critic.basis(x)[0], log.state[own[0]], now)
        onward = reduce(add, (critic.basis(z)[0] * p.T for z, p in listed))
        onward = with_clock(onward, log.next_state[own[0]], then)
        reward, discount = (each[0] for each in problem.outcome(own, offset, then))
        next_q = onward @ theta
        bounded = next_q.clamp(critic.low, critic.high)
        residual = bellman_residual(basis @ theta, reward, discount, bounded)
        discount = discount * (bounded == next_q)  # A bootstrap held at the bound doesn't move with θ.
        tests = basis if more_tests is None else torch.cat([basis, more_tests(x)[0]], 1)
        parts.append(_Part(tests, basis.addcmul(discount[:, None], onward, value=-1), residual))
        games.append(LinearGame.on(mass[span], *parts[-1]))
        # The pull is measured where π goes too, so that the solve can't move Q freely off the log.
        spread += (8 * mass[span][::8, None] * onward[::8]).T @ onward[::8]

    game = reduce(add, games)
    metric = regularized((game.gram[: len(theta), : len(theta)] + spread) / 2)
    response = game.response(pull / log.steps_that_matter**2 * metric)
    staying = problem.staying(offset[0] + log.starts).to(device).split(chunk_rows(device))
    starting = zip(staying, at_starts(problem, offset, critic.basis), strict=True)
    at_start = reduce(add, (share @ basis[0] for share, basis in starting)) / len(log.starts)
    direction = -(pad(at_start, (0, CLOCK_COLUMNS)).double() @ response).float()
    weight, trust = mass * torch.cat([part.tests @ direction for part in parts]), 1.0
    if ratio is not None:
        trust = moves * float((weight.sum() / weight.abs().sum()).nan_to_num().clamp(0, 1) ** 2)
        learned = mass * (ratio[rows] / density[rows]).to(device)
        ended = 1 - log.flow_discount[rows] * problem.staying(offset[0] + log.next_state[rows])
        weight = trust * weight.nan_to_num() + (1 - trust) * learned / (learned @ ended.to(device))
    change = trust * (response @ game.imbalance).float()
    residual = torch.cat([part.residual + part.differences @ change for part in parts])
    critic.set_last_layer((theta + change)[None, :-CLOCK_COLUMNS])  # The clock is 0 at the start.
    starts = start_values(problem, critic, offset)[0].to(problem.storage)
    return Evidence(rows, weight.to(problem.storage), residual.to(problem.storage), starts)
