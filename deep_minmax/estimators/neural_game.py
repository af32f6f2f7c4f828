"""The players of the neural game, their rows, and what is read off them. The loss is the estimator's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.estimators.settings import Minimax
from deep_minmax.fitting.critics import Critics
from deep_minmax.fitting.fit import Evidence, Fit, Saved, checked, histogram
from deep_minmax.fitting.last_layer import solve_last_layer
from deep_minmax.fitting.model_rollouts import N_STEPS, Rollouts, with_rollouts
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.fitting.ratio import Ratio, occupancy_ratios
from deep_minmax.learning.networks import Sign, Stack, envelope
from deep_minmax.learning.objectives import effective_share, minimax_loss
from deep_minmax.learning.optimizers import Player
from deep_minmax.learning.sampling import shuffled_grid

REPLICAS = 2  # On the log alone. Each trains on the episodes that the other is solved and checked on.
STEPS_WITH_ROLLOUTS = 600  # Their rows span many steps, so values need few backups.
ADVERSARY_RATE, ADVERSARY_MOMENTUM = 1e-3, 0.5
_ROWS_IN_READINGS = 1024
SPARSITY = 0.3  # Over √N.
_AT_BOUND = 0.99


class NeuralGame:
    """A critic and a sign network for each policy and replica."""

    def __init__(self, settings: Minimax, problem: Problem, rollouts: Sequence[Rollouts]) -> None:
        self.settings, self.problem, self.rollouts, log = settings, problem, rollouts, problem.log
        self.m = torch.full_like(log.reward, settings.weight_bound).expand(len(problem.run.policies), -1)
        if settings.envelope_share:
            ratios = torch.stack([each.values for each in self.ratios])
            self.m = envelope(ratios, log.base_density, settings.envelope_share, settings.weight_bound)
        self.replicas = settings.replicas or (1 if rollouts else REPLICAS)
        share = settings.imagined_share if rollouts else 0
        self.model_rows = min(round(share * settings.batch), settings.batch - 1)  # In each batch.
        steps = settings.steps or (STEPS_WITH_ROLLOUTS if rollouts else log.default_steps)
        self.critics = Critics(
            problem, settings.width, steps, settings.batch - self.model_rows, self.replicas
        )
        self.critic = self.critics.network
        for k, own in enumerate(rollouts):  # So that its few steps go to the shape of Q, not to its level.
            self.critic.biases[-1].data[self._own(k)] = own.found.start_values.mean() / self.critic.scale
        self.target = self.critic.frozen_copy()
        sizes = [problem.input_size, settings.adversary_width, settings.adversary_width, 1]
        self.sign = Sign(self.critics.seeds("sign"), sizes).to(problem.run.device)
        # A replica with no episodes to hold out, or none left to train on, has them all for both.
        self.held_out = [own & bool(own.any() and not own.all()) for own in log.held_out(self.replicas)]

        grid = shuffled_grid(_ROWS_IN_READINGS, problem.storage, "weights", problem.run.seed)
        rows = (grid[0] * len(log)).long().expand(len(self.critics.offset), -1)
        remaining = problem.time_left(rows, grid[0][grid[1]].float())
        self._sample = problem.logged_inputs(rows, self.critics.offset, remaining)
        self._sample_m = self.m[:, rows[0]].repeat_interleave(self.replicas, 0).to(problem.run.device)

    @property
    def ratios(self) -> list[Ratio]:
        return [each.ratio for each in self.rollouts] or occupancy_ratios(self.problem)

    def trained(self, loss: Callable[[Batch, int], Tensor], players: dict[str, Player] | None = None) -> Self:
        settings, critics = self.settings, self.critics
        batches = critics.batches(lambda k, replica: self.m[k] * ~self.held_out[replica])
        if self.model_rows:
            batches = with_rollouts(batches, self.problem, self.rollouts, self.model_rows, self.replicas)
        span = 1 + self.model_rows / settings.batch * N_STEPS / 2
        players = players or {
            "critic": critics.player(settings.learning_rate, self.target, span),
            "sign": Player(self.sign, ADVERSARY_RATE, ADVERSARY_MOMENTUM),
        }
        # On the log, a group lasso switches off the columns that would only fit its noise.
        sparsity: float = SPARSITY * self.critic.scale / len(self.problem.log) ** 0.5
        is_sparse = settings.damped and not self.rollouts

        def penalized(batch: Batch, step: int) -> Tensor:
            return loss(batch, step) + sparsity * self.critic.column_sizes(self.problem.log.states.shape[1])

        self.curves = critics.train(players, penalized if is_sparse else loss, batches, self._readings)
        return self

    def fits(self, always_evidence: bool = False) -> list[Fit]:
        fits, log, run = [], self.problem.log, self.problem.run
        for k, w in enumerate(self._weights().view(len(self.m), -1)):
            more = {"curves": run.curves(k, self.curves), "weight_histogram": histogram(w)}
            if self.rollouts and not self.critic.members(self._own(k)).last_layer().isfinite().all():
                fits.append(checked(log, torch.nan, **more))
                continue
            try:
                evidence = self._evidence(k)
            except InputError as error:
                fits.append(Fit(torch.nan, f"In a state that the model predicted: {error}"))
                continue
            fit = checked(log, float(evidence.start_values.mean()), **more)
            if not fit.failure:
                diagnostics = {}
                if evidence.paths:
                    diagnostics["model_error"] = evidence.paths.dynamics.error
                    diagnostics["model_correction"] = evidence.correction * log.reward_unit
                # With a flat envelope no ratio was learned, and the weights don't say where the policy goes.
                own = evidence if self.settings.envelope_share or always_evidence else None
                fit = replace(fit, diagnostics=diagnostics, evidence=own, networks=partial(self._saved, k))
            fits.append(fit)
            run.progress("Checking on held-out episodes", k + 1, len(self.m))
        return fits

    def _own(self, k: int) -> slice:
        return slice(k * self.replicas, (k + 1) * self.replicas)

    def _evidence(self, k: int) -> Evidence:
        settings, problem = self.settings, self.problem
        if self.rollouts:
            critic = self.critic.members(self._own(k))
            return self.rollouts[k].evidence(problem, k, critic, settings.weight_bound, settings.adversary)
        ratio, parts = self.ratios[k].values if settings.envelope_share else self.m[k], []
        for member, held_out in enumerate(self.held_out, k * self.replicas):
            one = slice(member, member + 1)
            tests = self.sign.members(one).features if settings.adversary else None
            density = self.m[k] * held_out if held_out.any() else self.m[k]
            own = problem, self.critic.members(one), self.critics.offset[one], density
            parts.append(solve_last_layer(*own, ratio, tests, moves=settings.exact_solve))
        rows, weight, residual = (
            torch.cat([getattr(each, name) for each in parts]) for name in ("rows", "weight", "residual")
        )
        starts = torch.stack([each.start_values for each in parts])
        return Evidence(rows, weight / len(parts), residual, starts.mean(0), starts.mean(1).tolist())

    def _saved(self, k: int) -> Saved:
        settings, own = self.settings, self._own(k)
        networks: dict[str, Stack] = {"critic": self.critic.members(own), "sign": self.sign.members(own)}
        details = {
            name: getattr(settings, name) for name in ("weight_bound", "envelope_share", "policy_inputs")
        }
        details |= {"critic": "network", "scale": self.critic.scale, "bounds": self.problem.log.value_range}
        if settings.envelope_share:
            ratio = self.ratios[k]
            networks["ratio"], details["log_scale"] = ratio.network, float(ratio.log_scale)
        tensors = {
            f"{role}.{key}": x for role, net in networks.items() for key, x in net.state_dict().items()
        }
        return tensors, details

    @torch.no_grad()
    def _weights(self) -> Tensor:
        """w on a fixed, uniform sample of the log."""
        return self._sample_m * self.sign.forward(self._sample)

    def _readings(self, batch: Batch, residual: Tensor) -> dict[str, Tensor]:
        w = self._weights()
        return {
            "game_value": self._sample_m.mean(-1) * minimax_loss(self.sign(batch.pair), residual),
            "effective_sample_share": effective_share(w),
            "share_at_bound": (w.abs() >= _AT_BOUND * self.settings.weight_bound).float().mean(-1),
        }
