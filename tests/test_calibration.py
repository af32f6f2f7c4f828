"""The random worlds that intervals and verdicts are measured on."""

import json

import pytest

from deep_minmax.core.randomness import seeded
from scripts.calibration import run, trials
from scripts.calibration.kinds import HELD_OUT, KINDS
from scripts.calibration.trials import Trial
from tests.worlds import glide


@pytest.fixture(autouse=True)
def _rough_truths(monkeypatch):
    monkeypatch.setattr(trials, "TRUTH_ROWS", 200_000)
    monkeypatch.setattr(trials, "ROUGH_ROWS", 20_000)


def test_monte_carlo_finds_an_exact_value():
    with seeded(0):
        truth = glide(0.3, end_chance=0.1).truth(400_000)
    # Step t pays 2 − 2^−(t+1), and is reached with a discounted chance of 0.81^t.
    assert truth.value == pytest.approx(2 / (1 - 0.81) - 0.5 / (1 - 0.81 / 2), abs=3 * truth.standard_error)
    assert truth.standard_error < 0.005 * truth.value


@pytest.mark.parametrize("kind", KINDS | HELD_OUT)
def test_a_seed_gives_one_world_and_a_log_of_the_size_asked_for(kind):
    def rewards(seed):
        world, _ = Trial(kind, 2000, seed, has_gap=True).world()
        with seeded(0):
            return world.log(2000)["rewards"].tolist()

    assert len(first := rewards(0)) == pytest.approx(2000, rel=0.3)
    assert rewards(0) == first


@pytest.mark.parametrize("has_gap", [False, True])
def test_the_runner_finds_gaps_in_tables_and_raises_no_false_alarm(has_gap, tmp_path, capsys):
    options = ["--kinds", "finite", "--sizes", "8000", "--seeds", "0", "3", "--cache", str(tmp_path)]
    run.main(options + ["--gaps"] * has_gap)
    found = [json.loads(file.read_text()) for file in tmp_path.iterdir()]
    assert [each["escape_chance"] > run.ALARM for each in found] == [has_gap] * 3
    assert [each["hidden_rows"] > 0 for each in found] == [has_gap] * 3
    assert sum(each["held"] for each in found) >= 2
    assert ("Gaps missed" if has_gap else "False alarms") in capsys.readouterr().out
