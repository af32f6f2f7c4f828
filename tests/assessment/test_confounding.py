import numpy as np
import pytest
import torch

import deep_minmax as dm

STRENGTH = 3.0


def confounded(steps, is_table, episodes=3000, strength=STRENGTH):
    """No action matters. A fair coin that isn't logged decides each step, and shifts the odds of action 1.

    Alone, a step pays the coin. In a sequence, each step costs 1, and heads ends the episode.
    """
    rng, shape = np.random.default_rng(0), (episodes, steps)
    heads = rng.random(shape) < 0.5
    actions = rng.random(shape) < np.where(heads, strength, 1) / (1 + strength)
    states = rng.integers(3, size=(episodes, steps + 1, 2)) + (
        0 if is_table else rng.random((episodes, steps + 1, 2))
    )
    ends = heads if steps > 1 else np.ones(shape, bool)
    columns = {
        "observations": states[:, :-1].astype(float),
        "next_observations": states[:, 1:].astype(float),
        "actions": actions.astype(int),
        "rewards": -np.ones(shape) if steps > 1 else heads + states[:, :-1, 0],
        "terminals": ends,
    }
    return {key: values[ends.cumsum(1) - ends == 0] for key, values in columns.items()}


def always(action):
    return lambda obs: torch.full((len(obs),), action)


@pytest.mark.parametrize("is_table", [True, False])
@pytest.mark.parametrize("steps", [1, 40])
def test_the_truth_is_at_the_bound_of_the_planted_strength(steps, is_table):
    truth = -2 if steps > 1 else 0.5 + (1 if is_table else 1.5)
    settings = dm.Minimax(critic="auto" if is_table else "linear")
    policies = {"flattered": always(1), "wronged": always(0)}
    result = dm.evaluate(confounded(steps, is_table), policies, gamma=1, estimators=settings)
    for name, side, sign in (("flattered", "below", -1), ("wronged", "above", 1)):
        found = result.estimate(name)
        reach = found.confounding[side][found.confounding["strength"].index(STRENGTH)]
        assert not found.low <= truth <= found.high
        assert found.low - reach <= truth <= found.high + reach
        assert found.value + sign * reach == pytest.approx(truth, abs=0.12)
    # This confounder is the worst of its strength, and the whole lift is its doing.
    assert result.sensitivity("flattered") == pytest.approx(STRENGTH, rel=0.15)
    assert result.sensitivity("wronged") == 1


def test_an_action_that_the_log_always_takes_cant_be_confounded():
    log = confounded(40, True, episodes=300)
    log["actions"] = (log["observations"][:, 0] > 0).astype(int)
    found = dm.evaluate(log, lambda obs: (obs[:, 0] > 0).long(), gamma=1).estimate()
    assert found.confounding["below"] == found.confounding["above"] == [0] * 11
    assert found.disagreement == 0
