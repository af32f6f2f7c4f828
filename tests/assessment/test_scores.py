import math

import numpy as np
import pytest
from scipy.stats import spearmanr

from deep_minmax.assessment.scores import regret, relative_error, spearman


def test_relative_error_divides_the_means_not_each_pair():
    assert relative_error([1.0, -12.0], [0.0, -10.0]) == pytest.approx(1.5 / 5)
    assert math.isnan(relative_error([1.0], [0.0]))


def test_spearman_without_errors_is_the_usual_one():
    estimates, truths = np.random.default_rng(0).integers(6, size=(2, 30))
    assert spearman(estimates, truths) == pytest.approx(spearmanr(estimates, truths).statistic)


def test_order_among_truths_that_cannot_be_told_apart_does_not_count():
    truths = [10.0, 10.1, 20.0, 30.0]
    assert spearman([2, 1, 3, 4], truths) == pytest.approx(0.8)
    assert spearman([2, 1, 3, 4], truths, 0.1) == pytest.approx(math.sqrt(0.9))
    assert spearman([1, 2, 3, 4], truths, 0.1) == pytest.approx(math.sqrt(0.9))


def test_a_chain_of_small_gaps_is_not_one_tie():
    assert spearman(range(6), range(6), 0.5) == pytest.approx(
        spearmanr(range(6), [0, 0, 1, 1, 2, 2]).statistic
    )


@pytest.mark.parametrize("estimates", [[5, 5, 5], [1, math.nan, 3]])
def test_a_constant_or_missing_guess_has_no_correlation(estimates):
    assert math.isnan(spearman(estimates, [1, 2, 3]))


def test_regret_is_the_loss_over_the_range():
    estimates, truths = [3.0, 2.0, 1.0], [10.0, 40.0, 50.0]
    assert [regret(estimates, truths, k) for k in (1, 2, 3)] == [1.0, 0.25, 0.0]
    assert regret([math.nan, 2.0, 1.0], truths) == 0.25
