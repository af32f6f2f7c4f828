"""Everything measured about one policy's game, from which its interval and verdict follow."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deep_minmax.assessment.audit import audits
from deep_minmax.assessment.coverage import coverages
from deep_minmax.estimators.minimax import Game
from deep_minmax.fitting.last_layer import Solution
from deep_minmax.fitting.ratio import occupancy_ratio
from deep_minmax.learning.log import Log
from deep_minmax.learning.objectives import effective_share, flow_sum
from deep_minmax.learning.sampling import generator

SAMPLING_DRAWS = 128
_BUCKETS = 4096
_HIGH_QUANTILE = 0.95


@dataclass(frozen=True)
class Evidence:
    """Amounts are discounted returns in the log's reward units."""

    size: float  # The discounted sum of |r| on the policy's path: what errors are compared with.
    standard_error: float
    effective_episodes: float
    effective_sample_size: float
    replica_spread: float
    solve_shift: float  # From the trained critic's value to the linear game's.
    solve_trust: float  # The share of that move that was made.
    drift: float  # How far the estimate moved in the last quarter of training.
    audit: float
    audit_floor: float
    residual_size: float
    overfit: float
    neighbour_ratio: float
    start_ratio: float
    escape_chance: float
    coverage_constant: float  # C: the ratio stays below it on 95% of the policy's path.
    share_at_bound: float  # Of the policy's path, where the ratio exceeds the weight bound.
    reach: float  # The number of steps that matter.
    model_error: float  # Of the step model, or NaN if the game had no imagined rows.

    @property
    def is_table(self) -> bool:
        """Whether coverage was checked exactly, which leaves both distance ratios at 1."""
        return self.neighbour_ratio == self.start_ratio == 1


def gather(game: Game, weight_bound: float, starts: str) -> list[tuple[Evidence, list[float]]]:
    """Each policy's evidence, and draws of its sampling error. `starts` is "log", "env" or "given"."""
    problem = game.critics.problem
    log, unit, ratios = problem.log, problem.log.reward_unit, occupancy_ratio(problem).values
    # Every estimate on a log uses the same multipliers, which pairs their errors in a difference.
    multipliers = torch.randn(
        SAMPLING_DRAWS, _BUCKETS, generator=generator("multipliers"), dtype=torch.float64
    )
    found = []
    parts = zip(game.fits, game.solutions, ratios, audits(game), coverages(problem, ratios), strict=True)
    for fit, solutions, ratio, audit, coverage in parts:
        weight = torch.stack([each.block_weight for each in solutions]).mean(0)
        errors = unit * _independent_errors(log, solutions, starts, max(audit.overfit, 1))
        buckets = (torch.arange(len(errors)) % _BUCKETS).bincount(errors, _BUCKETS)
        values, curve = [each.value for each in solutions], fit.curves["value"]
        ordered = ratio.sort().values
        high = torch.searchsorted(ordered.cumsum(0, dtype=torch.float64)[:-1], _HIGH_QUANTILE * len(ratio))
        model_error = fit.diagnostics.get("model_error", math.nan)
        rows = float(np.mean([each.effective_rows for each in solutions]))
        if not math.isnan(model_error):  # The model learned from every row near the policy's path.
            rows = max(rows, len(log) * float(effective_share(ratio)))
        evidence = Evidence(
            size=max(abs(fit.value), unit * float(flow_sum(ratio, log.reward.abs(), log.flow_discount))),
            standard_error=float(errors.norm()),
            effective_episodes=min(len(weight) * float(effective_share(weight)), log.n_blocks),
            effective_sample_size=min(rows, len(log)),
            replica_spread=unit * float(np.std(values, ddof=1)) if len(values) > 1 else math.nan,
            solve_shift=unit * float(np.mean([each.shift for each in solutions])),
            solve_trust=float(np.mean([each.trust for each in solutions])),
            overfit=audit.overfit,
            drift=curve[-1] - curve[3 * (len(curve) - 1) // 4],
            audit=unit * audit.value,
            audit_floor=unit * audit.floor,
            residual_size=unit * audit.residual_size,
            neighbour_ratio=coverage.neighbour_ratio,
            start_ratio=coverage.start_ratio,
            escape_chance=coverage.escape_chance,
            coverage_constant=float(ordered[high]),
            share_at_bound=float((ratio * (ratio > weight_bound)).mean()),
            reach=log.reach,
            model_error=model_error,
        )
        found.append((evidence, (multipliers @ buckets).tolist()))
    return found


def _independent_errors(log: Log, solutions: list[Solution], starts: str, overfit: float) -> Tensor:
    """Terms that sum to the sampling error: one for each block, and one for each start drawn apart."""
    # A critic that has memorised some noise shows residuals that are too small.
    errors = overfit * torch.stack([each.block_error for each in solutions]).mean(0)
    values = torch.stack([each.start_values for each in solutions]).mean(0).double()
    from_starts = (values - values.mean()) / len(values)
    if starts == "log":
        return errors.index_add(0, log.block[log.step == 0].cpu(), from_starts)
    return torch.cat([errors, from_starts]) if starts == "env" else errors
