"""How to read a log. The command exposes each field as `log.<name>=`."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from deep_minmax.core.errors import InputError

# What a column or an array can be to the reader.
ROLES = (
    "observation",
    "action",
    "reward",
    "next_observation",
    "terminated",
    "truncated",
    "done",
    "first",
    "episode",
    "step",
    "probability",
    "log_probability",
)
_KINDS = ("auto", "discrete", "continuous")
_CHOICES = {
    "done": ("auto", "terminal", "time_limit"),
    "rows": ("auto", "steps", "final", "arrival", "autoreset"),
    "blank_rewards": ("auto", "zero"),
    "date_order": ("auto", "day_first", "month_first"),
    "jumps": ("auto", "cut", "keep"),
    "action_kind": _KINDS,
    "observation_kind": _KINDS,
    "decimal": (None, ".", ","),
}


@dataclass(frozen=True)
class LogOptions:
    """Settings for what a log can't say itself. Most logs need none."""

    download: bool = False  # Fetch a Minari id that isn't on this machine.
    # Role -> a column's name, a pattern such as "sensor_*", or a list of them. "" turns a role off.
    columns: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(ROLES))
    done: str = "auto"  # What an episode's end means: "terminal" or "time_limit".
    time_limit: int | None = None  # Episodes that reach this many steps were cut, and didn't terminate.
    # "steps": each row is one. "final": an episode's last row is only its final observation. "arrival": a
    # row holds the action and reward that led to its observation. "autoreset": the row after an end is none.
    rows: str = "auto"
    no_action: Any = None  # What the log writes for "no action" on an episode's last row, such as -1.
    blank_rewards: str = "auto"  # "zero" reads every blank reward as 0.
    categories: list[str] | None = None  # Observation columns that hold labels, whatever they look like.
    date_order: str = "auto"  # "day_first" or "month_first", for dates such as 01/02/2026.
    jumps: str = "auto"  # "cut" starts an episode at every jump in the observations; "keep" at none.
    action_kind: str = "auto"  # "discrete" or "continuous", where the log declares no space.
    observation_kind: str = "auto"
    n_actions: int | None = None  # For discrete actions, when the log doesn't use the last ones.
    action_range: list[float] | None = None  # [low, high] of continuous actions.
    separator: str | None = None  # The last four are for CSV.
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = " or ".join(repr(choice) for choice in choices if choice)
                raise InputError(f"log.{name} is {getattr(self, name)!r}. Use {allowed}.")
        for name in ("time_limit", "n_actions"):
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise InputError(f"log.{name} is {value!r}. Use a whole number, 1 or more.")
        for name in ("separator", "thousands"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and len(value) == 1):
                raise InputError(f"log.{name} is {value!r}. Use a single character.")
        if (span := self.action_range) is not None and not (
            isinstance(span, Sized) and len(span) == 2 and span[0] < span[1]
        ):
            raise InputError(f"log.action_range is {self.action_range}. Use [low, high], such as [-1, 1].")
        if not isinstance(self.columns, Mapping) or set(self.columns) - set(ROLES):
            raise InputError(
                f"log.columns is {self.columns!r}. It maps these roles to names: {', '.join(ROLES)}."
            )
