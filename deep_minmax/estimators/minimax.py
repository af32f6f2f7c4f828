"""Q̂ = argmin over Q of max over w of ℓ̂(w, Q), with w = m·u: an envelope times an adversary's sign."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deep_minmax.estimators.settings import Minimax
from deep_minmax.fitting.critics import Critics, fits_from, residual_of
from deep_minmax.fitting.imagination import can_imagine, imagine
from deep_minmax.fitting.last_layer import CAUTION, CAUTION_AFTER_IMAGINING, Solution, solve_last_layer
from deep_minmax.fitting.paths import STRETCH
from deep_minmax.fitting.problem import Batch, Fit, Problem
from deep_minmax.fitting.ratio import base_density, occupancy_ratio
from deep_minmax.learning.loop import Player
from deep_minmax.learning.networks import Sign, envelope
from deep_minmax.learning.objectives import damping, effective_share, minimax_loss
from deep_minmax.learning.sampling import generator, shuffled_grid

REPLICAS_FOR_INTERVALS = 2
FOLDS = 10  # For intervals, each replica trains without one of this many shares of the episodes.
ADVERSARY_RATE, ADVERSARY_MOMENTUM = 1e-3, 0.5
ADVERSARY_PERIOD = 5  # In the damped game it plays one step in this many.
IMAGINED_STEPS = 1 / 3  # Of the default steps: imagined rows span many, so values need fewer backups.
FEWEST_IMAGINED_STEPS = 1200
_ROWS_IN_READINGS = 1024
_AT_BOUND = 0.99


@dataclass(frozen=True)
class Game:
    """A finished game."""

    fits: list[Fit]
    critics: Critics
    sign: Sign
    solutions: list[list[Solution]]  # For each policy and replica. Empty without the exact solve.


def fit(settings: Minimax, problem: Problem) -> list[Fit]:
    return play(settings, problem).fits


def play(settings: Minimax, problem: Problem, for_intervals: bool = False) -> Game:
    log, run, bound = problem.log, problem.run, settings.weight_bound
    replicas = settings.replicas or (REPLICAS_FOR_INTERVALS if for_intervals else 1)
    if settings.envelope_share:
        m = envelope(occupancy_ratio(problem).values, base_density(log), settings.envelope_share, bound)
    else:
        m = torch.full_like(log.reward, bound).expand(len(problem.policies), -1)
    fold = torch.randperm(log.n_blocks, generator=generator("folds", run.seed)).to(problem.storage) % FOLDS

    def held_out(replica: int) -> Tensor:
        return (fold == replica % FOLDS)[log.block] & (for_intervals and log.n_blocks >= FOLDS)

    imagined, steps = None, settings.steps or round(IMAGINED_STEPS * log.default_steps)
    if settings.imagined_share and log.n_blocks >= FOLDS and can_imagine(log):
        imagined = imagine(problem, m, (fold == 0)[log.block], steps, replicas)
    n_imagined = min(round(settings.imagined_share * settings.batch), settings.batch - 1) if imagined else 0
    steps = settings.steps or (max(steps, FEWEST_IMAGINED_STEPS) if imagined else log.default_steps)
    critics = Critics(problem, settings.width, steps, settings.batch - n_imagined, replicas)
    critic = critics.network
    sizes = [problem.input_size, settings.adversary_width, settings.adversary_width, 1]
    sign = Sign(critics.seeds("sign"), sizes).to(run.device)
    slow_copy = critic.frozen_copy() if settings.damped else None
    batches = critics.batches(lambda k, replica: m[k] * ~held_out(replica))
    batches = imagined.added_to(batches, problem, n_imagined) if imagined and n_imagined else batches

    # Rows are drawn in proportion to m, so the mean of u·δ estimates ℓ̂(m·u, Q) up to m's mean.
    def loss(batch: Batch, step: int) -> Tensor:
        residual = residual_of(critic, slow_copy or critic, batch)
        total = damping(residual) if settings.damped else residual.new_zeros(())
        if settings.adversary and not (settings.damped and step % ADVERSARY_PERIOD):
            u = sign(batch.pair)
            total = total + minimax_loss(u.detach(), residual) - minimax_loss(u, residual.detach())
            total = total + damping(u) if settings.damped else total
        return total

    weights = _Weights(problem, critics, m, sign, bound)
    mean_m = m.mean(-1).repeat_interleave(replicas).to(run.device)

    def readings(batch: Batch, residual: Tensor) -> dict[str, Tensor]:
        return {"game_value": mean_m * minimax_loss(sign(batch.pair), residual)} | weights.readings()

    span = 1 + n_imagined / settings.batch * STRETCH / 2
    players = {
        "critic": critics.player(settings.learning_rate, slow_copy, span),
        "sign": Player(sign, ADVERSARY_RATE, ADVERSARY_MOMENTUM),
    }
    curves = critics.train(players, loss, batches, readings)

    caution = CAUTION_AFTER_IMAGINING if imagined else CAUTION
    solutions: list[list[Solution]] = [[] for _ in problem.policies]
    for member in range(len(critics.offset) if settings.exact_solve else 0):
        (k, replica), one = divmod(member, replicas), slice(member, member + 1)
        tests = sign.members(one).features if settings.adversary else None
        own = problem, critic.members(one), critics.offset[one]
        solutions[k].append(solve_last_layer(*own, m[k], held_out(replica), tests, replica, caution=caution))
        for observer in run.observers:
            observer.progress("Solving the last layers", member + 1, len(critics.offset))
    fits = fits_from(problem, critics.values(), curves)
    if imagined:
        fits = [replace(each, diagnostics={"model_error": imagined.model_error}) for each in fits]
    return Game([weights.describe(k, each) for k, each in enumerate(fits)], critics, sign, solutions)


class _Weights:
    """w on a fixed, uniform sample of the log."""

    def __init__(self, problem: Problem, critics: Critics, m: Tensor, sign: Sign, bound: float) -> None:
        grid = shuffled_grid(_ROWS_IN_READINGS, problem.storage, "weights", problem.run.seed)
        rows = (grid[0] * len(problem.log)).long().expand(len(critics.offset), -1)
        remaining = problem.time_left(rows, grid[0][grid[1]].float())
        self.inputs = problem.logged_inputs(rows, critics.offset, remaining)
        self.m = m[:, rows[0]].repeat_interleave(critics.replicas, 0).to(problem.run.device)
        self.sign, self.bound, self.replicas = sign, bound, critics.replicas

    @torch.no_grad()
    def values(self) -> Tensor:
        return self.m * self.sign.forward(self.inputs)

    def readings(self) -> dict[str, Tensor]:
        w = self.values()
        at_bound = (w.abs() >= _AT_BOUND * self.bound).float().mean(-1)
        return {"effective_sample_share": effective_share(w), "share_at_bound": at_bound}

    def describe(self, k: int, fit: Fit) -> Fit:
        w = self.values()[k * self.replicas : (k + 1) * self.replicas].flatten().cpu()
        if not w.isfinite().all():
            return fit
        reach = float(w.abs().max()) or self.bound
        counts, edges = torch.histogram(w, 41, range=(-reach, reach))
        return replace(fit, weight_histogram={"edges": edges.tolist(), "shares": (counts / len(w)).tolist()})
