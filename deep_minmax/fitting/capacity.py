"""Whether a linear critic is enough, and whether a network does better, both judged on held-out episodes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from deep_minmax.core.randomness import derive_seed
from deep_minmax.fitting.bias import NOISE, Bias
from deep_minmax.fitting.critics import Critics, expected_inputs
from deep_minmax.fitting.fit import Evidence, Fit
from deep_minmax.fitting.linear import solve_linear
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.loop import Learner, by_step
from deep_minmax.learning.networks import Sign
from deep_minmax.learning.objectives import damping, minimax_loss
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.sampling import Order, thin, uniforms

STEPS, BATCH, LEARNING_RATE = 300, 256, 1e-2
SCORED_ROWS = 2**15
SIGNIFICANT = 3.0  # Standard errors.


class _Rows(NamedTuple):
    inputs: Tensor
    residual: Tensor


def beaten(problem: Problem, evidence: Sequence[Evidence], width: int) -> list[bool]:
    """For each policy's critic, whether a neural adversary that learns from half of the episodes wins on the
    other half. One that had to be shrunk far to be stable is beaten too. The evidence must have every row."""
    log, run, offset = problem.log, problem.run, problem.offsets(2)
    residual = torch.stack([each.residual for each in evidence]).repeat_interleave(2, 0).nan_to_num()
    residual = residual / residual.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-3)
    seeds = [derive_seed("adversary", run.seed, half) for half in range(2)] * len(evidence)
    adversary = Sign(seeds, [problem.input_size, width, width, 1]).to(run.device)
    halves = [log.base_density * own + 1e-12 for own in log.held_out(2)]
    order = Order(halves, STEPS, BATCH, "adversary", run.seed)

    def logged(rows: Tensor) -> _Rows:
        rows = rows.expand(2, -1).repeat(len(evidence), 1)
        inputs = problem.logged_inputs(rows, offset, log.time_left(rows))
        return _Rows(inputs, residual.gather(1, rows).to(run.device))

    def loss(rows: _Rows, _: int) -> Tensor:
        u = adversary(rows.inputs)
        return damping(u) - minimax_loss(u, rows.residual)

    learner = Learner(
        {"adversary": Player(adversary, LEARNING_RATE)},
        lambda i: _Rows(*map(by_step, logged(order(i)))),
        loss,
    )
    replace(run, checkpoints=None).train("adversary", learner, STEPS)
    rows, mass = thin(log.base_density, SCORED_ROWS, "scored", run.seed)
    with torch.no_grad():
        gains = torch.cat([adversary(x) * delta for x, delta in map(logged, rows.split(2**11))], 1)
    unseen = ~log.held_out(2)[:, rows]
    gains = (gains.to(log.storage).unflatten(0, (-1, 2)) * unseen * mass).sum(1)
    by_block = gains.new_zeros(len(gains), log.n_blocks).index_add_(1, log.block[rows], gains)
    error = (by_block - by_block.mean(-1, keepdim=True)).norm(dim=-1)
    wins = (by_block.sum(-1) > SIGNIFICANT * error).tolist()
    return [
        won or each.noise > 2 * float(each.errors.norm()) for won, each in zip(wins, evidence, strict=True)
    ]


def closer_fit(linear: Fit, neural: Fit, critics: Critics, k: int, density: Tensor) -> Fit:
    """Of a linear critic that was beaten, and policy k's network."""
    evidence = linear.evidence
    if evidence is None or (not neural.failure and _network_is_closer(critics, k, evidence, density)):
        return neural
    # The linear critic is known to miss something, and the network shows how much that could matter.
    # As the worse of the two, it can't do more than triple the variance.
    problem = critics.problem.only([k])
    gap = math.inf if neural.failure else (neural.value - linear.value) / problem.log.reward_unit
    from_network = min(abs(gap) / 4, 1.4 * float(evidence.errors.norm()))
    noise = math.hypot(evidence.noise, max(from_network, _moved_by(density, problem, evidence)))
    return replace(linear, evidence=replace(evidence, noise=noise))


def _moved_by(density: Tensor, problem: Problem, plain: Evidence) -> float:
    """How far beyond noise the linear value moves, with rows counted as the policy visits them.

    A class that holds Q gives the same answer under any weighting (Hausman's test).
    """
    if (weighted := solve_linear(problem, density).evidence) is None:
        return 0.0
    gap = float(weighted.start_values.mean() - plain.start_values.mean())
    noise = float(problem.log.block.cpu().bincount((weighted.errors - plain.errors).cpu()).norm())
    return Bias(gap, noise).beyond(NOISE)


@torch.no_grad()
def _network_is_closer(critics: Critics, k: int, linear: Evidence, density: Tensor) -> bool:
    """Both critics against one target, the mean of theirs: its own residual would favour the flatter one."""
    problem, log, replicas = critics.problem, critics.problem.log, critics.replicas
    assert linear.onward is not None
    gain = 0.0
    for replica, held_out in enumerate(log.held_out(replicas)):
        member = slice(k * replicas + replica, k * replicas + replica + 1)
        critic, offset = critics.network.members(member), critics.offset[member]
        rows, mass = thin(density * held_out + 1e-12, SCORED_ROWS // replicas, "closer", problem.run.seed)
        now = log.time_left(rows[None])
        then, uniform = None if now is None else now - 1, uniforms(rows.shape, log.storage, problem.run.seed)
        reward, discount = problem.outcome(rows[None], offset, then)
        listed = expected_inputs(problem, log.next_state[rows[None]], offset, uniform, then, draws=2)
        target = reward + discount * reduce(add, (critic.bounded(x) * chance for x, chance in listed))
        residual = (critic(problem.logged_inputs(rows[None], offset, now)) - target)[0].to(log.storage)
        apart = (target[0].to(log.storage) - log.reward[rows] - linear.onward[rows]) / 2
        apart = apart - mass @ apart  # A gap in level is in every target, and favours neither.
        gain += float(mass @ ((linear.residual[rows] - apart).square() - (residual + apart).square()))
    return gain > 0
