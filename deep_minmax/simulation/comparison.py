"""The rollouts that an evaluation is compared with. Whatever goes wrong in them becomes a note."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from deep_minmax.core.errors import InputError
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.bound import BoundPolicy
from deep_minmax.results.records import Measured
from deep_minmax.simulation.environments import EnvSource
from deep_minmax.simulation.replay import disagreement
from deep_minmax.simulation.rollouts import CannotStartThere, rollout


def roll_out_all(
    data: Transitions,
    simulator: EnvSource,
    policies: Sequence[BoundPolicy],
    options: Mapping[str, Any],
    begin: Mapping[str, Any],
    kind: str,
    notes: list[str],
) -> dict[str, Measured]:
    """`options` and `begin` are keywords of `rollout`, and `kind` is that of the starts."""
    with _noting("Replaying the log in the simulator failed.", notes):
        notes += filter(None, [disagreement(data, simulator)])
    measured = {}
    for policy in policies:
        with _noting(f"The rollouts of {policy.name} failed.", notes):
            try:
                measured[policy.name] = rollout(simulator, policy, **options, **begin)
            except CannotStartThere as error:
                if kind != "log":
                    notes.append(f"There are no rollouts to compare with. {error}")
                    break
                notes.append(
                    "The simulator can't be put in the log's starts, so rollouts begin at its own resets."
                )
                begin = {}
                measured[policy.name] = rollout(simulator, policy, **options)
    return measured


@contextmanager
def _noting(failure: str, notes: list[str]) -> Iterator[None]:
    """Whatever a simulator raises becomes a note: the estimates are worth keeping without it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        notes.append(f"{failure} {error if isinstance(error, InputError) else repr(error)}")
