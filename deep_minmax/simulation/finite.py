"""Finite MDPs, where every quantity that the estimators learn has an exact answer."""

from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch.distributions import Categorical

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Origin, Transitions
from deep_minmax.simulation.environments import EnvSource, check_count, opened
from deep_minmax.simulation.rollouts import steps_needed


def _check_distributions(name: str, table: Array) -> None:
    if not ((table >= 0).all() and np.allclose(table.sum(-1), 1)):
        raise InputError(f"{name} must hold probabilities that sum to 1 along the last axis.")


def _draw(probabilities: Array, rng: np.random.Generator) -> Array:
    """One index from each row."""
    cumulative = probabilities.cumsum(-1)
    drawn: Array = (cumulative > rng.random((*cumulative.shape[:-1], 1)) * cumulative[..., -1:]).argmax(-1)
    return drawn


def _leading_to(targets: Array, chain: Array) -> Array:
    """The states from which the chain can reach one of the targets. [S] bool, [S, S] -> [S] bool."""
    while (more := ~targets & (chain @ targets > 0)).any():
        targets = targets | more
    return targets


class TabularPolicy:
    """A table of action probabilities, [S, A], as a policy. `FiniteMDP` takes either form."""

    def __init__(self, table: Any) -> None:
        self.table: Array = np.asarray(table.table if isinstance(table, TabularPolicy) else table, np.float64)
        _check_distributions("A policy's table", self.table)

    def __call__(self, states: torch.Tensor) -> Categorical:
        return Categorical(torch.as_tensor(self.table, device=states.device)[states], validate_args=False)


Table = Array | TabularPolicy


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """S states and A actions. An episode ends on entering a terminal state."""

    transition: Array  # [S, A, S] the probability of each next state.
    reward: Array  # [S, A], or [S, A, S] where it depends on the next state.
    start: Array  # [S] probabilities.
    terminal: Array  # [S] bool.

    def __post_init__(self) -> None:
        for name, dtype in [("transition", float), ("reward", float), ("start", float), ("terminal", bool)]:
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype))
        shape = self.transition.shape
        if len(shape) != 3 or not (
            shape[:1] == shape[2:] == self.start.shape == self.terminal.shape
            and self.reward.shape in (shape, shape[:2])
        ):
            raise InputError("Give transition as [S, A, S], reward as [S, A], and start and terminal as [S].")
        _check_distributions("transition", self.transition)
        _check_distributions("start", self.start)
        if self.start[self.terminal].any():
            raise InputError("An episode can't start in a terminal state. Set start to 0 there.")
        object.__setattr__(self, "reward", np.broadcast_to(self.reward.reshape(*shape[:2], -1), shape))

    @classmethod
    def random(
        cls,
        n_states: int = 10,
        n_actions: int = 3,
        *,
        branching: int = 3,
        terminals: int = 0,
        rewards: tuple[float, float] = (-1.0, 1.0),
        seed: int = 0,
    ) -> Self:
        """Each action leads to `branching` random states. The last `terminals` states end the episode."""
        rng = np.random.default_rng(seed)
        reachable = rng.random((n_states, n_actions, n_states)).argsort(-1) < branching
        weights = rng.exponential(size=reachable.shape) * reachable
        terminal = np.arange(n_states) >= n_states - terminals
        reward = rng.uniform(*rewards, size=(n_states, n_actions))
        return cls(weights / weights.sum(-1, keepdims=True), reward, ~terminal / np.sum(~terminal), terminal)

    @classmethod
    def from_env(cls, env: EnvSource) -> Self:
        """The model that a Gymnasium toy-text environment publishes, without its wrappers."""
        with opened(env) as instance:
            base: Any = instance.unwrapped
        if not (hasattr(base, "P") and hasattr(base, "initial_state_distrib")):
            raise InputError(f"{base} has no table of transitions. Use one like FrozenLake-v1 or Taxi.")
        shape = (len(base.P), len(base.P[0]), len(base.P))
        transition, paid, ends = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
        for state, action in np.ndindex(shape[:2]):
            for probability, next_state, reward, terminated in base.P[state][action]:
                transition[state, action, next_state] += probability
                paid[state, action, next_state] += probability * reward
                ends[state, action, next_state] |= terminated
        reward = np.divide(paid, transition, out=np.zeros(shape), where=transition > 0)
        return cls(transition, reward, base.initial_state_distrib, np.asarray(ends.any((0, 1))))

    @property
    def n_states(self) -> int:
        return len(self.start)

    @property
    def n_actions(self) -> int:
        return int(self.transition.shape[1])

    @property
    def mean_reward(self) -> Array:
        """[S, A]. Zero in terminal states."""
        mean: Array = (self.transition * self.reward).sum(-1) * ~self.terminal[:, None]
        return mean

    @property
    def continuation(self) -> Array:
        """[S, A, S] the transitions that don't end the episode."""
        going: Array = self.transition * ~self.terminal * ~self.terminal[:, None, None]
        return going

    def random_policy(self, seed: int = 0, concentration: float = 1.0) -> TabularPolicy:
        """A larger concentration gives a policy closer to uniform."""
        shares = np.full(self.n_actions, concentration)
        return TabularPolicy(np.random.default_rng(seed).dirichlet(shares, self.n_states))

    def uniform_policy(self) -> TabularPolicy:
        return TabularPolicy(np.full((self.n_states, self.n_actions), 1 / self.n_actions))

    def optimal_policy(self, gamma: float) -> TabularPolicy:
        """By policy iteration."""
        table = self.uniform_policy().table
        while True:
            q = self.q_values(table, gamma)
            greedy = np.eye(self.n_actions)[q.argmax(1)]
            settled = np.isclose(q.max(1), (table * q).sum(1), rtol=1e-10, atol=1e-12, equal_nan=True)
            if settled.all():  # Without a discount, breaking ties could close a loop that never ends.
                return TabularPolicy(table if gamma == 1 else greedy)
            table = np.where(settled[:, None], table, greedy)

    def _table(self, policy: Table) -> Array:
        table = TabularPolicy(policy).table
        if table.shape != self.transition.shape[:2]:
            raise InputError(f"The policy's table is {table.shape}. Give {self.transition.shape[:2]}.")
        return table

    def _chain(self, table: Array) -> Array:
        chain: Array = np.einsum("sa,sat->st", table, self.continuation)
        return chain

    def _endless(self, table: Array) -> Array:
        """[S] bool: where an episode may go on for ever. That is an error at a start."""
        chain = self._chain(table)
        ends_next = self.terminal | ((table * (self.transition @ self.terminal)).sum(1) > 0)
        endless = _leading_to(~_leading_to(ends_next, chain), chain)
        if self.start[endless].any():
            raise InputError(
                "Under this policy an episode may never end, so with gamma=1 its return may have no limit. "
                "Give a horizon, or a gamma below 1."
            )
        return endless

    def q_values(self, policy: Table, gamma: float, horizon: int | None = None) -> Array:
        """Q^π, [S, A], with `horizon` steps to go or else for ever. NaN where nothing ends the return."""
        steps_needed(gamma, horizon)
        table = self._table(policy)
        chain, paid = self._chain(table), (table * self.mean_reward).sum(1)
        endless = self._endless(table) if gamma == 1 and horizon is None else np.zeros(self.n_states, bool)
        if horizon is None:
            later = np.linalg.solve(np.eye(self.n_states) - gamma * chain * ~endless, paid)
        else:
            later = np.zeros(self.n_states)
            for _ in range(horizon - 1):
                later = paid + gamma * chain @ later
        q = self.mean_reward + gamma * self.continuation @ later
        return np.where(self.continuation @ endless > 0, np.nan, q)

    def state_values(self, policy: Table, gamma: float, horizon: int | None = None) -> Array:
        """V^π of each state, [S]."""
        table = self._table(policy)
        values: Array = (table * self.q_values(table, gamma, horizon)).sum(1, where=table > 0)
        return values

    def value(self, policy: Table, gamma: float, horizon: int | None = None) -> float:
        """V^π, averaged over the start distribution."""
        return float((self.start * self.state_values(policy, gamma, horizon)).sum(where=self.start > 0))

    def occupancy(self, policy: Table, gamma: float) -> Array:
        """d^π = (1−γ)·Σ γ^t·P(s_t = s, a_t = a), [S, A]. It sums to less than 1 where episodes end."""
        steps_needed(gamma, None)
        if gamma == 1:
            raise InputError("The occupancy is scaled by 1 − gamma. Give a gamma below 1.")
        table = self._table(policy)
        visits = np.linalg.solve(np.eye(self.n_states) - gamma * self._chain(table).T, self.start)
        occupancy: Array = (1 - gamma) * visits[:, None] * table
        return occupancy

    def log_distribution(self, policy: Table, time_limit: int) -> Array:
        """ρ, [S, A]: the share of each pair in a very long log from `sample`."""
        table = self._table(policy)
        chain, here, visits = self._chain(table), self.start, np.zeros(self.n_states)
        for _ in range(time_limit):
            visits, here = visits + here, here @ chain
        shares: Array = visits[:, None] * table / visits.sum()
        return shares

    def ratio(self, policy: Table, gamma: float, rho: Array) -> Array:
        """d^π/ρ, [S, A]. Infinite where π goes and the log doesn't."""
        occupancy = self.occupancy(policy, gamma)
        uncovered = np.where(occupancy > 1e-12, np.inf, 0.0)
        ratio: Array = np.divide(occupancy, rho, out=uncovered, where=rho > 0)
        return ratio

    def sample(self, policy: Table, episodes: int, time_limit: int, seed: int = 0) -> Transitions:
        """A log of whole episodes, with the policy's probabilities."""
        check_count("episodes", episodes)
        check_count("time_limit", time_limit)
        table, rng = self._table(policy), np.random.default_rng(seed)
        live, state = np.arange(episodes), rng.choice(self.n_states, episodes, p=self.start)
        record = []
        for time in range(time_limit):
            action = _draw(table[state], rng)
            next_state = _draw(self.transition[state, action], rng)
            record.append(np.stack([live, np.full_like(live, time), state, action, next_state]))
            going = ~self.terminal[next_state]
            live, state = live[going], next_state[going]
            if not len(live):
                break
        rows = np.concatenate(record, axis=1).astype(np.int64)
        episode, step, state, action, next_state = rows.take(np.argsort(rows[0], kind="stable"), axis=1)
        return Transitions(
            obs=state[:, None],
            action=action,
            reward=self.reward[state, action, next_state].astype(np.float32),
            next_obs=next_state[:, None],
            terminated=self.terminal[next_state],
            episode=episode,
            step=step,
            observation_space=gym.spaces.Discrete(self.n_states),
            action_space=gym.spaces.Discrete(self.n_actions),
            action_probability=table[state, action],
            origin=Origin(source="a finite MDP"),
        )

    def env(self, time_limit: int | None = None) -> gym.Env[Any, Any]:
        """The MDP as a Gymnasium environment."""
        return FiniteEnv(self) if time_limit is None else gym.wrappers.TimeLimit(FiniteEnv(self), time_limit)


class FiniteEnv(gym.Env[Any, Any]):
    """Names its table `P` and its state `s`, as toy-text environments do, so rollouts can start anywhere."""

    def __init__(self, mdp: FiniteMDP) -> None:
        self.mdp, self.P, self.s = mdp, mdp.transition, 0
        self.observation_space = gym.spaces.Discrete(mdp.n_states)
        self.action_space = gym.spaces.Discrete(mdp.n_actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.s = int(_draw(self.mdp.start, self.np_random))
        return self.s, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        state, self.s = self.s, int(_draw(self.P[self.s, action], self.np_random))
        reward = float(self.mdp.reward[state, action, self.s])
        return self.s, reward, bool(self.mdp.terminal[self.s]), False, {}
