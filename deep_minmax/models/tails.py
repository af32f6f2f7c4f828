"""What a policy does far more often than held-out logged episodes do."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

FEWEST_ROWS = 3  # In a tail.
EDGE = 10  # A gap has soft edges. Once one is found, a tail this many times as large counts too.
PAST_THE_RANGE = 0.05  # Of a column's logged range. So far past it, no model's score means anything.


class Rule(NamedTuple):
    tail: float  # The share of held-out logged rows that count as "almost never".
    tolerance: float  # A policy may go there this many times as often as the log. Twice that is all unknown.


def unknown_share(rate: Tensor, logged_rate: Tensor | float, rule: Rule) -> Tensor:
    return (rate / (rule.tolerance * logged_rate) - 1).clamp(0, 1)


@dataclass(frozen=True)
class Tail:
    """Where a score is higher than on nearly all held-out logged rows."""

    rule: Rule
    thresholds: tuple[float, float]  # Of the tail, and of its edge.
    logged_rates: tuple[float, float]  # In the tail, and in the edge alone.
    shares: tuple[float, float] = (0.0, 0.0)  # Of one policy's visits to each, the part that is unknown.

    @classmethod
    def of(cls, logged: Tensor, rule: Rule) -> Self:
        size = len(logged)
        count = min(max(round(rule.tail * size), FEWEST_ROWS), size - 1)
        edge = max(min(EDGE * count, size // 10), count)
        highest = logged.nan_to_num(torch.inf).topk(edge + 1).values
        thresholds = float(highest[count]), float(highest[edge])
        return cls(rule, thresholds, ((count + 1) / size, (edge - count) / size))

    def seen_by(self, scores: Tensor, mass: Tensor, path: Tensor | None = None) -> Self:
        """For a policy whose steps have these scores, with masses that sum to 1.

        Steps that are a sample give their `path`, so that a stray path or two isn't taken for a gap.
        """
        rate, with_edge = ((mass * (scores > threshold)).sum() for threshold in self.thresholds)
        noise = 0 if path is None else path.bincount(mass * (scores > self.thresholds[0])).norm()
        share = float(unknown_share(rate - 2 * noise, self.logged_rates[0], self.rule))
        # The edge has logged rows, so only a clear excess over their rate counts.
        edge_rate = max(float(with_edge - rate), 1e-12)
        excess = max(1 - self.rule.tolerance / 2 * self.logged_rates[1] / edge_rate, 0)
        return replace(self, shares=(share, share * excess))

    def marks(self, scores: Tensor) -> Tensor:
        in_edge = self.shares[1] * (scores > self.thresholds[1])
        return torch.where(scores > self.thresholds[0], self.shares[0], in_edge)
