"""The training loop and its optimisers, on least squares."""

from typing import NamedTuple

import pytest
import torch

from deep_minmax.learning import loop
from deep_minmax.learning.loop import ROUND, Learner, train
from deep_minmax.learning.networks import Stack
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.sampling import generator

SIZE = 8


class Rows(NamedTuple):
    x: torch.Tensor


def least_squares(mixing, wrapped=lambda x: x, **player):
    """A linear network, and a learner that teaches it to undo the mixing."""
    network = Stack([0], [SIZE, SIZE])

    def draw(index):
        return Rows(wrapped(torch.randn(ROUND, 1, 64, SIZE, generator=generator(index))))

    def loss(rows, _):
        return (network(rows.x @ mixing) - rows.x).square().mean((1, 2))

    players = {"only": Player(network, 0.3, **player)}
    return network, Learner(players, draw, loss, lambda rows: {"loss": loss(rows, 0)})


def test_soap_solves_an_ill_conditioned_problem_on_which_adam_stalls():
    turn = torch.linalg.qr(torch.randn(SIZE, SIZE, generator=generator(0)))[0]
    mixing = torch.logspace(-0.7, 1.3, SIZE)[:, None] * turn  # Adam can undo scales only along the axes.
    soap, adam = (
        train(least_squares(mixing, preconditioned=each)[1], 400)["loss"][-1] for each in (True, False)
    )
    assert soap < 1e-3
    assert adam > 30 * soap


def test_steps_need_not_fill_their_last_round():
    curves = train(least_squares(torch.eye(SIZE))[1], 2 * ROUND + 3)
    assert curves["step"].tolist() == [ROUND, 2 * ROUND, 2 * ROUND + 3]


class SeeminglyOnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True


def test_a_failed_graph_capture_falls_back_to_the_same_eager_steps(monkeypatch, caplog):
    network, learner = least_squares(torch.eye(SIZE), lambda x: x.as_subclass(SeeminglyOnGPU))
    attempts = []

    def failing_capture(play, rows):
        # A capture that stops after a backward pass leaves gradients that were allocated and never computed.
        attempts.append(rows)
        for parameter in network.parameters():
            parameter.grad = torch.full_like(parameter, torch.nan)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(loop, "_Replay", failing_capture)
    train(learner, 4 * ROUND)
    eager, plain = least_squares(torch.eye(SIZE))
    train(plain, 4 * ROUND)
    assert len(attempts) == 1
    assert "without CUDA graphs" in caplog.text
    assert network.weights[0].flatten().tolist() == pytest.approx(eager.weights[0].flatten().tolist())
