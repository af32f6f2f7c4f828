"""Fitted Q-iteration: regress Q on r + γ·max Q(s′, ·), and act greedily."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed
from deep_minmax.data.transitions import Transitions
from deep_minmax.estimators.settings import FQI
from deep_minmax.fitting.critics import new_critic, target_rate
from deep_minmax.learning.checkpoints import save_tensors
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import ROUND, Learner
from deep_minmax.learning.networks import best_candidate, pair_inputs
from deep_minmax.learning.objectives import bellman_residual, damping
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.run import Run
from deep_minmax.learning.sampling import generator
from deep_minmax.learning.units import Units
from deep_minmax.policies.greedy import KIND, TrainingEpisodes

POLICY_CANDIDATES = 128  # Logged continuous actions that the saved policy chooses among.


class _Rows(NamedTuple):
    rows: Tensor
    candidates: Tensor


def train_greedy_policy(data: Transitions, out: Path, gamma: float, settings: FQI, run: Run) -> None:
    seed, where = run.seed, run.device
    whole, data = data, _training_part(data, settings.held_out, seed)
    log = Log.build(data, data.obs[:1], gamma, None, where)
    steps = settings.steps or log.default_steps
    sample = torch.randint(len(log), (POLICY_CANDIDATES,), generator=generator("candidates", seed))
    # Only logged actions are candidates: Q is unconstrained at any other, and the maximum would find that.
    candidates = torch.tensor(data.action).unique() if log.is_discrete else torch.tensor(data.action[sample])
    scaled = log.scales.actions(candidates).to(where)
    inputs = log.states.shape[1] + scaled.shape[1]
    critic = new_critic(log, [derive_seed("fqi", seed)], inputs, settings.width).to(where)
    target = critic.frozen_copy()

    def draw(index: int) -> _Rows:
        source = generator("fqi", seed, index)
        rows = torch.randint(len(log), (ROUND, settings.batch), generator=source)
        tried = torch.rand(ROUND, len(scaled), generator=source).argsort(-1)
        tried = tried if log.is_discrete else tried[:, : settings.candidates]
        return _Rows(rows.to(where), tried.to(where))

    def residual(batch: _Rows) -> Tensor:
        rows = batch.rows
        best = best_candidate(target, log.states[log.next_state[rows]], scaled[batch.candidates])[0]
        q = critic(pair_inputs(log.states[log.state[rows]], log.action[rows], None)[None])
        return bellman_residual(q, log.reward[rows], log.discount[rows], best.clamp(*log.value_range))

    player = Player(critic, settings.learning_rate, target=target, target_rate=target_rate(log, steps))
    learner = Learner(
        {"critic": player},
        draw,
        lambda batch, _: damping(residual(batch)),
        lambda batch: {"residual_rms": log.reward_unit * residual(batch).square().mean(-1).sqrt()},
    )
    run.train("critic", learner, steps)
    if not all(parameter.isfinite().all() for parameter in critic.parameters()):
        raise InputError("Fitted Q-iteration diverged, so no policy was saved. Lower its learning_rate.")
    tensors, details = Units.stored(log)
    tensors |= {f"critic.{name}": value for name, value in critic.state_dict().items()}
    tensors |= TrainingEpisodes.of(data, whole).stored()
    save_tensors(
        out, KIND, tensors | {"candidates": candidates}, scale=critic.scale, bounds=log.value_range, **details
    )


def _training_part(data: Transitions, held_out: float, seed: int) -> Transitions:
    """A policy looks best on the noise that it was fitted to, so it needs other episodes to be judged on."""
    if held_out == 1:
        raise InputError("fqi.held_out is 1, which leaves no episodes to train on. Give a smaller share.")
    return data.split(held_out, seed)[1] if 0 < round(held_out * data.n_episodes) < data.n_episodes else data
