"""Finding the VecNormalize statistics that a Stable-Baselines3 agent was trained with."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from scipy.spatial import KDTree
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.core.pickles import Inert, as_array, read_pickle
from deep_minmax.data.rows import thinned
from deep_minmax.data.spaces import Array, Space, flatten, leaves, unflatten, width
from deep_minmax.policies.options import NO_STATISTICS

FEWEST_ROWS = 50  # Fewer are a caller's examples, not a log.
MOST_NUMBERS = 2**20
TRIALS = 200
FIX = (
    "Give vecnormalize=<the file that VecNormalize.save wrote>, "
    f"or vecnormalize={NO_STATISTICS} if its observations were not normalised."
)


@dataclass(frozen=True)
class Statistics:
    """Moments by the key of a Dict observation, or under None for a plain one."""

    moments: dict[str | None, tuple[Tensor, Tensor]]  # Mean and standard deviation.
    clip: float
    last_raw: Any = None  # The observation that the wrapper saw last.

    def __call__(self, obs: Any) -> Any:
        if isinstance(obs, dict):
            return {key: self._standardise(key, value) for key, value in obs.items()}
        return self._standardise(None, obs)

    def _standardise(self, key: str | None, value: Any) -> Tensor:
        if key not in self.moments:
            return torch.as_tensor(value)
        mean, deviation = self.moments[key]
        return ((torch.as_tensor(value) - mean) / deviation).clamp_(-self.clip, self.clip).float()

    def fits(self, space: Space) -> bool:
        parts: dict[Any, Space] = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
        return all(key in parts and parts[key].shape == mean.shape for key, (mean, _) in self.moments.items())


def as_observation(value: Any) -> Any:
    """An array or a dict of arrays, whether live or from a pickle."""
    if isinstance(value, dict):
        return {key: as_observation(part) for key, part in value.items()}
    return as_array(value) if isinstance(value, Inert) else value


def statistics_of(wrapper: Any) -> Statistics:
    """From a VecNormalize, live or as `read_pickle` gives it."""

    def fields(thing: Any) -> dict[str, Any]:
        return dict(thing.state if isinstance(thing, Inert) else vars(thing))

    state, moments = fields(wrapper), {}
    if state["norm_obs"]:
        running = state["obs_rms"] if isinstance(state["obs_rms"], dict) else {None: state["obs_rms"]}
        for key, each in running.items():
            mean, variance = (torch.tensor(as_observation(fields(each)[name])) for name in ("mean", "var"))
            moments[key] = mean, (variance + float(as_observation(state["epsilon"]))).sqrt()
    return Statistics(moments, float(as_observation(state["clip_obs"])), as_observation(state.get("old_obs")))


@dataclass(frozen=True)
class Traces:
    """The two observations that an agent saves. They are the only sign in it of a VecNormalize."""

    space: Space
    seen: Any  # `_last_obs`: what the network was given last.
    original: Any  # `_last_original_obs`.
    off_policy: bool

    def was_normalised(self) -> bool | None:
        """None where the traces can't tell."""
        if not self.off_policy and self.original is not None:
            return True
        if self.seen is None:
            return None
        if self.original is None:
            return False
        # Off-policy agents always keep an original: the same observation before it was normalised,
        # or, with no wrapper, the one before it.
        seen, original = self._rows(self.seen), self._rows(self.original)
        is_plain = not isinstance(self.seen, dict)
        if np.array_equal(seen, original) or (is_plain and seen.dtype != np.float32):  # It gives float32.
            return False
        if seen.dtype != original.dtype or (self._beyond_bounds(seen) and not self._beyond_bounds(original)):
            return True
        if len(seen) >= 3:  # Across parallel environments, normalising is one straight line per column.
            with np.errstate(all="ignore"):
                lines = [np.corrcoef(pair)[0, 1] for pair in zip(seen.T, original.T, strict=True)]
            slopes_differ = not np.allclose(seen.std(0), original.std(0), rtol=0.2)
            return True if slopes_differ and all(line > 1 - 1e-9 for line in lines) else None
        return None

    def in_doubt(self, statistics: Statistics | None, choice: str | None) -> Self | None:
        """Itself, if only a log can settle whether statistics are missing."""
        return self if statistics is None and choice is None and self.was_normalised() is None else None

    def check_raw(self, space: Space, rows: Array) -> None:
        """Raise unless observations [B, D], in order of time, show that the network was given raw ones."""
        if len(rows) < FEWEST_ROWS or self.original is None or width(space) != width(self.space):
            return
        if self.seen is not None:
            rows = rows[: MOST_NUMBERS // rows.shape[1]]
            in_its_order = self._rows(unflatten(space, torch.tensor(rows), torch.float64))
            log = in_its_order.astype(np.float64)
            seen, original = self._rows(self.seen)[0], self._rows(self.original)[0]
            parts = list(leaves(self.space))
            columns = np.split(np.arange(len(seen)), np.cumsum(list(map(width, parts)))[:-1])
            boxes = [each for each, part in zip(columns, parts, strict=True) if isinstance(part, spaces.Box)]
            if all(_is_raw(seen[each], original[each], log[:, each]) for each in boxes):
                return
        raise InputError(
            "may have been trained with VecNormalize: its zip doesn't say, and the observations here don't "
            f"rule it out. Without its statistics it would be another policy. {FIX}"
        )

    def gap(self, statistics: Statistics | None) -> float:
        """How far the statistics are from giving the network's last input."""
        raw = self.original if self.off_policy or statistics is None else statistics.last_raw
        if raw is None or self.seen is None or not len(raw):
            return np.inf
        expected, seen = self._rows(statistics(raw) if statistics else raw), self._rows(self.seen)
        return float(np.abs(expected - seen).max()) if expected.shape == seen.shape else np.inf

    def _rows(self, obs: Any) -> Array:
        return flatten(self.space, obs)

    def _beyond_bounds(self, rows: Array) -> bool:
        def bound(name: str, default: float) -> Array:
            parts = leaves(self.space)
            return np.hstack(
                [np.full(part.shape or (), getattr(part, name, default)).ravel() for part in parts]
            )

        return bool(((rows < bound("low", -np.inf) - 1e-5) | (rows > bound("high", np.inf) + 1e-5)).any())


def _is_raw(seen: Array, original: Array, log: Array) -> bool:
    """Whether `seen` looks more like the observation after `original` than any normalisation of that does."""
    if not (varies := (log != log[0]).any(0)).any():
        return True
    seen, original, log = seen[varies], original[varies], log[:, varies]
    mean, deviation = log.mean(0), log.std(0)
    # The agent's own moments are unknown. They may be near the log's, and else give any standard normal.
    shift, stretch, unrelated = np.random.default_rng(0).normal(size=(3, TRIALS, len(seen)))
    near = ((original - mean) / deviation + shift / 2) * np.exp(stretch / 2)
    candidates = np.vstack([seen, near, unrelated])

    step = np.quantile(np.abs(np.diff(log, axis=0)), 0.75, axis=0)
    from_original = np.linalg.norm((candidates - original) / np.where(step > 0, step, deviation), axis=1)
    log, candidates = (log - mean) / deviation, (candidates - mean) / deviation
    from_the_log = KDTree(log).query(candidates)[0]  # After a reset, it is one of the starts.
    if any(distance[0] < distance[1:].min() / 2 for distance in (from_original, from_the_log)):
        return True

    # An equation that every raw observation satisfies, such as cos² + sin² = 1, doesn't survive normalising.
    def terms(rows: Array) -> Array:
        return np.column_stack([np.ones(len(rows)), rows, rows**2])

    sample = terms(thinned(log))
    _, sizes, directions = np.linalg.svd(sample / len(sample) ** 0.5, full_matrices=False)
    trials = np.vstack([candidates[0], (log[:TRIALS] - mean) / deviation])
    misfit = np.linalg.norm(terms(trials) @ directions[sizes < 1e-5].T, axis=1)
    return bool(misfit[0] < 1e-5 and np.median(misfit[1:]) > 1e-2)


def find_statistics(agent: Path | None, traces: Traces, choice: str | None) -> Statistics | None:
    """The statistics for the agent saved at `agent`, or None if it needs none. Doubt is an error."""
    if choice is not None:
        has_none = str(choice).lower() == NO_STATISTICS
        return None if has_none else _read(Path(choice).expanduser(), traces.space)
    needed = traces.was_normalised()
    label, nearby = str(agent or "This agent"), []
    if agent is not None:
        if own := next(filter(_holds_statistics, _named_after(agent)), None):
            return _read(own, traces.space)
        if needed is not False:
            nearby = _unclaimed(agent.parent)
        found = [each for each in map(_read, nearby) if each.fits(traces.space)]
        if proven := [each for each in found if traces.gap(each) < 1e-4]:
            return proven[0]
        # With no wrapper, an off-policy agent's traces are closer together than statistics bring them.
        if needed is None and all(traces.gap(None) < traces.gap(each) for each in found):
            return None
        if len(found) == 1 and len(list(agent.parent.glob("*.zip"))) == 1:
            return found[0]
    if nearby:
        names = ", ".join(path.name for path in nearby)
        raise InputError(f"{label} may need VecNormalize statistics, but nothing ties it to {names}. {FIX}")
    if needed:
        raise InputError(f"{label} was trained with VecNormalize, and its statistics were not found. {FIX}")
    return None


def _named_after(agent: Path) -> list[Path]:
    folder, stem = agent.parent, agent.stem
    names = [re.sub(r"(\d+_steps)$", r"vecnormalize_\1", stem) + ".pkl"]  # CheckpointCallback's, or stem.pkl.
    for word in ("vecnormalize", "vec_normalize"):
        names += [f"{stem}/{word}.pkl", f"{stem}_{word}.pkl", f"{word}_{stem}.pkl"]
    # The zoo keeps one file for a whole run, in a folder named after the environment.
    if stem == "best_model" or re.fullmatch(r"rl_model_\d+_steps", stem):
        shared = list(folder.glob("*/vecnormalize.pkl"))
        environment = re.fullmatch(r"(.*)_\d+", folder.absolute().name)
        if len(shared) == 1 and environment and environment[1] == shared[0].parent.name:
            names.append(str(shared[0].relative_to(folder)))
    return [folder / name for name in names]


def _unclaimed(folder: Path) -> list[Path]:
    claimed = {path for agent in folder.glob("*.zip") for path in _named_after(agent)}
    return [path for path in sorted(folder.glob("*.pkl")) if path not in claimed and _holds_statistics(path)]


def _holds_statistics(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:  # Only the head, since replay buffers are pickles too.
        return b"VecNormalize" in file.read(256) or "vecnormalize" in path.name.replace("_", "").lower()


def _read(path: Path, space: Space | None = None) -> Statistics:
    try:
        statistics = statistics_of(read_pickle(path.read_bytes()))
    except Exception as error:
        raise InputError(f"{path} can't be read as VecNormalize statistics ({error!r}). {FIX}") from error
    if space is not None and not statistics.fits(space):
        raise InputError(f"The statistics in {path} are not for the agent's observations, {space}. {FIX}")
    return statistics
