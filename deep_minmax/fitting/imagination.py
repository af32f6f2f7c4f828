"""Imagined rows for the game: stretches of a policy's own path, in a step model that has earned the trust.

A log holds a continuous action only nearly, and one-step backups smooth away what that costs. Imagined
rows take the policy's very action, and span many steps. They are used only where the model predicts
episodes that it never saw closely, since its errors, unlike the log's, don't average out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import embedding

from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import CPU
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.fitting.paths import Paths, World
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.fitting.step_model import MOST_ERROR, WIDTH, StepModel
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import ROUND, by_step
from deep_minmax.learning.sampling import resample, shuffled_grid

MODEL_STEPS, TUNING_STEPS = 1.5, 0.375  # Times the `steps` that `imagine` is given.


class RefusedStates(Exception):
    """These policies fail on states that aren't in the log, as a lookup of logged actions does."""

    def __init__(self, policies: list[str]) -> None:
        self.policies = policies


@dataclass(frozen=True)
class Imagined:
    """The imagined rows of every policy and replica."""

    model_error: float
    members: list[Paths]

    def added_to(self, logged: Callable[[int], Batch], problem: Problem, size: int) -> Callable[[int], Batch]:
        """Rounds of `logged` batches, with `size` imagined rows more in each."""
        run, replicas = problem.run, len(self.members) // len(problem.policies)
        members = [Paths(*(part.to(run.device) for part in each)) for each in self.members]

        def draw(index: int) -> Batch:
            grids = [
                shuffled_grid(ROUND * size, run.device, "imagined", run.seed, replica, index)
                for replica in range(replicas)
            ]
            drawn = []
            for member, own in enumerate(members):
                rows = resample(own.density, grids[member % replicas])
                pairs = (embedding(each, own.inputs) for each in (rows, own.target[rows]))
                drawn.append((*pairs, own.reward[rows], own.discount[rows]))
            more = (by_step(torch.stack(parts)) for parts in zip(*drawn, strict=True))
            return Batch(*(torch.cat(parts, 2) for parts in zip(logged(index), more, strict=True)))

        return draw


def can_imagine(log: Log) -> bool:
    """Whether a state between two logged ones is a state too: not so for images, categories and counts.

    Nor can the model carry more columns than it has units.
    """
    data = log.data
    if log.is_discrete or data.encoder is not None or log.states.shape[1] > WIDTH:
        return False
    if spaces.flatdim(data.observation_space) != data.obs.shape[1] or data.terminated.all():
        return False
    sample = data.obs[:: max(1, len(data) // 2**16), log.scales.columns.numpy()]
    return not (sample == np.round(sample)).all(0).any()


def imagine(
    problem: Problem, envelopes: Tensor, held_out: Tensor, steps: int, replicas: int
) -> Imagined | None:
    """`steps` sets how long the models train. None where the model is too poor."""
    log, run = problem.log, problem.run
    key = ("step model", steps)
    if key not in log.shared:
        log.shared[key] = StepModel(log, run, held_out, math.ceil(MODEL_STEPS * steps))
    model: StepModel = log.shared[key]
    if not model.error <= MOST_ERROR:
        return None
    # Policies act on the CPU, and a few hundred paths at a time are too few for a GPU.
    networks = model.tuned(envelopes, run, math.ceil(TUNING_STEPS * steps)).to(CPU)
    members, refusing = [], []
    for k, policy in enumerate(problem.policies):
        world = World(problem, k, model, networks.members(slice(k, k + 1)), envelopes[k])
        for replica in range(replicas):
            try:
                with seeded(derive_seed("imagined", run.seed, replica)):
                    members.append(world.rows(replica))
            except InputError:
                refusing.append(policy.name)
        for observer in run.observers:
            observer.progress("Imagining the policies' paths", k + 1, len(problem.policies))
    if refusing:
        raise RefusedStates(refusing)
    return Imagined(model.error, members)
