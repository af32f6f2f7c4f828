"""What earlier releases stored, brought up to date one format version at a time."""

from collections.abc import Callable
from typing import Any

from deep_minmax.core.errors import InputError

# A JSON file's content, or a safetensors file's header, with its arrays by name under "tensors".
Stored = dict[str, Any]

# A clone follows from the log and the seed, and each release fits it in its own way.
CLONES = ("the policy clone", "the policy the cloned logging policy")
_DEFAULTS_OF_0_2 = {
    **{"batch": 256, "width": 128, "learning_rate": 4e-3, "weight_bound": 100, "adversary_width": 32},
    **{"envelope_share": 0.8, "imagined_share": 0.8, "bandwidth": 0.5, "features": 256, "candidates": 16},
    **{"members": 2, "episodes": 1024, "weight_penalty": 1, "critic_penalty": 0, "encoding": "utf-8-sig"},
    **dict.fromkeys(["policy_inputs", "adversary", "damped", "exact_solve", "use_reward"], True),
    **dict.fromkeys(["done", "jumps", "action_kind", "observation_kind"], "auto"),
}
_PRESETS_OF_0_2: dict[Any, dict[str, Any]] = {
    "model": {"width": 256, "learning_rate": 1e-3},
    "mwl": {"critic_penalty": 1, "weight_penalty": 0, "use_reward": False},
    "minimax_plain": dict.fromkeys(
        ["envelope_share", "imagined_share", "damped", "exact_solve", "policy_inputs"], 0
    ),
}


def _default_in_0_2(key: str, settings: Stored) -> Any:
    """The command's keys are like `estimator.width`, and the API's like `estimators.model.width`."""
    section, _, name = key.rpartition(".")
    preset = settings.get(f"{section}.name", section.removeprefix("estimators."))
    return (_DEFAULTS_OF_0_2 | _PRESETS_OF_0_2.get(preset, {})).get(name)


def _identity_of_0_2(stored: Stored) -> Stored:
    """Mark the record's fingerprints as rounded, and note which settings the user had left alone."""
    settings, inputs = dict(stored["settings"]), stored["inputs"]
    if CLONES[1] in inputs:
        settings |= {
            "self_check": True,
            "the order of the policies": settings["the order of the policies"][:-1],
        }
    return stored | {
        "settings": settings,
        "inputs": {name: text for name, text in inputs.items() if name not in CLONES},
        "rounded": True,
        "left_at_default": [
            key for key, value in settings.items() if value == _default_in_0_2(key, settings)
        ],
    }


def _state_every_margin(result: Stored) -> Stored:
    """Format 1 took an interval without margins as even on both sides. The new fields have defaults."""
    for estimate in filter(None, [*result["estimates"], result.get("self_check")]):
        if not estimate.get("margins") and estimate.get("low") is not None:
            estimate["margins"] = {"coverage": (float(estimate["high"]) - float(estimate["low"])) / 2}
    return result


# A kind's first step takes version 1 to 2, and so on. To change a format, append a step.
STEPS: dict[str, list[Callable[[Stored], Stored]]] = {
    "result": [_state_every_margin],
    "identity": [dict, _identity_of_0_2],  # Version 2 only added a setting.
    "game": [lambda stored: stored | {"critic": "network", "reward_shift": 0.0}],
    "greedy policy": [dict],  # Version 2 may also have the episodes that it trained on.
}


def current_version(kind: str) -> int:
    """The `format_version` that this release writes."""
    return len(STEPS.get(kind, ())) + 1


def migrated(kind: str, stored: Stored) -> Stored:
    """`stored` in the current format. Without a `format_version`, it is of the first."""
    version = stored.get("format_version", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"This {kind} is damaged: its format version is {version!r}.")
    if version > current_version(kind):
        raise InputError(f"This {kind} has format version {version}, which needs a newer deep-minmax.")
    for step in STEPS.get(kind, [])[version - 1 :]:
        stored = step(stored)
    return stored | {"format_version": current_version(kind)}
