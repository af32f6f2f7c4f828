"""Rules that a log obeyed without exception, and logs that only come near one."""

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.assessment.holes import find_holes
from deep_minmax.assessment.marks import hole_marks
from deep_minmax.learning.log import Log
from tests.worlds import LINEAR, coin

RULES = {
    "two thresholds": lambda x: (x[:, 1] < -0.8) & (x[:, 4] > 0.6),
    "four thresholds": lambda x: (x[:, :4] > -0.2).all(1),
    "a category and a threshold": lambda x: (x[:, 7] == 1) & (x[:, 2] > 0.3),
    "a thin band": lambda x: abs(x[:, 3] - 0.4) < 0.04,
    "a ball": lambda x: np.linalg.norm(x[:, 2:5] - 0.5, axis=1) < 0.8,
    "a score over six columns": lambda x: x[:, :6] @ [1, -1, 0.5, 1, 0.7, -0.6] > 3.3,
}


def cases(rows=6000, columns=8, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)).astype(np.float32)
    x[:, 7] = x[:, 7] > 1.2
    return x, rng


def decisions(x, action, reward=None):
    reward = x[:, 0] if reward is None else reward
    ends = np.ones(len(x), bool)
    return dm.load_dataset({"observations": x, "actions": action, "rewards": reward, "terminals": ends})


def drug(x, rng, factor):
    """Given to between a fifth and a half, times `factor`."""
    return (rng.random(len(x)) < factor * (0.35 + 0.15 * np.sin(x[:, 0] + x[:, 5]))).astype(int)


def marked(x, action, wanted):
    """Which of the logged cases lie in a hole, with the `wanted` action."""
    log = Log.build(decisions(x, action), x[:1], 0.0, None)
    actions = log.scales.actions(torch.tensor(wanted)).float().expand(len(x), 1, -1)
    return (
        hole_marks(dict.fromkeys(find_holes(log, 0), 1.0), log.states[log.state], actions)[:, 0].numpy() > 0
    )


@pytest.mark.parametrize("columns", [8, 200])
@pytest.mark.parametrize("rule", RULES)
def test_a_rule_is_marked_to_its_whole_extent(rule, columns):
    x, rng = cases(columns=columns)
    never = RULES[rule](x)
    found = marked(x, drug(x, rng, ~never), 1)
    assert found[never].mean() > 0.95
    assert found.sum() < 1.6 * never.sum()


@pytest.mark.parametrize("seed", range(3))
def test_an_action_that_is_merely_rarer_in_a_region_leaves_no_hole(seed):
    x, rng = cases(seed=seed)
    assert not marked(x, drug(x, rng, np.where(RULES["two thresholds"](x), 0.4, 1)), 1).any()


@pytest.mark.parametrize("columns", [24, 200])
def test_luck_makes_no_hole_among_many_columns_and_actions(columns):
    x, rng = cases(columns=columns)
    assert not find_holes(Log.build(decisions(x, rng.integers(25, size=len(x))), x[:1], 0.0, None), 0)


def test_a_cap_on_a_dose_is_marked_only_above_it():
    x, rng = cases()
    capped = RULES["two thresholds"](x)
    dose = (rng.random(len(x)) * np.where(capped, 3, 5))[:, None]
    assert marked(x, dose, [3.3])[capped].mean() > 0.95
    assert not marked(x, dose, [2.9]).any()
    assert not marked(x, dose, [5.0])[~capped].mean() > 0.05
    assert marked(x, dose, [5.2]).all()


def test_a_few_exceptions_to_a_cap_do_not_raise_it():
    x, rng = cases()
    capped = RULES["two thresholds"](x)
    dose = (rng.random(len(x)) * np.where(capped, 3, 5))[:, None]
    dose[np.flatnonzero(capped)[:2]] = 3.45
    log = Log.build(decisions(x, dose), x[:1], 0.0, None)
    lowest = min(hole.amounts[0] for hole in find_holes(log, 0) if hole.region and hole.side > 0)
    assert 3 < log.scales.action_mean + lowest * log.scales.action_spread < 3.3


@pytest.mark.parametrize(("chance", "is_marked"), [(0.004, False), (0.1, True)])
def test_a_policy_may_stray_into_a_wide_hole_as_a_fresh_log_could(chance, is_marked):
    x, rng = cases()
    never = x[:, :3].sum(1) > 0
    action = drug(x, rng, np.where(never, 0.002, 1))

    def policy(obs):
        return coin(torch.where(obs[:, :3].sum(1) > 0, chance, 0.5))

    found = dm.evaluate(decisions(x, action), policy, estimators=[LINEAR]).estimate()
    assert found.escape_chance == pytest.approx(is_marked * chance * never.mean(), abs=0.02 * is_marked)


def test_a_policy_is_bounded_in_a_hole_and_one_that_keeps_the_rule_is_supported():
    x, rng = cases()
    never = RULES["a thin band"]
    action = drug(x, rng, ~never(x))
    policies = {"all": lambda obs: torch.ones(len(obs)).long(), "keeps it": lambda obs: (~never(obs)).long()}
    result = dm.evaluate(decisions(x, action, 1.0 * action), policies, estimators=[LINEAR])
    bold, careful = map(result.estimate, policies)
    assert bold.verdict == "weak"
    assert bold.low < 1 - never(x).mean() < bold.low + 0.02
    assert (careful.verdict, careful.escape_chance) == ("supported", 0)
