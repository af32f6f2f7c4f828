"""What a saved network needs in order to read raw observations and actions."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.data.rows import observation_rows
from deep_minmax.data.spaces import Array, Space
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.log import Log, Scales


@dataclass(frozen=True)
class Units:
    layout: Transitions = field(repr=False)  # Only its spaces and its encoder are used.
    scales: Scales

    @staticmethod
    def stored(log: Log) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors and JSON details for `load`."""
        details = {
            name: _described(getattr(log.data, name)) for name in ("observation_space", "action_space")
        }
        tensors = {f"scales.{name}": tensor for name, tensor in vars(log.scales).items()}
        return tensors, details | {"encoded": log.data.encoder is not None}

    @classmethod
    def load(
        cls,
        tensors: dict[str, Tensor],
        details: dict[str, Any],
        encoder: Callable[[Any], Tensor] | None = None,
    ) -> Self:
        if details["encoded"] and encoder is None:
            raise InputError("These networks were trained through an encoder. Give the same one as encoder=.")
        none, kinds = np.empty(0), [_space(details[name]) for name in ("observation_space", "action_space")]
        layout = Transitions(none, none, none, none, none, none, none, kinds[0], kinds[1], encoder=encoder)
        return cls(layout, Scales(*(tensors[f"scales.{each.name}"] for each in fields(Scales))))

    def rows(self, obs: Any) -> Array:
        return observation_rows(self.layout.observation_space, obs, "obs")

    def states(self, rows: Array) -> Tensor:
        return self.scales.states(self.layout.features(rows))


def part_of(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """One network's state, from tensors named `name`.*."""
    return {
        key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")
    }


def _described(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"keys": list(space.keys()), "parts": [_described(part) for part in space.values()]}
    if isinstance(space, spaces.Tuple):
        return {"parts": [_described(part) for part in space]}
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.Box) and len(np.ravel(space.low)) <= 1024:
        return {"low": space.low.tolist(), "high": space.high.tolist(), "shape": list(space.shape)}
    return {"low": -np.inf, "high": np.inf, "shape": list(space.shape or ())}


def _space(described: dict[str, Any]) -> Any:
    if "parts" in described:
        parts = [_space(part) for part in described["parts"]]
        return (
            spaces.Dict(list(zip(described["keys"], parts, strict=True)))
            if "keys" in described
            else spaces.Tuple(parts)
        )
    if "shape" in described:
        low, high = (
            np.broadcast_to(np.float32(described[end]), described["shape"]) for end in ("low", "high")
        )
        return spaces.Box(low, high)
    return spaces.Discrete(**described) if "n" in described else spaces.MultiDiscrete(**described)
