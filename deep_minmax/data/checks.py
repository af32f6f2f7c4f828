"""The last stage: the values are checked, and each step is paired with its successor."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data import continuity
from deep_minmax.data.extra import Extra
from deep_minmax.data.limits import MAX_ACTIONS, check_memory, supported_action_space
from deep_minmax.data.options import LogOptions
from deep_minmax.data.rows import blocks, cast, discrete_space
from deep_minmax.data.spaces import Array, Space, categories, width
from deep_minmax.data.steps import FLAGS, PER_ROW, Steps, counted, empty_log, lengths_of, step_numbers
from deep_minmax.data.transitions import Transitions


def to_transitions(
    steps: Steps, last: Array, terminated: Array, beyond: Array, options: LogOptions
) -> Transitions:
    """Given the [N] masks of `settle_episodes`."""
    steps.reward = cast(steps.reward, np.float32)
    blanks = " If a blank means 0, set log.blank_rewards=zero." * bool(np.isnan(steps.reward).any())
    _refuse(steps, "rewards", steps.reward, _unusable(steps.reward), _fix_for() + blanks)
    action_space = _action_space(steps, options)
    unknown = _find_successors(steps, last, terminated, options) & ~beyond
    if unknown.any():
        steps.notes.append(
            f"{counted(unknown.sum(), 'last step')} dropped: cut off with no next observation or terminal."
        )
    keep = ~(unknown | beyond)
    if not keep.any():
        raise InputError(
            "The log has no transitions: each episode is one step, with no next observation and no terminal. "
            "Add the next observations, or check the episode ids and end flags."
        )
    episode = np.cumsum(last) - last
    steps.probability = _probabilities(steps, action_space)
    extra = _extra(steps, last, keep)
    if not keep.all():
        steps.take(keep)
        episode, terminated = episode[keep], terminated[keep]
    kept_last = np.append(episode[1:] != episode[:-1], True)
    if (seeds := steps.origin.episode_seeds) is not None:
        seeds = tuple(seeds[i] for i in episode[kept_last]) if len(seeds) == last.sum() else None
    if (table := steps.table) is not None and isinstance(action_space, spaces.Discrete):
        actions = range(action_space.start, action_space.start + action_space.n)
        table = replace(table, action_labels=tuple(steps.action_labels.get(a, a) for a in actions))
    lengths = lengths_of(kept_last)
    assert steps.next_obs is not None
    return Transitions(
        obs=steps.obs,
        action=steps.action,
        reward=steps.reward,
        next_obs=steps.next_obs,
        terminated=terminated,
        episode=np.repeat(np.arange(len(lengths)), lengths),
        step=step_numbers(kept_last),
        observation_space=steps.observation_space,
        action_space=action_space,
        action_probability=steps.probability,
        origin=replace(steps.origin, episode_seeds=seeds),
        notes=steps.notes,
        table=table,
        extra=extra,
    )


def _extra(steps: Steps, last: Array, keep: Array) -> Extra:
    if not steps.extra:
        return Extra()
    row = steps.log_rows()
    next_row = np.where(last, -1, np.roll(row, -1))
    if steps.closing is not None and steps.closing_row is not None:
        next_row[steps.closing[0]] = steps.closing_row
    return Extra(steps.extra, row[keep], next_row[keep])


def with_encoder(data: Transitions, encoder: Any) -> Transitions:
    """The log with an encoder that has been tried on it. A module is copied, in eval mode."""
    if not callable(encoder):
        raise InputError(f"The encoder is a {type(encoder).__name__}. Give a function or a torch module.")
    if isinstance(encoder, torch.nn.Module):
        encoder = copy.deepcopy(encoder)
        for module in encoder.modules():
            module.training = False  # An exported module raises on .eval().
    data = replace(data, encoder=encoder)
    rows = data.obs[[0, len(data) // 2, -1]]
    try:
        features = data.features(rows)
    except Exception as error:
        raise InputError(
            f"The encoder failed on a batch of the log's observations ({type(error).__name__}: {error}). "
            "It gets float32 tensors in the log's own shape and units, and returns [batch, features]."
        ) from error
    if len(features) != len(rows) or not features.numel() or not features.isfinite().all():
        raise InputError(
            f"For {len(rows)} observations the encoder gave shape {tuple(features.shape)}, or values that "
            "aren't finite. It must return finite numbers, one row an observation."
        )
    return data


def check_shapes(steps: Steps) -> None:
    """Leave one value a row in each of the reward and the flags. Every stage relies on this."""
    count = len(steps)
    if count == 0:
        raise empty_log(steps.origin)
    labels = {"obs": "observation", "next_obs": "next observation", "last": "episode"}
    for name in PER_ROW:
        if (values := getattr(steps, name)) is None:
            continue
        label = labels.get(name, name)
        if len(values) != count:
            raise InputError(
                f"The log has {count:,} rewards but {len(values):,} rows of {label!r}. Give one a step."
            )
        if name in ("reward", *FLAGS, "first", "step"):
            if values.size != count:
                raise InputError(f"{label!r} has shape {values.shape}. Give one number a step.")
            setattr(steps, name, values.reshape(count))
    if not steps.action.size:
        raise InputError("The actions hold no values. Log at least one number a step.")


def _refuse(steps: Steps, name: str, values: Array, bad: Array, fix: str, rows: Array | None = None) -> None:
    """Name the first of the `bad` rows, if there is one. `rows` says where `values` belong in the log."""
    if bad.any():
        first = int(bad.argmax())
        row = np.ravel(values[first])
        column = np.isfinite(row).argmin()
        shown = row[column] if len(row) == 1 or not np.isfinite(row[column]) else row.tolist()[:20]
        more = f" and {counted(bad.sum() - 1, 'other step')}" if bad.sum() > 1 else ""
        place = steps.place(first if rows is None else int(rows[first]))
        if len(row) > 1 and not np.isfinite(row[column]):
            place += f", element {column}"
        raise InputError(f"The log's {name} hold {str(shown).replace('nan', 'NaN')} at {place}{more}. {fix}")


def _unusable(values: Array, space: Space | None = None) -> Array:
    """[N] bool: rows with a value that isn't finite, or isn't one of its Discrete space's."""
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    bad = np.zeros(len(values), bool)
    if values.dtype.kind == "f":
        for block in blocks(values):
            if not (finite := np.isfinite(values[block])).all():
                bad[block] = ~finite.all(axis=1)
    for column, start, count in categories(space) if space is not None else ():
        value = values[:, column]
        bad |= (value < start) | (value >= start + count) | (value != np.floor(value))
    return bad


def _fix_for(space: Space | None = None) -> str:
    if space is not None and any(categories(space)):
        return f"Each must be finite and in the space {space}: correct it, or remove the episode."
    return "Each must be finite, and within float32's range: correct it, or remove the episode."


def check_values(steps: Steps) -> None:
    """Check what the ends of episodes are read from, and leave the flags as booleans."""
    for name in FLAGS:
        flag = getattr(steps, name)
        if flag is not None and flag.dtype != bool:
            _refuse(
                steps, f"{name} flags", flag, (flag != 0) & (flag != 1), "Use 0 and 1, or False and True."
            )
            setattr(steps, name, flag == 1)
    space = steps.observation_space
    gaps = " For missing measurements, give a table with a column for each." * (steps.table is None)
    _refuse(steps, "observations", steps.obs, _unusable(steps.obs, space), _fix_for(space) + gaps)


def _action_space(steps: Steps, options: LogOptions) -> spaces.Box | spaces.Discrete:
    """The declared or inferred action space. Leaves the actions in its shape and type."""
    declared, count = steps.action_space, options.n_actions
    may_be_discrete = options.action_kind != "continuous" and not isinstance(declared, spaces.Box)
    if (
        may_be_discrete
        and (steps.one_hot_actions or options.action_kind == "discrete")
        and _is_one_hot(steps.action)
    ):
        steps.action, count = steps.action.argmax(axis=1), steps.action.shape[1]
    if steps.action_labels and may_be_discrete and not (steps.action % 1).any():
        steps.action = steps.action.astype(np.int64)
    if steps.untyped_actions and options.action_kind == "auto":
        steps.action = _retyped(steps.action)
    space = supported_action_space(
        _infer_action_space(steps, count, options) if declared is None else declared
    )
    action = steps.action.reshape(len(steps.action), -1)
    if action.shape[1] != width(space):
        raise InputError(
            f"Each action has {counted(action.shape[1], 'value')}, which doesn't fit the space {space}. "
            "Correct the actions or the space; for one-hot actions, set log.action_kind=discrete."
        )
    if isinstance(space, spaces.Box):
        action = cast(action, np.float32)
        if options.action_range is not None:
            space = spaces.Box(options.action_range[0], options.action_range[1], space.shape, np.float32)
    elif space.n > MAX_ACTIONS:
        raise InputError(
            f"The log would have {space.n:,} discrete actions, and the limit is {MAX_ACTIONS:,}. Number them "
            "from 0, or group them. In a table, log.action_kind=discrete reads codes as labels. "
            "If they are amounts, set log.action_kind=continuous."
        )
    _refuse(steps, "actions", action, _unusable(action, space), _fix_for(space))
    steps.action = action if isinstance(space, spaces.Box) else cast(action[:, 0], np.int64)
    return space


def _is_one_hot(action: Array) -> bool:
    is_wide = action.ndim == 2 and action.shape[1] > 1
    return bool(is_wide and ((action == 0) | (action == 1)).all() and (action.sum(axis=1) == 1).all())


def _retyped(action: Array) -> Array:
    """Text and blank cells blur integers and floats (Excel saves 2.0 as 2), so the values decide the kind."""
    if action.size != len(action) or not (np.abs(action) < 2**31).all() or (action % 1).any():
        return action
    values = np.unique(action).astype(np.int64)
    consecutive = len(values) == values[-1] - values[0] + 1
    if action.dtype.kind == "f":
        discrete = consecutive and values[0] in (0, 1)
    else:
        discrete = consecutive or values[0] >= 0
    return action.astype(np.int64 if discrete else np.float32)


def _infer_action_space(steps: Steps, count: int | None, options: LogOptions) -> Space:
    action, kind = steps.action, options.action_kind
    if steps.probability is not None and steps.probability.size > len(action):
        count = count or steps.probability.shape[-1]
    is_index = action.size == len(action) and (action.dtype.kind in "biu" or count is not None)
    if kind == "continuous" or (kind == "auto" and (options.action_range is not None or not is_index)):
        return spaces.Box(-np.inf, np.inf, action.shape[1:] or (1,), np.float32)
    space = discrete_space(action, count)
    if count is None and not steps.action_labels:
        steps.notes.append(
            f"The actions are read as {space}, from their values. Set log.n_actions if there are more, "
            "or log.action_kind=continuous if they are amounts."
        )
    return space


def _find_successors(steps: Steps, last: Array, terminated: Array, options: LogOptions) -> Array:
    """Fill in `steps.next_obs`. Returns the rows that need a next observation and have none."""
    space, unknown = steps.observation_space, last & ~terminated
    if steps.next_obs is None:
        check_memory(steps.obs.nbytes, "The next observations")
        steps.next_obs = np.concatenate([steps.obs[1:], steps.obs[-1:]])
        steps.next_obs[last] = steps.obs[last]
        if steps.closing is not None:
            rows, closing = steps.closing
            bad = _unusable(closing, space)
            _refuse(steps, "final observations", closing, bad & ~terminated[rows], _fix_for(space), rows)
            steps.next_obs[rows[~bad]] = closing[~bad]
            unknown[rows] = False
        return unknown

    bad = _unusable(steps.next_obs, space)
    _refuse(steps, "next observations", steps.next_obs, bad & ~terminated, _fix_for(space))
    if bad.any():
        steps.next_obs = np.where(bad[:, None], steps.obs, steps.next_obs)
        steps.notes.append(
            f"{counted(bad.sum(), 'terminal step')} with no usable next observation: none is needed."
        )
    # A vector environment that resets itself reports the next episode's start as the next observation.
    cuts = np.flatnonzero(unknown[:-1])
    unknown = np.zeros_like(last)
    if options.jumps != "keep" and len(cuts) and np.array_equal(steps.next_obs[cuts], steps.obs[cuts + 1]):
        sizes = continuity.step_sizes(steps.obs, steps.next_obs, ~last)
        if np.median(sizes[cuts]) > continuity.UNUSUAL and not continuity.starts_follow_on(steps.obs, last):
            unknown[cuts] = True
            unknown[-1] = not terminated[-1] and sizes[-1] > 1
            steps.notes.append("At time limits, the logged next observation is the next episode's start.")
    return unknown


def _probabilities(steps: Steps, space: spaces.Box | spaces.Discrete) -> Array | None:
    """Few estimators need these, so bad ones are left out rather than costing the whole log."""
    if steps.probability is None:
        return None
    table = steps.probability.reshape(len(steps.action), -1)
    if isinstance(space, spaces.Discrete) and table.shape[1] == space.n:
        table = np.take_along_axis(table, steps.action[:, None] - space.start, axis=1)
    if table.shape[1] != 1:
        steps.notes.append(f"Logging probabilities left out: {table.shape[1]} a step don't fit {space}.")
        return None
    probability = cast(table[:, 0], np.float64)
    bad = ~((probability > 0) & (probability < (1.0001 if isinstance(space, spaces.Discrete) else np.inf)))
    if bad.any():
        steps.notes.append(
            f"Logging probabilities left out: {counted(bad.sum(), 'step')} with an impossible one, "
            f"first {probability[bad.argmax()]} at {steps.place(int(bad.argmax()))}."
        )
        return None
    return probability
