#!/usr/bin/env bash
# On a machine with a CUDA GPU, from a clone that has the package installed: the GPU tests, the demo and the timings.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())'
"$python" -m pytest tests/learning/test_gpu.py
"$python" -m deep_minmax experiment=scripts/demo.yaml job=collect out="$scratch/log-v0"
"$python" -m deep_minmax experiment=scripts/demo.yaml dataset="$scratch/log-v0" out="$scratch/run" device=cuda
"$python" -m scripts.time_training updates --width 256 --noise 0.1 --device cuda
"$python" -m scripts.time_training evaluation --device cuda
