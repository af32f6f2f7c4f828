"""Gathering a log that is stored episode by episode, as Minari and d3rlpy store theirs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from deep_minmax.data.limits import MAX_EPISODES, check_memory
from deep_minmax.data.rows import BLOCK_VALUES, cast, join, storage_type
from deep_minmax.data.spaces import Array, Space, leaves, width
from deep_minmax.data.steps import Steps, counted, last_rows
from deep_minmax.data.transitions import Origin
from deep_minmax.errors import InputError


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
    pieces: dict[str, list[Array]] = {
        name: [] for name in ("obs", "closing", "action", "reward", "terminated")
    }
    names, lengths, closed, seeds, probabilities = [], [], [], [], []
    waiting: list[Episode] = []
    waiting_values = empty = 0

    def flush() -> None:
        """Convert many short episodes at once: NumPy's cost per call would exceed the work."""
        tables = [
            [part.reshape(-1, size) for part, size in zip(episode.obs, widths, strict=True)]
            for episode in waiting
        ]
        flats = [parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1) for parts in tables]
        counts = lengths[-len(waiting) :]
        obs = np.concatenate([flat[:count] for flat, count in zip(flats, counts, strict=True)])
        closing = np.concatenate([flat[count:] for flat, count in zip(flats, counts, strict=True)])
        dtype = storage_type(obs, constants_matter=True)
        pieces["obs"].append(cast(obs, dtype))
        pieces["closing"].append(cast(closing, dtype))
        for name in ("action", "reward", "terminated"):
            block = np.concatenate([getattr(e, name).reshape(len(e.reward), -1) for e in waiting])
            narrow = block.dtype == np.float64 and (
                name != "action" or not isinstance(action_space, Discrete)
            )
            pieces[name].append(cast(block, np.float32) if narrow else block)
        if len(pieces["obs"]) % 64 == 0:
            check_memory(sum(piece.nbytes for piece in pieces["obs"]), "The rest of the log")
        waiting.clear()

    for episode in episodes:
        count = len(episode.reward)
        if count == 0:
            empty += 1
            continue
        _check_episode(episode, widths)
        names.append(episode.name)
        lengths.append(count)
        closed.append(len(episode.obs[0]) > count)
        seeds.append(episode.seed)
        # An entry for the reset comes first, where there is one.
        probabilities.append(None if episode.probability is None else episode.probability[-count:])
        waiting.append(episode)
        waiting_values += count * sum(widths)
        if waiting_values >= BLOCK_VALUES:
            flush()
            waiting_values = 0
    if not names:
        raise InputError(f"The log ({origin.source}) is empty. Give one with at least one transition.")
    if waiting:
        flush()

    obs = join(pieces["obs"])
    obs = cast(obs, storage_type(obs))
    steps = Steps(
        obs=obs,
        action=join(pieces["action"]),
        reward=join(pieces["reward"]),
        observation_space=space,
        action_space=action_space,
        closing=((np.cumsum(lengths) - 1)[closed], cast(join(pieces["closing"]), obs.dtype)),
        terminated=join(pieces["terminated"]),
        last=last_rows(lengths),
        episodes_are_stored=True,
        episode_names=names,
        origin=replace(origin, episode_seeds=None if None in seeds else tuple(map(int, seeds))),  # type: ignore[arg-type]
    )
    known = [
        p.reshape(len(p), -1)
        for p, n in zip(probabilities, lengths, strict=True)
        if p is not None and len(p) == n
    ]
    if len(known) == len(names):
        steps.probability = np.concatenate(known)
    elif known:
        steps.notes.append(f"Logging probabilities left out: only {counted(len(known), 'episode')} had them.")
    if empty:
        steps.notes.append(f"{counted(empty, 'episode')} with no steps dropped.")
    return steps


def _check_episode(episode: Episode, widths: list[int]) -> None:
    count, rows = len(episode.reward), len(episode.obs[0])
    if not (len(episode.action) == len(episode.terminated) == count and count <= rows <= count + 1):
        raise InputError(
            f"Episode {episode.name} has {rows} observations, {len(episode.action)} actions, {count} rewards and "
            f"{len(episode.terminated)} end flags. It needs one of each a step, and may have a final observation."
        )
    for part, size in zip(episode.obs, widths, strict=True):
        if len(part) != rows or part.size != rows * size:
            raise InputError(
                f"Episode {episode.name} has observations of shape {part.shape}, where the observation space "
                f"calls for {rows} rows of {counted(size, 'value')}. Correct the data or its declared space."
            )
