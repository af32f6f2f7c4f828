"""Every estimator's settings. A setting left at None adapts to the log and the discount."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from deep_minmax.errors import InputError

_SHARES = {"envelope_share", "target_rate"}
_MAY_BE_ZERO = {"envelope_share", "critic_penalty", "weight_penalty"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks shared by all settings. `module` names the file whose `fit` takes them."""

    module: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.type is bool:
                valid, wanted = isinstance(value, bool), "true or false"
            elif field.type in (int, int | None):
                valid, wanted = type(value) is int and value > 0, "a positive whole number"
            else:
                top = 1 if name in _SHARES else math.inf
                valid = isinstance(value, int | float) and math.isfinite(value) and 0 <= value <= top
                valid = valid and (value > 0 or name in _MAY_BE_ZERO)
                wanted = "at least 0" if name in _MAY_BE_ZERO else "above 0"
                wanted = f"a number {wanted}" + (" and at most 1" if name in _SHARES else "")
            if not valid:
                raise InputError(f"estimator.{name} must be {wanted}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """What every neural estimator sets."""

    steps: int | None = None
    batch: int = 256
    width: int = 128
    learning_rate: float = 1e-3


@dataclass(frozen=True, kw_only=True)
class Minimax(Training):
    """A critic against a bounded, odd weight network."""

    module = "minimax"
    weight_bound: float = 50.0


@dataclass(frozen=True, kw_only=True)
class FQE(Training):
    module = "fqe"


@dataclass(frozen=True, kw_only=True)
class FQI(Training):
    module = "fqi"


PRESETS: dict[str, Settings] = {"minimax": Minimax(), "minimax_plain": Minimax(weight_bound=10), "fqe": FQE()}
