from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from deep_minmax.command import cli

POLICIES = """
import torch

def left(obs):
    return torch.zeros(len(obs), dtype=torch.int64)

def right(obs):
    return torch.ones(len(obs), dtype=torch.int64)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. Give it one string, or arguments as the shell passes them."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        status = cli.main([*line.split(), *more])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def evaluate(command):
    """A log in which the reward is the action, so at gamma = 0.5 `right` is worth 2 and `left` 0."""
    rng = np.random.default_rng(0)
    actions, obs = rng.integers(2, size=600), rng.normal(size=(30, 21, 2)).astype(np.float32)
    np.savez(
        "log.npz",
        observations=obs[:, :-1].reshape(-1, 2),
        next_observations=obs[:, 1:].reshape(-1, 2),
        actions=actions,
        rewards=actions.astype(np.float32),
        terminals=np.zeros(600, bool),
        timeouts=np.arange(600) % 20 == 19,
    )
    Path("mine.py").write_text(POLICIES)
    usual = "dataset=log.npz policy=mine.py:right gamma=0.5 intervals=false"
    usual += " estimator=fqe estimator.steps=20 estimator.width=16"

    def run(line="", *more):
        given = {argument.split("=")[0] for argument in [*line.split(), *more]}
        kept = [argument for argument in usual.split() if argument.split("=")[0] not in given]
        return command(" ".join([*kept, line]), *more)

    return run
