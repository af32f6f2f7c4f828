"""The jobs that need PyTorch. Each imports the slow libraries that only it uses."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from deep_minmax.command import folders, inputs
from deep_minmax.command.config import Config
from deep_minmax.command.outcomes import FAILED
from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.data.summary import summarize
from deep_minmax.reporting import terminal
from deep_minmax.results.result import RESULT_FILE, Result, to_json
from deep_minmax.runs.folders import RunFolder
from deep_minmax.simulation import environments, rollouts

if TYPE_CHECKING:
    from deep_minmax.reporting.tensorboard import TensorBoard


def run(config: Config) -> int:
    """Do the config's job, and return the exit status."""
    jobs = {job.__name__: job for job in (evaluate, collect, inspect, rollout, fqi, split)}
    return jobs[config.job](config) or 0


def evaluate(config: Config) -> int | None:
    from deep_minmax import evaluation
    from deep_minmax.reporting.html import write_report

    data, starts = inputs.log(config), inputs.starts(config)
    policies, env = inputs.bound(data, inputs.policies(config, data)), inputs.env(config)
    horizon = inputs.horizon(config, data, env)
    config = replace(config, horizon=horizon)
    with folders.run_folder(config, inputs.identity(config, data, policies.values(), env)) as folder:
        path = folder.path
        if folder.holds(RESULT_FILE):
            terminal.say(f"{path} is already finished. Add overwrite=true to run it afresh.", error=True)
            result = Result.load(path)
        else:
            terminal.say(
                f"{len(data):,} transitions in {data.n_episodes:,} episodes. Writing to {path}", error=True
            )
            board = _board(folder)
            with terminal.ProgressBar() as bar:
                result = evaluation.evaluate(
                    data,
                    policies,
                    gamma=config.gamma,
                    estimators=config.estimators,
                    rollouts=config.rollouts,
                    seed=config.seed,
                    env=env,
                    starts=starts,
                    horizon=horizon,
                    intervals=config.intervals,
                    return_range=config.return_range,
                    by=config.by,
                    self_check=config.self_check,
                    cache=config.cache,
                    device=config.device,
                    reduced_precision=config.reduced_precision,
                    checkpoints=folder,
                    observers=(bar, board),
                )
            result = replace(result, config=result.config | {"command": config.plain()})
            board.finish(result)
            result.save(folder.claim(RESULT_FILE))  # This marks the run as finished.
        page = write_report(result, folder.claim(folders.REPORT_FILE))  # First, as a pipe may be closed.
    terminal.print_result(result)
    terminal.say(f"\nReport: {page}")
    return FAILED if any(estimate.failed for estimate in result.estimates) else None


def collect(config: Config) -> None:
    from deep_minmax.simulation import collection

    assert config.out
    policies = inputs.policies(config, inputs.log(config) if config.dataset else None)
    with terminal.ProgressBar() as bar:
        path = collection.collect(
            inputs.env(config),
            policies,
            steps=config.collect.steps,
            out=config.out,
            noise=config.collect.noise,
            seed=config.seed,
            observers=(bar,),
        )
    terminal.say(f"Wrote {config.collect.steps:,} transitions to {path}")


def inspect(config: Config) -> None:
    summary = summarize(inputs.log(config))
    terminal.print_log(summary)
    _keep(config, folders.SUMMARY_FILE, summary)


def rollout(config: Config) -> int | None:
    data, starts = inputs.log(config) if config.dataset else None, inputs.starts(config)
    named = inputs.env(config)
    env = named if data is None else environments.simulator_for(data, named)
    begin: dict[str, Any] = {} if isinstance(starts, str) else {"starts": starts}
    if data is not None and config.starts == "log":
        begin = {"starts": data.starts, "reset_seeds": data.origin.episode_seeds}
    horizon, measured, failures = inputs.horizon(config, data, named), {}, []
    with terminal.ProgressBar() as bar:
        for name, policy in inputs.policies(config, data).items():
            try:
                measured[name] = rollouts.rollout(
                    env,
                    policy,
                    gamma=config.gamma,
                    episodes=config.rollouts,
                    seed=config.seed,
                    horizon=horizon,
                    observers=(bar,),
                    **begin,
                )
            except InputError as error:
                failures.append((name, error))
    if not measured:
        raise failures[0][1]
    terminal.print_rollouts(measured)
    for name, failure in failures:
        terminal.say(f"{name} failed: {failure}", error=True)
    kept = ("value", "standard_error", "episodes")
    plain = {name: {key: getattr(each, key) for key in kept} for name, each in measured.items()}
    _keep(config, folders.ROLLOUTS_FILE, plain)
    return FAILED if failures else None


def fqi(config: Config) -> None:
    from deep_minmax.optimization import fitted_q_iteration

    data = inputs.log(config)
    with folders.run_folder(config, inputs.identity(config, data)) as folder:
        file = folder.claim(folders.POLICY_FILE)
        if not file.exists():
            with terminal.ProgressBar() as bar:
                fitted_q_iteration(
                    data,
                    file,
                    gamma=config.gamma,
                    settings=config.fqi,
                    seed=config.seed,
                    device=config.device,
                    checkpoints=folder,
                    observers=(bar, _board(folder)),
                )
    terminal.say(f"The greedy policy is in {file}. Evaluate it before you trust it.")


def split(config: Config) -> None:
    data = inputs.log(config)
    parts = data.split(config.share, seed=config.seed)
    with folders.run_folder(config, inputs.identity(config, data)) as folder:
        for name, part in zip(folders.PARTS, parts, strict=True):
            part.save(file := folder.claim(name))
            terminal.say(f"Wrote {len(part):,} transitions in {part.n_episodes:,} episodes to {file}")


def _board(folder: RunFolder) -> "TensorBoard":
    from deep_minmax.reporting.tensorboard import TensorBoard

    return TensorBoard(folder.path / folders.EVENTS, lambda name: folder.claim(f"{folders.EVENTS}/{name}"))


def _keep(config: Config, name: str, values: object) -> None:
    """Jobs that only print also write their numbers when they are given a folder."""
    if config.out:
        with folders.run_folder(config, inputs.identity(config)) as folder:
            write_atomically(folder.claim(name), json.dumps(to_json(values), indent=1).encode())
