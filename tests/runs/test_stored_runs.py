"""Runs that 0.2.0 stored. `expected.json` has their commands, and what that release answered.

The reports, and the training checkpoints of the ratio, were removed for their size.
"""

import json
from pathlib import Path

import pytest
import torch

import deep_minmax as dm

STORED = Path(__file__).parents[1] / "stored_run_v2"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("run", ["discrete", "continuous"])
def test_a_result_opens_whole(run):
    result, stored = dm.Result.load(STORED / run), json.loads((STORED / run / "result.json").read_text())
    for estimate, fields in zip(result.estimates, stored["estimates"], strict=True):
        for name in ("policy", "value", "low", "high", "verdict", "reasons", "curves", "weight_histogram"):
            assert getattr(estimate, name) == fields[name]
    assert result.config["command"] == stored["config"]["command"]


@pytest.mark.parametrize("run", ["discrete", "continuous"])
def test_networks_give_the_same_answers(run):
    expected = EXPECTED[run]
    networks = dm.load_networks(STORED / run)[expected["policy"]]
    policy = dm.load_policy(f"{STORED / 'policies.py'}:{expected['policy']}")
    query = policy, EXPECTED["observations"], expected["actions"]
    assert networks.q(*query, **expected["options"]).tolist() == pytest.approx(expected["q"], rel=1e-4)
    assert networks.ratio(*query).tolist() == pytest.approx(expected["ratio"], rel=1e-3)
    weight = networks.weight(*query, **expected["options"])
    assert weight.tolist() == pytest.approx(expected["weight"], rel=1e-3)


def test_a_greedy_policy_takes_the_same_actions():
    policy = dm.load_policy(STORED / "fqi/policy.safetensors")
    assert policy(torch.tensor(EXPECTED["observations"])).tolist() == EXPECTED["fqi"]["actions"]
