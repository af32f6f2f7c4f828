"""Single decisions about patients, whose true values can be written down."""

import numpy as np
import pandas as pd

import deep_minmax as dm

OBSERVED = ["Kidneys", "Age", "Lactate", "Noise"]
QUICK = {"gamma": 1, "horizon": 1, "estimators": dm.Minimax(critic="linear")}
everyone = dm.load_policy(lambda rows: "drug", inputs="frame")


def patients(count=3000, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "Patient": [f"patient-{i}" for i in range(count)],
        "Kidneys": rng.choice(["normal", "weak", "donated"], count, p=[0.5, 0.25, 0.25]),
        "Age": rng.integers(20, 100, count),
        "Lactate": np.where(rng.random(count) < 0.2, np.nan, rng.uniform(1, 5, count).round(2)),
        "Noise": rng.normal(size=count).round(3),
        "Site": rng.choice(["north", "south"], count),
    }
    return pd.DataFrame(columns)


def logged(frame, chance, effect=1.0, observed=OBSERVED, seed=1):
    """The drug is ordered with `chance`, and adds `effect` to an outcome that is otherwise noise."""
    rng = np.random.default_rng(seed)
    drug = rng.random(len(frame)) < chance
    outcome = drug * effect + rng.normal(0, 0.5, len(frame))
    table = frame.assign(Order=np.where(drug, "drug", "wait"), Outcome=outcome)
    return dm.load_dataset(table, columns={"observation": observed, "action": "Order", "reward": "Outcome"})
