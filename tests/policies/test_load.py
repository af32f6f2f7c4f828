"""Policies in the user's own code, and the loaders' options."""

import pickle
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from omegaconf import OmegaConf

from deep_minmax.core.errors import InputError
from deep_minmax.policies.bound import bind
from deep_minmax.policies.load import load_policies, load_policy
from deep_minmax.policies.options import PolicyOptions

SCRIPT = """
from dataclasses import dataclass
from gain import GAIN

@dataclass
class Scaled:
    gain: float = GAIN
    def __call__(self, obs):
        return self.gain * obs

def function(obs):
    return GAIN * obs

def factory():
    return Scaled()

instance, short = Scaled(), lambda obs: GAIN * obs
if __name__ == "__main__":
    raise SystemExit("training")
"""
ONE = torch.ones(1, 1)


@pytest.fixture(autouse=True)
def _scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder, gain in ((tmp_path, 2), (tmp_path / "other", 3)):
        folder.mkdir(exist_ok=True)
        (folder / "my_policies.py").write_text(SCRIPT)
        (folder / "gain.py").write_text(f"GAIN = {gain}")
    yield
    for name in ("my_policies", "gain"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["Scaled", "function", "factory", "instance", "short"])
def test_a_files_policy_uses_its_own_siblings_and_can_be_pickled(name):
    policies = load_policies([f"my_policies.py:{name}", f"other/my_policies.py:{name}"])
    assert list(policies) == [name, f"{name} (2)"]
    assert [policy(ONE) for policy in pickle.loads(pickle.dumps(policies)).values()] == [2, 3]


def test_modules_targets_and_yaml_files(tmp_path):
    target = {"_target_": "my_policies.Scaled", "gain": 5}
    OmegaConf.save(target, tmp_path / "mine.yaml")
    policies = load_policies(["my_policies:function", target, OmegaConf.create(target), "mine.yaml"])
    assert {name: policy(ONE) for name, policy in policies.items()} == {
        "function": 2,
        "Scaled": 5,
        "Scaled (2)": 5,
        "mine": 5,
    }


def test_a_source_can_carry_its_own_options():
    space, rows = spaces.Box(-4, 4, (1,)), np.ones((1, 1), np.float32)
    sources = {"noisy": "my_policies.py:short", "exact": {"source": "my_policies.py:short", "noise": 0}}
    options = OmegaConf.to_container(OmegaConf.structured(PolicyOptions(noise=0.1)))
    policies = load_policies(OmegaConf.create(sources), **options)
    assert [bind(policy, space, space, rows).is_random for policy in policies.values()] == [True, False]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing.zip", {}, "'missing.zip' was not found"),
        ("missing.py:f", {}, "was not found"),
        ("my_policies.py", {}, r"as in my_policies\.py:name"),
        ("my_policies.py:typo", {}, "has no 'typo'.*function"),
        ("my_policies.py:GAIN", {}, "int, which can't be called"),
        ("no_such_module:f", {}, "No module named 'no_such_module'"),
        ({"_target_": "my_policies.Scaled", "typo": 1}, {}, "unexpected keyword argument 'typo'"),
        ("clone", {}, "data="),
        ([], {}, "No policy was given"),
        ("my_policies.py:short", {"nosie": 1}, "'nosie' is not a policy option"),
        ("my_policies.py:short", {"deterministic": "no"}, "true or false"),
    ],
)
def test_bad_sources_say_what_is_wrong(source, options, message):
    with pytest.raises(InputError, match=message):
        load_policies(source, **options)


def test_a_script_that_fails_reports_its_error(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(InputError, match=r"broken\.py:f raised ZeroDivisionError"):
        load_policy("broken.py:f")
