"""Each feature through the Python API and through the command, at its defaults, on a synthetic log.

python -m scripts.time_features [--transitions 10000] [FEATURE ...]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np

import deep_minmax as dm
from deep_minmax.data.summary import summarize
from deep_minmax.reporting.html import write_report
from scripts.time_training import ACTION, synthetic_log

POLICY = f"def policy(obs):\n    return obs[:, :{ACTION}].neg().tanh()\n"
EVALUATE = "dataset=log.npz policy=mine.py:policy"


def evaluating(**options: object) -> Callable[[], object]:
    return lambda: dm.evaluate("log.npz", "mine.py:policy", **options)


FEATURES = {
    "inspect": (lambda: summarize(dm.load_dataset("log.npz")), "inspect dataset=log.npz"),
    "values alone": (evaluating(intervals=False), f"{EVALUATE} intervals=false"),
    "with intervals": (evaluating(), f"{EVALUATE} out=done"),
    "report": (lambda: write_report(dm.Result.load("done"), Path("again.html")), "report runs=done"),
    "self-check": (evaluating(self_check=True), f"{EVALUATE} self_check=true"),
    "horizon": (
        evaluating(gamma=1.0, horizon=100, intervals=False),
        f"{EVALUATE} gamma=1 horizon=100 intervals=false",
    ),
    "fqi": (lambda: dm.fitted_q_iteration("log.npz", "greedy.safetensors"), "fqi dataset=log.npz"),
}


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each feature, in CPU seconds.")
    parser.add_argument("features", nargs="*", default=list(FEATURES), help="report needs 'with intervals'")
    parser.add_argument("--transitions", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        np.savez("log.npz", **synthetic_log(args.transitions))
        Path("mine.py").write_text(POLICY)
        for name in args.features:
            call, arguments = FEATURES[name]
            began = cpu_seconds()
            command = [Path(sys.executable).with_name("deep-minmax"), *arguments.split()]
            subprocess.run(command, check=True, capture_output=True)
            between = cpu_seconds()
            call()
            print(f"{name}: API {cpu_seconds() - between:.1f} s, command {between - began:.1f} s", flush=True)


if __name__ == "__main__":
    main()
