"""The one training loop. Whatever has a network describes itself as a Learner, and runs here."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from deep_minmax.learning.checkpoints import Checkpoint
from deep_minmax.learning.optimizers import Adam, Player, optimizer_for

ROUND = 25  # Steps whose rows are drawn together, and which one CUDA graph replays.
READINGS = 40  # Points on a training curve.

Rows = TypeVar("Rows", bound=tuple[Tensor, ...])
Curves = dict[str, Tensor]  # [readings, K] each, and "step", which is [readings].


@dataclass(frozen=True)
class Learner(Generic[Rows]):
    """What the loop is given."""

    players: dict[str, Player]
    # The round's index -> a named tuple of [ROUND, K, B, ...] tensors. All randomness comes from the index.
    draw: Callable[[int], Rows]
    # One batch and the step's place in its round -> [K]. Each player descends the part that reaches it.
    loss: Callable[[Rows, int], Tensor]
    readings: Callable[[Rows], dict[str, Tensor]] = lambda _: {}
    # Other tensors that `draw` changes, and that a resumed run needs.
    memory: dict[str, Tensor] = field(default_factory=dict)
    is_hopeless: Callable[[Curves], bool] = lambda _: False  # Asked after each reading, to stop early.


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


def _captured(play: Callable[[Rows, int], None], rows: Rows, optimizers: list[Adam]) -> _Replay[Rows] | None:
    try:
        return _Replay(play, rows)
    except RuntimeError as error:
        logging.getLogger(__name__).warning("Training without CUDA graphs, which is slower: %s", error)
        # A capture runs nothing, so the gradients that it left behind hold no numbers.
        for optimizer in optimizers:
            optimizer.player.network.zero_grad()
        return None


def train(
    learner: Learner[Rows],
    steps: int,
    *,
    checkpoint: Checkpoint | None = None,
    on_reading: Callable[[int, dict[str, Tensor]], None] = lambda *_: None,
    graphs: bool = True,
) -> Curves:
    """Train for `steps`, with learning rates that fall to zero over the second half."""
    optimizers = {name: optimizer_for(player) for name, player in learner.players.items()}
    state = {f"{name}.{i}": tensor for name, o in optimizers.items() for i, tensor in enumerate(o.tensors())}
    state |= learner.memory
    done, curves = checkpoint.restore(state) if checkpoint else (0, {})

    def play(rows: Rows, count: int) -> None:
        for index in range(count):
            # Summing keeps each member's gradient independent of how many are stacked.
            learner.loss(_batch(rows, index), index).sum().backward()
            for optimizer in optimizers.values():
                optimizer.step(index)

    # Once a large block is freed, glibc keeps freed memory instead of faulting it in again on every step.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    replay: _Replay[Rows] | None = None
    first, saved_at, spacing = done, time.monotonic(), ROUND * max(1, round(steps / ROUND / READINGS))
    while done < steps:
        count = min(ROUND, steps - done)
        with torch.no_grad():
            rows = learner.draw(done // ROUND)
        for optimizer in optimizers.values():
            optimizer.begin_round(done // ROUND, min(1, 2 - (2 * done + count) / steps), count)
        # The first round runs eagerly, so that the libraries have set themselves up before the capture.
        with torch.enable_grad():
            if graphs and rows[0].is_cuda and done > first and count == ROUND and not replay:
                replay = _captured(play, rows, list(optimizers.values()))
                graphs = replay is not None
            if replay and count == ROUND:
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
            done = steps if learner.is_hopeless(curves) else done
        if checkpoint and (done == steps or checkpoint.is_due(time.monotonic() - saved_at)):
            checkpoint.save(state, done, curves)
            saved_at = time.monotonic()
    return curves
