"""How to read a log. The command exposes each field as `log.<name>=`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from deep_minmax.core.errors import InputError
from deep_minmax.core.validation import Count, validate_fields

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
Kind = Literal["auto", "discrete", "continuous"]
Character = Annotated[str, Field(min_length=1, max_length=1, description="a single character")]
Range = Annotated[tuple[float, float], Field(description="[low, high], such as [-1, 1]")]


@dataclass(frozen=True)
class LogOptions:
    """Settings for what a log can't say itself. Most logs need none."""

    download: bool = False  # Fetch a Minari id that isn't on this machine.
    # Role -> a column's name, a pattern such as "sensor_*", or a list of them. "" turns a role off.
    columns: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(ROLES))
    done: Literal["auto", "terminal", "time_limit"] = "auto"  # What an episode's end means.
    time_limit: Count | None = None  # Episodes that reach this many steps were cut, and didn't terminate.
    # "steps": each row is one. "final": an episode's last row is only its final observation. "arrival": a
    # row holds the action and reward that led to its observation. "autoreset": the row after an end is none.
    rows: Literal["auto", "steps", "final", "arrival", "autoreset"] = "auto"
    no_action: Any = None  # What the log writes for "no action" on an episode's last row, such as -1.
    blank_rewards: Literal["auto", "zero"] = "auto"  # "zero" reads every blank reward as 0.
    categories: list[str] | None = None  # Observation columns that hold labels, whatever they look like.
    date_order: Literal["auto", "day_first", "month_first"] = "auto"  # For dates such as 01/02/2026.
    jumps: Literal["auto", "cut", "keep"] = "auto"  # Whether a jump in the observations starts an episode.
    action_kind: Kind = "auto"  # Where the log declares no space.
    observation_kind: Kind = "auto"
    n_actions: Count | None = None  # For discrete actions, when the log doesn't use the last ones.
    action_range: Range | None = None  # Of continuous actions.
    scale_actions: bool | None = None  # Whether the logged actions have yet to go from [-1, 1] to that range.
    separator: Character | None = None  # The last four are for CSV.
    decimal: Literal[".", ","] | None = None
    thousands: Character | None = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        validate_fields(self, "log.")
        if self.action_range and not self.action_range[0] < self.action_range[1]:
            raise InputError(f"log.action_range is {list(self.action_range)}. Give the lower bound first.")
        if unknown := [role for role in self.columns if role not in ROLES]:
            raise InputError(f"log.columns has no role {unknown[0]!r}. The roles are {', '.join(ROLES)}.")
