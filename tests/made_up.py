"""Results with chosen numbers, for the tests of what is done with a result."""

import math
from dataclasses import replace

import numpy as np

from deep_minmax.results.result import Estimate, Gap, Measured, Result, Subgroup


def estimate(policy, value, verdict="supported", *, estimator="minimax", margins=None, **fields):
    margins = margins or {"sampling": 0.6, "fitting": 0.8, "coverage": 0.0}
    half_width = math.hypot(*margins.values())
    return Estimate(
        policy, estimator, value, value - half_width, value + half_width, verdict, margins=margins, **fields
    )


def result(*estimates, **fields):
    return Result(list(estimates), **{"gamma": 0.99, "log": {"fingerprint": "abc"}, **fields})


def trained(names):
    """Policies worth 100, 98, 96 ..., with curves and rollouts. The 2nd, 7th ... are unsupported."""
    steps = np.linspace(0, 8000, 41)
    decay = np.exp(-steps / 1500)
    estimates = [
        estimate(
            name,
            100.0 - 2 * i,
            "unsupported" if i % 5 == 1 else "supported",
            margins={"sampling": 0.6, "fitting": 0.8, "coverage": 30.0 if i % 5 == 1 else 0.0},
            reasons=["The log lacks this policy's actions."] if i % 5 == 1 else [],
            diagnostics={"neighbour_ratio": 1 + i / 50, "effective_sample_size": 5000.0},
            curves={
                "step": steps.tolist(),
                "value": ((100 - 2 * i) * (1 - decay)).tolist(),
                "game_value": (decay / (i + 1)).tolist(),
                "residual_rms": (decay + i / 50).tolist(),
            },
            weight_histogram={"edges": [-4.0, -1.0, 0.0, 1.0, 4.0], "shares": [0.1, 0.4, 0.4, 0.1]},
        )
        for i, name in enumerate(names)
    ]
    return result(
        *estimates,
        rollouts={e.policy: Measured(e.value + 0.5, 0.1, 200) for e in estimates},
        logging_policy=Measured(90.0, 1.0, 50),
        config={"seed": 0, "estimators": {"minimax": {"steps": 8000}}},
        versions={"torch": "2.13.0"},
    )


def draws(seed):
    """Sampling draws that mostly share one log's luck."""
    luck, own = np.random.default_rng(0).normal(size=200), np.random.default_rng(seed).normal(size=200)
    return (luck + own / 3).tolist()


def clinic(name="treat everyone", label="drug", column="Kidneys", group="80 and over"):
    """Survival, where the highest estimate gives a drug to patients who never got it."""
    margins = {"sampling": 0.02, "fitting": 0.006, "coverage": 0.0}
    confounding = {"strength": [1, 1.5, 2, 4], "below": [0, 0.04, 0.08, 0.2], "above": [0, 0.03, 0.05, 0.1]}
    common = {"margins": margins, "escape_chance": 0.0, "confounding": confounding}
    groups = [Subgroup("under 80", 2400, 0.1, 0.08, 0.12), Subgroup(group, 600, -0.04, -0.07, -0.01)]
    cautious = estimate(name, 0.86, sampling_draws=draws(1), disagreement=0.37, subgroups=groups, **common)
    bold = replace(
        estimate(name, 0.9, "unsupported", sampling_draws=draws(2), **common),
        low=0.64,
        high=0.95,
        margins=margins | {"coverage": 0.24},
        unknown_below=0.24,
        unknown_above=0.03,
        escape_chance=0.27,
        reasons=["It leaves what the log covers too often."],
        gaps=[Gap(label, f"{column} = weak", 0.25, 0.0)],
        disagreement=0.62,
        within_support=cautious,
    )
    return result(
        bold,
        estimate("severe only", 0.81, sampling_draws=draws(3), disagreement=0.3, subgroups=groups, **common),
        estimate("never treat", 0.69, sampling_draws=draws(4), disagreement=0.38, **common),
        gamma=1.0,
        logging_policy=Measured(0.79, 0.008, 3000, draws(5)),
        self_check=estimate("current practice", 0.785, margins=margins),
        return_range=(0.0, 1.0),
        log={"source": "stays.csv", "episodes": 3000, "fingerprint": "abc"},
        config={"by": "Age"},
    )
