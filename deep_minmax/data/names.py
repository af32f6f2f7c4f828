"""Which array or column plays which role: the usual names, in any letter case, and the user's own."""

import fnmatch
import re
from collections.abc import Sequence

from deep_minmax.core.errors import InputError
from deep_minmax.data.options import LogOptions

_OBSERVATION = (
    "observations",
    "observation",
    "obs",
    "state_features",
    "state_feature",
    "states",
    "state",
    "s",
)
# Where a log has two names for a role, the earlier one here is taken.
_USUAL = {
    "reward": "rewards reward rews rew r",
    "terminated": "terminals terminal terminations termination terminated terminateds is_terminal",
    "truncated": "timeouts timeout truncations truncation truncated truncateds time_limit_truncated "
    "timelimit_truncated",
    "done": "dones done is_done is_last game_over",
    "first": "is_first",
    "episode": "episode_id episode_ids episode episodes episode_index episode_number ep_id eps_id ep "
    "trajectory_id traj_id trajectory mdp_id",
    "step": "step steps step_id step_index step_number timestep timesteps time_step t transition_number "
    "sequence_number frame_index",
    "probability": "action_probabilities action_probability action_probs action_prob "
    "infos_action_probability all_action_probabilities propensity pscore probability prob",
    "log_probability": "infos_action_log_probs action_log_probs action_log_prob action_logp log_probs "
    "log_prob logprob logp",
    "next_observation": " ".join(
        form.format(stem) for stem in _OBSERVATION for form in ("next_{}", "{}_next", "new_{}", "next{}")
    ),
    "observation": " ".join(_OBSERVATION),
    "action": "actions action acts act a",
}
# TorchRL keeps what follows an action under `next`. Its flags outside `next` describe the step before.
_NEXT_KEYS = {role: [f"next/{role}"] for role in ("reward", "terminated", "truncated", "done")} | {
    "episode": ["collector/traj_ids"],
    "log_probability": ["sample_log_prob"],
}
VECTORS = ("next_observation", "observation", "action")
Roles = dict[str, list[str]]  # The names of each role's arrays or columns.
REQUIRED = ("observation", "action", "reward")


def plain(name: str) -> str:
    """`Next Obs[0]`, `nextObs.0` and `next_obs_0` are one name."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def listed(names: Sequence[str]) -> str:
    shown = [*names[:10], "...", names[-1]] if len(names) > 12 else names
    return ", ".join(repr(name[:60]) if name != "..." else name for name in shown)


def natural(text: str) -> list[int | str]:
    """Sorts part-2 before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,100})", text))]


def has_next_keys(names: Sequence[str]) -> bool:
    return "next/reward" in names


def assign_roles(names: Sequence[str], options: LogOptions, spread: bool) -> Roles:
    """With `spread`, a vector may take several: obs_0, obs_1, ..."""
    roles = {}
    for role in _USUAL:
        if (named := named_by_user(names, options, role)) is not None:
            roles[role] = named
            if len(roles[role]) > 1 and role not in (*VECTORS, "probability", "episode"):
                raise InputError(f"log.columns.{role} matches {listed(roles[role])}. Name one of them.")
    if has_next_keys(names):
        roles = {role: [key] for role, keys in _NEXT_KEYS.items() for key in keys if key in names} | roles
    for role in _USUAL:
        if role not in roles:
            taken = {name for found in roles.values() for name in found}
            roles[role] = _usual([name for name in names if name not in taken], role, spread)
    if has_next_keys(names) and _patterns(options, "next_observation") is None:
        following = [f"next/{name}" for name in roles["observation"]]
        roles["next_observation"] = following if set(following) <= set(names) else []
    for role in REQUIRED:
        if not roles[role]:
            example = "[<name>,<name>]" if role in VECTORS and spread else "<name>"
            raise InputError(
                f"The log has no {role}s under a usual name: it has {listed(names) or 'nothing'}. "
                f"Say where they are, with log.columns.{role}={example}."
            )
    for role, found in roles.items():
        if twice := [name for name in found if names.count(name) > 1]:
            raise InputError(f"The log has two columns named {twice[0]!r}, for its {role}. Rename one.")
    return {role: found for role, found in roles.items() if found}


def named_by_user(names: Sequence[str], options: LogOptions, role: str) -> list[str] | None:
    if (patterns := _patterns(options, role)) is None:
        return None
    if missing := [pattern for pattern in patterns if not _matching(names, [pattern])]:
        raise InputError(f"log.columns.{role} names {listed(missing)}, but the log has {listed(names)}.")
    return _matching(names, patterns)


def _patterns(options: LogOptions, role: str) -> list[str] | None:
    given = options.columns.get(role)
    if given is None:
        return None
    return [str(name) for name in ([given] if isinstance(given, str | int) else given) if name != ""]


def _numbered(names: list[str]) -> list[str]:
    """obs_2 before obs_10, whatever order the file has them in. Names of other kinds keep their order."""
    if len({re.sub(r"\d+", "", plain(name)) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def _matching(names: Sequence[str], patterns: list[str]) -> list[str]:
    found = []
    for pattern in patterns:
        found += (
            [name for name in names if name == pattern]
            or [name for name in names if name.lower() == pattern.lower()]
            or _numbered([name for name in names if fnmatch.fnmatchcase(name.lower(), pattern.lower())])
        )
    return found


def _usual(names: Sequence[str], role: str, spread: bool) -> list[str]:
    plains = [(name, plain(name)) for name in names]
    for stem in _USUAL[role].split():
        whole = [name for name, text in plains if text == stem]
        numbered, named = [], []
        if spread and (role in VECTORS or (role == "probability" and not whole)):
            numbered = [name for name, text in plains if re.fullmatch(rf"{stem}_?\d+(_\d+)*", text)]
            if len(stem) > 1 and role in VECTORS:
                named = [
                    name for name, text in plains if text.startswith(f"{stem}_") and name not in numbered
                ]
        if role == "next_observation" and spread and stem.endswith("_next"):
            # obs_0_next, as well as obs_next_0.
            pattern = rf"{stem.removesuffix('_next')}[_\d].*(?<=_)next"
            named += [
                name for name, text in plains if re.fullmatch(pattern, text) and name not in whole + named
            ]
        if role == "action" and (whole or numbered):
            named = []  # Such as action_name, beside the action itself.
        groups = [group for group in (whole, numbered, named) if group]
        if len(groups) > 1 or len(set(whole)) > 1:
            raise InputError(
                f"It isn't clear which of {listed(whole + numbered + named)} make up the {role}. "
                f"List them with log.columns.{role}=[<name>,<name>]."
            )
        if groups:
            return _numbered(groups[0])
    return []
