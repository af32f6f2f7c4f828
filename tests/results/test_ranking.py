import math
from dataclasses import replace

import pytest

from deep_minmax.results.comparisons import chance_of_beating, difference, interval_held
from deep_minmax.results.ranking import recommend
from deep_minmax.results.result import Estimate, Measured
from tests.made_up import estimate

MARGINS = {"sampling": 12.0, "fitting": 3.0, "coverage": 0.0}


@pytest.mark.parametrize(
    ("draws", "half_width"),
    [([1, -1, 1, -1], math.sqrt(18)), ([1, 1, -1, -1], math.sqrt(306)), ([-1, 1, -1, 1], math.sqrt(594))],
)
def test_only_the_sampling_error_is_paired(draws, half_width):
    first = estimate("a", 10.0, margins=MARGINS, sampling_draws=[1, -1, 1, -1])
    gap = difference(first, estimate("b", 4.0, margins=MARGINS, sampling_draws=draws))
    assert (gap.value, gap.low, gap.high) == pytest.approx((6, 6 - half_width, 6 + half_width))


def test_clipping_an_interval_does_not_make_a_difference_look_surer():
    clipped = replace(estimate("a", 10.0), high=10.0)
    assert difference(clipped, estimate("b", 4.0)).low == pytest.approx(6 - math.sqrt(2))


def test_the_chance_of_beating_counts_both_errors():
    policy = estimate("a", 15.0, margins={"fitting": 3 * 1.959964})
    assert chance_of_beating(policy, Measured(10.0, 4.0, 9)) == pytest.approx(0.8413, abs=1e-4)
    assert math.isnan(chance_of_beating(Estimate("a", "minimax", 15.0), Measured(10.0, 4.0, 9)))


def test_an_interval_is_allowed_the_rollouts_own_error():
    policy = estimate("a", 10.0)
    assert interval_held(policy, Measured(11.2, 0.0, 9)) is False
    assert interval_held(policy, Measured(11.2, 0.5, 9)) is True
    assert interval_held(policy, Measured(8.5, 0.5, 9)) is False
    assert interval_held(Estimate("a", "minimax", 10.0), Measured(10.0, 0.5, 9)) is None


def test_unsupported_and_failed_policies_are_never_recommended():
    rivals = [estimate("far", 99.0, "unsupported"), estimate("broken", 50.0, failure="Diverged.")]
    answer = recommend([*rivals, estimate("near", 10.0, "weak"), estimate("low", 1.0)], None)
    assert (answer.policy, answer.tied_with) == ("near", [])
    assert "weakly" in answer.reasons[0]
    assert "far, broken" in answer.reasons[-1]
    assert recommend(rivals, None).policy is None


def test_unchecked_estimates_give_no_recommendation():
    answer = recommend([Estimate("a", "minimax", 1.0)], None)
    assert answer.policy is None
    assert "were off" in answer.reasons[0]


def test_a_close_race_is_called_one():
    answer = recommend([estimate("b", 9.0), estimate("a", 10.0), estimate("c", 8.0)], Measured(20.0, 1.0, 9))
    assert (answer.policy, answer.tied_with) == ("a", ["b"])
    assert "can't be told apart" in answer.headline
    assert "logging policy is the better choice" in answer.reasons[-1]
