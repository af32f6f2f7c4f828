"""Everything the caller said about a log, as the readers get it."""

from dataclasses import dataclass

from deep_minmax.data.limits import check_observation_space
from deep_minmax.data.options import LogOptions
from deep_minmax.data.spaces import Space


@dataclass(frozen=True)
class Request:
    options: LogOptions
    observation_space: Space | None
    action_space: Space | None
    has_encoder: bool

    def check(self, observation_space: Space) -> None:
        """Called as soon as a reader knows the space, so that a refusal comes before the long read."""
        check_observation_space(observation_space, self.has_encoder)
