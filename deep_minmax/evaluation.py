"""`evaluate`: from a log and policies to a Result."""

import hashlib
import math
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deep_minmax import __version__
from deep_minmax.assessment.subgroups import subgroups
from deep_minmax.core import defaults
from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import choose_device, torch_defaults
from deep_minmax.core.names import digest
from deep_minmax.core.progress import Observer
from deep_minmax.data.load import load_dataset
from deep_minmax.data.spaces import Array
from deep_minmax.data.summary import summarize
from deep_minmax.data.transitions import Transitions
from deep_minmax.estimation import Estimation, group_size, storage_for
from deep_minmax.estimators.catalog import Estimators, check_log, code_fingerprints, named_estimators
from deep_minmax.estimators.settings import PRESETS
from deep_minmax.learning.log import Log, range_of_returns
from deep_minmax.learning.run import Run
from deep_minmax.parts import on_unseen_episodes
from deep_minmax.policies.bound import bind_to
from deep_minmax.policies.cloning import clone_logging_policy
from deep_minmax.policies.load import load_policies
from deep_minmax.results.ranking import interval_held, number
from deep_minmax.results.result import Estimate, Measured, Result
from deep_minmax.runs import inputs
from deep_minmax.runs.folders import RunFolder, checkpoint_folder
from deep_minmax.runs.identity import Identity
from deep_minmax.simulation.comparison import roll_out_all
from deep_minmax.simulation.environments import EnvSource, reset_rows, simulator_for, step_limit
from deep_minmax.simulation.rollouts import checked_starts, steps_needed

ENV_STARTS = 2000
CLONE = "the cloned logging policy"


@torch_defaults()
def evaluate(
    data: Any,
    policies: Any,
    *,
    gamma: float = defaults.GAMMA,
    estimators: Estimators = (defaults.ESTIMATOR,),
    rollouts: int = 0,
    seed: int = 0,
    env: EnvSource | None = None,
    starts: Any = defaults.STARTS,
    horizon: int | None = None,
    return_range: Sequence[float] | None = None,
    by: str | None = None,
    intervals: bool = True,
    self_check: bool = False,
    device: str | torch.device = defaults.DEVICE,
    reduced_precision: bool = True,
    checkpoints: str | Path | RunFolder | None = None,
    cache: str | Path | None = None,
    observers: Iterable[Observer] = (),
) -> Result:
    """Estimate each policy's discounted return from a log.

    Args:
        data: anything that `load_dataset` reads.
        policies: one policy, or anything that `load_policies` reads, such as a mapping from names.
        gamma: the discount, in [0, 1). It may be 1 with a `horizon`, or where episodes end.
        estimators: names or settings objects. The first is the one that results lead with.
        rollouts: Monte Carlo episodes for each policy, to compare with. They never affect an estimate.
        env: the simulator, where the log names none.
        starts: "log" for its episodes' starts, "env" for the simulator's resets, or observations.
        horizon: the number of steps that count. By default all do.
        return_range: the lowest and highest return from any state. It bounds what follows where a policy
            leaves the log. By default it comes from the logged rewards.
        by: a column of the log. Each lift is also given for the episodes that start with each of its labels,
            or in each of its quartiles.
        intervals: False gives values alone, sooner.
        self_check: also evaluate a clone of the logging policy, against the log's own returns.
        reduced_precision: train with TF32 or bfloat16 matmuls where the hardware has them.
        checkpoints: a folder to save to and resume from. It keeps the trained networks.
        cache: a folder for the models that are fitted per log, which other runs on that log then reuse.
    """
    steps_needed(gamma, horizon)
    for name, count in (("rollouts", rollouts), ("seed", seed)):
        if not isinstance(count, Integral) or isinstance(count, bool) or count < 0:
            raise InputError(f"{name} is {count!r}. Give a whole number, at least 0.")
    gamma, seed, horizon = float(gamma), int(seed), None if horizon is None else int(horizon)
    chosen, where, observers = named_estimators(estimators), choose_device(device), tuple(observers)
    data = load_dataset(data)
    if data.one_step and horizon != 1:
        raise InputError(
            "This log has no episodes: no ids, ends or next observations. If each row is a decision of its "
            "own, give horizon=1. Otherwise name the columns that tell episodes apart, as in "
            "log.columns.episode=Stay."
        )
    summary = summarize(data)
    bound = [bind_to(policy, data, name) for name, policy in load_policies(policies, data=data).items()]
    notes = [note for policy in bound for note in policy.notes]

    kind, simulator = starts if isinstance(starts, str) else "given", None
    if by is not None and kind != "log":
        raise InputError('by compares the log\'s own episodes. Leave it out, or give starts="log".')
    groups = {} if by is None else subgroups(data, by)
    if rollouts or env is not None or kind == "env":
        try:
            simulator = simulator_for(data, env)
        except (Exception, SystemExit) as error:
            # An `env` that the user named is refused here, while there is nothing to lose yet.
            if kind == "env" or env is not None:
                cause = error if isinstance(error, InputError) else f"The environment raised {error!r}."
                raise InputError(str(cause)) from error
            notes.append(f"There are no rollouts to compare with. {error}")
    first = start_rows(data, starts, simulator, seed)
    log = Log.build(data, first, gamma, horizon, storage_for(data, where), seed)
    possible = _checked_range(return_range) or range_of_returns(data, data.reward, gamma, horizon)
    for settings in chosen.values():
        check_log(settings, log)

    config: dict[str, Any] = {
        "gamma": gamma,
        "horizon": horizon,
        "seed": seed,
        "starts": kind,
        "return_range": None if return_range is None else list(possible),
        "by": by,
        "intervals": intervals,
        "self_check": self_check,
    }
    config["estimators"] = {name: asdict(settings) for name, settings in chosen.items()}
    trained = bound + ([bind_to(clone_logging_policy(data, seed, gamma), data, CLONE)] if self_check else [])
    if isinstance(checkpoints, RunFolder):
        identity = checkpoints.identity
    else:
        files = inputs.of_files(env, policies=policies) if checkpoints else {}
        identity = Identity(
            config | {"the order of the policies": [f"the policy {policy.name}" for policy in bound]},
            inputs.of_log(data, summary["fingerprint"]),
            inputs.of_policies(data, bound, kind, first) | code_fingerprints(chosen) | files,
            defaults={"estimators": {name: asdict(settings) for name, settings in PRESETS.items()}},
            as_in_0_2=partial(inputs.as_in_0_2, data, bound),
        )
    with checkpoint_folder(checkpoints, identity) as folder:
        size = folder.remembered("group_size", group_size(log, where)) if folder else group_size(log, where)
        run = Run(seed, where, reduced_precision, folder.claim_checkpoint if folder else None, observers)
        run = _with_cache(run, cache, identity, log)
        estimation = Estimation(log, run, kind, possible, intervals, data, np.arange(data.n_episodes))
        if return_range is not None:
            _check_against_the_log(possible, estimation.logging_policy())
        estimates = on_unseen_episodes(estimation, trained, chosen, size, groups, notes)
        names = [policy.name for policy in trained]
        estimates.sort(key=lambda each: (list(chosen).index(each.estimator), names.index(each.policy)))
        # The log's returns are from its own starts, so they say nothing about others.
        logged = None if kind == "given" else estimation.logging_policy()
        own_actions = estimation.self_check()
        notes += folder.notes if folder else []
    del log, estimation

    measured: dict[str, Measured] = {}
    if rollouts and simulator is not None:
        begin = {"starts": first, "reset_seeds": data.origin.episode_seeds if kind == "log" else None}
        options = {
            "gamma": gamma,
            "horizon": horizon,
            "episodes": int(rollouts),
            "seed": seed,
            "observers": observers,
        }
        measured = roll_out_all(data, simulator, bound, options, {} if kind == "env" else begin, kind, notes)
    check = next((each for each in estimates if self_check and each.policy == CLONE), None)
    config |= {"rollouts": int(rollouts), "device": str(where), "reduced_precision": reduced_precision}
    return Result(
        estimates=[estimate for estimate in estimates if not (self_check and estimate.policy == CLONE)],
        gamma=gamma,
        horizon=horizon,
        rollouts=measured,
        logging_policy=logged,
        self_check=check or own_actions,
        return_range=possible,
        reference_scores=_reference_scores(data, env, horizon),
        log=summary,
        notes=notes + _self_check_notes(check, logged),
        config=config | {"inputs": identity.inputs},
        versions=_versions(),
    )


def _checked_range(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        low, high = map(float, given)
        if -math.inf < low < high < math.inf:
            return low, high
    raise InputError(f"return_range is {given!r}. Give the lowest and the highest return, as in [0,1].")


def _reference_scores(
    data: Transitions, env: EnvSource | None, horizon: int | None
) -> tuple[float, float] | None:
    """They are returns of whole episodes, so they say nothing of another horizon."""
    scores = data.origin.reference_scores
    return scores if scores and step_limit(data, env) in (None, horizon) else None


def _check_against_the_log(given: tuple[float, float], logged: Measured) -> None:
    slack = 3 * np.nan_to_num(logged.standard_error) + 1e-4 * (given[1] - given[0])
    if not given[0] - slack - logged.unknown_above <= logged.value <= given[1] + slack + logged.unknown_below:
        raise InputError(
            f"return_range is {list(given)}, but the log's own episodes return {number(logged.value)} on "
            "average. Give the range of whole discounted returns, not of single rewards."
        )


def _with_cache(run: Run, cache: str | Path | None, identity: Identity, log: Log) -> Run:
    """What is fitted per log depends on nothing but these, so no other run's models can be taken for it."""
    if cache is None:
        return run
    starts = hashlib.sha256(log.start_rows.tobytes()).hexdigest()
    settings = __version__, log.gamma, log.horizon, starts, run.seed, run.reduced_precision
    folder = Path(cache).expanduser() / identity.log_key / digest(repr(settings))
    return replace(run, cache=folder.joinpath)


def start_rows(data: Transitions, starts: Any, simulator: EnvSource | None, seed: int) -> Array:
    if not isinstance(starts, str):
        return checked_starts(starts, data.observation_space)
    if starts == "env" and simulator is not None:
        return reset_rows(simulator, ENV_STARTS, seed)
    if starts != "log":
        raise InputError(f'starts is {starts!r}. Give "log", "env", or observations.')
    if not len(data.starts):
        raise InputError('The log has no episode starts. Give starts="env", or observations.')
    return data.starts


def _self_check_notes(check: Estimate | None, logged: Measured | None) -> list[str]:
    if check is None or logged is None or interval_held(check, logged) is not False:
        return []
    return [
        f"The self-check failed: a clone of the logging policy is estimated at {number(check.value)}, but "
        f"the log's returns give {number(logged.value)}. Either one clone can't imitate a log of several "
        "policies, or the observations hide part of the state, which would bias every estimate."
    ]


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "deep-minmax": __version__}
    for package in ("torch", "numpy", "gymnasium", "minari", "mujoco"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
