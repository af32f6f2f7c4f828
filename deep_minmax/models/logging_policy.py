"""A model of the logging policy: categorical for Discrete actions, and a mixture of Gaussians for a Box."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, Normal
from torch.nn.functional import embedding, silu, softplus

from deep_minmax.core.randomness import derive_seed
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import ROUND, Learner, by_step
from deep_minmax.learning.networks import Stack
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.run import Run
from deep_minmax.learning.sampling import Order, sample_rows

MEMBERS, WIDTH, BATCH, LEARNING_RATE = 2, 64, 512, 3e-2
COMPONENTS = 4  # Logs often mix several policies, and one Gaussian would act between them.
LEAST_SCALE = 0.02  # Of the actions' spread. It keeps the likelihood of a deterministic log finite.
SPARSITY = 0.4  # Over √N: the group lasso that switches off columns that the logging policy ignores.
_ROWS_IN_READINGS = 2**12
_ROUNDING = 2e-3  # Of actions in half precision.


class _Rows(NamedTuple):
    state: Tensor
    action: Tensor


class PolicyNetwork(Stack):
    def features(self, x: Tensor) -> Tensor:
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[:-1]:
            x = silu(torch.baddbmm(bias, x, weight))
        return x


def mixture_parts(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Log weights [..., C], and means and scales [..., C, A]."""
    mean, scale = outputs[..., COMPONENTS:].unflatten(-1, (2, COMPONENTS, -1)).unbind(-3)
    return outputs[..., :COMPONENTS].log_softmax(-1), mean, LEAST_SCALE + softplus(scale)


def _mixture_log_density(outputs: Tensor, action: Tensor) -> Tensor:
    """With the few components and controls leading, which is several times as fast as torch.distributions."""
    outputs, action = outputs.movedim(-1, 0).contiguous(), action.movedim(-1, 0).contiguous()
    logits, mean, scale = outputs.split([COMPONENTS, *[COMPONENTS * len(action)] * 2])
    mean, scale = (each.unflatten(0, (COMPONENTS, -1)) for each in (mean, LEAST_SCALE + softplus(scale)))
    z = (action - mean) / scale
    parts: Tensor = logits.log_softmax(0) - scale.log().addcmul(z, z, value=0.5).sum(1)
    return parts.logsumexp(0) - len(action) * math.log(2 * math.pi) / 2


def mixture(logits: Tensor, parts: Distribution) -> MixtureSameFamily:
    return MixtureSameFamily(
        Categorical(logits=logits, validate_args=False), Independent(parts, 1, False), validate_args=False
    )


class LoggingPolicy:
    """Works on scaled states and actions. Each member holds out its own share of the episodes."""

    def __init__(self, log: Log, run: Run, density: Tensor, steps: int | None = None) -> None:
        self.is_discrete, self.device, size = log.is_discrete, run.device, log.action.shape[1]
        extremes = torch.stack(list(log.action.aminmax(dim=0)))
        self.extremes = {each.device: each for each in (extremes, extremes.to(run.device))}
        sizes = [log.states.shape[1], WIDTH, WIDTH, size if log.is_discrete else COMPONENTS * (1 + 2 * size)]
        network = PolicyNetwork([derive_seed("logging", run.seed, i) for i in range(MEMBERS)], sizes)
        if not log.is_discrete:  # Equal components would stay equal.
            means = network.biases[-1].data[..., COMPONENTS : COMPONENTS * (1 + size)]
            means += torch.linspace(-1, 1, COMPONENTS).repeat_interleave(size)
        self.network = network.to(run.device).frozen_copy()
        held_out, steps = log.held_out(MEMBERS), steps or default_steps(log)
        order = Order((density * ~own + 1e-12 for own in held_out), steps, BATCH, "logging", run.seed)

        def logged(rows: Tensor) -> _Rows:
            parts = embedding(log.state[rows], log.states), embedding(rows, log.action)
            return _Rows(*(each.to(run.device) for each in parts))

        def surprise(rows: _Rows) -> Tensor:
            return -self._log_likelihood(network(rows.state), rows.action).mean(-1)

        def loss(rows: _Rows, _: int) -> Tensor:
            return surprise(rows) + SPARSITY / math.sqrt(len(log)) * network.column_sizes(sizes[0])

        count = min(_ROWS_IN_READINGS, len(log))
        unseen = logged(
            torch.stack([sample_rows(density * own + 1e-12, count, run.seed) for own in held_out])
        )
        least = torch.full((MEMBERS,), torch.inf, device=run.device)

        def keep_the_best(_: _Rows) -> dict[str, Tensor]:
            """A small log is soon memorised, so each member is kept as it was at its best."""
            found = surprise(unseen)
            is_better = (found < least)[:, None, None]
            for best, now in zip(self.network.parameters(), network.parameters(), strict=True):
                best.copy_(now.where(is_better, best))
            least.copy_(found.fmin(least))
            return {"surprise": found}

        learner = Learner(
            {"policy": Player(network, LEARNING_RATE)},
            lambda index: _Rows(*map(by_step, logged(order(index)))),
            loss,
            keep_the_best,
            memory={"least": least} | {f"best.{name}": x for name, x in self.network.named_parameters()},
        )
        run.per_log().train("logging policy", learner, steps)

    @classmethod
    def of(cls, log: Log, run: Run) -> Self:
        return log.once(cls, lambda: cls(log, run, log.base_density))

    @torch.no_grad()
    def outputs(self, state: Tensor, fold: Tensor) -> Tensor:
        """From the member that held each state out. For Discrete actions, these are logits. [B, O]."""
        outputs = state.new_empty(len(state), self.network.biases[-1].shape[-1])
        for member in range(MEMBERS):
            network = self.network.members(slice(member, member + 1))
            for part in (fold % MEMBERS == member).nonzero()[:, 0].split(2**13):
                outputs[part] = network(state[part][None].to(self.device))[0].to(state.device)
        return outputs

    def log_likelihood(self, state: Tensor, fold: Tensor, actions: Tensor) -> Tensor:
        """Of several actions [B, n, A] in each state. [B, n]."""
        parts = zip(self.outputs(state, fold).split(2**13), actions.split(2**13), strict=True)
        return torch.cat([self._log_likelihood(outputs[:, None], own) for outputs, own in parts])

    def act(self, state: Tensor, fold: Tensor) -> Tensor:
        """A draw of a continuous action, or the chances of the discrete ones. [B, A]."""
        outputs = self.outputs(state, fold)
        if self.is_discrete:
            return outputs.softmax(-1)
        logits, mean, scale = mixture_parts(outputs.cpu())
        drawn: Tensor = mixture(logits, Normal(mean, scale, validate_args=False)).sample()
        return drawn.to(state.device)

    def _log_likelihood(self, outputs: Tensor, action: Tensor) -> Tensor:
        if self.is_discrete:
            return (outputs.log_softmax(-1) * action).sum(-1)
        low, high = self.extremes[action.device]
        # An action at its bound was clipped there, so the draw behind it lay beyond.
        beyond = (action >= high - _ROUNDING).float() - (action <= low + _ROUNDING).float()
        return _mixture_log_density(outputs, action + 3 * LEAST_SCALE * beyond)


def default_steps(log: Log) -> int:
    return ROUND * max(round(2000 * min(len(log) / 100_000, 1) ** 0.7 / ROUND), 8)
