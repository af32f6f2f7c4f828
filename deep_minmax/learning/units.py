"""What a saved network needs in order to read raw observations and actions."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.data.rows import observation_rows
from deep_minmax.data.spaces import Array, described_space, space_from_described
from deep_minmax.data.table import Table
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.log import Log, Scales

_SPACES = "observation_space", "action_space"


@dataclass(frozen=True)
class Units:
    layout: Transitions = field(repr=False)  # Only its spaces, its table and its encoder are used.
    scales: Scales

    @staticmethod
    def stored(log: Log) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors and JSON details for `load`."""
        details = {name: described_space(getattr(log.data, name)) for name in _SPACES}
        tensors = {f"scales.{name}": tensor for name, tensor in vars(log.scales).items()}
        table = log.data.table and log.data.table.described()
        return tensors, details | {"encoded": log.data.encoder is not None, "table": table}

    @classmethod
    def load(
        cls,
        tensors: dict[str, Tensor],
        details: dict[str, Any],
        encoder: Callable[[Any], Tensor] | None = None,
    ) -> Self:
        if details["encoded"] and encoder is None:
            raise InputError("These networks were trained through an encoder. Give the same one as encoder=.")
        none, kinds = np.empty(0), [space_from_described(details[name]) for name in _SPACES]
        table = Table.from_described(details["table"]) if details.get("table") else None
        layout = Transitions(
            none, none, none, none, none, none, none, kinds[0], kinds[1], None, encoder, table=table
        )
        return cls(layout, Scales(*(tensors[f"scales.{each.name}"] for each in fields(Scales))))

    def rows(self, obs: Any) -> Array:
        if self.layout.table is not None and isinstance(obs, pd.DataFrame):
            return self.layout.table.rows(obs)
        return observation_rows(self.layout.observation_space, obs, "obs")

    def states(self, rows: Array) -> Tensor:
        return self.scales.states(self.layout.features(rows))


def part_of(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """One network's state, from tensors named `name`.*."""
    return {
        key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")
    }
