"""Collecting a log from an environment, as a Minari dataset."""

import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, product
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from deep_minmax.core.errors import InputError
from deep_minmax.core.progress import Observer
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.data.minari_ids import datasets_root
from deep_minmax.data.spaces import Array, Space, width
from deep_minmax.policies.bound import BoundPolicy
from deep_minmax.policies.load import load_policies
from deep_minmax.policies.noise import with_noise
from deep_minmax.simulation.environments import EnvSource, check_count, opened
from deep_minmax.simulation.episodes import PILOT_EPISODES, Simulator, simulating
from deep_minmax.simulation.stepping import Start, make_registered, trace

WAVE_NUMBERS = 50_000_000  # Roughly the most observed numbers to hold in memory at once.


def collect(
    env: EnvSource,
    policies: Any,
    *,
    steps: int,
    out: str | os.PathLike[str],
    noise: float | Sequence[float] = 0.0,
    seed: int = 0,
    workers: int | None = None,
    observers: Iterable[Observer] = (),
) -> Path:
    """Write exactly `steps` transitions to the new folder `out`, in equal shares for each policy and noise.

    `policies` is anything that `load_policies` takes. A share's last episode is cut short, as a truncation.
    """
    check_count("steps", steps)
    out, observers = Path(out).expanduser().absolute(), tuple(observers)
    levels = list(noise) if isinstance(noise, Iterable) else [noise]
    _refuse_overwrite(out)
    named = load_policies(policies)
    if not 0 < len(named) * len(levels) <= steps:
        raise InputError(
            f"{steps} steps can't be shared among {len(named)} policies at {len(levels)} noise levels. "
            "Give at least one of each, and a step for every pair."
        )
    spec = _faithful_spec(env)
    # Apart from the rollouts' seeds, so that a log and its check are independent.
    starts = (Start(derive_seed("logged episode", int(seed), episode)) for episode in count())
    with simulating(env, derive_seed("collect", int(seed)), workers) as simulator:
        shares = [
            simulator.bind(with_noise(policy, level, simulator.action_space), name)
            for (name, policy), level in product(named.items(), levels)
        ]
        exact = all(_probability(policy, simulator.sample_rows) is not None for policy in shares)
        with _drafting(out) as draft:
            storage = MinariStorage.new(
                draft / "data",
                simulator.env.observation_space,
                simulator.action_space,
                spec,
                jpeg_encoding=False,
            )
            done = 0
            for index, policy in enumerate(shares):
                share = steps * (index + 1) // len(shares) - done
                for episodes in _waves(simulator, policy, starts, share, exact):
                    storage.update_episodes(episodes)
                    done += sum(len(episode.rewards) for episode in episodes)
                    simulator.expect(steps - done)
                    for observer in observers:
                        observer.progress("Collecting", done, steps)
            storage.update_metadata(
                {
                    "dataset_id": _dataset_id(out),
                    "minari_version": minari.__version__,
                    "description": f"Equal shares of {', '.join(named)} at noise {levels}, with seed {seed}.",
                }
            )
    return out


def _waves(
    simulator: Simulator, policy: BoundPolicy, starts: Iterator[Start], share: int, exact: bool
) -> Iterator[list[EpisodeBuffer]]:
    """Episodes of `share` steps in all, in the order they began: first to finish would favour short ones."""
    space, played, left = simulator.env.observation_space, 0, share
    while left:
        size = PILOT_EPISODES if simulator.time_limit else 1
        if played:
            length = (share - left) / played
            size = math.ceil(min(left, WAVE_NUMBERS / width(space)) / length)
        wave = [next(starts) for _ in range(min(size, simulator.wave_size))]
        limit = min(simulator.time_limit or left, left)
        _, *columns = zip(*simulator.play(policy, wave, limit, past_truncation=False), strict=True)
        owner, obs, action, reward, next_obs, terminated, _ = map(np.concatenate, columns)
        probability = _probability(policy, obs, action) if exact else None
        kept = np.argsort(owner, kind="stable")[:left]
        episodes = []
        for rows in np.split(kept, np.flatnonzero(np.diff(owner[kept])) + 1):
            # Minari's infos have an entry for the reset, before any action.
            infos = {} if probability is None else {"action_probability": np.r_[1.0, probability[rows]]}
            episodes.append(
                EpisodeBuffer(
                    seed=wave[owner[rows[0]]].seed,
                    observations=_structured(space, np.concatenate([obs[rows], next_obs[rows[-1:]]])),
                    actions=action[rows],
                    rewards=reward[rows],
                    terminations=terminated[rows],
                    truncations=(rows == rows[-1]) & ~terminated[rows],
                    infos=infos,
                )
            )
        played, left = played + len(episodes), left - len(kept)
        yield episodes


def _probability(policy: BoundPolicy, rows: Array, actions: Array | None = None) -> Array | None:
    """The probability or density of each action, if the policy says."""
    taken = policy.act(rows) if actions is None else torch.as_tensor(actions)
    log_probability = policy.log_probability(rows, taken.flatten(1) if taken.ndim > 1 else taken)
    return None if log_probability is None else log_probability.double().exp().numpy()


def _structured(space: Space, rows: Array) -> Any:
    """Flat rows as Minari stores them: in the space's structure and dtypes."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return rows.reshape(len(rows), *(space.shape or ())).astype(space.dtype)
    children = list(space.values() if isinstance(space, gym.spaces.Dict) else space)
    parts = map(_structured, children, np.split(rows, np.cumsum(list(map(width, children)))[:-1], axis=1))
    return dict(zip(space.keys(), parts, strict=True)) if isinstance(space, gym.spaces.Dict) else tuple(parts)


def _faithful_spec(env: EnvSource) -> EnvSpec | None:
    """The environment's spec, unless it would rebuild some other environment than this one."""
    with opened(env) as instance, suppress(Exception):
        spec = EnvSpec.from_json(instance.spec.to_json()) if instance.spec else None
        with seeded(0):
            expected = trace(instance)
        with seeded(0), make_registered(spec or "", {}) as rebuilt:
            return spec if trace(rebuilt) == expected else None
    return None


def _dataset_id(out: Path) -> str:
    """The id that `minari.load_dataset` would find the folder by. Minari needs it to end in a version."""
    root = datasets_root()
    name = re.sub(r"[^-\w/]", "_", out.relative_to(root).as_posix() if root in out.parents else out.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _refuse_overwrite(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and a log is never overwritten. Choose another out.")


@contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """A hidden folder that becomes `out` in one step, once it is whole. Minari lists no hidden folders."""
    draft = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.mkdir(parents=True)
        yield draft
        for path in (draft / "data").iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if out.is_dir():
            out.rmdir()  # Fails unless it is still empty.
        draft.rename(out)
    except OSError as error:
        _refuse_overwrite(out)
        raise InputError(f"Can't write {out} ({error}). Free some space or choose another out.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
