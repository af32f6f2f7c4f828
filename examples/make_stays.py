"""Write stays.csv, a simulated ward for the tutorial, and print what its policies are really worth.

The drug lowers severity, except with weak kidneys. The ward's doctors know that, and never order it there.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

STAYS = 1200
END_CHANCE = 0.4  # After each order.
Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From severity and weak kidneys to the drug's chance.
RULES: dict[str, Rule] = {
    "current practice": lambda severity, weak: np.clip(0.05 + 0.06 * severity, 0.2, 0.6) * ~weak,
    "treat everyone": lambda severity, weak: np.ones_like(severity),
    "treat everyone, within support": lambda severity, weak: 1.0 * ~weak,
    "treat nobody": lambda severity, weak: np.zeros_like(severity),
}


def simulate(rule: Rule, stays: int, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    old, weak = rng.random(stays) < 0.4, rng.random(stays) < 0.25
    severity, time = rng.uniform(3, 8, stays).round(1), rng.integers(0, 24 * 180, stays)
    present, rounds = np.ones(stays, bool), []
    while present.any():
        drug = rng.random(stays) < rule(severity, weak)
        change = np.where(drug, np.where(weak, 2.0, -1.2), 0.5) + rng.normal(0, 0.4, stays)
        after = np.clip(severity + change, 0, 10).round(1)
        ends = rng.random(stays) < END_CHANCE
        survives = rng.random(stays) < 1 / (1 + np.exp(0.7 * after + 0.5 * old - 4.6))
        lactate = np.round(0.8 + 0.3 * severity + rng.gamma(2, 0.3, stays), 1)
        columns = {
            "Stay": np.arange(1, stays + 1),
            "Charted": pd.Timestamp("2026-01-01") + pd.to_timedelta(time, "h"),
            "Age": np.where(old, "70 and over", "under 70"),
            "Kidneys": np.where(weak, "weak", "normal"),
            "Severity": severity,
            "Lactate": np.where(rng.random(stays) < 0.3, np.nan, lactate),
            "Order": np.where(drug, "drug", "wait"),
            "Survived": pd.Series(survives, dtype="Int8").where(ends),
        }
        rounds.append(pd.DataFrame(columns)[present])
        severity, time, present = after, time + rng.integers(6, 11, stays), present & ~ends
    return pd.concat(rounds).sort_values(["Stay", "Charted"])


if __name__ == "__main__":
    table = simulate(RULES["current practice"], STAYS)
    table.to_csv(Path(__file__).with_name("stays.csv"), index=False, date_format="%Y-%m-%d %H:%M")
    for name, rule in RULES.items():
        print(f"{name}: {simulate(rule, 200_000, seed=1)['Survived'].mean():.2f}")
