"""Behaviour cloning: a random policy that imitates the log."""

import copy
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, constraints

from deep_minmax.core.randomness import seeded
from deep_minmax.data.spaces import flatten
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.choices import bounds
from deep_minmax.policies.distributions import ClippedNormal

STEPS, BATCH, WIDTH, LEARNING_RATE = 1500, 256, 128, 5e-3
COMPONENTS = 4  # Logs often mix several policies, and one Gaussian would act between them.
MAX_NUMBERS = 2**23  # Of observations, at most, are fitted.
CHECK_EVERY, PATIENCE = 50, 6


class Mixture(Distribution):
    """Clipped Gaussians [B, K, A] with weights [B, K]."""

    support = constraints.independent(constraints.real, 1)

    def __init__(self, logits: Tensor, parts: ClippedNormal) -> None:
        self.weights, self.parts = Categorical(logits=logits, validate_args=False), parts
        super().__init__(logits.shape[:1], parts.batch_shape[2:], validate_args=False)

    def __repr__(self) -> str:
        return f"Mixture({self.parts})"

    @property
    def mode(self) -> Tensor:
        """The centre of the heaviest component."""
        return self.parts.mode[torch.arange(self.batch_shape[0]), self.weights.mode]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chosen = torch.arange(self.batch_shape[0]), self.weights.sample(torch.Size(sample_shape))
        draws = torch.normal(self.parts.normal.loc[chosen], self.parts.normal.scale[chosen])
        return draws.clamp(self.parts.low, self.parts.high)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.logsumexp(self.weights.logits + self.parts.log_prob(value.unsqueeze(-2)).sum(-1), -1)


class Clone(nn.Module):
    def __init__(self, data: Transitions, features: Tensor, actions: Tensor) -> None:
        super().__init__()
        # Only the log's way of making features is kept, so that the policy is light to pickle.
        arrays = {each.name: getattr(data, each.name) for each in fields(data)}
        cut: dict[str, Any] = {k: v[:1].copy() for k, v in arrays.items() if isinstance(v, np.ndarray)}
        self.log = replace(data, **cut)
        self.action_space = space = data.action_space
        self.centre, spread = features.mean(0), features.std(0, correction=0)
        self.spread = spread.where(spread > 1e-12 * self.centre.abs(), 1.0)
        if isinstance(space, spaces.Box):
            low, high = bounds(space)
            # Where the log declares no bounds, the clone stays within the actions that it saw.
            self.low = low.where(low.isfinite(), torch.tensor(data.action.min(0)))
            self.high = high.where(high.isfinite(), torch.tensor(data.action.max(0)))
            self.mean, self.scale = actions.mean(0), actions.std(0, correction=0).clamp(min=1e-6)
        outputs = COMPONENTS * (1 + 2 * actions.shape[1]) if isinstance(space, spaces.Box) else int(space.n)
        self.network = nn.Sequential(
            nn.Linear(features.shape[1], WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, outputs),
        )

    def forward(self, obs: Any) -> Distribution:
        return self.law(self.standardise(self.log.features(flatten(self.log.observation_space, obs))))

    def standardise(self, features: Tensor) -> Tensor:
        return ((features - self.centre) / self.spread).float()

    def law(self, inputs: Tensor) -> Distribution:
        output = self.network(inputs)
        if isinstance(self.action_space, spaces.Discrete):
            return Categorical(logits=output, validate_args=False)
        loc, raw_scale = output[:, COMPONENTS:].reshape(len(output), COMPONENTS, -1).chunk(2, dim=-1)
        # The floor keeps the likelihood of a deterministic log finite.
        scale = self.scale * (nn.functional.softplus(raw_scale) + 0.01)
        return Mixture(
            output[:, :COMPONENTS], ClippedNormal(self.mean + self.scale * loc, scale, self.low, self.high)
        )


def clone_logging_policy(data: Transitions, seed: int = 0, gamma: float = 1.0) -> Clone:
    """Fit the log's actions by maximum likelihood, keeping the weights that do best on held-out rows.

    Rows count by `gamma` to the power of their step. Where a log mixes policies, that is the weighting
    whose clone has the log's return at that discount.
    """
    with seeded(seed), torch.enable_grad():
        rows = torch.randperm(len(data))[
            : min(STEPS * BATCH, max(MAX_NUMBERS // data.obs.shape[1], 4096))
        ].numpy()
        features = torch.cat(
            [data.features(data.obs[part]) for part in np.array_split(rows, len(rows) // 4096 + 1)]
        )
        actions = torch.tensor(data.action[rows])
        if isinstance(data.action_space, spaces.Discrete):
            actions -= int(data.action_space.start)
        clone = Clone(data, features, actions)
        inputs, n_held = clone.standardise(features), min(len(rows) // 10, 4096)
        held = slice(n_held or None)  # A log of a few rows has none to spare.

        weight = torch.tensor(gamma ** data.step[rows]).double() + 1e-3  # Late states keep a little say.
        batches = n_held + torch.multinomial(weight[n_held:], STEPS * BATCH, replacement=True).view(STEPS, -1)

        def losses(index: Tensor | slice) -> Tensor:
            return -clone.law(inputs[index]).log_prob(actions[index])

        optimizer = torch.optim.Adam(clone.parameters(), LEARNING_RATE, fused=True)
        best_loss, best_step, best = np.inf, 0, copy.deepcopy(clone.state_dict())
        for step in range(1, STEPS + 1):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEPS)
            optimizer.zero_grad()
            losses(batches[step - 1]).mean().backward()
            nn.utils.clip_grad_norm_(clone.parameters(), 1.0, foreach=True)
            optimizer.step()
            if step % CHECK_EVERY == 0:
                if (held_loss := (weight[held] * losses(held)).sum().item()) < best_loss:
                    best_loss, best_step, best = held_loss, step, copy.deepcopy(clone.state_dict())
                elif step - best_step >= PATIENCE * CHECK_EVERY and step * BATCH > 10 * len(rows):
                    break  # It has begun to memorise a small log.
    clone.load_state_dict(best)
    return clone.eval().requires_grad_(False)
