#!/usr/bin/env bash
# Build the wheel, install it alone in a new environment, and do the main job from another folder.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The wheel is built from the source archive, so files left in build/ can't hide a missing one.
"${PYTHON:-python3}" -m build --outdir "$scratch/dist" "$project" >"$scratch/build.log" 2>&1 ||
    { cat "$scratch/build.log"; exit 1; }
"${PYTHON:-python3}" -m venv "$scratch/venv"
cd "$scratch"
venv/bin/pip install --quiet --no-compile --constraint "$project/constraints.txt" dist/*.whl

cp "$project/scripts/pendulum_policies.py" mine.py
policies=mine.py:swing_up,mine.py:brake
venv/bin/deep-minmax --help | grep "d4rl_score"
venv/bin/deep-minmax collect env=Pendulum-v1 policy=$policies collect.steps=2e4 collect.noise=0.5 out=log-v0
venv/bin/deep-minmax dataset=log-v0 policy=$policies gamma=0.9 out=run

venv/bin/python - <<'PYTHON'
import sys
from pathlib import Path

import deep_minmax as dm

assert Path(dm.__file__).is_relative_to(sys.prefix), dm.__file__
assert "swing_up" in Path("run/report.html").read_text(encoding="utf-8")
assert Path("run/config.yaml").exists() and any(Path("run/tensorboard").rglob("events.*"))
scores = dm.Result.load("run").scores()
assert scores["policies"] == 2 and scores["relative_error"] < 0.1, scores
print("The installed wheel does the main job.")
PYTHON
