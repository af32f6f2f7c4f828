import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.assessment.variables import roundest
from tests.wards import QUICK, everyone, logged, patients

FRAME = patients()
FRAME["Seen"] = np.datetime64("2026-01-01") + np.arange(len(FRAME)) % 100 * np.timedelta64(1, "D")


@pytest.mark.parametrize(
    ("where", "never", "observed"),
    [
        ("Kidneys = weak", FRAME.Kidneys == "weak", ["Site", "Kidneys"]),  # Few states, so a table.
        ("Lactate is missing", FRAME.Lactate.isna(), ["Kidneys", "Lactate", "Noise"]),
        (
            "Age > 70 and Kidneys = normal",
            (FRAME.Age > 70) & (FRAME.Kidneys == "normal"),
            ["Kidneys", "Age", "Noise"],
        ),
        ("Seen > 2026-03-22", FRAME.Seen > "2026-03-22", ["Seen", "Noise"]),
    ],
)
def test_a_gap_is_stated_in_the_columns_that_make_it(where, never, observed):
    data = logged(FRAME, 0.5 * ~never, observed=observed)
    [gap] = dm.evaluate(data, everyone, **QUICK).estimate().gaps
    assert (gap.action, gap.where, gap.logged_share) == ("drug", where, 0)
    assert gap.share == pytest.approx(never.mean(), abs=0.002)


def test_the_steps_that_follow_a_gap_count_in_its_share():
    frame = FRAME.assign(episode=FRAME.index // 10, Kidneys=FRAME.Kidneys[:300].to_numpy().repeat(10))
    weak = frame.Kidneys == "weak"
    drug = ~weak & (frame.Site == "north")
    table = frame.assign(action=np.where(drug, "drug", "wait"), reward=1.0 * drug)
    data = dm.load_dataset(table, columns={"observation": ["Kidneys", "Noise"]}, done="terminal")
    [gap] = dm.evaluate(data, everyone, gamma=1, estimators=QUICK["estimators"]).estimate().gaps
    assert gap.share == pytest.approx(weak.mean(), abs=0.03)


def test_a_rare_choice_has_the_logs_own_share():
    frame = patients(8000)
    weak = (frame.Kidneys == "weak").to_numpy()
    data = logged(frame, np.where(weak, 0.004, 0.5))
    [gap] = dm.evaluate(data, everyone, **QUICK).estimate().gaps
    drug = data.action == data.table.action_labels.index("drug")
    assert (gap.where, gap.logged_share) == ("Kidneys = weak", pytest.approx(drug[weak].mean()))


def test_a_covered_policy_has_no_gap_and_no_cautious_version():
    data = logged(FRAME, 0.3)
    estimate = dm.evaluate(data, everyone, **QUICK).estimate()
    assert (estimate.gaps, estimate.within_support) == ([], None)
    assert estimate.disagreement == pytest.approx(
        np.mean(data.action == data.table.action_labels.index("wait"))
    )


def test_a_dose_that_the_log_never_gives():
    rng, old = np.random.default_rng(0), FRAME.Age > 70
    dose = (rng.uniform(0, 1, len(FRAME)) * np.where(old, 2, 6)).round(2)
    table = FRAME.assign(Dose=dose, Outcome=dose + rng.normal(size=len(dose)))
    data = dm.load_dataset(
        table, columns={"observation": ["Age", "Noise"], "action": "Dose", "reward": "Outcome"}
    )
    estimate = dm.evaluate(data, dm.load_policy(lambda rows: 4.5, inputs="frame"), **QUICK).estimate()
    [gap] = estimate.gaps
    assert (gap.action, gap.where, gap.logged_share) == ("Dose > 2", "Age > 70", 0)
    assert gap.share == pytest.approx(old.mean(), abs=0.002)
    assert estimate.disagreement == pytest.approx(np.mean(abs(dose - 4.5) > 0.6), abs=0.005)
    assert estimate.confounding == {}
    assert estimate.within_support.value == pytest.approx(np.where(old, 1, 4.5).mean(), abs=0.25)


def test_states_that_drift_past_the_log():
    rng, shape = np.random.default_rng(0), (300, 21)
    states = np.stack(
        [rng.normal(size=shape), rng.normal(0.05, 0.01, shape).cumsum(1), rng.integers(2, size=shape)], -1
    )
    log = {
        "observations": states[:, :-1].reshape(-1, 3),
        "next_observations": states[:, 1:].reshape(-1, 3),
        "actions": rng.integers(2, size=6000),
        "rewards": rng.random(6000),
        "terminals": np.zeros(6000, bool),
        "timeouts": np.arange(6000) % 20 == 19,
    }
    result = dm.evaluate(
        log, lambda obs: torch.ones(len(obs)).long(), gamma=0.97, estimators=QUICK["estimators"]
    )
    [gap] = result.estimate().gaps
    column, test, threshold = gap.where.split()
    assert (gap.action, column, test) == ("", "obs_1", ">")
    assert 0.95 < float(threshold) < 1.2
    assert gap.logged_share == pytest.approx(np.mean(log["observations"][:, 1] > float(threshold)))
    assert result.estimate().within_support is None  # Current practice drifts there too.


def test_without_intervals_nothing_is_explained():
    data = logged(FRAME, 0.5 * (FRAME.Kidneys != "weak"))
    found = dm.evaluate(data, everyone, intervals=False, by="Site", **QUICK).estimate()
    assert (found.gaps, found.subgroups, found.confounding, found.within_support) == ([], [], {}, None)


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(0.6699, 0.675, 0.67), (-0.02, 0.3, 0), (70, 71, 70), (-1234, -1190, -1200)]
)
def test_thresholds_are_round(low, high, expected):
    assert roundest(low, high) == expected
