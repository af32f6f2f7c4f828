"""What kind the actions are, in which units, and how likely the logging policy was to take them."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data.checks import fix_for, refuse, unusable
from deep_minmax.data.limits import MAX_ACTIONS, supported_action_space
from deep_minmax.data.options import LogOptions
from deep_minmax.data.rows import cast, discrete_space
from deep_minmax.data.spaces import Array, Space, width
from deep_minmax.data.steps import Steps, counted


def settle_action_space(steps: Steps, options: LogOptions) -> spaces.Box | spaces.Discrete:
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
    refuse(steps, "actions", action, unusable(action, space), fix_for(space))
    steps.action = action if isinstance(space, spaces.Box) else cast(action[:, 0], np.int64)
    return space


def scale_actions(steps: Steps, space: spaces.Box | spaces.Discrete, options: LogOptions) -> None:
    """Take actions from [-1, 1] to the space's range if the options say so, or note that they must say."""
    is_open = options.scale_actions is None and isinstance(space, spaces.Box) and not _is_unit(space)
    steps.origin = replace(steps.origin, may_be_unscaled=steps.origin.may_be_unscaled and is_open)
    if steps.origin.may_be_unscaled:
        steps.notes.append(
            "The log's units of action may not be the environment's. To evaluate, set log.scale_actions."
        )
    if not options.scale_actions:
        return
    if not isinstance(space, spaces.Box) or not space.is_bounded():
        raise InputError("log.scale_actions=true needs continuous actions, and log.action_range=[low,high].")
    low, half = space.low.ravel(), (space.high - space.low).ravel() / 2
    if clipped := np.count_nonzero((np.abs(steps.action) > 1).any(axis=1)):
        # A bound's probability is that of the whole tail, which the log doesn't have.
        lost = "" if steps.probability is None else " The logging probabilities are left out."
        steps.notes.append(f"{counted(clipped, 'action')} clipped to [-1, 1] before scaling.{lost}")
        steps.probability = None
    elif steps.probability is not None:
        steps.probability = steps.probability / half.prod()
    steps.action = cast(low + half * (steps.action.clip(-1, 1) + 1), np.float32)


def _is_unit(space: spaces.Box) -> bool:
    return bool((space.low == -1).all() and (space.high == 1).all())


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


def logged_probabilities(steps: Steps, space: spaces.Box | spaces.Discrete) -> Array | None:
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
