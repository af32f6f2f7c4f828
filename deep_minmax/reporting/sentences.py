"""A result in plain words, for the terminal and the report."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from deep_minmax.results.comparisons import difference, erasing_strength, interval_held, interval_of
from deep_minmax.results.records import Estimate, Measured
from deep_minmax.results.result import Result
from deep_minmax.results.wording import number, percent, share, some, with_span

MEANINGS = {
    "supported": "the log covers what the policy does, and the interval is narrow",
    "weak": "the interval holds, but it is wide, or rests on the range of returns",
    "unsupported": "the log can't answer, so don't rely on the number",
    "unchecked": "intervals were off, so nothing checked the number",
    "failed": "the estimator gave no number",
}
UNCONFOUNDED = "This assumes that whoever made the logged choices acted only on what the log records."
GAPS_IN_ANSWER = 3


@dataclass(frozen=True)
class Answer:
    """The first screen."""

    action: str
    headline: str
    reasons: list[str]
    choice: list[str]  # The best of several policies, where the headline is about current practice.
    gaps: list[str]
    policy: str | None  # The one that the answer is about.
    cautious: bool = False  # Whether it is about that policy's cautious version.


def status(estimate: Estimate) -> str:
    return "failed" if estimate.failed else estimate.verdict or "unchecked"


def statuses(result: Result) -> set[str]:
    return {
        status(version) for each in result.estimates for version in (each, each.within_support) if version
    }


def quantity(result: Result) -> str:
    """What a value is."""
    if result.horizon == 1:
        return "reward per decision"
    within = f"over {result.horizon:,} steps" if result.horizon else "per episode"
    return f"total reward {within}" + ("" if result.gamma == 1 else f", discounted by {result.gamma} a step")


def answer(result: Result) -> Answer:
    best = result.recommendation()
    estimates = [row.estimate for row in result.ranking()]
    decision, policy = best.decision, (best.decision and best.decision.policy) or best.policy
    with_gaps = sorted((each for each in estimates if each.gaps), key=lambda each: each.policy != policy)
    gaps = [f"“{each.policy}”: {gap}" for each in with_gaps for gap in each.gaps[:1]]
    if (unshown := len(gaps) - GAPS_IN_ANSWER) > 0:
        gaps[GAPS_IN_ANSWER:] = [f"And {unshown} more of the policies. The report has each one's gaps."]
    if decision is None:
        return Answer("undecided", best.headline, best.reasons, [], gaps, policy)
    reasons = list(decision.reasons)
    if decision.policy is not None:
        chosen = result.estimate(decision.policy, within_support=decision.within_support)
        reasons += [*disagreement(chosen), *_harmed_groups(result, chosen)]
        reasons += sensitivity(result, chosen) or [UNCONFOUNDED]
    unsaid = [line for line in best.reasons[1:] if not any(line in reason for reason in reasons)]
    # Beside a cautious version that wins, the best of the rest is news only if it could win too.
    is_moot = decision.within_support and best.policy is not None and result.lift(best.policy).high < 0
    choice = [f"{best.headline}.", *unsaid] if best.policy and len(estimates) > 1 and not is_moot else []
    return Answer(decision.action, decision.headline, reasons, choice, gaps, policy, decision.within_support)


def warnings(result: Result) -> list[str]:
    """What casts doubt on every number."""
    check = result.self_check
    missed = check is not None and interval_held(check, result.logging_policy) is False
    return [*(current_practice(result)[-1:] if missed else []), *result.log.get("warnings", [])]


def doubts(estimate: Estimate) -> list[str]:
    """Why an estimate has its verdict, with each gap once."""
    reasons = [*filter(None, [estimate.failure]), *estimate.reasons]
    gaps = [str(gap) for gap in estimate.gaps if not any(str(gap) in reason for reason in reasons)]
    return list(dict.fromkeys(gaps + reasons))


def findings(result: Result, estimate: Estimate) -> list[str]:
    """Everything to say of one policy."""
    lines = doubts(estimate)
    if estimate.failed:
        return lines
    if estimate.escape_chance > 0 and not any("chance of going where" in line for line in lines):
        lines.append(f"Its chance of leaving what the log covers is {percent(estimate.escape_chance)}.")
    if (cautious := estimate.within_support) and not cautious.failed:
        current = result.logging_policy
        lift = f", a lift of {with_span(difference(cautious, current), '+')}" if current else ""
        lines.append(
            "Its cautious version, which follows current practice where the log can't vouch for it, is worth "
            f"{with_span(cautious)}{lift}. That estimate is {status(cautious)}."
        )
    return lines + disagreement(estimate) + sensitivity(result, estimate)


def disagreement(estimate: Estimate) -> list[str]:
    if math.isnan(estimate.disagreement):
        return []
    return [f"It would act differently on {share(estimate.disagreement)} of the logged decisions."]


def sensitivity(result: Result, estimate: Estimate) -> list[str]:
    """How much hidden confounding a lift can bear. Nothing where there is no lift to trust."""
    if result.logging_policy is None or status(estimate) == "unsupported":
        return []
    lift = difference(estimate, result.logging_policy)
    erasing, doubting = (erasing_strength(estimate, each) for each in (lift.value, lift.low))
    if not erasing > 1:
        return []
    opening = "Something that the log leaves out, and that swayed both the choices and the outcome, would"
    factor = (
        f"more than {max(estimate.confounding['strength']):.3g}" if math.isinf(erasing) else f"{erasing:.3g}"
    )
    doubt = f", and {doubting:.3g}-fold to put it in doubt" if 1 < doubting < math.inf else ""
    return [f"{opening} have to change a choice's odds {factor}-fold to erase the lift{doubt}."]


def assumptions(result: Result) -> list[str]:
    lines = [
        "Whoever made the logged choices acted only on what the log records. If they also knew something "
        "that bears on the outcome, a lift can be false, and no check of the log can show that.",
        "The log's columns hold what matters for what happens next. Episodes are independent, and future "
        "ones will be like the logged ones.",
        "The policies were not fitted or tuned on these episodes, or they look better than they are. "
        "data.split keeps episodes back for this.",
    ]
    if result.return_range:
        low, high = map(number, result.return_range)
        source = (
            "as you gave it"
            if result.config.get("return_range")
            else "judging by the log. Give return_range if it could be worse, or better"
        )
        lines.append(
            f"Where a policy leaves what the log covers, the rest is worth {low} to {high}, {source}."
        )
    return lines


def current_practice(result: Result) -> list[str]:
    """The logging policy's value and the self-check, where the result has them."""
    logged, check = result.logging_policy, result.self_check
    lines = []
    if logged:
        lines.append(
            f"Current practice, the policy that made the log, is worth {with_span(interval_of(logged))}, "
            f"by {logged.episodes:,} logged episodes."
        )
    if check and check.failed:
        lines.append(f"The self-check, an estimate of current practice, failed to run. {check.failure or ''}")
    elif check:
        outcome = {
            True: ", which agrees with the logged episodes",
            False: ". That misses what the logged episodes earned, so the other estimates may be off too",
            None: "",
        }[interval_held(check, logged)]
        lines.append(
            f"As a self-check, the same method puts current practice at {with_span(check)}{outcome}."
        )
    return lines


def scores(result: Result, estimator: str) -> str:
    """How the estimates did against the rollouts. Empty without rollouts."""
    found = result.scores(estimator)
    parts = [f"{key} {value:.2f}" for key, value in found.items() if key.startswith("regret")]
    if math.isfinite(found.get("spearman", math.nan)):
        parts.insert(0, f"Spearman {found['spearman']:.2f}")
    if math.isfinite(found.get("relative_error", math.nan)):
        parts.insert(0, f"relative error {found['relative_error']:.1%}")
    held = [row.interval_held for row in result.ranking(estimator) if row.interval_held is not None]
    if held:
        parts.append(f"{sum(held)} of {len(held)} intervals held")
    return f"Against rollouts: {', '.join(parts)}." if parts else ""


def measured(value: Measured) -> str:
    """A mean ± one standard error."""
    error = "" if math.isnan(value.standard_error) else f" ± {number(float(f'{value.standard_error:.2g}'))}"
    return number(value.value) + error


def facts(summary: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A log's summary as labelled lines, without its notes and warnings."""
    for key, value in summary.items():
        label = f"{prefix}{key}" if prefix else key.replace("_", " ").capitalize()
        if value is None or (not prefix and key in ("notes", "warnings")):
            continue
        if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
            yield from facts(value, f"{label}: ")
        else:
            yield label, _fact(value)


def _fact(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_fact(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_fact, value))
    return number(value) if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def _harmed_groups(result: Result, estimate: Estimate) -> list[str]:
    column = f"{by}: " if (by := result.config.get("by")) else ""
    harmed = [group.label for group in estimate.subgroups if group.high < 0]
    return [f"It does worse than current practice in some groups ({column}{some(harmed)})."] if harmed else []
