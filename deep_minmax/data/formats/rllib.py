"""RLlib's records: the old API stack's batches, and the new one's steps or packed episodes."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from deep_minmax.core.errors import InputError
from deep_minmax.core.pickles import Inert, as_array, read_pickle
from deep_minmax.data.formats.raw_log import RawLog, changes, combined, mapped

_ROLES = {
    "obs": "observation",
    "new_obs": "next_observation",
    "actions": "action",
    "rewards": "reward",
    "action_logp": "log_probability",
    "action_prob": "probability",
    "terminateds": "terminated",
    "truncateds": "truncated",
    "dones": "done",
}


def read(records: Iterable[dict[str, Any]]) -> RawLog:
    parts, agents = [], set()
    for policy, batch in _batches(records):
        agents |= {(policy, agent) for agent in np.ravel(batch.get("agent_index", batch.get("agent_id", 0)))}
        parts.append({name: mapped(batch[name], _unpacked) for name in (*_ROLES, "t") if name in batch})
        parts[-1]["eps_id"] = batch.get("eps_id", np.zeros(np.shape(parts[-1]["rewards"])))
    if len(agents) > 1:
        raise InputError("The RLlib log has several agents or policies. Write one agent's steps alone.")
    columns = combined(parts, np.concatenate if np.ndim(parts[0]["rewards"]) else np.array)
    if "action_logp" in columns:  # Where the two are placeholders, only this one shows it.
        columns.pop("action_prob", None)

    # Episodes come in pieces, among other environments' pieces. Runs with one seed repeat their ids.
    ids = pd.factorize(columns.pop("eps_id"))[0]
    t = columns.pop("t", np.zeros_like(ids))
    order = np.lexsort([t, pd.Series(t).groupby([ids, t]).cumcount(), ids])
    log = RawLog("rllib", columns, {role: name for name, role in _ROLES.items() if name in columns})
    log.select(order)
    restarts = np.diff(t[order], prepend=0) < 0
    log.number_episodes(changes(ids[order]) | restarts | log.follows_an_end(), t[order] > 0)
    return log


def _batches(records: Iterable[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for record in records:
        if "item" in record:
            yield from _episode(record["item"])
        else:
            batches = record.get("policy_batches") or {"default_policy": record}
            yield from (read_pickle(batches) if isinstance(batches, bytes) else batches).items()


def _unpacked(value: Any) -> Any:
    """Packed values are pickles: plain, or compressed with LZ4 and written as Base64."""
    if isinstance(value, str):
        value = pa.input_stream(pa.py_buffer(base64.b64decode(value)), compression="lz4").read()
    if isinstance(value, bytes):
        return mapped(read_pickle(value), as_array)
    return as_array(value) if isinstance(value, Inert) else value


def _episode(packed: bytes) -> Iterator[tuple[str, dict[str, Any]]]:
    """A piece of a `SingleAgentEpisode`, as a batch."""
    try:
        import msgpack
    except ImportError as error:
        raise InputError("Reading RLlib's episodes needs msgpack. Install it: pip install msgpack") from error

    def array(stored: dict[Any, Any]) -> Any:  # msgpack-numpy's encoding. A `kind` marks pickles and records.
        if b"nd" not in stored or stored.get(b"kind"):
            return stored
        return np.frombuffer(stored[b"data"], stored[b"type"]).reshape(stored.get(b"shape", ()))

    def values(buffer: dict[str, Any], rows: slice = slice(None)) -> Any:
        data = buffer["data"] if buffer["finalized"] else combined(buffer["data"], np.array)
        return mapped(data, lambda leaf: leaf[buffer["lookback"] :][rows])  # The piece before has those.

    state = msgpack.unpackb(packed, object_hook=array, strict_map_key=False)
    if not len(t := np.arange(state["t_started"], state["t"])):
        return
    batch = {name: values(state[name]) for name in ("actions", "rewards")}
    if logarithms := (state["extra_model_outputs"] or {}).get("action_logp"):
        batch["action_logp"] = values(logarithms)
    batch |= {
        "obs": values(state["observations"], slice(-1)),
        "new_obs": values(state["observations"], slice(1, None)),
        "terminateds": (t == t[-1]) & state["is_terminated"],
        "truncateds": (t == t[-1]) & state["is_truncated"],
        "t": t,
        "eps_id": np.full(len(t), state["id_"], object),
        "agent_id": state["agent_id"],
    }
    yield state["module_id"], batch
