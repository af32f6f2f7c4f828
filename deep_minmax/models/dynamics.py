"""An ensemble of dynamics models. Each member holds out its own share of the episodes."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, embedding, silu

from deep_minmax.core.hardware import chunk_rows, hidden_dtype
from deep_minmax.core.randomness import derive_seed
from deep_minmax.data.spaces import Array, categories
from deep_minmax.learning.log import EARLY_STEPS, Log
from deep_minmax.learning.loop import ROUND, Curves, Learner, by_step
from deep_minmax.learning.networks import Stack, pair_inputs
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.run import Run
from deep_minmax.learning.sampling import Order, sample_rows
from deep_minmax.models.tails import FEWEST_ROWS, Rule, Tail

MEMBERS, WIDTH, DEPTH = 2, 128, 4
BATCH, LEARNING_RATE = 512, 1.5e-2
HELD_OUT_ROWS = 50_000  # Enough to measure a member by. On a large log it trains on all the others.
MOST_ERROR = 0.1  # Above this, the default estimator stays on the log.
POLISH = 16  # A last stage in float32 has this many times fewer steps, and a learning rate as much lower.
MOSTLY = 0.9  # With this `noise_share`, the errors count as the system's own noise.
MOST_NOISE_GAIN = 0.7  # In logs. Far from the log the predicted scale means little.
OVERSHOOT = 0.5  # Paths may leave the logged range of a column by this share of it.
DOUBT = Rule(1e-3, 4)  # Weights make up for a rare action, but nothing makes up for a model's doubt.
LEAST_DOUBT = 0.03  # Of a step's spread. Members that agree this well know the step, however seldom it is.
USUAL_DOUBT = 0.95  # The quantile of held-out logged rows.
_AT_THE_EDGE = 1e-3  # Of a column's logged range.
_SCALE_WEIGHT = 0.02  # Small, so that the hidden layers serve the mean.
_OUTLIER = 10  # An error of more than this many predicted scales pulls no harder than one of that size.
_LEAST_ERROR = 0.01
_USUAL = 3  # Predicted scales.
_DONORS, _ROWS_IN_READINGS = 2**15, 2**10


class Prediction(NamedTuple):
    """An outcome is the change of each state column and then the reward, all standardised."""

    mean: Tensor  # For a category's columns, the logits of its next value.
    log_scale: Tensor  # Of the mean's absolute error.
    end_logit: Tensor
    last_reward: Tensor  # If the episode ends. The outcome's reward is for going on.


class Outcome(NamedTuple):
    state: Tensor
    reward: Tensor
    discount: Tensor
    doubt: Tensor  # The members' spread about it, in standardised units.


class Steps(NamedTuple):
    """Logged transitions, as the model learns them."""

    pair: Tensor
    outcome: Tensor
    known: Tensor  # 0 for categories, and where the episode ends, as logs often lack that last state.
    ended: Tensor
    last_reward: Tensor
    next_state: Tensor

    def errors(self, prediction: Prediction) -> Tensor:
        return (self.outcome - prediction.mean) * self.known


class StepNetwork(Stack):
    """Smooth units and skip connections fit dynamics with half the error of a plain ReLU network."""

    def predict(self, pair: Tensor) -> Prediction:
        dtype = hidden_dtype(pair)
        x = silu(torch.baddbmm(self.biases[0], pair, self.weights[0]).to(dtype))
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[1:-1]:
            x = x + silu(torch.baddbmm(bias.to(dtype), x, weight.to(dtype)))
        out = self.biases[-1] + x @ self.weights[-1].to(dtype)
        mean, scale, end = out.split([out.shape[-1] // 2 - 1] * 2 + [2], -1)
        # Scales stay within e⁻⁷ to e, and endings start out rare.
        return Prediction(mean, 4 * (scale / 4 + 0.7).tanh() - 3, 3 * end[..., 0] - 5, end[..., 1])


def default_steps(log: Log) -> int:
    steps = min(5000 * (len(log) / 500_000) ** 0.52, 7000) * (1.3 if _is_long(log) else 1)
    return ROUND * max(round(steps / ROUND), 16)


def _is_long(log: Log) -> bool:
    """Whether errors have several hundred steps to add up in before they decide when an episode ends."""
    return log.steps_that_matter > 3 * EARLY_STEPS and log.mostly_ends


class Dynamics:
    """Works on scaled states and actions. Its noise is its own errors on held-out rows, rescaled."""

    # Known once it is fitted.
    error: float
    noise_share: float  # Of the squared error, the part that the members share.
    noise: Tensor
    noise_scale: Tensor
    doubts: Tail
    usual_doubt: float
    walls: Tensor  # [2, F]: a state below the first or above the second ends its episode.

    def __init__(self, log: Log, run: Run, members: int = MEMBERS, width: int = WIDTH) -> None:
        self.log, self.run, self.members, device = log, run, members, run.device
        shares = max((count for count in (3, 4, 6) if len(log) >= count * HELD_OUT_ROWS), default=2)
        self.held_out = log.held_out(max(shares, members))[:members]
        self.ended = torch.tensor(log.data.terminated).to(log.storage)
        self.can_end = bool(log.data.terminated.any())
        self.source, self.code = (each[log.scales.columns.numpy()] for each in _feature_sources(log))
        is_number = np.isnan(self.code)
        self.groups = [
            torch.tensor(np.flatnonzero(self.source == column), device=device)
            for column in np.unique(self.source[~is_number])
        ]
        going_on = sample_rows(~self.ended + 1e-9, _DONORS, "changes", run.seed)
        change = log.states[log.next_state[going_on]] - log.states[log.state[going_on]]
        outcome = torch.column_stack([change, log.reward[going_on]]).to(device)
        spread, self.mean = torch.std_mean(outcome, 0, correction=0)
        # Rounding alone moves a counter's steps apart, and is nothing to learn.
        self.spread, varies = spread.clamp(min=1e-4), spread > 1e-4
        self._scored = varies / varies.sum().clamp(min=1)
        last = log.reward[self.ended] if self.can_end else log.reward
        self.last_mean, self.last_spread = float(last.mean()), max(float(last.std(correction=0)), 1e-4)
        self.is_number = torch.tensor(np.append(is_number, True), device=device)
        self.low, self.high = (each.to(device) for each in log.states.aminmax(dim=0))
        self._span = (self.high - self.low).clamp(min=1e-6)
        # Many rows at an extreme show a stop, such as a speed limit. Elsewhere the log only happens to end.
        sample, self.limits = log.states[log.next_state[going_on]].to(device), []
        for side, edge in ((-1, self.low), (1, self.high)):
            at_the_edge = ((sample - edge).abs() <= _AT_THE_EDGE * self._span).float().mean(0)
            self.limits.append(edge + side * OVERSHOOT * self._span * (at_the_edge < 5e-3))
        self.reward_range = tuple(map(float, log.reward.aminmax()))
        sizes = [change.shape[1] + log.action.shape[1], *[width] * DEPTH, 2 * len(self.mean) + 2]
        self.network = StepNetwork([derive_seed("dynamics", run.seed, i) for i in range(members)], sizes)
        self.network.to(device)

    @classmethod
    def of(cls, log: Log, run: Run, steps: int | None = None) -> Self:
        """The ensemble that all policies share. It is given up early if it stalls far above `MOST_ERROR`."""
        count, members = steps or default_steps(log), MEMBERS * (2 if _is_long(log) else 1)
        return log.once(
            (cls, count), lambda: cls(log, run, members).fitted(count, BATCH, LEARNING_RATE, gives_up=True)
        )

    def fitted(self, steps: int, batch: int, learning_rate: float, gives_up: bool = False) -> Self:
        unseen = self.logged(self.held_out_rows(self.log.base_density, _ROWS_IN_READINGS))
        learner = replace(
            self._learner(steps, batch, learning_rate),
            readings=lambda _: {"error": self._error(unseen.errors(self.network.predict(unseen.pair)))},
            is_hopeless=lambda curves: gives_up and _has_stalled(curves),
        )
        shape = [tuple(weight.shape) for weight in self.network.weights]
        run = self.run.per_log(steps, batch, learning_rate, gives_up, shape)
        curves = run.train("dynamics", learner, steps)
        if not learner.is_hopeless(curves):
            # Rounding the weights biases each step a little, and over a path that adds up to several percent.
            last = max(steps // POLISH, 1)
            polish = self._learner(last, batch, learning_rate / POLISH)
            replace(run, reduced_precision=False).train("dynamics in float32", polish, last)
        self.network.requires_grad_(False)
        self._measure()
        self._find_walls()
        return self

    def held_out_rows(self, density: Tensor, count: int) -> Tensor:
        """[members, count] rows that each member never saw."""
        seed = self.run.seed
        return torch.stack(
            [sample_rows(density * own + 1e-12, count, "unseen", seed) for own in self.held_out]
        )

    def logged(self, rows: Tensor) -> Steps:
        log, ended = self.log, self.ended[rows].float()
        state, onward = (embedding(index[rows], log.states) for index in (log.state, log.next_state))
        parts = pair_inputs(state, embedding(rows, log.action), None), ended, onward
        pair, ended, onward = (each.to(self.run.device) for each in parts)
        change = onward - pair[..., : onward.shape[-1]]
        outcome = torch.cat([change, log.reward[rows].to(pair.device)[..., None]], -1)
        known = self.is_number * (1 - ended[..., None])
        last = (outcome[..., -1] - self.last_mean) / self.last_spread
        return Steps(pair, (outcome - self.mean) / self.spread * known, known, ended, last * ended, onward)

    @torch.no_grad()
    def step(self, state: Tensor, action: Tensor, blend: Tensor) -> Outcome:
        """From states [B, F], each in its own weighted sum of the members. `blend` is [members, B]."""
        own = self._predictions(state, action)
        mean, end, last = (
            (blend[..., None] * each.view(*blend.shape, -1)).sum(0) for each in (own.mean, *own[2:])
        )
        donor = torch.randint(len(self.noise), state.shape[:1]).to(state.device)
        gain = (own.log_scale.mean(0) - embedding(donor, self.noise_scale)).clamp_(max=MOST_NOISE_GAIN).exp_()
        gain = gain.where(self._is_usual[donor], 1)
        outcome = torch.addcmul(self.mean, mean.addcmul(embedding(donor, self.noise), gain), self.spread)
        onward = (state + outcome[:, :-1].nan_to_num()).clamp_(*self.limits)
        for group in self.groups:
            gumbel = -torch.empty(len(state), len(group)).exponential_().log_().to(state.device)
            drawn = (mean[:, group] + gumbel).argmax(-1, keepdim=True)
            is_drawn = drawn == torch.arange(len(group), device=state.device)
            onward[:, group] = torch.where(is_drawn, self.high[group], self.low[group])
        reward, going_on = outcome[:, -1], torch.ones_like(end[:, 0])
        if self.can_end:
            going_on = (-end[:, 0]).sigmoid_() * (onward.clamp(*self.walls) == onward).all(-1)
            reward = (self.last_mean + self.last_spread * last[:, 0]).lerp(reward, going_on)
        return Outcome(onward, reward.clamp(*self.reward_range), self.log.gamma * going_on, self._spread(own))

    @torch.no_grad()
    def disagreement(self, state: Tensor, action: Tensor) -> Tensor:
        """The `doubt` of any number of pairs, on any device."""
        device = self.run.device
        parts = zip(*(each.to(device).split(chunk_rows(device)) for each in (state, action)), strict=True)
        return torch.cat([self._spread(self._predictions(*pair)) for pair in parts]).to(state.device)

    def excess(self, state: Tensor) -> Tensor:
        """How far states [B, F] are past the logged range, as a share of it."""
        beyond = (state - state.clamp(self.low, self.high)).abs() / self._span
        return (beyond.amax(-1) - _AT_THE_EDGE).relu()

    def _predictions(self, state: Tensor, action: Tensor) -> Prediction:
        return self.network.predict(pair_inputs(state, action, None).expand(self.members, -1, -1))

    def _spread(self, own: Prediction) -> Tensor:
        return ((own.mean - own.mean.mean(0)).square().mean(0) @ self._scored).sqrt()

    def observations(self, state: Tensor) -> Array:
        """Scaled states [B, F] as the raw rows that policies take."""
        scales, state = self.log.scales, state.cpu()
        rows = np.repeat(self.log.data.obs[:1], len(state), 0)  # Columns that never change keep their value.
        raw = state * scales.state_spread + scales.state_mean
        # A column that rests at 0, as at a stop, must not come out a rounding error to one side of it.
        rows[:, self.source] = (raw * (raw.abs() > 1e-6 * scales.state_mean.abs())).numpy()
        for group in (each.cpu().numpy() for each in self.groups):
            rows[:, self.source[group[0]]] = self.code[group][state.numpy()[:, group].argmax(1)]
        return rows

    @torch.no_grad()
    def _measure(self) -> None:
        """The error, the noise and the usual doubt, from held-out rows."""
        rows = self.held_out_rows(self.log.base_density, min(_DONORS, len(self.log)))
        prediction = self.network.predict((unseen := self.logged(rows)).pair)
        errors, has_next = unseen.errors(prediction), (unseen.ended == 0) | unseen.ended.all()
        self.error, self.noise_scale = float(self._error(errors).mean()), prediction.log_scale[has_next]
        # As far as the members disagree, an error is their own, and no noise of the system.
        doubt = self.disagreement(*unseen.pair.flatten(0, 1).tensor_split([self.log.states.shape[1]], -1))
        own = doubt[has_next.flatten()].square().mean() * self.members / max(self.members - 1, 1)
        noise, mean = errors[has_next], errors[has_next].mean(0)
        self.noise_share = float((1 - own / (noise.square() @ self._scored).mean()).nan_to_num().clamp(min=0))
        # A system's rare shocks are no larger or smaller where its usual noise is.
        self._is_usual = (noise.abs() < _OUTLIER * self.noise_scale.exp()) | (self.noise_share < MOSTLY)
        if self.noise_share < MOSTLY:
            # Its largest errors are then in a few odd states, and would push every path one way.
            noise = noise.clamp(-_USUAL * self.noise_scale.exp(), _USUAL * self.noise_scale.exp())
            noise, mean = noise - noise.mean(0), 0 * mean
        self.noise = mean + self.noise_share**0.5 * (noise - mean)
        tail = Tail.of(doubt, DOUBT)
        least = max(tail.thresholds[0], LEAST_DOUBT), max(tail.thresholds[1], LEAST_DOUBT / 2)
        self.doubts = replace(tail, thresholds=least)
        usual = float(doubt.quantile(USUAL_DOUBT))
        # A system that is learned this exactly has no sudden contacts, and goes on smoothly past its range.
        self.usual_doubt = max(usual, LEAST_DOUBT / 2) if usual > LEAST_DOUBT / 4 else math.inf

    @torch.no_grad()
    def _find_walls(self) -> None:
        """The edges of the logged range that episodes end by crossing, such as a robot's least height.

        The network's own chance of ending knows only the ways across them that the log has shown.
        """
        log, rows = self.log, self.ended.nonzero()[:_DONORS, 0]
        edges = torch.stack(list(log.states[log.state].aminmax(dim=0))).to(self.run.device)
        side = torch.tensor([[-1.0], [1.0]], device=edges.device)
        self.walls = (side * torch.inf).expand_as(edges).clone()
        state, action = (each.to(edges.device) for each in (log.states[log.state[rows]], log.action[rows]))
        # Logs often lack an episode's last state, so it is predicted.
        last = state + (self.mean + self.spread * self._predictions(state, action).mean.mean(0))[:, :-1]
        crosses = ((side * (last[:, None] - edges) > 0) & self.is_number[:-1]).flatten(1)
        while int((counts := crosses.sum(0)).max()) >= max(FEWEST_ROWS, len(rows) / 50):
            wall = int(counts.argmax())
            self.walls.view(-1)[wall] = edges.view(-1)[wall]
            crosses = crosses[~crosses[:, wall]]
        if len(crosses) > len(rows) / 2:  # Episodes end for some other reason.
            self.walls = (side * torch.inf).expand_as(edges)

    def _error(self, errors: Tensor) -> Tensor:
        """Mean absolute error over the spread of what is predicted. It includes a random system's noise."""
        return errors.abs().mean(1) @ self._scored

    def _learner(self, steps: int, batch: int, learning_rate: float) -> Learner[Steps]:
        network, density = self.network, self.log.base_density
        # Members that drew the same rows in the same order would share their errors.
        orders = [
            Order([density * ~own + 1e-12], steps, batch, "dynamics", self.run.seed, member)
            for member, own in enumerate(self.held_out)
        ]

        def draw(index: int) -> Steps:
            return Steps(*map(by_step, self.logged(torch.cat([order(index) for order in orders]))))

        def loss(rows: Steps, _: int) -> Tensor:
            prediction = network.predict(rows.pair)
            total = _step_loss(prediction, rows)
            for group in self.groups:
                logits, chosen = prediction.mean[..., group].mT, rows.next_state[..., group].argmax(-1)
                total = total + cross_entropy(logits, chosen, reduction="none") * (1 - rows.ended)
            return total.mean(-1)

        players = {"model": Player(network, learning_rate, preconditioned=True)}
        return Learner(players, draw, loss)


def _feature_sources(log: Log) -> tuple[Array, Array]:
    """For each column of `Transitions.features`: its raw column, and the category that it marks, or NaN."""
    codes = [[np.nan]] * log.data.obs.shape[1]
    for column, start, count in categories(log.data.observation_space):
        codes[column] = list(range(start, start + count))
    return np.repeat(np.arange(len(codes)), [len(each) for each in codes]), np.concatenate(codes)


def _has_stalled(curves: Curves) -> bool:
    """Whether the error is far too high, and has hardly fallen over the later half of training so far."""
    errors = curves["error"].mean(1).tolist()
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
    ending = ending + (prediction.last_reward - rows.last_reward).square() * rows.ended
    return squared / (2 * size) + _SCALE_WEIGHT * (slope * prediction.log_scale).mean(-1) + ending
