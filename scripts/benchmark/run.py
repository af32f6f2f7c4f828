"""Run the accuracy suite, resuming from its cache, and write the tables in the docs.

python -m scripts.benchmark.run --agents AGENTS --datasets DATASETS [--quick] [--write]
"""

import argparse
from itertools import product
from pathlib import Path

from deep_minmax.core.errors import InputError
from scripts.benchmark.d3rlpy_peer import peer_result
from scripts.benchmark.methods import METHODS, run_method, subset
from scripts.benchmark.tables import all_tables, write_tables
from scripts.benchmark.tasks import CACHE, TASKS, load_task

QUICK_TASKS = ["hopper", "halfcheetah", "pendulum", "cartpole"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the accuracy suite.")
    parser.add_argument("--agents", type=Path, required=True, help="the folder with sb3/ and dope/")
    parser.add_argument("--datasets", type=Path, required=True, help="the folder with d3rlpy's logs")
    parser.add_argument(
        "--cache", type=Path, default=CACHE, help="clear its results/ after changing the code"
    )
    parser.add_argument(
        "--quick", action="store_true", help="values alone: one seed, six policies, four tasks"
    )
    parser.add_argument("--subset", action="store_true", help="six policies a task")
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, help="none: only show what is cached")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--peer", type=Path, help="the Python that has d3rlpy, to run its FQE too")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/benchmark.md")
    args = parser.parse_args()
    tasks = {name: load_task(name, args.agents, args.datasets, args.cache) for name in TASKS}
    names = args.tasks or (QUICK_TASKS if args.quick else list(TASKS))
    methods = args.methods if args.methods is not None else ["values alone"] if args.quick else list(METHODS)
    for name, method, seed in product(names, methods, args.seeds or ([0] if args.quick else [0, 1, 2])):
        # Only the main method needs every policy.
        quick = args.quick or args.subset or method != "minimax"
        try:
            result = run_method(tasks[name], method, seed, quick, args.device)
            print(
                f"{name}, {method}, seed {seed}: {result.config['cpu_seconds']:.0f} CPU seconds", flush=True
            )
        except InputError as error:
            print(f"{name}, {method}: {error}", flush=True)
    for task in (
        tasks[name] for name in names if args.peer and tasks[name].subset and not tasks[name].recipe.horizon
    ):
        for policy in subset(task):
            peer_result(task, policy, args.peer)
    tables = all_tables(list(tasks.values()) if args.write else [tasks[name] for name in names])
    print("\n\n".join(tables.values()))
    if args.write:
        write_tables(Path("docs/benchmark.md"), tables)


if __name__ == "__main__":
    main()
