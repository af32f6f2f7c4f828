import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from deep_minmax.reporting.terminal import ProgressBar
from deep_minmax.results.result import Result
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
