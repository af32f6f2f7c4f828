import math
from dataclasses import replace

import pytest

from deep_minmax.core.errors import InputError
from deep_minmax.results.merging import merge
from deep_minmax.results.result import Estimate, Measured, Subgroup
from tests.made_up import clinic, estimate, result


def test_policies_and_estimators_end_in_one_ranking():
    truth = {"a": Measured(1.0, 0.1, 50)}
    merged = merge(
        [
            result(estimate("a", 1.0), rollouts=truth),
            result(estimate("b", 5.0)),
            result(estimate("a", 2.0, estimator="fqe"), rollouts=truth),
        ]
    )
    assert [row.estimate.policy for row in merged.ranking()] == ["b", "a"]
    assert merged.estimate("a", "fqe").value == 2
    assert merged.rollouts == truth


def test_seeds_that_agree_do_not_narrow_the_interval():
    mean = merge(result(estimate("a", 10 + seed / 100, seed=seed)) for seed in range(3)).estimate()
    assert (mean.low, mean.value, mean.high) == pytest.approx((9.01, 10.01, 11.01))
    assert mean.seed_values == [10, 10.01, 10.02]


def test_seeds_that_disagree_widen_it_and_the_worst_verdict_stands():
    runs = [estimate("a", 8.0), estimate("a", 10.0, "unsupported", seed=1), estimate("a", 12.0, seed=2)]
    mean = merge(map(result, runs)).estimate()
    assert mean.high - mean.value == pytest.approx(math.hypot(0.6, 1.96 * 2), abs=1e-3)
    assert mean.verdict == "unsupported"


def test_unknown_parts_groups_and_cautious_versions_are_averaged_too():
    first = clinic()
    bold, cautious = first.estimates[0], first.estimates[0].within_support
    groups = [replace(group, lift=0.0, low=-0.5) for group in cautious.subgroups]
    cautious = replace(
        cautious, value=0.84, low=cautious.low - 0.02, high=cautious.high - 0.02, subgroups=groups
    )
    other = replace(bold, seed=1, low=0.54, unknown_below=0.34, escape_chance=0.37, within_support=cautious)
    merged = merge([first, replace(first, estimates=[other], return_range=(-1.0, 1.0))])
    mean = merged.estimate("treat everyone")
    assert (mean.low, mean.unknown_below, mean.margins["coverage"]) == pytest.approx((0.59, 0.29, 0.29))
    assert (mean.escape_chance, mean.within_support.value) == pytest.approx((0.32, 0.85))
    assert mean.within_support.subgroups[0] == Subgroup("under 80", 2400, 0.05, -0.5, 0.12)
    assert (merged.config["by"], merged.return_range) == ("Age", (-1, 1))
    assert merged.lift("severe only") == first.lift("severe only")


def test_a_failed_seed_is_counted_and_weakens_the_verdict():
    failed = Estimate("a", "minimax", failure="Diverged.", seed=1)
    mean = merge([result(estimate("a", 8.0)), result(failed)]).estimate()
    assert (mean.value, mean.verdict, mean.reasons) == (8, "weak", ["1 of 2 seeds failed and are left out."])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gamma": 0.9}, r"gamma \(0.99 and 0.9\)"),
        ({"horizon": 5}, "horizon"),
        ({"config": {"starts": "env"}}, "starts"),
        ({"log": {"fingerprint": "xyz"}}, "the log"),
        ({}, "different values for 'a'"),
    ],
)
def test_runs_that_answer_different_questions_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        merge([result(estimate("a", 1.0)), result(estimate("a", 2.0), **fields)])


def test_namesakes_are_told_apart_by_their_actions_and_settings():
    def run(seed, actions, steps):
        config = {"inputs": {"the policy a": actions}, "estimators": {"minimax": {"steps": steps}}}
        return result(
            estimate("a", float(seed), seed=seed), rollouts={"a": Measured(seed, 0, 1)}, config=config
        )

    merged = merge([run(0, "left", 5), run(1, "right", 5), run(4, "left", 5), run(7, "left", 9)])
    assert [(e.policy, e.estimator, e.value) for e in merged.estimates] == [
        ("a (#1)", "minimax (steps=5)", 2),
        ("a (#2)", "minimax (steps=5)", 1),
        ("a (#1)", "minimax (steps=9)", 7),
    ]
    assert merged.rollouts["a (#2)"].value == 1
