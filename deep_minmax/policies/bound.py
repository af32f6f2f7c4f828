"""A policy tied to a log's spaces: probed once, then called on flat rows."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded
from deep_minmax.data.spaces import Array, Space, flatten, width
from deep_minmax.data.table import Table
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.calling import InputForm, find_input_form
from deep_minmax.policies.choices import ActionSpace, Choice, Fixed, bounds, read_choice
from deep_minmax.policies.fitted import ModelPolicy
from deep_minmax.policies.load import load_policy
from deep_minmax.policies.noise import Adjusted, Noisy
from deep_minmax.policies.wording import FramePolicy, TablePolicy, Wording

PROBE_ROWS = 251  # A prime, so that a batch dimension is not mistaken for another.
CHUNK_ROWS = 4096  # A chunk's activations stay in the processor's cache.
CHUNK_FRAME_ROWS = 2**17  # A call to pandas or scikit-learn costs as much as thousands of rows do.
CHUNK_NUMBERS = 2**23  # Fewer rows at a time where they are images.


@dataclass(frozen=True, eq=False)
class BoundPolicy:
    """Takes flat rows [B, D], of any B. Actions are [B, A] float32 within bounds, or [B] int64, on the CPU.

    Randomness comes from the global generators.
    """

    source: Adjusted
    observation_space: Space
    action_space: ActionSpace
    name: str
    form: InputForm | Wording
    gives_distribution: bool = False
    draws_inside: bool = False  # It is random, but shows only the actions that it drew.
    noise: tuple[tuple[float, ActionSpace], ...] = ()
    notes: tuple[str, ...] = ()  # What the probe found that the user should know.

    @property
    def is_random(self) -> bool:
        return self.gives_distribution or self.draws_inside or bool(self.noise)

    def __call__(self, obs: Any) -> Tensor:
        return self.act(flatten(self.observation_space, obs)).reshape(-1, *(self.action_space.shape or ()))

    def act(self, rows: Array) -> Tensor:
        """One action for each row."""
        return self.sample(rows, 1)[0]

    def sample(self, rows: Array, draws: int) -> Tensor:
        """Independent actions for each row. [draws, B, ...]."""
        if self.draws_inside and draws > 1:
            return torch.stack([self.act(rows) for _ in range(draws)])
        space = self.action_space
        if isinstance(space, spaces.Box):
            actions = torch.empty(draws, len(rows), width(space), dtype=torch.float32)
        else:
            actions = torch.empty(draws, len(rows), dtype=torch.int64)
        with blaming(self.name):
            for part in self._chunks(rows):
                actions[:, part] = self.choose(rows[part]).sample(draws)
        return actions.clamp_(*bounds(space)) if isinstance(space, spaces.Box) else actions

    def probabilities(self, rows: Array) -> Tensor | None:
        """[B, n], where column i is the action `start + i`. None if they aren't known exactly."""
        if isinstance(self.action_space, spaces.Box):
            return None
        return self._gather(rows, lambda choice, _: choice.probabilities(), int(self.action_space.n))

    def log_probability(self, rows: Array, actions: Array | Tensor) -> Tensor | None:
        """[B] log chances, or log densities for a Box. None if there are none to give."""
        taken = actions.cpu() if isinstance(actions, Tensor) else torch.from_numpy(np.array(actions))
        if isinstance(self.action_space, spaces.Box):
            return self._gather(rows, lambda choice, part: choice.log_density(taken[part]))
        chances = self.probabilities(rows)
        index = taken.long().reshape(-1, 1) - int(self.action_space.start)
        return None if chances is None else chances.gather(1, index)[:, 0].log()

    def choose(self, rows: Array) -> Choice:
        """One forward pass."""
        output = self.form.call(self.source.policy, self.observation_space, rows)
        choice = read_choice(output, self.action_space, len(rows), self.source.take_mode)
        for sigma, space in self.noise:
            choice = Noisy(space, choice, sigma)
        return choice

    def _chunks(self, rows: Array) -> Iterator[slice]:
        most = CHUNK_FRAME_ROWS if isinstance(self.form, Wording) else CHUNK_ROWS
        size = max(1, min(most, CHUNK_NUMBERS // rows.shape[1]))
        return (slice(start, start + size) for start in range(0, len(rows), size))

    def _gather(
        self, rows: Array, read: Callable[[Choice, slice], Tensor | None], *shape: int
    ) -> Tensor | None:
        if self.draws_inside:
            return None
        whole = torch.empty(len(rows), *shape, dtype=torch.float32)
        with blaming(self.name):
            for part in self._chunks(rows):
                if (values := read(self.choose(rows[part]), part)) is None:
                    return None
                whole[part] = values
        return whole


def bind_to(policy: Any, data: Transitions, name: str = "policy") -> BoundPolicy:
    """Tie a policy, or anything that `load_policy` reads, to a log."""
    data.check_action_units()
    loaded = load_policy(policy, data=data)
    bound = bind(loaded, data.observation_space, data.action_space, data.obs, name, data.table)
    if isinstance(bound.source.policy, ModelPolicy):
        with blaming(name):
            bound.source.policy.check_numbering(data)
    return replace(bound, name=name)


def bind(
    policy: Any,
    observation_space: Space,
    action_space: ActionSpace,
    sample_rows: Array,
    name: str = "policy",
    table: Table | None = None,
) -> BoundPolicy:
    """Probe a policy, or anything that `load_policy` reads, on some observations [B, D] of the log."""
    if isinstance(policy, BoundPolicy):
        return policy
    layers: list[Adjusted] = []
    while isinstance(policy := load_policy(policy), Adjusted):
        layers.insert(0, policy)
        policy = policy.policy
    if isinstance(policy, BoundPolicy):
        bound = replace(policy, name=name)
    else:
        source = Adjusted(
            policy, clip=any(each.clip for each in layers), take_mode=any(each.take_mode for each in layers)
        )
        with seeded(0), blaming(name):
            bound = _probe(source, observation_space, action_space, np.asarray(sample_rows), name, table)
    noise = [(layer.noise, layer.noise_space(action_space)) for layer in layers if layer.noise]
    for _, space in noise:
        if space.shape != action_space.shape or (
            isinstance(space, spaces.Discrete) and space != action_space
        ):
            raise InputError(
                f"The noise of policy {name!r} is for {space}. Give it the log's {action_space}."
            )
    return replace(bound, noise=(*bound.noise, *noise))


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The policy {name!r} {error}") from error.__cause__
    except Exception as error:
        raise InputError(
            f"The policy {name!r} failed with {type(error).__name__}: {error}. "
            "It must give an action for every observation, in batches of any size."
        ) from error


def _probe(
    source: Adjusted, obs_space: Space, action_space: ActionSpace, rows: Array, name: str, table: Table | None
) -> BoundPolicy:
    if hasattr(source.policy, "check_fit"):
        source.policy.check_fit(obs_space, action_space, rows)
    rows = rows[np.linspace(0, len(rows) - 1, PROBE_ROWS).round().astype(int)]
    policy, notes = source.policy, []
    if isinstance(policy, TablePolicy):
        wording = Wording.of(obs_space, action_space, table or policy.table, policy.numbering)
        notes = policy.check(wording)
        form: InputForm | Wording = wording
    else:
        form = find_input_form(policy, obs_space, rows)
    bound = BoundPolicy(source, obs_space, action_space, name, form)

    generators = generator_states()
    choice = bound.choose(rows)
    # The generators give away a policy that explores too rarely to be seen doing it.
    draws_inside = generator_states() != generators
    if isinstance(choice, Fixed):
        first = choice.actions.clone()
        draws_inside |= any(_share_changed(first, bound.choose(rows).sample(1)[0]) > 0 for _ in range(3))
        if draws_inside and source.take_mode:
            raise InputError(
                "draws its own actions, so it can't be made deterministic. "
                "Return a torch Distribution, or leave out deterministic=true."
            )
    bound = replace(bound, gives_distribution=not isinstance(choice, Fixed), draws_inside=draws_inside)
    if not draws_inside:
        _check_rows_are_independent(bound, rows)
    # The median of a Distribution's draws: noise is expected to cross the bounds.
    typical = choice.sample(15).contiguous().median(0).values  # median misreads an expanded tensor.
    notes += _check_bounds(bound, typical)
    return replace(bound, notes=tuple(f"The policy {name!r} {note}" for note in notes))


def generator_states() -> bytes:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpus)]
    return pickle.dumps((random.getstate(), np.random.get_state(), states))


def _share_changed(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> float:
    gap = (first - second).abs().reshape(len(first), -1).amax(1)
    return float((gap > (tolerance * first.abs().max() if first.is_floating_point() else 0)).float().mean())


def _check_rows_are_independent(bound: BoundPolicy, rows: Array) -> None:
    takes_frames = isinstance(bound.source.policy, FramePolicy)
    if isinstance(bound.form, Wording) and not takes_frames:
        return  # A fitted model and a column go row by row.

    def answer(batch: Array) -> Tensor | None:
        choice = bound.choose(batch)
        return choice.actions.clone() if isinstance(choice, Fixed) else choice.probabilities()

    if (together := answer(rows)) is None:
        return
    # The extremes show a rule such as "the top tenth of the batch", which seldom differs on other rows.
    flat = together.reshape(len(rows), -1)[:, :4]
    picked = [*range(0, len(rows), 16), *flat.argmin(0).tolist(), *flat.argmax(0).tolist()]
    alone = torch.cat([torch.as_tensor(answer(rows[i : i + 1])) for i in picked])
    # Loose for networks, whose products round differently at each batch size, most of all in half precision.
    if _share_changed(together[picked], alone, tolerance=0.05) > (0 if takes_frames else 0.2):
        raise InputError(
            "acts differently on an observation alone and in a batch, so it mixes rows or remembers "
            "earlier calls. Make each action depend on its own observation only."
        )


def _check_bounds(bound: BoundPolicy, actions: Tensor) -> list[str]:
    if isinstance(bound.action_space, spaces.Discrete):
        return []
    excess = (actions - actions.clamp(*bounds(bound.action_space))).abs()
    share = float((excess > 1e-4 * actions.abs()).float().mean())
    finding = f"puts {share:.0%} of its actions outside the bounds of {bound.action_space}"
    if share > 0.5 and not bound.source.clip:
        raise InputError(
            f"{finding}: they run from {actions.min():.3g} to {actions.max():.3g}. Return actions in the "
            "environment's units, or load it with clip=true if they are meant to be clipped."
        )
    return [f"{finding}. They were clipped."] if share else []
