"""The occupancy ratio d^π/ρ, learned from the flow equation, or from a model's paths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import chunk_rows, matmul_precision
from deep_minmax.core.randomness import derive_seed
from deep_minmax.fitting.paths import Paths
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import ROUND, Learner, by_step
from deep_minmax.learning.networks import LogRatio, pair_inputs
from deep_minmax.learning.objectives import flow_loss
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.sampling import Order, generator, resample, sample_rows, shuffled_grid, uniforms

WIDTH = 64
BATCH = 256
STARTS = 32  # In each batch.
LEARNING_RATE = 2e-3
ROUNDS_PER_POOL = 8
POOL_SHARE = 0.7  # Of the rows drawn by the ratio so far. The rest give every row a chance.
# A deterministic policy's action is never logged exactly, so its ratio exists only once it is blurred.
ACTION_BLUR = 0.1
PATH_STEPS, PATH_LEARNING_RATE, PATH_ROWS = 300, 1e-2, 2**15


@dataclass(frozen=True)
class Ratio:
    network: LogRatio
    values: Tensor  # [N] on the logged rows, with mean 1.
    log_scale: Tensor  # With values = exp(network − log_scale).

    def of_policy(self, k: int) -> "Ratio":
        """From a stack of them."""
        return Ratio(self.network.members(slice(k, k + 1)), self.values[k], self.log_scale[k])


class _Sides(NamedTuple):
    inputs: Tensor  # Logged pairs, then as many of the paths'.


class _Flow(NamedTuple):
    inputs: Tensor  # Logged pairs, then their successors, then starts.
    log_density: Tensor
    discount: Tensor


def check_infinite_horizon(log: Log) -> None:
    if log.horizon is not None:
        raise InputError("Estimators that average with d^π/ρ have no finite horizon. Use minimax or fqe.")


@torch.no_grad()
def on_rows(problem: Problem, network: LogRatio, rows: Tensor) -> Tensor:
    """Each policy's network on the same logged rows. [K, len(rows)]."""
    offset = problem.offsets()
    values = problem.log.reward.new_empty(len(offset), len(rows))
    size = max(256, chunk_rows(problem.run.device) // len(offset))
    for part, out in zip(rows.split(size), values.split(size, 1), strict=True):
        out.copy_(network(problem.logged_inputs(part.expand(len(offset), -1), offset)))
    return values


def occupancy_ratios(problem: Problem) -> list[Ratio]:
    """One for each policy. They are fitted once, whichever estimators ask."""
    keys = [("ratio", problem.policy_inputs, name) for name in problem.run.policies]
    if not all(key in problem.shared for key in keys):
        fitted = _fit(problem)
        problem.shared.update({key: (fitted, k) for k, key in enumerate(keys)})
    found: list[tuple[Ratio, int]] = [problem.shared[key] for key in keys]
    return [each.of_policy(k) for each, k in found]


def path_ratios(problem: Problem, paths: Sequence[Paths]) -> list[Ratio]:
    """With draws from d^π at hand, the ratio is the odds of a classifier that tells them from the log."""
    log, run, offset, network = problem.log, problem.run, problem.offsets(), _new_network(problem)
    order = Order([torch.ones_like(log.reward)], PATH_STEPS, BATCH // 2, "path ratio", run.seed)

    def drawn(own: Paths) -> Tensor:
        rows = sample_rows(own.weight.flatten(), PATH_ROWS, "path ratio", run.seed)
        parts = own.state, own.action, own.policy_mean
        state, action, mean = (each.flatten(0, 1)[rows].to(log.storage) for each in parts)
        action = _blurred(log, action[None], generator("path ratio", run.seed))[0]
        return pair_inputs(state, action, mean if problem.policy_inputs else None).to(run.device)

    imagined = torch.stack([drawn(each) for each in paths])

    def draw(index: int) -> _Sides:
        logged = problem.logged_inputs(order(index).expand(len(offset), -1), offset)
        rows = (torch.arange(logged.shape[1], device=run.device) + index * logged.shape[1]) % PATH_ROWS
        return _Sides(torch.cat([by_step(logged), by_step(imagined[:, rows])], 2))

    def loss(sides: _Sides, _: int) -> Tensor:
        logged, own = network(sides.inputs).chunk(2, -1)
        return (softplus(logged) + softplus(-own)).mean(-1)

    run.train("path ratio", Learner({"ratio": Player(network, PATH_LEARNING_RATE)}, draw, loss), PATH_STEPS)
    fitted = _on_the_log(problem, network)
    return [fitted.of_policy(k) for k in range(len(paths))]


def _new_network(problem: Problem) -> LogRatio:
    offset = problem.offsets()
    sizes = [problem.logged_inputs(offset * 0, offset).shape[-1], WIDTH, WIDTH, 1]
    return LogRatio([derive_seed("ratio", problem.run.seed)] * len(offset), sizes).to(problem.run.device)


def _blurred(log: Log, action: Tensor, source: torch.Generator) -> Tensor:
    """[K, ..., A], with the same noise for every policy."""
    if log.is_discrete:
        return action
    blur = ACTION_BLUR * torch.randn(action.shape[1:], generator=source).to(log.storage)
    return (action + blur).clamp(*log.once("action range", lambda: log.action.aminmax(dim=0)))


def _on_the_log(problem: Problem, network: LogRatio) -> Ratio:
    with matmul_precision(problem.run.reduced_precision):  # Weights need no more than they were trained with.
        values = on_rows(problem, network, torch.arange(len(problem.log), device=problem.storage)).exp_()
    scale = values.mean(-1)
    return Ratio(network, values.div_(scale[:, None]), scale.log())


def _fit(problem: Problem) -> Ratio:
    """All policies' ratios, stacked."""
    log, run, storage = problem.log, problem.run, problem.storage
    offset, base, discount = problem.offsets(), log.base_density, log.flow_discount
    size, count = len(offset), ROUND * BATCH
    network = _new_network(problem)
    pool = offset.new_zeros(size, ROUNDS_PER_POOL * count)
    pool_density = base.new_zeros(pool.shape)

    def refill(index: int) -> None:
        grid = shuffled_grid(pool.shape[1], storage, "ratio pool", run.seed, index)
        candidates = resample(base, grid)
        lift = (on_rows(problem, network, candidates) - base[candidates].log()).softmax(-1) * len(candidates)
        lift = POOL_SHARE * lift.nan_to_num(1) + 1 - POOL_SHARE
        for k in range(size):
            chosen = resample(lift[k], grid)
            pool[k], pool_density[k] = candidates[chosen], (lift[k] * base[candidates])[chosen]

    def draw(index: int) -> _Flow:
        if index % ROUNDS_PER_POOL == 0:
            refill(index)
        part = slice(index % ROUNDS_PER_POOL * count, (index % ROUNDS_PER_POOL + 1) * count)
        rows, source = pool[:, part], generator("ratio round", run.seed, index)
        picks = torch.randint(len(log.starts), (ROUND, STARTS), generator=source).to(storage)
        onward = log.next_state[rows].view(size, ROUND, BATCH)
        states = torch.cat([onward, log.starts[picks].expand(size, -1, -1)], -1)
        uniform = uniforms(states.shape[1:], storage, index, run.seed)
        action = _blurred(log, problem.choices.draw(offset[..., None] + states, uniform), source)
        logged = problem.logged_inputs(rows, offset).unflatten(1, (ROUND, BATCH))
        return _Flow(
            torch.cat([logged, problem.inputs(states, action, offset[..., None])], 2).transpose(0, 1),
            by_step(pool_density[:, part].log().to(run.device)),
            by_step(discount[rows].to(run.device)),
        )

    def loss(flow: _Flow, _: int) -> Tensor:
        here, onward, start = network(flow.inputs).split([BATCH, BATCH, STARTS], -1)
        return flow_loss(here, flow.log_density, flow.discount, onward, start)

    players = {"ratio": Player(network, LEARNING_RATE)}
    learner = Learner(players, draw, loss, memory={"pool": pool, "pool_density": pool_density})
    stage = "ratio" if problem.policy_inputs else "plain ratio"
    # Estimators share a policy's ratio, and so its checkpoint, unless they end its episodes at their marks.
    owner = "" if problem.choices.staying is None else run.estimator
    replace(run, estimator=owner).train(stage, learner, max(400, log.default_steps // 8))
    return _on_the_log(problem, network)
