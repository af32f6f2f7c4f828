"""d3rlpy's FQE at its defaults, on one thread. `d3rlpy_peer` runs this in d3rlpy's own environment.

python d3rlpy_worker.py LOG.npz POLICY.pt RESULT.json STEPS GAMMA SEED
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch


def main(log_path: str, policy_path: str, result_path: str, steps: int, gamma: float, seed: int) -> None:
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    log, policy = dict(np.load(log_path)), torch.jit.load(policy_path)
    discrete = log["action"].ndim == 1
    episodes = []
    for rows in np.split(np.arange(len(log["reward"])), np.flatnonzero(np.diff(log["episode"])) + 1):
        obs, terminated = log["obs"][rows], bool(log["terminated"][rows[-1]])
        if not terminated:  # d3rlpy uses a truncated episode's last row only as a next observation.
            obs, rows = np.concatenate([obs, log["next_obs"][rows[-1:]]]), np.append(rows, rows[-1])
        action = log["action"][rows].reshape(len(rows), -1)
        episodes.append(d3rlpy.dataset.Episode(obs, action, log["reward"][rows, None], terminated))
    dataset = d3rlpy.dataset.ReplayBuffer(
        d3rlpy.dataset.InfiniteBuffer(),
        episodes=episodes,
        action_space=d3rlpy.ActionSpace.DISCRETE if discrete else d3rlpy.ActionSpace.CONTINUOUS,
    )
    act = torch.no_grad()(lambda obs: policy(obs))
    algo = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(algo, d3rlpy.ope.FQEConfig(gamma=gamma))

    fqe.build_with_dataset(dataset)  # Making the optimiser imports much of PyTorch, which is not training.
    began = time.process_time()
    # d3rlpy trains whole epochs only.
    per_epoch = next(size for size in range(min(steps, 10_000), 0, -1) if steps % size == 0)
    silent = d3rlpy.logging.NoopAdapterFactory()
    fqe.fit(dataset, n_steps=steps, n_steps_per_epoch=per_epoch, logger_adapter=silent, show_progress=False)
    seconds = time.process_time() - began

    # One batch a start, which averages over a random policy's first action.
    batches = (np.tile(start, (fqe.batch_size, 1)) for start in log["starts"])
    value = np.mean([fqe.predict_value(obs, act(torch.tensor(obs)).numpy()) for obs in batches])
    result = {
        "value": float(value),
        "cpu_seconds": seconds,
        "steps": fqe.grad_step,
        "d3rlpy": d3rlpy.__version__,
    }
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), float(sys.argv[5]), int(sys.argv[6]))
