"""One step of the dynamics in the networks' units: fitted to the whole log, then tuned to each policy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, embedding, silu

from deep_minmax.core.randomness import derive_seed
from deep_minmax.fitting.problem import Run
from deep_minmax.fitting.ratio import base_density
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import ROUND, Curves, Learner, Player, by_step
from deep_minmax.learning.networks import Stack, pair_inputs
from deep_minmax.learning.sampling import LONGEST_ORDER, resample, shuffled_grid

MOST_ERROR = 0.12  # Above this, imagined rows are not used.
WIDTH, DEPTH = 112, 4
BATCH, LEARNING_RATE = 512, 1e-2
TUNING_BATCH, TUNING_RATE = 256, 3e-3
_SCALE_WEIGHT = 0.02  # Small, so that the hidden layers serve the mean.
_OUTLIER = 10  # An error of more than this many predicted scales pulls no harder than one of that size.
_LEAST_ERROR = 0.01
_SAMPLED_ROWS, _ROWS_IN_READINGS = 2**15, 2**11


class Prediction(NamedTuple):
    """An outcome is the change of each state column and then the reward, all standardised."""

    mean: Tensor
    log_scale: Tensor  # Of the mean's absolute error.
    end_logit: Tensor


class Steps(NamedTuple):
    """Logged transitions, as the model learns them."""

    pair: Tensor
    outcome: Tensor
    known: Tensor  # 0 for the change of state where an episode ends, as logs often lack that last state.
    ended: Tensor

    def errors(self, prediction: Prediction) -> Tensor:
        return (self.outcome - prediction.mean) * self.known


class StepNetwork(Stack):
    """Smooth units and skip connections fit dynamics with half the error of a plain ReLU network."""

    def features(self, x: Tensor) -> Tensor:
        x = silu(torch.baddbmm(self.biases[0], x, self.weights[0]))
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[1:-1]:
            x = x + silu(torch.baddbmm(bias, x, weight))
        return x

    def predict(self, pair: Tensor) -> Prediction:
        out = self.forward(pair)
        mean, scale, end = out.split(out.shape[-1] // 2, -1)
        # Scales stay within e⁻⁷ to e, and endings start out rare.
        return Prediction(mean, 4 * (scale / 4 + 0.7).tanh() - 3, 3 * end[..., 0] - 5)


class StepModel:
    """Shared by all policies. It never trains on the `held_out` rows, which measure it."""

    def __init__(self, log: Log, run: Run, held_out: Tensor, steps: int) -> None:
        self.log, self.held_out = log, held_out
        going_on = self._sample((~torch.tensor(log.data.terminated)).to(held_out.device) + 1e-9, run.seed)
        change = log.states[log.next_state[going_on]] - log.states[going_on]
        pairs = zip(torch.std_mean(change, 0), torch.std_mean(log.reward[:, None], 0), strict=True)
        spread, self.mean = (torch.cat(each) for each in pairs)
        # Rounding alone moves a counter's steps apart, and is nothing to learn.
        self.spread = spread.clamp(min=1e-4)
        self.ended = torch.tensor(log.data.terminated, dtype=torch.float32, device=held_out.device)
        self.state_range = tuple(each.cpu() for each in log.states.aminmax(dim=0))
        self.reward_range = tuple(map(float, log.reward.aminmax()))
        sizes = [change.shape[1] + log.action.shape[1], *[WIDTH] * DEPTH, 2 * len(self.mean) + 1]
        self.network = StepNetwork([derive_seed("step model", run.seed)], sizes).to(run.device)
        density = base_density(log)
        unseen = self.steps(self._sample(density * held_out, run.seed)[None], run.device)

        @torch.no_grad()
        def error(rows: int) -> Tensor:
            some = Steps(*(part[:, :rows] for part in unseen))
            return some.errors(self.network.predict(some.pair)).square().mean((1, 2)).sqrt()

        learner = self._learner(self.network, [density], run, "step model", steps, BATCH, LEARNING_RATE)
        learner = replace(
            learner, readings=lambda _: {"error": error(_ROWS_IN_READINGS)}, is_hopeless=_has_stalled
        )
        replace(run, group="0", policies=()).train("step model", learner, steps)
        # As a share of how much outcomes vary. It includes the noise of random transitions.
        self.error = float(error(_SAMPLED_ROWS))

    def _sample(self, density: Tensor, seed: int) -> Tensor:
        return resample(density, shuffled_grid(_SAMPLED_ROWS, density.device, "step sample", seed))

    def steps(self, rows: Tensor, device: torch.device) -> Steps:
        log, ended = self.log, self.ended[rows]
        state = embedding(rows, log.states)
        change = embedding(log.next_state[rows], log.states) - state
        outcome = (torch.cat([change, log.reward[rows][..., None]], -1) - self.mean) / self.spread
        known = torch.ones_like(outcome)
        known[..., :-1] -= ended[..., None]
        pair = pair_inputs(state, embedding(rows, log.action), None)
        return Steps(*(each.to(device, non_blocking=True) for each in (pair, outcome, known, ended)))

    def tuned(self, densities: Tensor, run: Run, steps: int) -> StepNetwork:
        """A copy for each of `densities` [K, N], trained further on the rows that it favours."""
        shared = self.network.state_dict()
        copies = {name: value.expand(len(densities), -1, -1) for name, value in shared.items()}
        network = StepNetwork.from_state(copies).to(run.device).requires_grad_(True)
        stage = "tuned step model"
        learner = self._learner(network, list(densities), run, stage, steps, TUNING_BATCH, TUNING_RATE)
        run.train(stage, learner, steps)
        return network.requires_grad_(False)

    def _learner(
        self,
        network: StepNetwork,
        densities: Sequence[Tensor],
        run: Run,
        stage: str,
        steps: int,
        batch: int,
        learning_rate: float,
    ) -> Learner[Steps]:
        rounds = min(-(-steps // ROUND), LONGEST_ORDER // (ROUND * batch))
        grid = shuffled_grid(rounds * ROUND * batch, self.held_out.device, stage, run.seed)
        order = torch.stack([resample(each * ~self.held_out, grid).int() for each in densities])

        def draw(index: int) -> Steps:
            rows = order.unflatten(1, (rounds, -1))[:, index % rounds].long()
            return Steps(*map(by_step, self.steps(rows, run.device)))

        def loss(rows: Steps, _: int) -> Tensor:
            return _step_loss(network.predict(rows.pair), rows)

        return Learner({"model": Player(network, learning_rate)}, draw, loss)


def _has_stalled(curves: Curves) -> bool:
    """Whether the error is far too high, and has hardly fallen over the later half of training so far."""
    errors = curves["error"][:, 0].tolist()
    half = len(errors) // 2
    return half >= 2 and bool(min(errors[half:]) > max(2 * MOST_ERROR, 0.9 * errors[half - 1]))


def _step_loss(prediction: Prediction, rows: Steps) -> Tensor:
    """Squared errors over their predicted size: still least at the mean, yet easy rows get fitted closely."""
    errors = rows.errors(prediction)
    squared = errors.square().mean(-1)
    with torch.no_grad():
        scale = prediction.log_scale.exp()
        size = scale.square().mean(-1).maximum(squared / _OUTLIER**2).sqrt() + _LEAST_ERROR
        # The slope of a Laplace likelihood in the log of its scale.
        slope = (1 - (errors.abs() / scale).clamp(max=_OUTLIER)) * rows.known
    ending = binary_cross_entropy_with_logits(prediction.end_logit, rows.ended, reduction="none")
    return (squared / (2 * size) + _SCALE_WEIGHT * (slope * prediction.log_scale).mean(-1) + ending).mean(-1)
