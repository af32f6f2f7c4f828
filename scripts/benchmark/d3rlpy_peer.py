"""d3rlpy's FQE on the benchmark's tasks, cached as one JSON file a policy.

d3rlpy pins an older Gymnasium, so it needs an environment of its own:

    python -m venv PEER && PEER/bin/pip install d3rlpy==2.8.1 torch==2.13.0
    python -m scripts.benchmark.d3rlpy_peer --python PEER/bin/python --agents DIR --datasets DIR hopper
"""

import argparse
import json
import os
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from deep_minmax.core.files import write_atomically
from scripts.benchmark.tasks import CACHE, GAMMA, Task, load_task

STEPS = 100_000
BATCH = 100  # d3rlpy's default. The traced policy takes no other size.


def peer_result(
    task: Task, policy: str, python: Path | None = None, steps: int = STEPS, seed: int = 0
) -> dict[str, Any] | None:
    """The "value", and the "cpu_seconds" of training alone. None if not cached and there is no `python`."""
    path = task.cache / "d3rlpy" / task.name / f"{policy.replace(' ', '_')}-{steps}-{seed}.json"
    if not path.exists() and python is not None:
        result = run_peer(task, policy, python, steps, seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(result).encode())
    return json.loads(path.read_bytes()) if path.exists() else None


def run_peer(task: Task, policy: str, python: Path, steps: int, seed: int = 0) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        log, script, result = (Path(folder) / name for name in ("log.npz", "policy.pt", "result.json"))
        _export(task, policy, log, script)
        worker = Path(__file__).with_name("d3rlpy_worker.py")
        subprocess.run(
            [python, "-P", worker, log, script, result, str(steps), str(GAMMA), str(seed)],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return json.loads(result.read_bytes())


def _export(task: Task, name: str, log: Path, script: Path) -> None:
    """Plain arrays, and the policy as TorchScript, so that none of our code runs on d3rlpy's clock."""
    data, policy, space = task.data, task.policies[name], task.data.action_space
    rows = {"obs": data.obs, "next_obs": data.next_obs, "starts": task.starts}
    arrays = {key: value.astype(np.float32) for key, value in rows.items()}
    arrays |= {key: getattr(data, key) for key in ("action", "reward", "terminated", "episode")}
    np.savez(log, **arrays)

    def act(obs: torch.Tensor) -> torch.Tensor:
        action = policy(obs)
        action = action.sample() if isinstance(action, torch.distributions.Distribution) else action
        if isinstance(space, gym.spaces.Box):
            return action.float().clamp(torch.tensor(space.low), torch.tensor(space.high))
        return action

    example, obs = torch.tensor(arrays["obs"][: 2 * BATCH]).split(BATCH)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(act, example, check_trace=False)
        # A trace would silently freeze a branch or a draw of noise.
        torch.manual_seed(1)
        expected = act(obs)
        torch.manual_seed(1)
        torch.testing.assert_close(traced(obs), expected)
        traced.save(str(script))


def main() -> None:
    parser = argparse.ArgumentParser(description="Run d3rlpy's FQE on each task's subset of policies.")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--python", type=Path, required=True, help="the Python that has d3rlpy")
    parser.add_argument("--agents", type=Path, required=True)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--policies", nargs="+", help='in place of the subset, such as "sac 0.4"')
    args = parser.parse_args()
    for name in args.tasks:
        task = load_task(name, args.agents, args.datasets, args.cache)
        for policy in args.policies or task.subset or task.policies:
            print(name, policy, peer_result(task, policy, args.python, args.steps, args.seed), flush=True)


if __name__ == "__main__":
    main()
