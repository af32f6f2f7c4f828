"""The game's last move: with the hidden layers fixed, it is linear, and is solved exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from deep_minmax.core.hardware import chunk_rows
from deep_minmax.fitting.critics import at_starts, expected_inputs, start_values
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.exact import LinearGame, regularized
from deep_minmax.learning.networks import Critic
from deep_minmax.learning.objectives import bellman_residual
from deep_minmax.learning.sampling import thin, uniforms

FEWEST_ROWS, MOST_ROWS = 2**17, 2**19
# The pull towards the trained critic, over reach². The slowest mode of the game has curvature 1/reach².
PULL = 0.1
# The move is made by (Σw / Σ|w|) to this power. A critic that has seen imagined rows has more to lose.
CAUTION, CAUTION_AFTER_IMAGINING = 2, 8


@dataclass(frozen=True)
class Solution:
    """One critic's outcome, in the log's `reward_unit`, and what intervals need to know of it."""

    value: float
    shift: float  # From the trained critic's value to the linear game's.
    trust: float  # The share of that move that was made.
    start_values: Tensor  # [n_starts]
    # The estimate is a weighted sum of rewards. These are its weights, and their products with −δ.
    block_weight: Tensor  # [blocks]
    block_error: Tensor  # [blocks]
    effective_rows: float
    # The rows of the game, for the audit.
    rows: Tensor
    remaining: Tensor | None
    mass: Tensor
    held_out: Tensor
    residual: Tensor  # Of the critic that never saw the held-out rows.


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
    held_out: Tensor,
    more_tests: Callable[[Tensor], Tensor] | None = None,
    replica: int = 0,
    pull: float = PULL,
    caution: float = CAUTION,
) -> Solution:
    """Move one critic's last layer to the min-max point, against weights `density` [N] times any linear
    function of its own features and of `more_tests`. The higher `caution`, the less of the way it goes."""
    log, device, key = problem.log, problem.run.device, ("last layer", problem.run.seed, replica)
    rows, mass = thin(density, min(max(len(log) // 3, FEWEST_ROWS), MOST_ROWS), *key)
    if log.horizon is not None:  # Each row stands for every time, so a small log is read at several.
        rows, mass = (each.repeat(max(1, FEWEST_ROWS // len(each))) for each in (rows, mass))
    order = held_out[rows].to(torch.uint8).argsort(stable=True)
    rows, mass = rows[order], (mass[order] / mass.sum()).to(device)
    uniform = uniforms((2, len(rows)), problem.storage, *key)
    remaining = problem.time_left(rows, uniform[1])
    theta, seen, size = critic.last_layer()[0], int((~held_out[rows]).sum()), chunk_rows(device)
    spans = [slice(i, min(i + size, seen)) for i in range(0, seen, size)]
    n_seen = len(spans)
    spans += [slice(i, i + size) for i in range(seen, len(rows), size)]

    parts, games, spread = [], [], theta.new_zeros(len(theta), len(theta), dtype=torch.float64)
    for span in spans:
        own, now = rows[None, span], None if remaining is None else remaining[None, span]
        x, then = problem.logged_inputs(own, offset, now), None if now is None else now - 1
        listed = expected_inputs(problem, log.next_state[own], offset, uniform[0, span], then, draws=1)
        basis, onward = critic.basis(x)[0], reduce(add, (critic.basis(z)[0] * p.T for z, p in listed))
        reward, discount = log.reward[own[0]].to(device), log.discount[own[0]].to(device)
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
    penalty = pull / log.reach**2 * regularized((game.gram[: len(theta), : len(theta)] + spread) / 2)
    response = game.response(penalty)
    change, blind_change = (
        (response @ game.imbalance).float(),
        reduce(add, games[:n_seen]).solve(penalty).float(),
    )
    at_start = reduce(add, (part.sum(1)[0] for part in at_starts(problem, offset, critic.basis))) / len(
        log.starts
    )
    direction = -(at_start.double() @ response).float()
    weight = mass * torch.cat([part.tests @ direction for part in parts])
    # d^π/ρ is never negative. Weights that cancel each other show that these features can't express it.
    trust = float((weight.sum() / weight.abs().sum()).nan_to_num().clamp(0, 1) ** caution)
    residual, blind_residual = (
        torch.cat([part.residual + part.differences @ each for part in parts])
        for each in (trust * change, trust * blind_change)
    )
    critic.set_last_layer((theta + trust * change)[None])
    values = start_values(problem, critic, offset)[0].cpu()
    block = log.block[rows].cpu()
    return Solution(
        value=float(values.mean()),
        shift=float(at_start @ change),
        trust=trust,
        start_values=values,
        block_weight=block.bincount(weight.abs().cpu().double(), log.n_blocks),
        block_error=block.bincount(-(weight * residual).cpu().double(), log.n_blocks),
        effective_rows=float(weight.abs().sum().square() / weight.square().sum()),
        rows=rows,
        remaining=remaining,
        mass=mass.to(problem.storage),
        held_out=held_out[rows],
        residual=blind_residual.to(problem.storage),
    )
