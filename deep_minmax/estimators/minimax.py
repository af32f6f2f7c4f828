"""Q̂ = argmin over Q of max over w of ℓ̂(w, Q), and V̂ = Q̂(s₀, π(s₀)).

ℓ̂(w, Q) is the mean of w·δ, with δ = Q(s, a) − r − γ·Q(s′, π(s′)). For networks, w = m·u: an envelope m ≤ c,
in proportion to which rows are drawn, times an adversary's sign u = tanh(g(s, a)).
"""

from collections.abc import Sequence

from torch import Tensor

from deep_minmax.estimators import plain_game
from deep_minmax.estimators.neural_game import NeuralGame
from deep_minmax.estimators.settings import Minimax
from deep_minmax.fitting.capacity import beaten, closer_fit
from deep_minmax.fitting.critics import residual_of
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.linear import solve_linear, with_propensities
from deep_minmax.fitting.model_rollouts import Rollouts, trusted_dynamics
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.fitting.table import solve_table
from deep_minmax.learning.objectives import damping, minimax_loss

ADVERSARY_PERIOD = 5  # It plays one step in this many.


def play(settings: Minimax, problem: Problem, rollouts: Sequence[Rollouts] = ()) -> NeuralGame:
    """The critic descends ℓ̂, and the adversary ascends it."""
    game = NeuralGame(settings, problem, rollouts)

    def loss(batch: Batch, step: int) -> Tensor:
        delta = residual_of(game.critic, game.target, batch)
        total = damping(delta)
        if settings.adversary and step % ADVERSARY_PERIOD == 0:
            u = game.sign(batch.pair)
            total = total + minimax_loss(u.detach(), delta)  # The critic's side.
            total = total - minimax_loss(u, delta.detach()) + damping(u)  # The adversary's.
        return total

    return game.trained(loss)


def fit(settings: Minimax, problem: Problem) -> list[Fit]:
    """Each policy is played in the first class of critics that the log bears out."""
    if not settings.damped:
        return plain_game.fit(settings, problem)
    fits: dict[int, Fit] = {}
    for attempt in (_on_a_table, _with_model_rollouts, _on_the_log):
        if waiting := [k for k in range(len(problem.policies)) if k not in fits]:
            fits |= {waiting[k]: found for k, found in attempt(settings, problem.only(waiting)).items()}
    return [with_propensities(problem.only([k]), fits[k]) for k in sorted(fits)]


def _on_a_table(settings: Minimax, problem: Problem) -> dict[int, Fit]:
    if not (problem.log.is_table and settings.critic == "auto" and settings.exact_solve):
        return {}
    return {k: solve_table(problem.only([k])) for k in range(len(problem.policies))}


def _with_model_rollouts(settings: Minimax, problem: Problem) -> dict[int, Fit]:
    wanted = settings.imagined_share and settings.critic != "linear"
    if not (dynamics := trusted_dynamics(problem, settings.steps) if wanted else None):
        return {}
    rollouts = Rollouts.of(problem, dynamics)
    fits = play(settings, problem.only(list(rollouts)), list(rollouts.values())).fits() if rollouts else []
    return dict(zip(rollouts, fits, strict=True))


def _on_the_log(settings: Minimax, problem: Problem) -> dict[int, Fit]:
    """The linear game, unless an adversary beats its critic and a network then does better."""
    if settings.critic == "network" or not settings.exact_solve:
        return dict(enumerate(play(settings, problem).fits()))
    fits = {k: solve_linear(problem.only([k])) for k in range(len(problem.policies))}
    if settings.critic == "linear":
        return fits
    solved = {k: each.evidence for k, each in fits.items() if each.evidence}
    enough = set()
    if solved:
        lost = beaten(problem.only(list(solved)), list(solved.values()), settings.adversary_width)
        enough = {k for k, has_lost in zip(solved, lost, strict=True) if not has_lost}
    if wanting := [k for k in fits if k not in enough]:
        game = play(settings, problem.only(wanting))
        for i, (k, neural) in enumerate(zip(wanting, game.fits(), strict=True)):
            fits[k] = closer_fit(fits[k], neural, game.critics, i, game.m[i])
    return fits
