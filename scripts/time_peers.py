"""`minimax` beside d3rlpy's FQE on Hopper's six-policy subset: in one run, on one thread, in CPU seconds.

python -m scripts.time_peers --agents AGENTS --datasets DATASETS --peer PYTHON
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch

import deep_minmax as dm
from scripts.benchmark.d3rlpy_peer import STEPS, run_peer
from scripts.benchmark.methods import subset
from scripts.benchmark.tasks import CACHE, GAMMA, Task, load_task


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def against_d3rlpy(task: Task, python: Path, steps: int) -> None:
    """d3rlpy's steps all cost the same, so fewer of them can stand for its 100,000."""
    policies = {name: task.policies[name] for name in subset(task)}
    theirs = sum(run_peer(task, name, python, steps)["cpu_seconds"] for name in policies) * STEPS / steps
    print(f"d3rlpy's FQE, training alone, from {steps:,} steps a policy: {theirs:,.0f} s")
    for name, intervals in [("values alone", False), ("with intervals", True)]:
        options = {"gamma": GAMMA, "intervals": intervals, "device": "cpu"}
        ours = cpu_seconds(lambda options=options: dm.evaluate(task.data, policies, **options))
        print(f"minimax, {name}: {ours:.0f} s, which is {theirs / ours:.1f}× less")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time minimax beside d3rlpy's FQE.")
    parser.add_argument("--agents", type=Path, required=True)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--peer", type=Path, required=True, help="the Python that has d3rlpy")
    parser.add_argument("--peer-steps", type=int, default=STEPS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    task = load_task("hopper", args.agents, args.datasets, args.cache)
    against_d3rlpy(task, args.peer, args.peer_steps)


if __name__ == "__main__":
    main()
