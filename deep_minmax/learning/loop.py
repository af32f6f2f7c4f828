"""The one training loop. Every neural estimator describes itself as a Learner and runs here."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from deep_minmax.learning.checkpoints import Checkpoint

ROUND = 25  # Steps whose rows are drawn together, and which one CUDA graph replays.
WEIGHT_DECAY = 0.1
READINGS = 40  # Points on a training curve.

Rows = TypeVar("Rows", bound=tuple[Tensor, ...])
Curves = dict[str, Tensor]  # [readings, K] each, and "step", which is [readings].


@dataclass(frozen=True)
class Player:
    """A network and how it is trained."""

    network: nn.Module
    learning_rate: float
    momentum: float = 0.9
    slow_copy: nn.Module | None = None
    copy_rate: float = 0.0
    decaying: Sequence[Tensor] = ()  # Weights that shrink by WEIGHT_DECAY times the learning rate.


@dataclass(frozen=True)
class Learner(Generic[Rows]):
    """What an estimator gives the loop."""

    players: dict[str, Player]
    # The round's index -> a named tuple of [ROUND, K, B, ...] tensors. All randomness comes from the index.
    draw: Callable[[int], Rows]
    # One batch and the step's place in its round -> [K]. Each player descends the part that reaches it.
    loss: Callable[[Rows, int], Tensor]
    readings: Callable[[Rows], dict[str, Tensor]] = lambda _: {}
    # Other tensors that `draw` changes, and that a resumed run needs.
    memory: dict[str, Tensor] = field(default_factory=dict)
    is_hopeless: Callable[[Curves], bool] = lambda _: False  # Asked after each reading, to stop early.


class _Adam:
    """Fused Adam and the slow copy. torch.optim's classes would import the compiler, which takes seconds."""

    def __init__(self, player: Player) -> None:
        self.player = player
        self.parameters: list[Tensor] = list(player.network.parameters())
        self.slow: list[Tensor] = list(player.slow_copy.parameters()) if player.slow_copy else []
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.counts = [parameter.new_zeros(()) for parameter in self.parameters]
        self.rate = self.parameters[0].new_zeros(())

    def tensors(self) -> list[Tensor]:
        return [*self.parameters, *self.slow, *self.means, *self.squares, *self.counts]

    @torch.no_grad()
    def begin_round(self, pace: float, steps: int) -> None:
        rate = pace * self.player.learning_rate
        self.rate.fill_(rate)
        for weight in self.player.decaying:
            weight.mul_(math.exp(-WEIGHT_DECAY * rate * steps))

    @torch.no_grad()
    def step(self) -> None:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not gradients:  # This player sat the step out.
            return
        adam(
            self.parameters, gradients, self.means, self.squares, [], self.counts,
            fused=True, amsgrad=False, maximize=False, weight_decay=0.0,
            lr=self.rate, beta1=self.player.momentum, beta2=0.999, eps=1e-8,
        )  # fmt: skip
        for parameter in self.parameters:
            parameter.grad = None
        if self.slow:
            torch._foreach_lerp_(self.slow, self.parameters, self.player.copy_rate)


def by_step(values: Tensor) -> Tensor:
    """A round's rows as its batches. [K, ROUND·B, ...] -> [ROUND, K, B, ...]."""
    return torch.unflatten(values, 1, (ROUND, -1)).transpose(0, 1)


def _batch(rows: Rows, index: int) -> Rows:
    return type(rows)(*(tensor[index] for tensor in rows))


class _Replay(Generic[Rows]):
    """Runs a round as one CUDA graph: launching each small kernel from Python would leave the GPU idle."""

    def __init__(self, play: Callable[[Rows, int], None], rows: Rows) -> None:
        self.inputs = type(rows)(*(tensor.clone() for tensor in rows))
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(rows[0].device), torch.cuda.graph(self.graph, stream=torch.cuda.Stream()):
            play(self.inputs, ROUND)

    def __call__(self, rows: Rows) -> None:
        torch._foreach_copy_(list(self.inputs), list(rows))
        self.graph.replay()


def train(
    learner: Learner[Rows],
    steps: int,
    *,
    checkpoint: Checkpoint | None = None,
    on_reading: Callable[[int, dict[str, Tensor]], None] = lambda *_: None,
    graphs: bool = True,
) -> Curves:
    """Train for `steps`, with learning rates that fall to zero over the second half."""
    optimizers = {name: _Adam(player) for name, player in learner.players.items()}
    state = {f"{name}.{i}": tensor for name, o in optimizers.items() for i, tensor in enumerate(o.tensors())}
    state |= learner.memory
    done, curves = checkpoint.restore(state) if checkpoint else (0, {})

    def play(rows: Rows, count: int) -> None:
        for index in range(count):
            # Summing keeps each member's gradient independent of how many are stacked.
            learner.loss(_batch(rows, index), index).sum().backward()
            for optimizer in optimizers.values():
                optimizer.step()

    # Once a large block is freed, glibc keeps freed memory instead of faulting it in again on every step.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    replay: _Replay[Rows] | None = None
    first, saved_at, spacing = done, time.monotonic(), ROUND * max(1, round(steps / ROUND / READINGS))
    while done < steps:
        count = min(ROUND, steps - done)
        with torch.no_grad():
            rows = learner.draw(done // ROUND)
        for optimizer in optimizers.values():
            optimizer.begin_round(min(1, 2 - (2 * done + count) / steps), count)
        # The first round runs eagerly, so that the libraries have set themselves up before the capture.
        with torch.enable_grad():
            if graphs and rows[0].is_cuda and done > first and count == ROUND:
                replay = replay or _Replay(play, rows)
                replay(rows)
            else:
                play(rows, count)
        done += count
        if done % spacing == 0 or done == steps:
            with torch.no_grad():
                reading = {name: value.cpu() for name, value in learner.readings(_batch(rows, 0)).items()}
            on_reading(done, reading)
            for name, value in (reading | {"step": torch.tensor(done)}).items():
                curves[name] = torch.cat([curves[name], value[None]]) if name in curves else value[None]
            if learner.is_hopeless(curves):
                break
        if checkpoint and (done == steps or checkpoint.is_due(time.monotonic() - saved_at)):
            checkpoint.save(state, done, curves)
            saved_at = time.monotonic()
    return curves
