import errno
import json
import math
import os
from dataclasses import replace

import numpy as np
import pytest

from deep_minmax.core.errors import InputError
from deep_minmax.results.comparisons import Difference
from deep_minmax.results.result import Estimate, Measured, Result
from deep_minmax.results.storage import to_json
from tests.made_up import clinic, estimate, result, trained


def test_estimates_are_found_by_policy_and_estimator():
    both = result(estimate("a", 1.0), estimate("a", 2.0, estimator="fqe"))
    assert [both.estimate().value, both.estimate("a").value, both.estimate("a", "fqe").value] == [1, 1, 2]
    with pytest.raises(InputError, match="Choose from: minimax, fqe"):
        both.estimate("a", "dice")
    with pytest.raises(InputError, match=r"Name a policy\. Choose from: a, b"):
        trained("ab").estimate()


def test_ranking_scores_and_dataframe_agree_on_known_numbers():
    truths = {"a": Measured(10.5, 0.01, 9), "b": Measured(9.5, 0.01, 9), "c": Measured(1.0, 0.01, 9)}
    found = result(
        Estimate("c", "minimax", failure="Diverged."),
        estimate("a", 10.0),
        estimate("b", 12.0),
        rollouts=truths,
    )
    assert [(row.rank, row.estimate.policy) for row in found.ranking()] == [(1, "b"), (2, "a"), (None, "c")]
    assert found.scores() == pytest.approx(
        {"policies": 2, "relative_error": 0.15, "spearman": -1, "regret@1": 1, "intervals_held": 0.5}
    )
    frame = found.to_dataframe().set_index("policy")
    assert frame.loc["a", ["error", "lead", "lead_high"]].tolist() == pytest.approx([-0.5, -2, 2**0.5 - 2])
    assert frame["interval_held"].tolist() == [False, True, None]


def test_only_episode_returns_get_a_normalised_score():
    episodic = result(estimate("a", 30.0), gamma=1.0, horizon=100, reference_scores=(-10.0, 150.0))
    assert episodic.ranking()[0].normalized_score == 25
    assert math.isnan(replace(episodic, gamma=0.99).ranking()[0].normalized_score)


def test_a_result_survives_saving(tmp_path):
    original = replace(trained(["é", "b"]), self_check=estimate("clone", 3.0), reference_scores=(0.0, 9.0))
    # As text, since NaN equals nothing.
    assert repr(Result.load(original.save(tmp_path))) == repr(original) == repr(Result.load(tmp_path))


def test_gaps_groups_and_cautious_versions_survive_saving(tmp_path):
    loaded = Result.load(clinic().save(tmp_path))
    assert to_json(loaded) == to_json(clinic())
    assert loaded.recommendation() == clinic().recommendation()


def test_the_dataframe_has_the_lift_and_keeps_names_as_they_are():
    shadowing = estimate("007", 1.0, diagnostics={"value": 5.0, "folds": 2.0})
    frame = replace(clinic("=1+1"), estimates=[clinic("=1+1").estimates[0], shadowing]).to_dataframe()
    assert frame["policy"].tolist() == ["007", "=1+1"]
    assert frame[["value", "lift", "folds"]].iloc[0].tolist() == pytest.approx([1, 0.21, 2])
    assert frame[["escape_chance", "within_support"]].iloc[1].tolist() == [0.27, 0.86]


def test_a_result_of_format_1_compares_as_it_did(tmp_path):
    def stored(policy, value, half_width, margins):
        interval = {"low": 10 - half_width, "high": 10 + half_width, "verdict": "weak", "margins": margins}
        return {"policy": policy, "estimator": "minimax", "value": value, **interval}

    estimates = [
        stored("a", 10, 13, {"sampling": 3, "fitting": 4, "coverage": 12}),
        stored("b", 2, 84, {}),  # Too few episodes: the interval is the range of returns.
    ]
    logged = {"value": 10 - 13, "standard_error": 0, "episodes": 9}
    old = {"format_version": 1, "estimates": estimates, "gamma": 0.9, "logging_policy": logged}
    (tmp_path / "result.json").write_text(json.dumps(old))
    loaded = Result.load(tmp_path)
    assert loaded.difference("a", "b") == Difference(8, 8 - 85, 8 + 85)
    assert loaded.estimate("a").margins == estimates[0]["margins"]
    assert loaded.ranking()[0].chance_of_beating_logging == pytest.approx(0.975)


def test_a_diverged_run_is_strict_json(tmp_path):
    diverged = Estimate(
        "a", "minimax", failure="Diverged.", curves={"value": [np.float32(1), math.inf, math.nan]}
    )
    stored = json.loads(result(diverged).save(tmp_path).read_text(), parse_constant=pytest.fail)
    assert (stored["format_version"], stored["estimates"][0]["value"]) == (2, None)
    np.testing.assert_equal(Result.load(tmp_path).estimate().curves["value"], [1, math.inf, math.nan])


def test_a_full_disk_leaves_the_old_result(tmp_path, monkeypatch):
    trained("a").save(tmp_path)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        trained("b").save(tmp_path)
    assert Result.load(tmp_path).policies == ["a"]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"supported"', '"fine"'), "damaged"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "newer"),
    ],
)
def test_a_file_that_cannot_be_read_right_is_refused(tmp_path, change, message):
    file = trained("a").save(tmp_path)
    file.write_text(change(file.read_text()))
    with pytest.raises(InputError, match=message):
        Result.load(file)
