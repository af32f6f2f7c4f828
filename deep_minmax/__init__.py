"""Off-policy evaluation: what a policy is worth, from a log, and how far to trust that."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Names are imported on first use: PyTorch takes seconds, which `deep-minmax --help` must not pay.
_HOMES = {
    "InputError": "core.errors",
    "Transitions": "data.transitions",
    "load_dataset": "data.load",
    "summarize": "data.summary",
    "load_policy": "policies.load",
    "load_policies": "policies.load",
    "with_noise": "policies.noise",
    "within_support": "policies.cautious",
    "clone_logging_policy": "policies.cloning",
    "load_networks": "estimators.trained",
    "fitted_q_iteration": "optimization",
    "FiniteMDP": "simulation.finite",
    "merge": "results.merging",
    **dict.fromkeys(["Minimax", "FQE", "Residual", "Kernel", "Linear", "Lagrangian"], "estimators.settings"),
    **dict.fromkeys(["DoublyRobust", "Model", "ImportanceSampling", "FQI"], "estimators.settings"),
    "Settings": "estimators.settings",
    "Fit": "fitting.fit",
    "Problem": "fitting.problem",
    "rollout": "simulation.rollouts",
    "collect": "simulation.collection",
    "evaluate": "evaluation",
    "Estimate": "results.result",
    "Result": "results.result",
    "write_report": "reporting.html",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'deep_minmax' has no attribute {name!r}")
    return getattr(import_module(f"deep_minmax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
