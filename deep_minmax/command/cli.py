"""The `deep-minmax` command: arguments become checked configs, which are run or handed to a launcher."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from deep_minmax import __version__
from deep_minmax.command import arguments, folders, outcomes
from deep_minmax.command.config import Config, checked
from deep_minmax.core.errors import InputError
from deep_minmax.core.names import digest, folder_name
from deep_minmax.core.validation import suggestion
from deep_minmax.estimators.catalog import settings_of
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
  deep-minmax split dataset=log.csv out=parts                   write two logs, divided by episode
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


class _Parser(ArgumentParser):
    """The options of Hydra's own command line that apply here."""

    def __init__(self) -> None:
        super().__init__("deep-minmax", add_help=False)
        self.add_argument("overrides", nargs="*", help="Settings, as key=value")
        for flags, meaning in {
            "--help -h": "The jobs and their settings",
            "--hydra-help": "Hydra's help",
            "--version": "Print the version",
            "--multirun -m": "Sweep",
            "--run -r": "Run one job, which is the default",
            "--resolve": "With --cfg, fill in interpolations",
        }.items():
            self.add_argument(*flags.split(), action="store_true", help=meaning)
        self.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="Print the config")
        self.add_argument("--package", "-p", help="The part of the config to print")
        self.add_argument("--config-dir", "-cd", help="A folder with more configs")
        topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
        self.add_argument("--info", "-i", nargs="?", const="all", choices=topics, help="Hydra's set-up")

    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{message[:1].upper()}{message[1:]}. Settings are written key=value, "
            "and a file of them is given as experiment=file.yaml. See --help."
        )


def _dispatch(argv: Sequence[str]) -> int:
    parser = _Parser()
    args = parser.parse_intermixed_args(argv or ["--help"])
    if args.version:
        print(f"deep-minmax {__version__}")
        return 0
    with _hydra() as hydra:
        typed = [_with_experiment_file(argument) for argument in args.overrides]
        args.overrides = list(arguments.rewritten(typed, args.multirun, _parses, _estimator_option))
        if args.config_dir:
            place = arguments.quoted(f"file://{Path(args.config_dir).absolute()}")
            args.overrides.append(f"hydra.searchpath=[{place}]")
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
def _hydra() -> Iterator[Any]:
    """Hydra, ready to compose. `hydra.main` would print tracebacks and drop exit statuses."""
    # Defaults come from the dataclasses, so that no YAML file repeats one.
    store = ConfigStore.instance()
    base = Config().plain()
    store.store("base", {"defaults": ["_self_", {"estimator": base.pop("estimator")["name"]}], **base})
    for name in PRESETS:
        _estimator_option(name)
    with initialize_config_module(CONFIGS, "deep-minmax", version_base="1.3"):
        yield GlobalHydra.instance().hydra


def _estimator_option(source: str) -> str:
    """Add an estimator to its group, with its defaults. Hydra would take file.py:Name for a path."""
    option = source if source in PRESETS else f"own_{digest(source)}"
    defaults = Config(preset=source, estimator=settings_of(source)).plain()["estimator"]
    ConfigStore.instance().store(option, defaults, group="estimator")
    return option


def _help(hydra: Any, overrides: list[str]) -> str:
    """Hydra's own help takes twice as long."""
    settings: Any = OmegaConf.to_container(compose("config", overrides))
    experiments = ", ".join(hydra.config_loader.get_group_options("experiment"))
    return (
        f"{USAGE}\nestimator= {', '.join(PRESETS)}, or your own file.py:Name\n"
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
        values["defaults"] = [
            *values.get("defaults", []),
            {"override /estimator": _estimator_option(str(name))},
        ]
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
    if config.job == "report":
        from deep_minmax.command.report import report

        report(config.runs, config.out)
        return 0
    from deep_minmax.command import jobs

    return jobs.run(config)


def _sweep(hydra: Any, args: Namespace) -> int:
    """Check every job, launch them all, and merge their results."""
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(args.overrides)
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    choices = {each.get_key_element(): _values(each) for each in parsed}
    jobs = product(*([f"{key}={value}" for value in values] for key, values in choices.items()))
    configs = [_compose(list(job)) for job in jobs]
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


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.key_or_group} can't be swept over an interval. List its values.")
    return list(override.sweep_string_iterator())


def _sweep_job(swept: Sequence[str], directory: str, composed: DictConfig) -> Outcome:
    """One job, wherever the launcher put it. Its values name its folder, so a sweep can grow."""
    os.chdir(directory)  # A Ray worker starts wherever its cluster was started.
    hydra = HydraConfig.get()
    own = OverridesParser.create().parse_overrides(list(hydra.overrides.task))
    values = {each.key_or_group: each.value() for each in own} | {"estimator": composed.estimator.name}
    name = ",".join(f"{key}={value}" for key, value in values.items() if key in swept)
    folder = str(Path(hydra.sweep.dir, folder_name(name or "run")))
    try:
        return _run(replace(_checked(composed), out=folder)), "", folder
    except (InputError, OSError) as error:
        return *outcomes.explained(error), folder


def _merge(folder: Path) -> None:
    from deep_minmax.command.report import report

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
            advice = suggestion(option, [name for name in error.options or [] if not name.startswith("own_")])
        raise InputError(f"There is no {group or 'config'} {option!r}. {advice}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        lines = [
            str(part).splitlines()[0].rstrip(".") for part in (error, error.__cause__) if str(part or "")
        ]
        raise InputError(f"{': '.join(dict.fromkeys(lines))}. See --help.") from error


def _complain(message: str) -> None:
    print(printable(message), file=sys.stderr)
