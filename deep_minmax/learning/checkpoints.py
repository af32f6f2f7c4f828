"""Training state on disk, as safetensors: loading runs no code, and a failed write keeps the last file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.core.migrations import current_version, migrated

SECONDS_BETWEEN_SAVES = 15.0


def save_tensors(path: Path, kind: str, tensors: dict[str, Tensor], **details: Any) -> None:
    """Store tensors beside JSON details. `kind` says what the file is."""
    header = json.dumps({"kind": kind, "format_version": current_version(kind), **details})
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, save(copies, {"deep_minmax": header}))


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `save_tensors` wrote."""
    try:
        with safe_open(path, "pt") as file:
            details = json.loads(file.metadata()["deep_minmax"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        found = details["kind"]
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is missing, damaged or not a saved {kind} of deep-minmax: {error}"
        ) from error
    if found != kind:
        raise InputError(f"{path} holds a saved {found}, not a {kind}.")
    try:
        details = migrated(kind, details | {"tensors": tensors})
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return details.pop("tensors"), details


@dataclass(frozen=True)
class Checkpoint:
    """The file of one call of the training loop."""

    path: Path

    def is_due(self, seconds_unsaved: float) -> bool:
        return seconds_unsaved >= SECONDS_BETWEEN_SAVES

    def save(self, state: dict[str, Tensor], done: int, curves: dict[str, Tensor]) -> None:
        stored = state | {f"curve.{name}": curve for name, curve in curves.items()}
        save_tensors(self.path, "checkpoint", stored, done=done)

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> tuple[int, dict[str, Tensor]]:
        """Fill `state` in place. Gives the steps done and their curves."""
        if not self.path.exists():
            return 0, {}
        stored, details = load_tensors(self.path, "checkpoint")
        if any(name not in stored or stored[name].shape != tensor.shape for name, tensor in state.items()):
            raise InputError(f"{self.path} holds other networks than this run's. Choose another folder.")
        for name, tensor in state.items():
            tensor.copy_(stored.pop(name))
        return details["done"], {name.removeprefix("curve."): curve for name, curve in stored.items()}
