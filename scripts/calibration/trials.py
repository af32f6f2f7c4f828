"""One fresh world and log, and what the default estimator says of them."""

import json
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import deep_minmax as dm
from deep_minmax.core.files import write_atomically
from deep_minmax.core.randomness import derive_seed, seeded
from scripts.calibration.gaps import possible_in
from scripts.calibration.kinds import HELD_OUT, KINDS
from scripts.calibration.worlds import World

SIZES = (2000, 8000, 25_000)
TRUTH_ROWS, ROUGH_ROWS = 6_000_000, 300_000
LEAST_STAKE = 0.08  # Of the world's scale: a surprise changes the value by at least this.
TWIN_SHARE = 1 / 3  # Of covered worlds, those that have a surprise too, which their log shows.


@dataclass(frozen=True)
class Trial:
    kind: str
    size: int
    seed: int
    has_gap: bool

    def world(self, is_shown: bool = False) -> tuple[World, str]:
        """And the name of its surprise. Worlds are drawn until one has a surprise that matters."""
        make = (KINDS | HELD_OUT)[self.kind]
        with seeded(derive_seed("world", self.kind, self.size, self.seed)):
            is_twin = random.random() < TWIN_SHARE
            if not (self.has_gap or is_twin):
                return make(), "none"
            plant = random.choice(possible_in(make()))
            while True:
                plain = make()
                twins = plant(plain)
                before, after = plain.truth(ROUGH_ROWS), twins.covered.truth(ROUGH_ROWS)
                if abs(after.value - before.value) > LEAST_STAKE * max(before.scale, after.scale):
                    return twins.with_gap if self.has_gap and not is_shown else twins.covered, plant.__name__

    def hidden_rows(self) -> int:
        """How many rows would have met the surprise, had the log no gap."""
        twin, _ = self.world(is_shown=True)
        with seeded(derive_seed("log", self.kind, self.size, self.seed)):
            log = twin.log(self.size)
        return int(twin.surprise(torch.tensor(log["observations"]), torch.tensor(log["actions"])).sum())

    def run(self, **options: Any) -> dict[str, Any]:
        """`options` are passed to `evaluate`."""
        world, surprise = self.world()
        with seeded(derive_seed("log", self.kind, self.size, self.seed)):
            log, truth = world.log(self.size), world.truth(TRUTH_ROWS)
        began = time.perf_counter()
        found = dm.evaluate(log, world.policy, gamma=world.gamma, horizon=world.horizon, **options).estimate()
        kept = "value", "low", "high", "verdict", "reasons", "escape_chance", "margins", "diagnostics"
        return {
            **vars(self),
            "surprise": surprise,
            "hidden_rows": self.hidden_rows() if self.has_gap else 0,
            "gamma": world.gamma,
            "truth": truth.value,
            "truth_error": truth.standard_error,
            "scale": truth.scale,
            **{name: getattr(found, name) for name in kept},
            "held": found.low <= truth.value <= found.high,
            "seconds": time.perf_counter() - began,
        }

    def cached(self, folder: Path) -> dict[str, Any]:
        file = folder / f"{self.kind}-{self.size}-{self.seed}{'-gap' * self.has_gap}.json"
        if not file.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(file, json.dumps(self.run()).encode())
        return json.loads(file.read_bytes())
