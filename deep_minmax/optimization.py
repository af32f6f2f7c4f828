"""`fitted_q_iteration`: from a log to a greedy policy."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from deep_minmax.core import defaults
from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import choose_device, torch_defaults
from deep_minmax.core.progress import Observer
from deep_minmax.data.load import load_dataset
from deep_minmax.estimators.fqi import train_greedy_policy
from deep_minmax.estimators.settings import FQI
from deep_minmax.learning.run import Run
from deep_minmax.runs import inputs
from deep_minmax.runs.folders import RunFolder, checkpoint_folder
from deep_minmax.runs.identity import Identity


@torch_defaults()
def fitted_q_iteration(
    data: Any,
    out: str | Path,
    *,
    gamma: float = defaults.GAMMA,
    settings: FQI | None = None,
    seed: int = 0,
    device: str = defaults.DEVICE,
    checkpoints: str | Path | RunFolder | None = None,
    observers: Iterable[Observer] = (),
) -> Path:
    """Learn a greedy policy from a log, and save it as a .safetensors file that `load_policy` reads.

    `checkpoints` is a folder to save to and resume from.
    """
    out, settings, where = Path(out).expanduser(), settings or FQI(), choose_device(device)
    if not 0 <= gamma < 1:
        raise InputError(f"gamma is {gamma!r}. Give a number in [0, 1).")
    if out.suffix != ".safetensors" or out.exists():
        raise InputError(f"Can't save the policy as {out}. Name a .safetensors file that doesn't exist yet.")
    data = load_dataset(data)
    data.check_action_units()
    if data.one_step and gamma:
        raise InputError(
            "This log has no episodes: no ids, ends or next observations. If each row is a decision of its "
            "own, give gamma=0. Otherwise name the columns that tell episodes apart, in log.columns."
        )
    if data.encoder is not None:
        raise InputError("A saved policy can't hold an encoder. Give a log of encoded observations.")
    chosen = {"gamma": float(gamma), "seed": int(seed), "fqi": asdict(settings)}
    identity = Identity(chosen, inputs.of_log(data) if isinstance(checkpoints, str | Path) else {})
    with checkpoint_folder(checkpoints, identity) as folder:
        claim = folder.claim_checkpoint if folder else None
        run = Run(seed, where, True, claim, tuple(observers), "fqi", ["greedy"])
        train_greedy_policy(data, out, gamma, settings, run)
    return out
