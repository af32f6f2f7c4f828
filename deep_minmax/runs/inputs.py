"""Fingerprints of what a run reads: the log, the policies' actions, and the files that it names."""

import hashlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.core.fingerprints import SUMS, fingerprint_of, sketch
from deep_minmax.core.names import digest
from deep_minmax.core.randomness import seeded
from deep_minmax.data.rows import blocks
from deep_minmax.data.spaces import Array
from deep_minmax.data.summary import fingerprint
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.bound import BoundPolicy
from deep_minmax.policies.folders import file_named, find_policy_files

_CHUNK_NUMBERS = 2**21
_FEWEST_DRAWS = 2**17  # From a policy that can't be seeded. They tell its means to 2% of its own noise.


def of_log(data: Transitions, transitions: str | None = None) -> dict[str, str]:
    """All that decides what is fitted per log. `transitions` is their fingerprint, if it is at hand."""
    found = {
        "the log": transitions or fingerprint(data),
        "the log's layout": digest(repr((data.observation_space, data.action_space))),
    }
    if data.encoder is not None:
        found["the encoder"] = fingerprint_of(data.features(rows).numpy() for rows in _states(data))
    return found


def of_policies(
    data: Transitions, policies: Sequence[BoundPolicy], kind: str = "log", starts: Array | None = None
) -> dict[str, str]:
    """Each policy's actions in every state of the log, and at the starts if they aren't the log's."""
    states = _states(data)
    # In units of the logged actions, so that a small component counts as much as a large one.
    unit = np.abs(data.action).max(0).clip(min=1e-12) if data.action.ndim > 1 else np.ones(())
    found = {f"the policy {policy.name}": _of_actions(policy, states, unit) for policy in policies}
    if kind != "log" and starts is not None:
        label = "the set of starts" if kind == "given" else "the set of resets"
        found[label] = hashlib.sha256(starts.tobytes()).hexdigest()
        found |= {f"at {label}, the policy {p.name}": _of_actions(p, _chunks(starts), unit) for p in policies}
    return found


def _chunks(rows: Array) -> list[Array]:
    return [rows[block] for block in blocks(rows, _CHUNK_NUMBERS)]


def _states(data: Transitions) -> list[Array]:
    """The observations, and the next observations that no row follows on from."""
    pairs = zip(_chunks(data.next_obs[:-1]), _chunks(data.obs[1:]), strict=True)
    is_last = np.concatenate([*((ends != begins).any(1) for ends, begins in pairs), [True]])
    return _chunks(data.obs) + _chunks(data.next_obs[is_last & ~data.terminated])


def _of_actions(policy: BoundPolicy, chunks: Sequence[Array], unit: Array) -> str:
    def behaviour() -> Iterator[Array]:
        for rows in chunks:
            # The evaluation reports a failure, if it asks about these rows at all. The others still count.
            with suppress(InputError):
                chances = policy.probabilities(rows) if policy.is_random else None
                values = (policy.act(rows) if chances is None else chances).numpy()
                yield values / unit if unit.ndim else values

    with suppress(InputError):
        if policy.draws_inside and not _follows_the_seed(policy, chunks[0][:4096]):
            return _of_draws(policy, chunks, unit)
    with seeded(0):
        return fingerprint_of(behaviour())


def _follows_the_seed(policy: BoundPolicy, rows: Array) -> bool:
    with seeded(0):
        first = policy.act(rows)
    with seeded(0):
        return policy.act(rows).equal(first)


def _of_draws(policy: BoundPolicy, chunks: Sequence[Array], unit: Array) -> str:
    """For a policy with its own generator: means of waves in state and action, known to their noise."""
    source, count = np.random.RandomState(0), sum(map(len, chunks))
    spread = chunks[0].std(0, dtype=float) * chunks[0].shape[1] ** 0.5
    along_state = source.normal(size=(len(spread), SUMS)) / np.where(spread, spread, 1)[:, None]
    along_action, phase = 3 * source.normal(size=(unit.size, SUMS)), source.uniform(0, 2 * np.pi, SUMS)
    rounds = -(-_FEWEST_DRAWS // (2 * count))
    sums, squared_gaps = np.zeros(SUMS), np.zeros(SUMS)
    for rows in chain.from_iterable(np.array_split(each, -(-len(each) // 2**15)) for each in chunks):
        angle = rows @ along_state + phase
        for _ in range(rounds):
            actions = policy.sample(rows, 2).numpy().reshape(2, len(rows), -1) / unit
            one, other = np.cos(angle + actions @ along_action / unit.size**0.5)
            sums += (one + other).sum(0)
            squared_gaps += np.square(one - other).sum(0)  # The variance of that sum.
    return sketch(sums.tolist(), 6 * float(np.sqrt(2 * squared_gaps.max())))


def of_files(*sources: Any, policies: Any = ()) -> dict[str, str]:
    """The bytes of each file that settings name: as a path, file.py:name, module:name or a `_target_`."""
    texts = [*_texts(sources), *_texts(policies)]
    for text in dict.fromkeys(_texts(policies, with_arguments=False)):
        with suppress(InputError):
            texts += map(str, find_policy_files(text, trust_code=True) or ())
    found = {}
    for name, path in dict(filter(None, map(_file_behind, dict.fromkeys(texts)))).items():
        with path.open("rb") as file:
            found[f"the file {name}"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return found


def _texts(value: Any, with_arguments: bool = True) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping) and "_target_" in value:
        yield ":".join(str(value["_target_"]).rsplit(".", 1))
        yield from _texts(list(value.values()) if with_arguments else ())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item, with_arguments)


def _file_behind(text: str) -> tuple[str, Path] | None:
    if name := file_named(text):
        return name, Path(os.path.expanduser(name))
    if re.fullmatch(r"[\w.]+", home := text.rpartition(":")[0]):
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(home)
            if spec and spec.origin and os.path.isfile(spec.origin):
                return home, Path(spec.origin)
    return None


def as_in_0_2(data: Transitions, policies: Sequence[BoundPolicy]) -> dict[str, str]:
    """How records up to 0.2.0 know the encoder and the policies: by rounded sums over a stride of rows."""

    def signature(values: Array) -> str:
        directions = np.random.RandomState(0).normal(size=(2, values.size)) / values.size**0.5
        return str((np.round(directions @ values.ravel(), 4) + 0.0).tolist())

    rows = data.obs[:: max(1, len(data) // 4096)]
    found = {} if data.encoder is None else {"the encoder": signature(data.features(rows[:64]).numpy())}
    for policy in policies:
        found[f"the policy {policy.name}"] = "unusable"
        with suppress(InputError), seeded(0):
            found[f"the policy {policy.name}"] = signature(policy.act(rows).numpy())
    return found
