"""Estimates on parts of a log: the episodes that a policy wasn't fitted to, and subgroups."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from deep_minmax.data.spaces import Array
from deep_minmax.estimation import Estimation
from deep_minmax.estimators.settings import Minimax, Settings
from deep_minmax.learning.log import Log, needs_ends
from deep_minmax.policies.bound import BoundPolicy
from deep_minmax.policies.cautious import Cautious
from deep_minmax.policies.greedy import GreedyPolicy
from deep_minmax.results.comparisons import Difference, difference
from deep_minmax.results.records import Estimate, Subgroup

FEWEST_EPISODES = 20  # A smaller subgroup is counted, but gets no lift.


def on_unseen_episodes(
    whole: Estimation,
    policies: Sequence[BoundPolicy],
    estimators: Mapping[str, Settings],
    size: int,
    groups: Mapping[str, Array],
    notes: list[str],
) -> list[Estimate]:
    """Every estimate, with its lift in each of `groups`, which are masks of episodes."""
    by_mask, found = defaultdict(list), []
    for policy in policies:
        by_mask[_unseen(whole, policy, notes).tobytes()].append(policy)
    for key, alike in by_mask.items():
        if not (unseen := np.frombuffer(key, bool)).any():
            found += [
                _without_episodes(each.name, name, whole.run.seed) for each in alike for name in estimators
            ]
            continue
        part = whole if unseen.all() else _part(whole, unseen)
        estimates = list(part.estimates(alike, estimators, size, is_alone=len(policies) == 1))
        if groups and whole.intervals:
            own = {label: mask[unseen] for label, mask in groups.items()}
            estimates = _with_subgroups(part, estimates, alike, estimators, size, own)
        found += estimates
    return found


def _part(estimation: Estimation, mask: Array) -> Estimation:
    log, episodes = estimation.log, estimation.episodes[mask]
    data = log.data.select(mask)
    starts = data.starts if estimation.starts == "log" else log.start_rows
    own = Log.build(data, starts, log.gamma, log.horizon, log.storage, estimation.run.seed)
    in_whole = np.isin(np.arange(estimation.whole.n_episodes), episodes)
    run = replace(estimation.run, scope=hashlib.sha256(in_whole.tobytes()).hexdigest())
    return replace(estimation, log=own, run=run, episodes=episodes)


def _unseen(whole: Estimation, policy: BoundPolicy, notes: list[str]) -> Array:
    unseen, source = np.ones(whole.log.data.n_episodes, bool), policy.source.policy
    while isinstance(source, Cautious):
        source = source.policy.source.policy
    if isinstance(source, GreedyPolicy) and source.training_episodes is None:
        notes.append(
            f"The file of {policy.name} doesn't say which episodes it was fitted to. If they are in this "
            "log, its estimate is too high: train it again."
        )
    elif isinstance(source, GreedyPolicy) and source.training_episodes is not None:
        unseen = source.training_episodes.unseen(whole.log.data)
    if 0 < unseen.sum() < len(unseen):
        notes.append(
            f"{policy.name} was fitted to this log, so its other {unseen.sum():,} episodes judge it."
        )
    return unseen


def _without_episodes(policy: str, estimator: str, seed: int) -> Estimate:
    reason = (
        "It was fitted to every episode of this log, and on those its own noise would pass for a gain. "
        "Evaluate it on another log, or train it again with fqi.held_out above 0."
    )
    return Estimate(policy, estimator, verdict="unsupported", reasons=[reason], failure=reason, seed=seed)


def _with_subgroups(
    estimation: Estimation,
    estimates: Sequence[Estimate],
    policies: Sequence[BoundPolicy],
    estimators: Mapping[str, Settings],
    size: int,
    groups: Mapping[str, Array],
) -> list[Estimate]:
    """For the first estimator. Each group is evaluated as a log of its own.

    The whole log's critic would give groups that the observations don't tell apart one value, and its marks
    would miss what only one group's episodes never do.
    """
    first, settings = next(iter(estimators.items()))
    leading = {each.policy: each for each in estimates if each.estimator == first and not each.failed}
    versions = {(each.name, False): each for each in policies if each.name in leading}
    versions |= {(name, True): estimation.cautious[name] for name in leading if leading[name].within_support}
    numbered = [replace(each, name=str(k)) for k, each in enumerate(versions.values())]
    # A part of the log can't bear out a network where the whole of it called for none.
    is_linear = all(each.curves.get("step") == [0] for each in leading.values())
    found = defaultdict(list)
    for done, (label, mask) in enumerate(groups.items() if versions else (), start=1):
        lifts = _lifts(estimation, mask, numbered, settings, size, is_linear)
        for key, policy in zip(versions, numbered, strict=True):
            lift = lifts.get(policy.name, Difference(math.nan, math.nan, math.nan))
            found[key].append(Subgroup(label, int(mask.sum()), lift.value, lift.low, lift.high))
        estimation.run.progress("Evaluating subgroups", done, len(groups))

    def filled(each: Estimate) -> Estimate:
        cautious = each.within_support and replace(each.within_support, subgroups=found[each.policy, True])
        return replace(each, subgroups=found[each.policy, False], within_support=cautious)

    return [filled(each) if each.estimator == first else each for each in estimates]


def _lifts(
    estimation: Estimation,
    mask: Array,
    policies: Sequence[BoundPolicy],
    settings: Settings,
    size: int,
    is_linear: bool,
) -> dict[str, Difference]:
    log = estimation.log
    never_ends = needs_ends(log.gamma, log.horizon) and not log.data.terminated[mask[log.data.episode]].any()
    if mask.sum() < FEWEST_EPISODES or never_ends:
        return {}
    part = _part(estimation, mask)
    part = replace(part, run=replace(part.run, checkpoints=None, observers=()), explains=False)
    if is_linear and isinstance(settings, Minimax) and not part.log.is_table:
        settings = replace(settings, critic="linear")
    found = part.estimates(policies, {"subgroup": settings}, size, is_alone=False)
    lifts = [(each, difference(each, part.logging_policy())) for each in found]
    # For continuous actions, a small group's `action_bias` is nearly all noise.
    return {each.policy: _unshrunk(lift, each) if log.is_discrete else lift for each, lift in lifts}


def _unshrunk(lift: Difference, estimate: Estimate) -> Difference:
    """A small group's critic is shrunk toward no effect, so the interval also holds the doubly robust one."""
    bias = estimate.diagnostics.get("action_bias", 0.0)
    return Difference(lift.value, lift.low - max(bias, 0), lift.high - min(bias, 0))
