"""`minimax` beside d3rlpy's FQE on the Hopper logs: in one run, on one thread, in CPU seconds.

python -m scripts.time_peers --agents AGENTS --datasets DATASETS --peer PYTHON
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

import deep_minmax as dm
from scripts.benchmark.d3rlpy_peer import STEPS, run_peer
from scripts.benchmark.methods import subset
from scripts.benchmark.tasks import CACHE, GAMMA, Task, load_task


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def against_d3rlpy(load: Callable[[str], Task], python: Path, steps: int) -> None:
    """d3rlpy's steps all cost the same, so fewer of them can stand for its 100,000."""
    task, noisy = load("hopper"), load("noisy_hopper")
    six = {name: task.policies[name] for name in subset(task)}
    each = fmean(run_peer(task, name, python, steps)["cpu_seconds"] for name in six) * STEPS / steps
    print(f"d3rlpy's FQE, training alone, from {steps:,} steps: {each:,.0f} s a policy")
    with tempfile.TemporaryDirectory() as cache:
        jobs = {
            "six policies, values alone": (task, six, {"intervals": False}),
            "six policies, with intervals": (task, six, {"cache": cache}),
            "one more, from the cache": (task, {"more": task.policies["sac 0.4"]}, {"cache": cache}),
            "24 policies": (task, task.policies | load("offline_hopper").policies, {}),
            "six policies, process noise": (noisy, six, {}),
            "the same, on the log": (noisy, six, {"estimators": [dm.Minimax(imagined_share=0.0)]}),
        }
        for name, (own, policies, options) in jobs.items():
            ours = cpu_seconds(partial(dm.evaluate, own.data, policies, gamma=GAMMA, device="cpu", **options))
            print(f"{name}: {ours:.0f} s, which is {each * len(policies) / ours:.1f}× less", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time minimax beside d3rlpy's FQE.")
    parser.add_argument("--agents", type=Path, required=True)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--peer", type=Path, required=True, help="the Python that has d3rlpy")
    parser.add_argument("--peer-steps", type=int, default=STEPS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    load = partial(load_task, agents=args.agents, datasets=args.datasets, cache=args.cache)
    against_d3rlpy(load, args.peer, args.peer_steps)


if __name__ == "__main__":
    main()
