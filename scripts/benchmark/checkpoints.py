"""Checkpoints to choose among: TD3+BC (Fujimoto and Gu, 2021), trained on a log at several strengths."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from deep_minmax.core.files import write_atomically
from deep_minmax.core.hardware import matmul_precision
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.loop import ROUND
from deep_minmax.learning.networks import Stack
from deep_minmax.learning.optimizers import Adam, Player
from deep_minmax.policies.networks import AsFloat, activated, linear

ALPHAS = (0, 1, 2.5, 6)  # The weight of the critic against cloning.
SAVED_AT = (3000, 10_000, 30_000)
WIDTH, BATCH, LEARNING_RATE, TARGET_RATE, GAMMA = 128, 256, 3e-4, 0.005, 0.99
SMOOTHING, MOST_SMOOTHING = 0.2, 0.5


class _Rows(NamedTuple):
    state: Tensor
    action: Tensor
    reward: Tensor
    next_state: Tensor
    discount: Tensor


def checkpoints(data: Transitions, file: Path) -> dict[str, nn.Module]:
    """For actions in [−1, 1]. They are trained unless `file` has them."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with matmul_precision(True), torch.random.fork_rng([]):
            torch.manual_seed(0)
            write_atomically(file, save(_trained(data)))
    stored = load_file(file)

    def actor(member: int, step: int) -> nn.Module:
        *hidden, head = (
            linear(stored[f"{step}.weights.{i}"][member].T, stored[f"{step}.biases.{i}"][member, 0])
            for i in range(3)
        )
        return nn.Sequential(AsFloat(), *activated(hidden, nn.ReLU), head, nn.Tanh())

    return {
        f"alpha {alpha:g} at {step}": actor(i, step) for i, alpha in enumerate(ALPHAS) for step in SAVED_AT
    }


def _trained(data: Transitions) -> dict[str, Tensor]:
    columns = data.obs, data.action, data.reward, data.next_obs, GAMMA * ~data.terminated
    log, count = _Rows(*(torch.tensor(each, dtype=torch.float32) for each in columns)), len(ALPHAS)
    spread, mean = torch.std_mean(log.state, 0)
    log = log._replace(state=(log.state - mean) / spread, next_state=(log.next_state - mean) / spread)
    states, actions = log.state.shape[1], log.action.shape[1]
    actor = Stack(range(count), [states, WIDTH, WIDTH, actions])
    twins = Stack(range(count, 3 * count), [states + actions, WIDTH, WIDTH, 1])
    slow_actor, slow_twins = actor.frozen_copy(), twins.frozen_copy()
    first = twins.members(slice(count))
    of_actor = Adam(Player(actor, LEARNING_RATE, target=slow_actor, target_rate=TARGET_RATE))
    of_twins = Adam(Player(twins, LEARNING_RATE, target=slow_twins, target_rate=TARGET_RATE / 2))
    for optimizer in (of_actor, of_twins):
        optimizer.begin_round(0, 1, ROUND)

    stored = {}
    for step in range(1, SAVED_AT[-1] + 1):
        picked = torch.randint(len(data), (BATCH,))
        rows = _Rows(*(each[picked].expand(count, BATCH, *each.shape[1:]) for each in log))
        noise = (SMOOTHING * torch.randn(rows.action.shape)).clamp(-MOST_SMOOTHING, MOST_SMOOTHING)
        onward = torch.cat([rows.next_state, (slow_actor(rows.next_state).tanh() + noise).clamp(-1, 1)], -1)
        target = rows.reward + rows.discount * slow_twins(onward.repeat(2, 1, 1)).view(2, count, -1).amin(0)
        q = twins(torch.cat([rows.state, rows.action], -1).repeat(2, 1, 1)).view(2, count, -1)
        (q - target).square().mean(-1).sum().backward()
        of_twins.step(step)
        if step % 2 == 0:
            chosen = actor(rows.state).tanh()
            q = first(torch.cat([rows.state, chosen], -1))[..., 0]
            gain = torch.tensor(ALPHAS) * q.mean(-1) / q.detach().abs().mean(-1)
            ((chosen - rows.action).square().mean((1, 2)) - gain).sum().backward()
            of_actor.step(step)
        if step in SAVED_AT:
            weights = {name: each.clone() for name, each in actor.state_dict().items()}
            weights["weights.0"] /= spread[:, None]  # So that it takes raw observations.
            weights["biases.0"] -= (mean @ weights["weights.0"])[:, None]
            stored |= {f"{step}.{name}": each for name, each in weights.items()}
    return stored
