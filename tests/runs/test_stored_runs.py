"""Runs that 0.2.0 stored. `expected.json` has their commands, and what that release answered.

The reports, and the training checkpoints of the ratio and the model, were removed for their size.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import deep_minmax as dm
from deep_minmax.command import cli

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


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command that made a stored run, in a copy of them all."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))

    def run(name, more=""):
        status = cli.main([*EXPECTED["commands"][name].split(), *more.split()])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("run", ["discrete", "continuous", "fqi"])
def test_the_same_command_recognises_a_finished_run(command, run):
    before = contents(run)
    del before[Path(run, ".run.json")]
    status, said = command(run, f"out={run}")
    assert status == 0
    assert run == "fqi" or "already finished" in said
    assert contents(run).items() >= before.items()
    assert not Path(run, "checkpoints/training").exists()
    assert "seed was 0 and is now 1" in command(run, f"out={run} seed=1")[1]


def test_a_default_that_has_changed_is_no_changed_setting(command):
    stored = (record := Path("model/.run.json")).read_text()
    assert "already finished" in command("model", "out=model")[1]
    assert "estimator.width was 256 and is now 64" in command("model", "out=model estimator.width=64")[1]
    record.write_text(stored.replace("0.001", "0.004"))  # The other estimators' default.
    assert "estimator.learning_rate was 0.004" in command("model", "out=model")[1]


def test_a_finished_run_is_found_under_its_old_default_name(command):
    Path("runs").mkdir()
    Path("continuous").rename("runs/continuous-0123abcd")
    assert "runs/continuous-0123abcd is already finished" in command("continuous")[1]


def test_a_changed_policy_is_not_given_an_old_result(command):
    Path("policies.py").write_text(Path("policies.py").read_text().replace("0.5 *", "0.4 *"))
    assert "the policy push has changed" in command("continuous", "out=continuous")[1]


def test_an_unfinished_run_trains_again_and_loses_no_file(command, caplog):
    before = contents("unfinished")
    del before[Path("unfinished/.run.json")]
    assert command("unfinished", "out=unfinished")[0] == 0
    assert "training starts again" in caplog.text
    assert contents("unfinished").items() >= before.items()
    assert "already finished" in command("unfinished", "out=unfinished")[1]


def test_overwriting_an_old_run_removes_only_what_it_wrote(command):
    names = ["checkpoints/model.safetensors", "checkpoints/actor-0123abcd-0.safetensors", "summary.json"]
    mine = {
        Path("discrete", name) for name in [*names, "tensorboard/events.out.tfevents.1700000000.host.1.0"]
    }
    for path in mine:
        path.write_text("{}")
    assert command("discrete", "inspect out=discrete overwrite=true")[0] == 2  # It would write summary.json.
    assert command("discrete", "fqi fqi.steps=25 out=discrete overwrite=true")[0] == 0
    assert all(path.read_text() == "{}" for path in mine)
    gone = ["result.json", "checkpoints/networks", "checkpoints/identity.json", "tensorboard/minimax"]
    assert not any(Path("discrete", name).exists() for name in gone)


def test_checkpoints_of_version_0_1_are_kept_while_training_starts_again(drift, tmp_path):
    shutil.copytree(STORED.with_name("stored_run_v1") / "unfinished", tmp_path, dirs_exist_ok=True)
    (old,) = tmp_path.glob("*.safetensors")
    before, settings = old.read_bytes(), dm.Minimax(steps=100, width=8, adversary_width=4, envelope_share=0.0)
    options = {"estimators": [settings], "intervals": False, "checkpoints": tmp_path}
    with pytest.raises(dm.InputError, match="gamma was"):
        dm.evaluate(drift, lambda obs: torch.full((len(obs), 1), 0.5), gamma=0.7, **options)
    result = dm.evaluate(drift, lambda obs: torch.full((len(obs), 1), 0.5), gamma=0.8, **options)
    assert any("training starts again" in note for note in result.notes)
    assert old.read_bytes() == before
