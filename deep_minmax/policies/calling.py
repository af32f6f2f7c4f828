"""Calling a user's policy with the kind of input it wants, and leaving its modules as they were."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Array, Space, unflatten
from deep_minmax.policies.choices import FRAME_HINT
from deep_minmax.policies.noise import Policy


@contextmanager
def evaluating(policy: Any) -> Iterator[list[nn.Module]]:
    """Turn off training mode in the policy's modules for a while. Yields the modules met so far."""
    met: list[nn.Module] = []
    training: list[nn.Module] = []

    def visit(root: nn.Module, *_: Any) -> None:
        met.append(root)
        # The flag, not eval(): exported programs refuse that call, and some overrides of it change weights.
        for module in root.modules():
            if module.training:
                training.append(module)
                module.training = False

    with ExitStack() as stack:
        if isinstance(owner := getattr(policy, "__self__", policy), nn.Module):
            visit(owner)
        else:  # A function may reach its modules by any route, so catch them as they are called.
            stack.enter_context(register_module_forward_pre_hook(visit))
        try:
            yield met
        finally:
            for module in training:
                module.training = True


@dataclass(frozen=True)
class InputForm:
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    numpy: bool = False

    def call(self, policy: Policy, space: Space, rows: Array) -> Any:
        # A copy, since some policies write into their input.
        obs = unflatten(space, torch.from_numpy(np.array(rows)).to(self.device), self.dtype)
        with torch.no_grad(), evaluating(policy):
            return policy(tree_map(torch.Tensor.numpy, obs) if self.numpy else obs)


def find_input_form(policy: Policy, space: Space, rows: Array) -> InputForm:
    """The first kind of input that the policy takes: tensors like its weights, or else NumPy arrays."""
    failures: list[Exception] = []
    workable: list[InputForm] = []
    with evaluating(policy) as met:
        for form in _forms(met, rows):
            with warnings.catch_warnings(record=True) as raised:
                warnings.simplefilter("always")
                try:
                    form.call(policy, space, rows)
                except InputError:
                    raise
                except Exception as error:
                    failures.append(error)
                    continue
            # NumPy code often runs on tensors, but warns about `__array__` or `__array_wrap__` every time.
            if not any("__array" in str(warning.message) for warning in raised):
                return form
            workable.append(form)
    if workable:
        return workable[0]
    reasons = list(dict.fromkeys(f"{type(error).__name__}: {error}" for error in (failures[0], failures[-1])))
    raise InputError(
        f"fails on a batch of {len(rows)} observations from {space}. {'. As NumPy arrays: '.join(reasons)}. "
        f"Check that it was made for this environment, and that it takes a batch. {FRAME_HINT}"
    ) from failures[0]


def _forms(met: list[nn.Module], rows: Array) -> Iterator[InputForm]:
    yield InputForm()
    # By now the first try has shown which modules a function calls.
    weights = [*met[0].parameters(), *met[0].buffers()] if met else []
    if (weight := next((each for each in weights if each.is_floating_point()), None)) is not None:
        yield InputForm(weight.dtype, str(weight.device))
    yield InputForm(torch.float64)
    if torch.cuda.is_initialized():
        yield from (InputForm(dtype, "cuda") for dtype in (torch.float32, torch.float64))
    precisions = [torch.float32, torch.float64]
    for dtype in reversed(precisions) if rows.dtype == np.float64 else precisions:
        yield InputForm(dtype, numpy=True)
