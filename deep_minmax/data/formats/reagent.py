"""ReAgent's tables, before or after its Timeline step. Features are maps from an id to a number."""

from typing import Any

import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.data.formats.raw_log import RawLog


def holds_maps(frame: pd.DataFrame) -> bool:
    """Parquet gives a map as a list of pairs."""
    cells = frame["state_features"].head(100) if {"mdp_id", "state_features"} <= set(frame) else []
    return any(
        isinstance(cell, dict) or (isinstance(cell, list) and tuple in map(type, cell)) for cell in cells
    )


def read(frame: pd.DataFrame) -> RawLog:
    frame = frame.reset_index(drop=True)
    if "time_diff" in frame:  # Timeline records how far off each next state is.
        rows = frame.sort_values("sequence_number")
        gaps = -rows.groupby("mdp_id")["sequence_number"].diff(-1)
        if (skipping := rows[gaps > rows["time_diff"]]).size:
            raise InputError(
                f"Episode {skipping['mdp_id'].iloc[0]!r} lacks the row after sequence number "
                f"{skipping['sequence_number'].iloc[0]}. Sample the table by mdp_id, not by row."
            )
    maps = {"observation": _spread(frame, "state_features")}
    if (
        "next_state_features" in frame
        and (after := _spread(frame, "next_state_features")).notna().any(axis=1).all()
    ):
        maps["next_observation"] = after.reindex(columns="next_" + maps["observation"].columns)
    roles: dict[str, Any] = {
        "episode": "mdp_id",
        "step": "sequence_number",
        "action": "action",
        "reward": "reward",
    }
    if isinstance(frame["action"].iloc[0], dict | list):
        maps["action"] = _spread(frame, "action").fillna(0)
    roles |= {role: list(part) for role, part in maps.items()}
    roles["probability"] = [
        name for name in ("action_probability", "propensity") if name in frame and frame[name].notna().any()
    ][:1]
    plain = [name for name in frame if frame[name].head(100).map(pd.api.types.is_scalar).all()]
    return RawLog("reagent", pd.concat([frame[plain], *maps.values()], axis=1), roles)


def _spread(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """A column for each feature, in order of id. A feature that a row lacks is a missing value."""
    cells = [dict(cell) if isinstance(cell, dict | list) else {} for cell in frame[name]]
    spread = pd.DataFrame(cells, index=frame.index, dtype=float)
    return spread[sorted(spread, key=lambda key: (len(str(key)), str(key)))].add_prefix(f"{name}.")
