"""Gathering a log that is stored episode by episode, as Minari and d3rlpy store theirs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.limits import MAX_EPISODES
from deep_minmax.data.rows import BLOCK_VALUES, GrowingArray, cast, storage_type
from deep_minmax.data.spaces import Array, Space, leaves, width
from deep_minmax.data.steps import Steps, counted, empty_log, last_rows
from deep_minmax.data.transitions import Origin


@dataclass(slots=True)
class Episode:
    name: Any
    obs: list[Array]  # One array for each leaf of the space, with T + 1 rows or T.
    action: Array
    reward: Array
    terminated: Array
    probability: Array | None = None
    seed: int | None = None


def check_episode_count(count: Any) -> int:
    if not 0 <= count <= MAX_EPISODES:
        raise InputError(
            f"The log declares {count:,} episodes. The limit is {MAX_EPISODES:,}: use part of it."
        )
    return int(count)


def gather(episodes: Iterable[Episode], space: Space, action_space: Space | None, origin: Origin) -> Steps:
    widths = [width(leaf) for leaf in leaves(space)]
    arrays: dict[str, GrowingArray] = defaultdict(GrowingArray)
    names, lengths, has_final, seeds = [], [], [], []
    waiting: list[Episode] = []
    waiting_values = empty = 0
    for episode in episodes:
        count = len(episode.reward)
        if count == 0:
            empty += 1
            continue
        _check_episode(episode, widths)
        if waiting_values >= BLOCK_VALUES:
            _append(waiting, arrays)
            waiting, waiting_values = [], 0
        waiting.append(episode)
        waiting_values += count * sum(widths)
        names.append(episode.name)
        lengths.append(count)
        has_final.append(len(episode.obs[0]) > count)
        if episode.seed is not None:
            seeds.append(int(episode.seed))
    if not names:
        raise empty_log(origin)
    _append(waiting, arrays)

    obs = cast(arrays["obs"].rows(), storage_type(arrays["obs"].rows()))
    steps = Steps(
        obs=obs,
        action=arrays["action"].rows(),
        reward=arrays["reward"].rows(),
        observation_space=space,
        action_space=action_space,
        final_obs=((np.cumsum(lengths) - 1)[has_final], cast(arrays["final"].rows(), obs.dtype)),
        terminated=arrays["terminated"].rows(),
        last=last_rows(lengths),
        episodes_are_stored=True,
        episode_names=names,
        origin=replace(origin, episode_seeds=tuple(seeds) if len(seeds) == len(names) else None),
    )
    if len(probability := arrays["probability"].rows()) == len(obs):
        steps.probability = probability
    elif len(probability):
        steps.notes.append(
            f"Logging probabilities left out: only {counted(len(probability), 'step')} had one."
        )
    if empty:
        steps.notes.append(f"{counted(empty, 'episode')} with no steps dropped.")
    return steps


def _append(episodes: list[Episode], arrays: dict[str, GrowingArray]) -> None:
    """Convert many short episodes at once: NumPy's cost per call would exceed the work."""
    tables = [[part.reshape(len(part), -1) for part in episode.obs] for episode in episodes]
    flats = [parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1) for parts in tables]
    counts = [len(episode.reward) for episode in episodes]
    obs = np.concatenate([flat[:count] for flat, count in zip(flats, counts, strict=True)])
    final = np.concatenate([flat[count:] for flat, count in zip(flats, counts, strict=True)])
    dtype = storage_type(obs, constants_matter=True)
    arrays["obs"].add(cast(obs, dtype))
    arrays["final"].add(cast(final, dtype))
    for name in ("action", "reward", "terminated"):
        block = np.concatenate(
            [getattr(episode, name).reshape(len(episode.reward), -1) for episode in episodes]
        )
        arrays[name].add(cast(block, np.float32) if block.dtype == np.float64 else block)
    for episode, count in zip(episodes, counts, strict=True):
        if episode.probability is not None and len(episode.probability) in (count, count + 1):
            # The entry for the reset comes first, where there is one.
            arrays["probability"].add(episode.probability[-count:].reshape(count, -1))


def _check_episode(episode: Episode, widths: list[int]) -> None:
    count, rows = len(episode.reward), len(episode.obs[0])
    if not (len(episode.action) == len(episode.terminated) == count and count <= rows <= count + 1):
        raise InputError(
            f"Episode {episode.name} has {rows} observations, {len(episode.action)} actions, "
            f"{count} rewards and {len(episode.terminated)} end flags. It needs one of each a step, "
            "and may have a final observation."
        )
    for part, size in zip(episode.obs, widths, strict=True):
        if len(part) != rows or part.size != rows * size:
            raise InputError(
                f"Episode {episode.name} has observations of shape {part.shape}, where the observation space "
                f"calls for {rows} rows of {counted(size, 'value')}. Correct the data or its declared space."
            )
