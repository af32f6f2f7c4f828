"""Current practice: the logging policy's value, and the self-check that comes with it."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from deep_minmax.assessment.audit import sampling_terms
from deep_minmax.assessment.support import Support, support
from deep_minmax.core.names import digest
from deep_minmax.estimators.minimax import play
from deep_minmax.estimators.settings import Minimax
from deep_minmax.fitting.bias import Bias, by_block
from deep_minmax.fitting.choices import Choices
from deep_minmax.fitting.linear import solve_closed_form
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.checkpoints import load_tensors, save_tensors
from deep_minmax.learning.log import Log
from deep_minmax.learning.run import Run

NAME = "current practice"
NEGLIGIBLE = 1e-3  # Of the discounted weight, left where time limits cut the episodes.
# The self-check fails beyond this many standard errors, and this share of a typical return. Off a table,
# a log that mixes several policies gives a few percent, and that does no harm to an estimate.
SIGNIFICANT, MATERIAL_ON_A_TABLE, MATERIAL = 3.0, 0.01, 0.05
NO_BIAS = Bias(0.0, 0.0)


@dataclass(frozen=True)
class Practice:
    """In scaled units."""

    value: float  # The logged returns, continued past time limits by the critic.
    terms: Tensor  # Of its sampling error, by block.
    support: Support = field(default_factory=Support)
    own_value: float | None = None  # From the critic of the log's own next actions (SARSA).
    discrepancy: Bias = NO_BIAS  # Of that critic's value from the logged returns.
    self_check_bias: float = 0.0  # Its size, if the self-check failed.
    allowance: float = 0.0  # The largest discrepancy that passes.
    tail_doubt: float = 0.0  # How far off the critic's part of the value may be.


def current_practice(log: Log, run: Run, lowest: float, checks: bool) -> Practice:
    """Without `checks`, the critic is fitted only if time limits leave something for it to add."""
    if run.cache is None:
        return _measured(log, run, lowest, checks)
    file = run.cache(f"practice-{digest(repr((run.scope, lowest, checks)))}.safetensors")
    if not file.exists():
        found = _measured(log, run, lowest, checks)
        numbers = vars(found) | {"support": (found.support.escape_chance, found.support.worst_value)}
        save_tensors(file, NAME, {"terms": found.terms}, numbers=numbers | {"terms": None})
    tensors, details = load_tensors(file, NAME)
    stored = details["numbers"] | tensors
    return Practice(
        **stored | {"support": Support(*stored["support"]), "discrepancy": Bias(*stored["discrepancy"])}
    )


def _measured(log: Log, run: Run, lowest: float, checks: bool) -> Practice:
    first = (log.step == 0).nonzero()[:, 0]
    weight = log.gamma ** log.step.double() * (log.step < (log.horizon or math.inf)) / max(len(first), 1)
    rows, is_last = torch.arange(len(log), device=log.storage), log.step.roll(-1) != log.step + 1
    left = weight * (log.cut & is_last) * (log.step + 1 < (log.horizon or math.inf))

    def measured(earned: Tensor) -> tuple[float, Tensor]:
        value = float(earned.sum())
        episode = torch.tensor(log.data.episode)
        starts = (episode.diff(prepend=episode[:1] - 1) > 0).nonzero()[:, 0].to(log.storage)
        returns = episode.bincount(earned.cpu())
        return value, by_block(log, starts, returns - returns.mean())

    value, terms = measured(weight * log.reward)
    is_cut = float(left.sum()) > NEGLIGIBLE
    if not len(first) or not (checks or is_cut):
        return Practice(value, terms)
    own_starts = replace(log, starts=log.state[first], start_rows=log.data.starts)
    problem = Problem(
        own_starts, (), Choices.logged(log, run), replace(run, estimator="self-check", policies=[NAME])
    )
    fit = solve_closed_form(problem)
    if (evidence := fit.evidence) is None or evidence.onward is None:
        # With no critic, all that is cut off is unknown.
        return Practice(value, terms, Support(float(left.sum()), value + float(left.sum()) * lowest))
    value, terms = measured(weight * log.reward + left * evidence.onward)
    fitted = sampling_terms(own_starts, evidence, "log")
    # What the critic adds has the error of its own rows, by the share of its weight that lies past the cuts.
    beyond = by_block(log, rows, (evidence.weight - weight) * evidence.residual)
    discrepancy = Bias(log.scaled(fit.value) - value, float((beyond - beyond.mean()).norm()))
    size = max(abs(value), float(log.reward.std(correction=0)) * log.life)
    least = size * (MATERIAL_ON_A_TABLE if log.is_table else MATERIAL)

    def allowance(bias: Bias) -> float:
        return max(SIGNIFICANT * bias.standard_error, least)

    def failure(bias: Bias) -> float:
        return abs(bias.value) * (abs(bias.value) > allowance(bias))

    covered = support(problem, evidence, solve_closed_form, lowest) if checks and is_cut else Support()
    if failure(discrepancy) and not log.is_table:
        # What a log hides looks like what a linear critic can't express, so a network has the last word.
        settings = Minimax(steps=log.default_steps // 4, envelope_share=0.0, policy_inputs=False)
        [neural] = play(settings, replace(problem, policy_inputs=False)).fits(always_evidence=True)
        if (own := neural.evidence) is not None:
            logged = weight[own.rows] * len(log) / len(own.rows)
            noise = Bias.of(log, own.rows, logged, (logged - own.weight) * own.residual).standard_error
            fit, discrepancy = neural, Bias(float(logged @ own.residual.double()), noise)
            value = log.scaled(fit.value) - discrepancy.value if is_cut else value
    terms = max(terms, fitted, key=lambda each: float(each.norm())) if is_cut else terms
    doubt = discrepancy.beyond(SIGNIFICANT) * min(2 * float(left.sum()), 1)
    return Practice(
        value,
        terms,
        covered,
        log.scaled(fit.value),
        discrepancy,
        failure(discrepancy),
        allowance(discrepancy),
        doubt,
    )
