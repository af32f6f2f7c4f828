import numpy as np
import pytest
import torch

from deep_minmax.learning.objectives import bellman_residual, minimax_loss
from scripts import theory

END_CHANCE = 0.1


@pytest.mark.parametrize("end_chance", [0, END_CHANCE])
def test_error_falls_as_one_over_root_n_under_the_bound(end_chance):
    sizes = [250, 4000, 64_000]
    errors, bounds, _ = zip(
        *(theory.finite_game(size, trials=50, end_chance=end_chance) for size in sizes), strict=True
    )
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


@pytest.mark.parametrize("end_chance", [0, END_CHANCE])
def test_random_transitions_keep_the_residual_biased(end_chance):
    (small_residual, small), (residual, large) = (
        theory.random_transitions(n, trials=20, end_chance=end_chance) for n in (4000, 400_000)
    )
    assert residual > 0.5 * small_residual
    assert large < 0.25 * small
    assert residual > 10 * large


def minimising_adversary(residuals, weights):
    least = torch.stack([minimax_loss(weight, residuals) for weight in [*weights, *-weights]]).amin(0)
    return int(least.argmin()), float(least.min())


MUTATIONS = {
    "the discount": ("bellman_residual", lambda q, r, discount, v: bellman_residual(q, r, discount**2, v)),
    "the terminal mask": ("GOES_ON", np.ones_like(theory.GOES_ON)),
    "the adversary's sign": ("solve_finite_game", minimising_adversary),
}


@pytest.mark.parametrize("wrong", MUTATIONS)
def test_those_claims_fail_with_a_wrong_game(wrong, monkeypatch):
    monkeypatch.setattr(theory, *MUTATIONS[wrong])
    with pytest.raises(AssertionError):
        test_error_falls_as_one_over_root_n_under_the_bound(END_CHANCE)
    if wrong != "the adversary's sign":  # The linear game's inner maximum is a norm, which has no sign.
        with pytest.raises(AssertionError):
            test_random_transitions_keep_the_residual_biased(END_CHANCE)
