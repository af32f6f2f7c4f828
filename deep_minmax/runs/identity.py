"""What makes two runs the same one, for the API, the command, FQI and the jobs of a sweep."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from deep_minmax.core.fingerprints import same_input
from deep_minmax.core.migrations import CLONES, Stored
from deep_minmax.core.names import digest, flattened


@dataclass(frozen=True)
class Identity:
    """Settings, and the fingerprints that `runs.inputs` gives."""

    settings: Mapping[str, Any]
    log: Mapping[str, str] = field(default_factory=dict)
    rest: Mapping[str, str] = field(default_factory=dict)  # The policies, the starts and the files.
    # Only for comparing with a record of 0.2.0 or earlier: today's defaults, and its kind of fingerprints.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    as_in_0_2: Callable[[], dict[str, str]] = dict

    @property
    def inputs(self) -> dict[str, str]:
        return {**self.log, **self.rest}

    @property
    def log_key(self) -> str:
        """Names what is fitted per log, whatever the policies and settings."""
        return f"{self.log['the log']}-{digest(json.dumps(dict(self.log), sort_keys=True))}"

    def record(self) -> Stored:
        settings = json.loads(json.dumps(dict(flattened(self.settings)), default=str))
        return {"settings": settings, "inputs": self.inputs}

    def differences(self, stored: Stored) -> Iterator[str]:
        """How this run differs from a stored record, in words."""
        before, now, defaults = stored["settings"], self.record()["settings"], dict(flattened(self.defaults))
        for key in before | now:
            old, new = before.get(key), now.get(key)
            # Releases add settings and change defaults. What was left alone then and now hasn't changed.
            was_default = "left_at_default" in stored and (
                key in stored["left_at_default"] or key not in before
            )
            is_default = key not in now or (new == defaults[key] if key in defaults else not new)
            if old != new and not (was_default and is_default):
                yield f"{key} was {_shown(old)} and is now {_shown(new)}"
        before, now = stored["inputs"], self._earlier_inputs if stored.get("rounded") else self.inputs
        for name in before | now:
            old, new = before.get(name), now.get(name)
            # The API may be given a file once, and its loaded content the next time.
            if not same_input(old, new) and ((old and new) or not name.startswith("the file ")):
                yield f"{name} {'has changed' if old and new else 'is gone' if old else 'is new'}"

    @cached_property
    def _earlier_inputs(self) -> dict[str, str]:
        alike = {name: text for name, text in self.inputs.items() if name in ("the log", "the set of starts")}
        return alike | {name: text for name, text in self.as_in_0_2().items() if name not in CLONES}


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
