import errno
import io
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from deep_minmax.reporting.terminal import ProgressBar
from deep_minmax.results.result import Result
from deep_minmax.runs import inputs
from deep_minmax.runs.folders import locked


def stamp(path):
    return Path(path).stat().st_mtime_ns, Path(path).read_bytes()


def test_a_finished_run_is_shown_again_and_replaced_only_on_request(evaluate):
    first = evaluate("out=run")
    before = stamp("run/result.json")
    again = evaluate("out=run")
    assert (again.status, again.out) == (0, first.out)
    changed = evaluate("out=run gamma=0.6")
    assert changed.status == 2
    assert "gamma was 0.5 and is now 0.6" in changed.err
    assert stamp("run/result.json") == before
    assert evaluate("out=run gamma=0.6 overwrite=true").status == 0
    assert Result.load("run").gamma == 0.6


def test_a_file_that_changed_under_its_name_is_noticed(evaluate):
    evaluate("out=run")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("ones", "zeros"))
    arrays = dict(np.load("log.npz"))
    np.savez("log.npz", **arrays | {"rewards": -arrays["rewards"]})
    assert "the log has changed; the policy right has changed" in evaluate("out=run").err


def test_without_out_only_the_same_work_shares_a_folder(evaluate):
    evaluate()
    assert "already finished" in evaluate().err
    (folder,) = Path("runs").iterdir()
    with locked(folder):
        assert "Another run is using" in evaluate(f"out={folder}").err
        assert evaluate().status == 0
    evaluate("seed=1")
    assert len(list(Path("runs").glob("*/result.json"))) == 3


def test_someone_elses_files_are_left_alone(evaluate):
    Path("checkpoints").mkdir()
    Path("checkpoints/agent.zip").write_text("mine")
    assert "already holds checkpoints" in evaluate("out=. overwrite=true").err
    assert Path("checkpoints/agent.zip").read_text() == "mine"


def test_a_refused_run_does_not_block_its_correction(evaluate):
    assert evaluate("out=run env=Pendulum-v1").status == 2
    assert evaluate("out=run").status == 0


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("accident", "status"),
    [
        (lambda: signal.default_int_handler(signal.SIGINT, None), 130),
        (lambda: signal.raise_signal(signal.SIGTERM), 143),
        (fill_disk, 1),
    ],
)
def test_an_interrupted_run_ends_cleanly_and_resumes_to_the_same_value(
    evaluate, monkeypatch, accident, status
):
    with monkeypatch.context() as patch:
        patch.setattr(ProgressBar, "metrics", lambda *_: accident())
        stopped = evaluate()
    assert stopped.status == status
    assert "the same command to resume" in stopped.err
    assert evaluate().status == evaluate("out=unbroken").status == 0
    (folder,) = Path("runs").iterdir()
    assert Result.load(folder).estimate().value == Result.load("unbroken").estimate().value


@pytest.mark.parametrize("first", ["inspect", "gamma=0.6"])
def test_files_added_to_a_runs_folder_outlive_it(evaluate, first):
    evaluate(f"{first} out=run")
    mine = [
        Path("run", name) for name in ("checkpoints/model.pt", "tensorboard/fqe/right/events", "notes.txt")
    ]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert evaluate("out=run overwrite=true").status == (2 if first == "inspect" else 0)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert len(list(Path("run/tensorboard").rglob("events.out*"))) == (first != "inspect")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("report.html", ""),
        ("result.json", ""),
        ("multirun.yaml", "-m seed=0,1"),
        ("report.html", "-m seed=0,1"),
    ],
)
def test_a_file_under_an_outputs_name_is_not_replaced(evaluate, name, line):
    if not line:
        evaluate("inspect out=run")
    Path("run").mkdir(exist_ok=True)
    Path("run", name).write_text("mine")
    assert f"already holds {name}" in evaluate(f"{line} out=run overwrite=true").err
    assert Path("run", name).read_text() == "mine"


def test_a_changed_env_file_is_another_run(evaluate):
    Path("env.py").write_text("import gymnasium\nmake = lambda: lambda: gymnasium.make('CartPole-v1')\n")
    line = "rollout dataset=null env=env.py:make rollouts=2 horizon=5 out=run"
    assert evaluate(line).status == 0
    Path("env.py").write_text(Path("env.py").read_text().replace("'CartPole-v1'", "'Acrobot-v1'"))
    assert "the file env.py has changed" in evaluate(line).err


def test_the_policies_are_asked_once_for_the_identity(evaluate, monkeypatch):
    calls, ask = [], inputs.of_policies
    monkeypatch.setattr(inputs, "of_policies", lambda *given: calls.append(1) or ask(*given))
    assert (evaluate().status, len(calls)) == (0, 1)


def test_a_console_that_is_not_utf_8_gets_the_whole_result(evaluate, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", console)
    assert evaluate("out=策略").status == 0
    assert b"right" in console.buffer.getvalue()
    assert rb"Report: \u7b56\u7565" in console.buffer.getvalue()
