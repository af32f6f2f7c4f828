import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import yaml

import deep_minmax
from deep_minmax.command import cli
from deep_minmax.estimators.settings import PRESETS

NEEDED = ["dataset=log.h5", "policy=agent.zip"]
AWKWARD = ["lr=0.1,seed=2", "my log (1).csv", "données_策略.h5", "it's [a] \\", "${HOME}", "007", "true"]
EXPERIMENTS = sorted(file.name[:-5] for file in (files(cli.CONFIGS) / "experiment").glob("*.yaml"))


@pytest.fixture
def configs(tmp_path, monkeypatch):
    """The configs that a command line gives its jobs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_merge", lambda folder: None)

    def run(*arguments):
        seen = []
        monkeypatch.setattr(cli, "_run", lambda config: seen.append(config) or 0)
        assert cli.main(arguments) == 0
        return seen

    return run


@pytest.mark.parametrize("name", AWKWARD)
def test_paths_work_as_typed(configs, name):
    Path(name).touch()
    (config,) = configs(f"dataset={name}", f"policy={name}", f"out={name}")
    assert config.dataset == config.policy == config.out == name


def test_a_sweep_splits_between_paths_but_not_inside_them(configs):
    for name in AWKWARD:
        Path(name).touch()
    jobs = configs("-m", f"dataset={AWKWARD[0]}", f"policy={','.join(AWKWARD)}", "out=a=1,b (é)")
    assert [job.policy for job in jobs] == AWKWARD
    assert {job.dataset for job in jobs} == {AWKWARD[0]}
    assert {Path(job.out).parent.name for job in jobs} == {"a=1,b (é)"}
    assert len({job.out for job in jobs}) == len(AWKWARD)


@pytest.mark.parametrize(
    ("typed", "policy"),
    [
        ("a.zip,b (1).zip", ["a.zip", "b (1).zip"]),
        ("[a.zip, f.py:go]", ["a.zip", "f.py:go"]),
        ("{old:a.zip,new:f.py:go}", {"old": "a.zip", "new": "f.py:go"}),
        ("'a,b.zip'", "a,b.zip"),
        ("steps_[12]*.zip", "steps_[12]*.zip"),
    ],
)
def test_several_policies(configs, typed, policy):
    assert configs("dataset=mujoco/hopper/medium-v0", f"policy={typed}")[0].policy == policy


def test_values_are_read_by_their_settings_types(configs):
    typed = [
        "estimator.steps=1e5",
        "gamma=0",
        "log.separator=,",
        "log.columns.reward=Lohn (€)",
        "collect.noise=1",
    ]
    (config,) = configs("inspect", *NEEDED, *typed)
    assert (config.job, config.estimator.steps, config.gamma) == ("inspect", 100_000, 0)
    assert type(config.estimator.steps) is int
    assert (config.log.separator, config.log.columns["reward"], config.collect.noise) == (
        ",",
        "Lohn (€)",
        (1,),
    )


def test_every_preset_reaches_its_job_unchanged(configs):
    jobs = configs("-m", *NEEDED, f"estimator={','.join(PRESETS)}")
    assert {job.preset: job.estimator for job in jobs} == PRESETS


@pytest.mark.parametrize("typed", ["fqe,minimax", "[fqe,minimax]"])
def test_several_estimators_in_one_run_keep_their_own_settings(configs, typed):
    (config,) = configs(*NEEDED, f"estimator={typed}")
    assert list(config.estimators.items()) == [(name, PRESETS[name]) for name in ("fqe", "minimax")]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_is_valid_and_changes_something(configs, name):
    assert configs(*NEEDED, f"experiment={name}") != configs(*NEEDED)


def test_a_stored_config_gives_the_same_job(configs):
    (config,) = configs(*NEEDED, "estimator=fqe", "estimator.steps=7", "log.action_range=[-1,1]")
    Path("my run.yaml").write_text(yaml.safe_dump(config.plain()), encoding="utf-8-sig")
    assert configs("experiment=my run.yaml") == [config]
    assert configs("experiment=my run.yaml", "estimator.steps=9")[0].estimator.steps == 9


def test_a_folder_of_ones_own_experiments(configs):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/slow.yaml").write_text("# @package _global_\ngamma: 0.999\n")
    assert configs("--config-dir", "own", *NEEDED, "experiment=slow")[0].gamma == 0.999


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gama=0.9", "Did you mean gamma?"),
        ("steps=5", "estimator.steps"),
        ("estimator.stpes=5", "Did you mean estimator.steps?"),
        ("estimator=minmax", "Did you mean minimax?"),
        ("estimator.steps=2.5", "whole number"),
        ("estimator.batch=0", "estimator.batch"),
        ("gamma=1.5", "gamma"),
        ("gamma=0,99", "Add -m"),
        ("gamma=nan", "gamma must be"),
        ("fqi gamma=1", "gamma below 1"),
        ("gamma=true", "gamma must be a number"),
        ("horizon=0", "horizon must be a positive whole number"),
        ("collect.noise=[0,-1]", "collect.noise must be a number, at least 0"),
        ("fqi.steps=0", "fqi.steps must be"),
        ("compare=[minmax]", "Did you mean minimax?"),
        ("estimator=absent.py:Mine", "absent.py"),
        ("-m gamma=interval(0,1)", "List its values"),
        ("--cfg everything", "invalid choice"),
        ("gamma=${nothing}", "nothing"),
        ("intervals=maybe", "true or false"),
        ("log=x.csv", "log is a section"),
        ("log.done=x", "log.done"),
        ("device=tpu", "auto, cpu or cuda"),
        ("collect", "needs env and out"),
        ("evalute", "key=value"),
        ("--gamma=0.9", "key=value"),
        ("experiment=absent.yaml", "Can't read absent.yaml"),
        ("hydra.run.dir=x", "out="),
        ("-m gamma=0.5,1.5", "not 1.5"),
        ("-m seed=0,1 hydra/launcher=absent", "extras"),
    ],
)
def test_a_bad_config_gets_one_message_and_starts_nothing(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    assert cli.main([*NEEDED, *line.split()]) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said
    assert list(tmp_path.iterdir()) == []


def test_help_and_refusals_import_nothing_slow():
    code = (
        "import sys; from deep_minmax.command.cli import main; main(['--help']); main(['-m', 'gamma=0.5,2']);"
        "print({'torch', 'pandas', 'matplotlib', 'gymnasium', 'scipy'} & set(sys.modules))"
    )
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.splitlines()
    assert "gamma: 0.99" in lines
    assert lines[-1] == "set()"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("--version", f"deep-minmax {deep_minmax.__version__}"),
        ("--hydra-help", "--config-dir"),
        ("--cfg job -p estimator estimator=kernel", "bandwidth"),
    ],
)
def test_options_that_only_print(line, shown):
    # In a process of its own, as Hydra sets up logging for the whole of it.
    command = [sys.executable, "-m", "deep_minmax", *line.split()]
    assert shown in subprocess.run(command, capture_output=True, text=True, check=True).stdout
