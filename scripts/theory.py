"""Three claims of the theory, on problems small enough to solve exactly.

python -m scripts.theory    draws docs/theory.png
"""

import numpy as np
import torch

from deep_minmax.learning.exact import LinearGame, solve_finite_game
from deep_minmax.learning.objectives import bellman_residual, hoeffding_bound
from deep_minmax.simulation.finite import FiniteMDP

STATES, ACTIONS = 6, 2
CRITICS = 4001
ENDLESS = FiniteMDP.random(STATES, ACTIONS, rewards=(0, 1), seed=3)
START, CHANCES = ENDLESS.start, ENDLESS.random_policy(0).table
POLICY = np.vstack([CHANCES, CHANCES[:1]])  # With a row for the state that ends an episode.
UNIFORM = np.full((STATES, ACTIONS), 1 / (STATES * ACTIONS))
# Every possible transition. A sample of independent rows is a count for each.
STATE, ACTION, OUTCOME = np.indices((STATES, ACTIONS, STATES + 1)).reshape(3, -1)
REWARD, GOES_ON = ENDLESS.reward[STATE, ACTION, 0], OUTCOME < STATES
NEXT = OUTCOME % STATES  # As in many logs, what stands after an end is some other state.


def ending(chance: float) -> FiniteMDP:
    """`ENDLESS` with one more state, which each step reaches by this chance, and which ends the episode."""
    transition = np.pad((1 - chance) * ENDLESS.transition, ((0, 1), (0, 0), (0, 1)))
    transition[..., STATES] = 1 - transition.sum(-1).clip(max=1)
    reward = np.pad(ENDLESS.reward[..., 0], ((0, 1), (0, 0)))
    return FiniteMDP(transition, reward, np.append(START, 0), np.arange(STATES + 1) == STATES)


def residuals_of(q: np.ndarray, gamma: float) -> np.ndarray:
    """δ of each table [F, S, A] on every transition. [F, N]."""
    parts = q[:, STATE, ACTION], REWARD, gamma * GOES_ON, (q * CHANCES).sum(-1)[:, NEXT]
    return bellman_residual(*map(torch.tensor, parts)).numpy()


def sampled_shares(mdp: FiniteMDP, rho: np.ndarray, samples: int, rng: np.random.Generator) -> np.ndarray:
    return rng.multinomial(samples, (rho[..., None] * mdp.transition[:STATES]).ravel()) / samples


def finite_game(
    samples: int, gamma: float = 0.9, skew: float = 0.0, trials: int = 200, end_chance: float = 0.0
) -> tuple[float, float, float]:
    """Mean error, its Hoeffding bound, and C. `skew` moves the log away from the policy's favourite pair."""
    mdp = ending(end_chance)
    q, occupancy = mdp.q_values(POLICY, gamma)[:STATES], mdp.occupancy(POLICY, gamma)[:STATES]
    rho = np.where(occupancy == occupancy.max(), 1 - skew, 1) * UNIFORM
    rho /= rho.sum()
    # Q^π is among the critics, all within the range of returns, and d^π/ρ is among the weights.
    critics = q + np.linspace(-1, 1, CRITICS)[:, None, None] * min(q.min(), 1 / (1 - gamma) - q.max())
    weights, values = np.stack([occupancy / rho, np.ones_like(rho)]), (critics * CHANCES).sum(-1)
    residuals = torch.tensor(residuals_of(critics, gamma))
    rng, errors = np.random.default_rng(0), []
    for _ in range(trials):
        counted = weights[:, STATE, ACTION] * sampled_shares(mdp, rho, samples, rng) * len(STATE)
        best, _ = solve_finite_game(residuals, torch.tensor(counted))
        errors.append(abs(values[best] @ START - mdp.value(POLICY, gamma)))
    bound = hoeffding_bound(samples, CRITICS, 2 * len(weights), weights.max(), gamma)
    return float(np.mean(errors)), bound, float(weights.max())


def _solve(mass: np.ndarray, tests: np.ndarray, differences: np.ndarray, target: np.ndarray) -> np.ndarray:
    game = LinearGame.on(
        *(torch.tensor(each, dtype=torch.float64) for each in (mass, tests, differences, -target))
    )
    return game.solve(1e-12 * torch.eye(differences.shape[1], dtype=torch.float64)).numpy()


def without_completeness(iterations: int, gamma: float = 0.95) -> tuple[list[float], float]:
    """FQE's error at each iteration, and minimax's. A -> B -> B, with Q = θ·(1, 2) and a true θ of 1.

    After Tsitsiklis and Van Roy: the class holds Q^π, but not every Bellman backup of its members.
    """
    mass, features, onward = np.full(2, 0.5), np.array([[1.0], [2.0]]), np.array([[2.0], [2.0]])
    reward, theta, errors = (features - gamma * onward)[:, 0], np.zeros(1), []
    for _ in range(iterations):
        theta = _solve(mass, features, features, reward + gamma * onward @ theta)
        errors.append(abs(theta[0] - 1))
    return errors, abs(_solve(mass, np.eye(2), features - gamma * onward, reward)[0] - 1)


def random_transitions(
    samples: int, gamma: float = 0.9, trials: int = 100, end_chance: float = 0.0
) -> tuple[float, float]:
    """The mean errors of residual minimisation and of minimax, both over all tables."""
    mdp, pairs = ending(end_chance), np.eye(STATES * ACTIONS).reshape(STATES, ACTIONS, -1)
    features, chosen = pairs[STATE, ACTION], (CHANCES[..., None] * pairs).sum(1)
    differences = residuals_of(pairs.transpose(2, 0, 1), gamma).T + REWARD[:, None]
    rng, errors = np.random.default_rng(0), []
    for _ in range(trials):
        mass = sampled_shares(mdp, UNIFORM, samples, rng)
        # Least squares on δ is the game whose weights may depend on the next state.
        tables = [_solve(mass, tests, differences, REWARD) for tests in (differences, features)]
        errors.append([abs(START @ chosen @ table - mdp.value(POLICY, gamma)) for table in tables])
    residual, minimax = np.mean(errors, 0)
    return residual, minimax


def slope(x: list[float], y: list[float]) -> float:
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def main() -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 7), layout="constrained")
    axes, sizes = figure.subplots(2, 3).ravel(), [250 * 4**i for i in range(6)]
    errors, bounds, _ = zip(*map(finite_game, sizes), strict=True)
    axes[0].loglog(sizes, errors, "o-", label=f"minimax, slope {slope(sizes, errors):.2f}")
    axes[0].loglog(sizes, bounds, "k--", label="Hoeffding bound")
    axes[0].set(title="Error falls as 1/√N", xlabel="N")
    errors, _, constants = zip(*(finite_game(16_000, skew=s) for s in (0, 0.5, 0.8, 0.95, 0.98)), strict=True)
    axes[1].loglog(constants, errors, "o-", label="minimax")
    axes[1].set(title="It grows with C", xlabel="C")
    reaches = [2, 5, 10, 30, 100]
    axes[2].loglog(
        reaches, [finite_game(16_000, 1 - 1 / reach)[0] for reach in reaches], "o-", label="minimax"
    )
    axes[2].set(title="It grows with 1/(1−γ)", xlabel="1/(1−γ)")
    fqe, minimax = without_completeness(60)
    axes[3].plot([minimax] * len(fqe), label="minimax")
    axes[3].plot(fqe, label="FQE")
    axes[3].set(title="Without completeness, FQE diverges", xlabel="FQE's iteration", yscale="symlog")
    residual, minimax = zip(*map(random_transitions, sizes), strict=True)
    axes[4].loglog(sizes, minimax, "o-", label="minimax")
    axes[4].loglog(sizes, residual, "o-", label="residual")
    axes[4].set(title="Random transitions bias the residual", xlabel="N")
    axes[5].remove()
    for each in axes[:5]:
        each.set_ylabel("|V̂ − V|")
        each.legend()
    figure.savefig("docs/theory.png", dpi=80)


if __name__ == "__main__":
    main()
