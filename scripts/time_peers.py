"""`minimax` beside its peers on Hopper's six-policy subset: in one run, on one thread, in CPU seconds.

python -m scripts.time_peers --agents AGENTS --datasets DATASETS [--peer PYTHON] [--recipe FILE]
"""

import argparse
import runpy
import time
from collections.abc import Callable
from pathlib import Path

import torch

import deep_minmax as dm
from scripts.benchmark.d3rlpy_peer import STEPS, run_peer
from scripts.benchmark.methods import subset
from scripts.benchmark.tasks import CACHE, GAMMA, Task, load_task
from scripts.time_training import Stopwatch

UPDATES, ROWS = 1000, 50_000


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


def against_recipe(task: Task, file: Path) -> None:
    """Both train the plain recipe's networks: a critic of width 128, and a sign and a ratio of width 64."""
    data, estimate = task.data, runpy.run_path(str(file))["estimate"]
    names = ("obs", "action", "reward", "next_obs", "terminated", "step")
    columns = [torch.tensor(getattr(data, name)[:ROWS]) for name in names]
    policies = [lambda obs, i=i: obs[:, i : i + 3].tanh() for i in range(6)]
    _, few, many = (
        cpu_seconds(lambda n=n: estimate(*columns, policies, steps=n)) for n in (5, 20, 20 + UPDATES)
    )
    theirs = (many - few) / UPDATES

    watch, settings = (
        Stopwatch(time.process_time),
        dm.Minimax(steps=UPDATES, adversary_width=64, imagined_share=0.0),
    )
    dm.evaluate(data, policies, estimators=[settings], intervals=False, device="cpu", observers=[watch])
    # The ratio trains apart, for an eighth of the steps.
    ours = watch.step_seconds("Training minimax critic") + watch.step_seconds("Training ratio") / 8
    print(
        f"One update of six policies: {1e3 * theirs:.1f} ms against {1e3 * ours:.1f} ms, {theirs / ours:.2f}×"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time minimax beside its peers.")
    parser.add_argument("--agents", type=Path, required=True)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--peer", type=Path, help="the Python that has d3rlpy")
    parser.add_argument("--peer-steps", type=int, default=STEPS)
    parser.add_argument(
        "--recipe",
        type=Path,
        help="a Python file with estimate(obs, action, reward, next_obs, terminated, step, policies, steps=)",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    task = load_task("hopper", args.agents, args.datasets, args.cache)
    if args.peer:
        against_d3rlpy(task, args.peer, args.peer_steps)
    if args.recipe:
        against_recipe(task, args.recipe)


if __name__ == "__main__":
    main()
