import pytest

from scripts import theory


def test_error_falls_as_one_over_root_n_under_the_bound():
    sizes = [250, 4000, 64_000]
    errors, bounds, _ = zip(*(theory.finite_game(size, trials=100) for size in sizes), strict=True)
    assert theory.slope(sizes, errors) == pytest.approx(-0.5, abs=0.1)
    assert all(error < bound for error, bound in zip(errors, bounds, strict=True))


def test_error_grows_with_the_coverage_constant_and_the_reach():
    error = theory.finite_game(4000, trials=50)[0]
    assert theory.finite_game(4000, skew=0.98, trials=50)[0] > 1.5 * error
    assert theory.finite_game(4000, gamma=0.99, trials=50)[0] > 5 * error


def test_without_completeness_fqe_diverges_and_minimax_converges():
    fqe, minimax = theory.without_completeness(60)
    assert fqe[-1] > 1000 * fqe[0]
    assert minimax < 1e-6


def test_random_transitions_keep_the_residual_biased():
    (small_residual, small), (residual, large) = (
        theory.random_transitions(n, trials=20) for n in (4000, 400_000)
    )
    assert residual > 0.5 * small_residual
    assert large < 0.25 * small
    assert residual > 10 * large
