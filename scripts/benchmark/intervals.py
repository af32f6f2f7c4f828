"""How often the default interval holds the exact value, on fresh logs from fresh finite MDPs.

python -m scripts.benchmark.intervals [--logs 210] [--write]
"""

import argparse
import json
from pathlib import Path

import numpy as np

import deep_minmax as dm
from deep_minmax.core.files import write_atomically
from scripts.benchmark.tables import markdown, write_tables
from scripts.benchmark.tasks import CACHE

GAMMA, TIME_LIMIT = 0.9, 20
EPISODES = (50, 200, 800)


def trial(index: int, cache: Path) -> dict[str, float]:
    file = cache / "intervals" / f"{index}.json"
    if not file.exists():
        mdp = dm.FiniteMDP.random(10, 3, terminals=index % 2, seed=index)
        policy, episodes = mdp.random_policy(index), EPISODES[index % len(EPISODES)]
        log = mdp.sample(mdp.uniform_policy(), episodes, TIME_LIMIT, seed=index)
        estimate, truth = (
            dm.evaluate(log, policy, gamma=GAMMA, seed=index).estimate(),
            mdp.value(policy, GAMMA),
        )
        found = {"episodes": episodes, "held": estimate.low <= truth <= estimate.high}
        found |= {"half_width": (estimate.high - estimate.low) / 2, "error": abs(estimate.value - truth)}
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(found | estimate.margins | estimate.diagnostics).encode())
    return json.loads(file.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure interval coverage on finite MDPs.")
    parser.add_argument("--logs", type=int, default=210)
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmark.md")
    args = parser.parse_args()
    trials, rows, widths = [trial(index, args.cache) for index in range(args.logs)], [], []
    for episodes in EPISODES:
        own = [each for each in trials if each["episodes"] == episodes]
        widths.append(np.median([each["half_width"] for each in own]))
        rows.append(
            [episodes, len(own), f"{np.mean([each['held'] for each in own]):.1%}", f"{widths[-1]:.3f}"]
        )
    slope = np.polyfit(np.log(EPISODES), np.log(widths), 1)[0]
    rows.append(
        ["all", len(trials), f"{np.mean([each['held'] for each in trials]):.1%}", f"falls as N^{slope:.2f}"]
    )
    table = markdown(["Episodes", "Logs", "Intervals that held", "Median half-width"], rows)
    print(table)
    if args.write:
        write_tables(Path("docs/benchmark.md"), {"finite": table})


if __name__ == "__main__":
    main()
