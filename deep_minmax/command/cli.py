"""The `deep-minmax` command: arguments become checked configs, which are run or handed to a launcher."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from deep_minmax.command import arguments, folders, outcomes
from deep_minmax.command.config import Config, checked, preset
from deep_minmax.command.conversion import suggestion
from deep_minmax.core.errors import InputError
from deep_minmax.core.names import folder_name
from deep_minmax.estimators.settings import PRESETS
from deep_minmax.reporting.tables import printable

CONFIGS = "deep_minmax.conf"
LAUNCHERS = ("joblib", "submitit", "ray")
USAGE = """\
deep-minmax: what a policy is worth, from a log, and how far to trust that.

  deep-minmax dataset=log.hdf5 policy=agent.zip                 evaluate; a folder or a list is ranked
  deep-minmax inspect dataset=log.csv                           describe a log
  deep-minmax rollout env=Hopper-v5 policy=agent.zip            measure a policy in a simulator
  deep-minmax collect env=Hopper-v5 policy=agents/ out=log-v0   write a Minari log
  deep-minmax fqi dataset=log.hdf5                              learn a greedy policy from a log
  deep-minmax report runs=runs/hopper                           rebuild a report, or merge a sweep
  deep-minmax -m estimator=minimax,fqe seed=0,1,2 ...           sweep
"""
Outcome = tuple[int, str, str]  # A sweep job's exit status, message and folder.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        with outcomes.stopping_on_sigterm(), _hydra_errors():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except (InputError, OSError, KeyboardInterrupt) as error:
        status, message = outcomes.explained(error)
        _complain(message)
        return status


def _dispatch(argv: Sequence[str]) -> int:
    parser = get_args_parser()
    args, unknown = parser.parse_known_intermixed_args(argv or ["--help"])
    if unknown or args.shell_completion or args.experimental_rerun or args.config_path or args.config_name:
        raise InputError(
            f"{unknown[0] if unknown else 'That option'} is not supported. Settings are written key=value, "
            "and a file of them is given as experiment=file.yaml. See --help."
        )
    with _hydra(args.config_dir) as hydra:
        typed = [_with_experiment_file(argument) for argument in args.overrides]
        args.overrides = list(arguments.rewritten(typed, args.multirun, _parses))
        if args.help:
            print(_help(hydra, args.overrides))
        elif args.hydra_help:
            hydra.hydra_help("config", parser, args)
        elif args.cfg:
            hydra.show_cfg("config", args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, "config", args.overrides)
        else:
            return _sweep(hydra, args) if args.multirun else _run(_compose(args.overrides))
    return 0


@contextmanager
def _hydra(config_dir: str | None) -> Iterator[Hydra]:
    """Hydra set up as `hydra.main` does it. That decorator would print tracebacks and drop exit statuses."""
    # Defaults come from the dataclasses, so that no YAML file repeats one.
    store = ConfigStore.instance()
    base = Config().plain()
    store.store("base", {"defaults": ["_self_", {"estimator": base.pop("estimator")["name"]}], **base})
    for name, settings in PRESETS.items():
        store.store(name, Config(preset=name, estimator=settings).plain()["estimator"], group="estimator")
    version.setbase("1.3")
    search_path = create_config_search_path(f"pkg://{CONFIGS}")
    if config_dir:
        search_path.prepend(
            "user", f"file://{Path(config_dir).absolute()}", SearchPathQuery(provider="schema")
        )
    try:
        yield Hydra.create_main_hydra2("deep-minmax", search_path)
    finally:
        GlobalHydra.instance().clear()


def _help(hydra: Hydra, overrides: list[str]) -> str:
    """Hydra's own help takes twice as long."""
    settings: Any = OmegaConf.to_container(compose("config", overrides))
    experiments = ", ".join(hydra.config_loader.get_group_options("experiment"))
    return (
        f"{USAGE}\nestimator= {', '.join(PRESETS)}\n"
        f"experiment= {experiments}, or your own file.yaml\n\n"
        "Change a setting as in gamma=0.995 or estimator.steps=1e4. docs/command.md describes them.\n\n"
        + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
    )


def _with_experiment_file(argument: str) -> str:
    """Make experiment=file.yaml an option of the experiment group."""
    key, _, path = argument.partition("=")
    if key.lstrip("+") != "experiment" or not path.lower().endswith((".yaml", ".yml")):
        return argument
    try:
        with Path(path).expanduser().open("rb") as file:
            values: Any = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Can't read {path} as YAML: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings, one key: value to a line.")
    chosen = values.pop("estimator", None) or {}
    settings = dict(chosen) if isinstance(chosen, dict) else {"name": chosen}
    if name := settings.pop("name", None):
        preset(str(name))
        values["defaults"] = [*values.get("defaults", []), {"override /estimator": name}]
    ConfigStore.instance().store("file", values | {"estimator": settings}, "experiment", "_global_")
    return "experiment=file"


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def _compose(overrides: list[str]) -> Config:
    for override in OverridesParser.create().parse_overrides(overrides):
        key = override.key_or_group
        if override.is_sweep_override():
            raise InputError(f"{key} has several values. Add -m to sweep over them, or write a list: [a,b].")
        if key in ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir", "hydra.mode"):
            raise InputError(f"{key} is not used. Name the folder with out=, and ask for a sweep with -m.")
    return _checked(compose("config", overrides))


def _checked(composed: DictConfig) -> Config:
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return checked(values)


def _run(config: Config) -> int:
    from deep_minmax.command import jobs

    return jobs.run(config)


def _sweep(hydra: Hydra, args: Namespace) -> int:
    """Check every job, launch them all, and merge their results."""
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(args.overrides)
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    configs = [_compose(list(job)) for job in BasicSweeper.split_arguments(parsed, None)[0]]
    if len({config.out for config in configs}) > 1:
        raise InputError("out names the whole sweep's folder, so it must be the same for every job.")

    first = configs[0]
    with folders.sweep_folder(configs, args.overrides) as folder:
        place = [f"hydra.sweep.dir={arguments.quoted(str(folder.absolute()))}", "hydra.sweep.subdir=."]
        task = partial(_sweep_job, swept, os.getcwd())
        try:
            batches = hydra.multirun("config", task, [*args.overrides, *place])
        except Exception as error:
            # A scheduler that refuses a job, or kills one, is no fault in this program.
            if type(error).__module__.split(".")[0] in LAUNCHERS or "srun" in str(error):
                raise OSError(
                    f"The launcher failed, and finished jobs are kept in {folder}. {error}"
                ) from error
            raise
        ends: list[Outcome] = [job.return_value for batch in batches for job in batch]
        for message in dict.fromkeys(message for _, message, _ in ends if message):
            names = [Path(path).name for _, own, path in ends if own == message]
            _complain(message if len(names) == len(ends) else f"{' and '.join(names)}: {message}")
        if first.job == "evaluate" and any(not message for _, message, _ in ends):
            _merge(folder)
    return max(status for status, _, _ in ends)


def _sweep_job(swept: Sequence[str], directory: str, composed: DictConfig) -> Outcome:
    """One job, wherever the launcher put it. Its values name its folder, so a sweep can grow."""
    os.chdir(directory)  # A Ray worker starts wherever its cluster was started.
    hydra = HydraConfig.get()
    own = OverridesParser.create().parse_overrides(list(hydra.overrides.task))
    name = ",".join(f"{o.key_or_group}={o.value()}" for o in own if o.key_or_group in swept)
    folder = str(Path(hydra.sweep.dir, folder_name(name or "run")))
    try:
        return _run(replace(_checked(composed), out=folder)), "", folder
    except (InputError, OSError) as error:
        return *outcomes.explained(error), folder


def _merge(folder: Path) -> None:
    from deep_minmax.command.sweeps import report

    try:
        report([folder], None)
    except InputError as error:  # A sweep over gamma or logs is fine, but has no single ranking.
        _complain(f"Each run has its own report in {folder}. {error}")


@contextmanager
def _hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if group == "hydra/launcher":
            advice = (
                'Launchers are extras: in a clone, run pip install ".[joblib]", ".[submitit]" or ".[ray]".'
            )
        else:
            advice = suggestion(option, error.options or [])
        raise InputError(f"There is no {group or 'config'} {option!r}. {advice}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        lines = [
            str(part).splitlines()[0].rstrip(".") for part in (error, error.__cause__) if str(part or "")
        ]
        raise InputError(f"{': '.join(dict.fromkeys(lines))}. See --help.") from error


def _complain(message: str) -> None:
    print(printable(message), file=sys.stderr)
