"""How often intervals hold and gaps are found, on fresh logs from random worlds with known values.

python -m scripts.calibration.run [--kinds ...] [--held-out] [--seeds A B] [--gaps] [--cache DIR] [--write]
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from scripts.calibration.kinds import HELD_OUT, KINDS
from scripts.calibration.trials import SIZES, Trial

ALARM = 0.02  # The escape chance above which a verdict is no longer `supported`.
SMALL_GAP = 80  # In rows that would have met the surprise.


def line(trial: dict[str, Any]) -> str:
    margins = " ".join(f"{name} {size:.2g}" for name, size in trial["margins"].items())
    return (
        "{kind:11} {size:6} {seed:3} {surprise:14} truth {truth:.4g}: {value:.4g} [{low:.4g}, {high:.4g}] "
        "{0} {verdict}, escape {escape_chance:.3f}, {1}, {seconds:.0f} s"
    ).format("held" if trial["held"] else "MISSED", margins, **trial)


def of_covered(trials: pd.DataFrame) -> dict[str, str]:
    return {
        "Intervals that held": f"{trials.held.mean():.1%}",
        "Median half-width": f"{((trials.high - trials.low) / 2 / trials.scale).median():.1%}",
        "Median error": f"{((trials.value - trials.truth).abs() / trials.scale).median():.1%}",
        "Supported": f"{(trials.verdict == 'supported').mean():.1%}",
        "False alarms": f"{(trials.escape_chance > ALARM).mean():.1%}",
    }


def of_gaps(trials: pd.DataFrame) -> dict[str, str]:
    supported = trials.verdict == "supported"
    return {
        "Gaps missed": f"{(supported | ~trials.held).mean():.1%}",
        "Supported": f"{supported.mean():.1%}",
        "Intervals that held": f"{trials.held.mean():.1%}",
        "Median half-width": f"{((trials.high - trials.low) / 2 / trials.scale).median():.1%}",
    }


def table(trials: pd.DataFrame, has_gap: bool) -> pd.DataFrame:
    """By kind, by size, by surprise, and in all."""
    groups = {f"{kind}{' (held out)' * (kind in HELD_OUT)}": own for kind, own in trials.groupby("kind")}
    groups |= {f"{size:,} rows": own for size, own in trials.groupby("size")}
    groups |= {f"surprise: {name.replace('_', ' ')}": own for name, own in trials.groupby("surprise")}
    if has_gap:
        by_rows = trials.groupby(trials.hidden_rows >= SMALL_GAP)
        groups |= {f"hides {'at least' if many else 'under'} {SMALL_GAP} rows": own for many, own in by_rows}
    summary = of_gaps if has_gap else of_covered
    return pd.DataFrame(
        {"Worlds": name, "Logs": len(own), **summary(own)} for name, own in (groups | {"all": trials}).items()
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure intervals and verdicts on random worlds.")
    parser.add_argument("--kinds", nargs="+", choices=[*KINDS, *HELD_OUT], default=list(KINDS))
    parser.add_argument("--held-out", action="store_true", help="add the kinds that are kept out of tuning")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="rows in a log")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 9), help="from the first, up to the second")
    parser.add_argument("--gaps", action="store_true", help="plant a gap in each log")
    parser.add_argument(
        "--cache", type=Path, default=Path(".cache/calibration"), help="empty it to remeasure"
    )
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmark.md")
    args = parser.parse_args(arguments)
    kinds, trials = dict.fromkeys([*args.kinds, *(HELD_OUT if args.held_out else ())]), []
    for seed, size, kind in product(range(*args.seeds), args.sizes, kinds):
        trials.append(Trial(kind, size, seed, args.gaps).cached(args.cache))
        print(line(trials[-1]), flush=True)
    found = table(pd.DataFrame(trials), args.gaps)
    print(found.to_string(index=False))
    if args.write:
        from scripts.benchmark.tables import markdown, write_tables  # It needs the benchmark's simulators.

        text = markdown(list(found.columns), found.itertuples(index=False))
        write_tables(Path("docs/benchmark.md"), {"gaps" if args.gaps else "calibration": text})


if __name__ == "__main__":
    main()
