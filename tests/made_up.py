"""Results with chosen numbers, for the tests of what is done with a result."""

import math

import numpy as np

from deep_minmax.results.result import Estimate, Measured, Result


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
