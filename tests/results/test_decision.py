import math
from dataclasses import replace

import numpy as np
import pytest

from deep_minmax.core.errors import InputError
from deep_minmax.results.comparisons import interval_held
from deep_minmax.results.result import Estimate, Gap, Measured
from deep_minmax.results.wording import with_span
from tests.made_up import clinic, estimate, result

Z = 1.959964
EXACT = Measured(10.0, 0.0, 1000)


def leaving(policy, value, below, above=0.0, verdict="weak", sampling=1.0, **fields):
    margins = {"sampling": sampling, "fitting": 0.0, "coverage": max(below, above)}
    interval = value - below - sampling, value + above + sampling
    unknown = {"unknown_below": below, "unknown_above": above, "escape_chance": 0.1}
    return Estimate(policy, "minimax", value, *interval, verdict, margins=margins, **unknown, **fields)


def decision(*estimates, current=EXACT):
    return result(*estimates, logging_policy=current).recommendation().decision


def ends(interval):
    return interval.value, interval.low, interval.high


def test_the_lift_cancels_the_luck_that_it_shares_with_the_logged_returns():
    policy = estimate("a", 12.0, margins={"sampling": 5.0, "fitting": 0.0}, sampling_draws=[1, -1, 1, -1])
    for draws, margin in [([2, -2, 2, -2], 1), ([1, 1, -1, -1], math.sqrt(41)), ([], math.sqrt(41))]:
        lift = result(policy, logging_policy=Measured(10.0, 4 / Z, 9, draws)).lift("a")
        assert ends(lift) == pytest.approx((2, 2 - margin, 2 + margin), abs=1e-5)


def test_unknown_parts_add_on_their_own_sides():
    both = result(
        leaving("a", 20.0, below=8, above=1, sampling=3),
        leaving("b", 10.0, below=2, above=16, sampling=4),
        logging_policy=Measured(10.0, 0.0, 9, unknown_below=0.5, unknown_above=4),
    )
    assert ends(both.difference("a", "b")) == (10, 10 - 8 - 16 - 5, 10 + 1 + 2 + 5)
    assert ends(both.lift("a")) == (10, 10 - 8 - 4 - 3, 10 + 1 + 0.5 + 3)
    assert both.ranking()[0].chance_of_beating_logging == 0.5


def test_a_lift_is_no_surer_than_its_interval_and_stays_in_the_range_of_returns():
    widened = replace(leaving("a", 15.0, below=1, above=30), low=2.0, high=20.0)
    assert ends(result(widened, logging_policy=EXACT).lift()) == (5, -8, 10)
    assert decision(widened).action == "keep"


def test_without_current_practice_there_is_no_lift_and_no_decision():
    alone = result(estimate("a", 1.0))
    with pytest.raises(InputError, match="no value for current practice"):
        alone.lift("a")
    assert math.isnan(alone.sensitivity("a"))
    assert alone.recommendation().decision is None
    assert decision(Estimate("a", "minimax", 20.0)) is None


def test_what_time_limits_hide_is_no_miss():
    assert interval_held(estimate("a", 15.0), replace(EXACT, unknown_above=4.5)) is True
    assert interval_held(estimate("a", 15.0), replace(EXACT, unknown_below=4.5)) is False


@pytest.mark.parametrize(("lift", "strength"), [(-1, 1), (0.5, 2**0.5), (1, 2), (2, 4), (3.1, math.inf)])
def test_sensitivity_is_where_the_bound_reaches_the_lift(lift, strength):
    bounds = {"strength": [1, 2, 8], "below": [0, 1, 3], "above": [0, 9, 9]}
    found = result(
        estimate("a", 10 + lift, confounding=bounds), estimate("b", 10 + lift), logging_policy=EXACT
    )
    assert found.sensitivity("a") == pytest.approx(strength)
    assert math.isnan(found.sensitivity("b"))


def test_a_sound_policy_beats_a_slightly_higher_one_that_may_leave_the_log():
    sound = estimate("sound", 99.0)
    answer = result(leaving("bold", 100.0, below=20), sound).recommendation()
    assert (answer.policy, answer.tied_with) == ("sound", ["bold"])
    assert "may leave what the log covers and do worse: bold" in answer.reasons[1]
    assert result(leaving("bold", 130.0, below=20), sound).recommendation().policy == "bold"
    assert result(leaving("near", 100.0, 1.5, verdict="supported"), sound).recommendation().policy == "near"


def test_a_cautious_version_can_be_the_decision_but_not_the_recommendation():
    answer = clinic().recommendation()
    assert answer.policy == "severe only"
    assert (answer.decision.action, answer.decision.policy) == ("switch", "treat everyone")
    assert answer.decision.within_support
    assert answer.decision.lift == clinic().lift("treat everyone", within_support=True)


@pytest.mark.parametrize(
    ("policy", "current", "words"),
    [
        (estimate("a", 5.0), EXACT, "it beats every policy"),
        (estimate("a", 9.5), EXACT, "is estimated above current practice"),
        (estimate("a", 50.0, "unsupported"), EXACT, "can't judge"),
        (leaving("a", 12.0, below=3), EXACT, "can't help: the lift rests on"),
        (estimate("a", 12.0), replace(EXACT, unknown_above=3), "can't help: time limits"),
        (estimate("a", 10.7), EXACT, "the estimator's own error"),
        (leaving("a", 10.1, below=0), EXACT, "over 20 times as many"),
        (estimate("a", 50.0), Measured(10.0, math.nan, 1), "One episode"),
    ],
)
def test_current_practice_is_kept_with_the_reason(policy, current, words):
    kept = decision(policy, current=current)
    assert (kept.action, kept.policy, kept.more_episodes) == ("keep", None, None)
    assert words in " ".join([kept.headline, *kept.reasons])


def test_keeping_current_practice_names_what_could_not_be_judged():
    kept = decision(estimate("poor", 5.0), estimate("far", 50.0, "unsupported"))
    assert kept.reasons[-1] == "The log can't judge far."


def test_the_episodes_asked_for_are_those_of_a_power_calculation():
    # A lift of one standard error needs (1.96 + 0.84)² = 7.85 times the episodes.
    asked = decision(leaving("a", 11.0, below=0, sampling=Z))
    assert (asked.action, asked.policy, asked.more_episodes) == ("collect", "a", 6900)
    assert "collect about 6,900 more episodes" in asked.headline


def test_the_best_of_many_equal_policies_rarely_wins_by_luck():
    margins, wins, lucky = {"sampling": Z}, 0, 0
    for values in np.random.default_rng(0).normal(10, 1, (150, 24)).tolist():
        wins += (
            decision(*(estimate(str(i), v, margins=margins) for i, v in enumerate(values))).action == "switch"
        )
        lucky += max(values) - Z > 10
    assert wins <= 8
    assert lucky > 50


@pytest.mark.parametrize(
    ("gap", "words"),
    [
        (
            Gap("Dose > 3", "", 0.004, 0.0002),
            "“Dose > 3”, on 0.4% of its steps. The log does on <0.1% of its steps.",
        ),
        (
            Gap("", "wear > 0.39", 1.0),
            "It reaches states where wear > 0.39, on 100% of its steps. The log never",
        ),
    ],
)
def test_a_gap_reads_as_a_sentence(gap, words):
    assert words in str(gap)


def test_numbers_keep_the_digits_that_their_interval_needs():
    assert (
        with_span(estimate("a", 10_000.337, margins={"sampling": 0.1}))
        == "10,000.34 (10,000.24 to 10,000.44)"
    )
    assert with_span(estimate("a", -0.2, margins={"sampling": 31.0})) == "0 (-31 to 31)"


def test_a_policy_with_gaps_doesnt_stand_in_for_a_cautious_version_that_was_skipped():
    found = result(estimate("pushy", 3.0, gaps=[Gap("Dose > 2")]))
    with pytest.raises(InputError, match="wasn't estimated"):
        found.estimate(within_support=True)
