"""What every estimator with a neural critic shares: its batches, its readings and its value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from deep_minmax.core.hardware import chunk_rows
from deep_minmax.core.randomness import derive_seed
from deep_minmax.fitting.fit import Fit, checked
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import ROUND, Curves, Learner, by_step
from deep_minmax.learning.networks import Critic
from deep_minmax.learning.objectives import bellman_residual
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.sampling import Order, uniforms

BACKUPS_PER_STEP = 7  # Of the effective horizon. The first guess fades as exp(−this).
_STARTS_IN_READINGS = 512
_START_DRAWS = 4
_STEPS_AT_GIVEN_RATE = 2500


def new_critic(log: Log, seeds: list[int], inputs: int, width: int) -> Critic:
    """It starts at the log's mean return, with outputs of about 10 for a typical one."""
    life = log.life
    critic = Critic(
        seeds, [inputs, width, width, 1], max(life / 10, 0.3), log.value_range, log.horizon is not None
    )
    critic.biases[-1].data.fill_(float(log.reward.mean()) * life / critic.scale)
    return critic


def target_rate(log: Log, steps: float) -> float:
    """As slow as still lets values travel the whole effective horizon."""
    return min(max(BACKUPS_PER_STEP * log.steps_that_matter / steps, 0.03), 0.5)


def residual_of(critic: Critic, bootstrap: Critic, batch: Batch) -> Tensor:
    """δ, with Q(s′) from `bootstrap`: the critic itself, or its target network."""
    return bellman_residual(
        critic(batch.pair), batch.reward, batch.discount, bootstrap.bounded(batch.next_pair)
    )


def expected_inputs(
    problem: Problem, state: Tensor, offset: Tensor, uniform: Tensor, remaining: Tensor | None, draws: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs for (s, π(s)) and their chances, for an expectation over the action."""
    for action, chance in problem.choices.listing(offset + state, uniform, draws):
        yield problem.inputs(state, action, offset, remaining), chance.to(problem.run.device)


def at_starts(problem: Problem, offset: Tensor, read: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
    """`read` of (s₀, π(s₀)), averaged over the action, for one part of the starts at a time."""
    for part in problem.log.starts.split(max(256, chunk_rows(problem.run.device) // len(offset))):
        state = part.expand(len(offset), -1)
        uniform = uniforms(part.shape, problem.storage, "starts", problem.run.seed)
        listed = expected_inputs(problem, state, offset, uniform, problem.time_at_start(state), _START_DRAWS)
        yield torch.stack([read(x) * chance[..., None] for x, chance in listed]).sum(0)


def start_values(problem: Problem, critic: Critic, offset: Tensor) -> Tensor:
    """Q(s₀, π(s₀)) for each start, scaled. [K, n_starts]."""
    values = torch.cat(list(at_starts(problem, offset, lambda x: critic(x)[..., None])), 1)
    return problem.from_starts(values[..., 0], offset)


@dataclass
class Critics:
    """One critic for each policy and replica. A replica's randomness is the same for every policy."""

    problem: Problem
    width: int
    steps: int
    batch: int
    replicas: int = 1
    network: Critic = field(init=False)
    offset: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.network = new_critic(self.problem.log, self.seeds("critic"), self.problem.input_size, self.width)
        self.network.to(self.problem.run.device)
        self.offset = self.problem.offsets(self.replicas)

    def seeds(self, role: str) -> list[int]:
        own = [derive_seed(role, self.problem.run.seed, replica) for replica in range(self.replicas)]
        return own * len(self.problem.run.policies)

    def player(self, learning_rate: float, target: Critic | None = None, span: float = 1) -> Player:
        """`span` is the number of steps that a backup covers."""
        rate = target_rate(self.problem.log, self.steps * span)
        return Player(
            self.network,
            learning_rate,
            target=target,
            target_rate=rate,
            decaying=list(self.network.weights)[:-1],
        )

    def preconditioned_player(self, learning_rate: float, target: Critic) -> Player:
        """For a critic that sees δ only through an adversary. It follows its target closely enough for twice
        the backups. A short training needs a high rate to get there, and a long one gains from less noise.
        """
        rate = learning_rate * min((_STEPS_AT_GIVEN_RATE / self.steps) ** 0.75, 4)
        return replace(self.player(rate, target, span=0.5), preconditioned=True)

    def batches(self, density: Callable[[int, int], Tensor] | None = None) -> Callable[[int], Batch]:
        """Rounds of batches, uniform or in proportion to `density`(policy, replica)."""
        problem, count = self.problem, ROUND * self.batch
        policies, flat = range(len(problem.run.policies)), torch.ones_like(problem.log.reward)
        orders = [
            Order(
                (density(k, replica) if density else flat for k in policies),
                *(self.steps, self.batch, "rows", problem.run.seed, replica),
            )
            for replica in range(self.replicas)
        ]

        def draw(index: int) -> Batch:
            rows = torch.stack([order(index) for order in orders], 1).flatten(0, 1)
            own = [
                uniforms((2, count), problem.storage, "round", problem.run.seed, r, index)
                for r in range(self.replicas)
            ]
            uniform = torch.stack(own, 1).repeat(1, len(problem.run.policies), 1)
            return Batch(*map(by_step, problem.batch(rows, self.offset, uniform)))

        return draw

    def some_starts(self, count: int, *key: object) -> Tensor:
        """Inputs for (s₀, π(s₀)). [K, count, D]."""
        problem = self.problem
        pick, uniform = uniforms((2, count), problem.storage, "some starts", problem.run.seed, *key)
        starts = problem.log.starts
        state = starts[(pick.double() * len(starts)).long()].expand(len(self.offset), -1)
        return problem.chosen_inputs(state, self.offset, uniform, problem.time_at_start(state))

    def train(
        self,
        players: dict[str, Player],
        loss: Callable[[Batch, int], Tensor],
        batches: Callable[[int], Batch] | None = None,
        readings: Callable[[Batch, Tensor], dict[str, Tensor]] = lambda *_: {},
    ) -> Curves:
        """`readings` adds metrics, from a batch and its residuals in the log's reward units."""
        starts, unit = self.some_starts(_STARTS_IN_READINGS), self.problem.log.reward_unit

        def read(batch: Batch) -> dict[str, Tensor]:
            residual = unit * residual_of(self.network, self.network, batch)
            value = self.problem.log.returns(0) + unit * self.network.bounded(starts).mean(-1)
            common = {"value": value, "residual_rms": residual.square().mean(-1).sqrt()}
            return common | readings(batch, residual)

        learner = Learner(players, batches or self.batches(), loss, read)
        return self.problem.run.train("critic", learner, self.steps)

    @torch.no_grad()
    def values(self) -> Tensor:
        """Each policy's value, scaled. [K]."""
        values = start_values(self.problem, self.network, self.offset)
        return values.view(len(self.problem.run.policies), -1).mean(1)


def fits_from(problem: Problem, values: Tensor, curves: Curves) -> list[Fit]:
    """From each policy's scaled value."""
    fits = [checked(problem.log, value) for value in values.tolist()]
    return [Fit(fit.value, fit.failure, problem.run.curves(k, curves)) for k, fit in enumerate(fits)]
