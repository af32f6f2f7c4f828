"""In the `evaluate` fixture's log the reward is the action, so `right` is worth 1/(1 − γ) = 2."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import deep_minmax as dm

OWN = """
from __future__ import annotations

from dataclasses import dataclass

import deep_minmax as dm


@dataclass(frozen=True)
class Matching(dm.Settings):
    bonus: float = 0.0

    def fit(self, problem: dm.Problem) -> list[dm.Fit]:
        data, gamma = problem.log.data, problem.log.gamma
        agree = [policy.act(data.obs).numpy() == data.action for policy in problem.policies]
        return [dm.Fit(data.reward[rows].mean() / (1 - gamma) + self.bonus) for rows in agree]


@dataclass(frozen=True, kw_only=True)
class Apart(dm.Settings):
    module = "model"  # The file beside this one, and not the package's.
    value: int = 7
"""
LINE = "dataset=log.npz policy=mine.py:right gamma=0.5 intervals=false"


@pytest.fixture(autouse=True)
def own_files(evaluate, monkeypatch):
    monkeypatch.syspath_prepend(".")  # So that the path is restored afterwards.
    Path("my code").mkdir()
    for folder in (Path(), Path("my code")):
        (folder / "own.py").write_text(OWN)
        (folder / "model.py").write_text(
            "import deep_minmax as dm\nfit = lambda own, problem: [dm.Fit(own.value)]"
        )


def values(folder):
    return {each.estimator: each.value for each in dm.Result.load(folder).estimates}


def test_from_the_api_with_an_interval():
    estimators = ["own.py:Matching", "own.py:Apart", dm.Minimax(steps=50, width=8)]
    result = dm.evaluate("log.npz", "mine.py:right", gamma=0.5, estimators=estimators)
    own = result.estimate("right", "matching")
    assert own.low <= own.value == 2 <= own.high
    assert result.estimate("right", "apart").value == 7


def test_from_the_command_with_settings_and_again_from_its_config(command):
    chosen = ["estimator=my code/own.py:Matching", "compare=my code/own.py:Apart"]
    assert command(f"{LINE} estimator.bonus=0.5 out=run", *chosen).status == 0
    assert command("experiment=run/config.yaml out=again").status == 0
    assert values("run") == values("again") == {"matching": 2.5, "apart": 7}
    assert "Did you mean estimator.bonus?" in command(f"{LINE} estimator.bonsu=1", *chosen).err
    assert "estimator.bonus must be a number" in command(f"{LINE} estimator.bonus=much", *chosen).err


@pytest.mark.parametrize(("file", "name"), [("own.py", "Matching"), ("model.py", "Apart")])
def test_changed_code_is_another_run(command, file, name):
    assert command(f"{LINE} estimator=own.py:{name} out=run").status == 0
    Path(file).write_text(Path(file).read_text() + "\n# Changed.")
    assert (
        f"the estimator {name.lower()} has changed" in command(f"{LINE} estimator=own.py:{name} out=run").err
    )


def test_in_a_sweep(command):
    assert command(f"-m {LINE} estimator=own.py:Matching,own.py:Apart out=sweep").status == 0
    assert values("sweep") == {"matching": 2, "apart": 7}


def test_mistakes_in_writing_one_are_named():
    class Undecorated(dm.Settings):
        size: int = 1

    class Idle(dm.Settings):
        pass

    class Bare(dm.Settings):
        def fit(self, problem):
            return [1.0]

    for kind, message in [(Undecorated, "@dataclass"), (Idle, "defines fit"), (Bare, r"one dm\.Fit")]:
        with pytest.raises(dm.InputError, match=message):
            dm.evaluate("log.npz", "mine.py:right", gamma=0.5, estimators=[kind], intervals=False)


def test_settings_stay_dataclasses_and_are_checked_by_their_annotations():
    @dataclass(frozen=True)
    class Own(dm.Settings):
        kernel: str = "box"
        shift: float = 0.0

    assert asdict(replace(Own("bell"), shift=-1)) == {"kernel": "bell", "shift": -1.0}
    assert type(dm.FQE(steps=np.int64(5)).steps) is int
    for bad in (0, 2.5, True):
        with pytest.raises(dm.InputError, match=r"estimator\.steps must be a positive whole number"):
            replace(dm.FQE(), steps=bad)
