"""TensorBoard events: one run per estimator and policy, and one that holds the Monte Carlo lines."""

import math
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import hparams

from deep_minmax.core.files import Claim
from deep_minmax.core.names import folder_name
from deep_minmax.reporting.sentences import status
from deep_minmax.reporting.tables import printable
from deep_minmax.results.result import Estimate, Result

MONTE_CARLO = "monte_carlo"


class TensorBoard:
    """An observer that logs training as it goes. `finish` adds what only the result knows.

    Events are appended directly. SummaryWriter would keep a thread per policy, and on a full disk
    that thread dies and its caller hangs.
    """

    def __init__(self, folder: str | Path, claim: Claim | None = None) -> None:
        self._folder, self._claim = Path(folder), claim
        self._file_name = f"events.out.tfevents.{time.time_ns()}.{uuid.uuid4().hex[:8]}"

    def progress(self, task: str, done: int, total: int) -> None:
        """Steps are TensorBoard's measure of progress."""

    def metrics(self, estimator: str, policy: str, step: int, values: dict[str, float]) -> None:
        self._append(self._run(estimator, policy), step, _scalars(policy, values))

    def finish(self, result: Result) -> None:
        """Add the Monte Carlo lines, the histograms of w, and the hparams with the final scores."""
        for estimator in result.estimators:
            scores = result.scores(estimator)
            for row in result.ranking(estimator):
                estimate, run = row.estimate, self._run(estimator, row.estimate.policy)
                curves = dict(estimate.curves)
                steps = [int(step) for step in curves.pop("step", [])]
                if not run.exists():
                    for i, step in enumerate(steps):
                        values = {key: curve[i] for key, curve in curves.items() if i < len(curve)}
                        self.metrics(estimator, estimate.policy, step, values)
                final = {
                    **estimate.diagnostics,
                    **scores,
                    "value": estimate.value,
                    "low": estimate.low,
                    "high": estimate.high,
                    "lift": row.lift.value if row.lift else math.nan,
                    "escape_chance": estimate.escape_chance,
                    "error": row.error,
                    "monte_carlo": row.rollout.value if row.rollout else math.nan,
                }
                self._finish_run(run, max(steps, default=0), estimate, _settings(result, estimate), final)
        last = int(max((step for e in result.estimates for step in e.curves.get("step", [])), default=1))
        for step in (0, last):
            # The estimate's own tag, so that TensorBoard draws both in one chart.
            lines = [_scalars(policy, {"value": truth.value}) for policy, truth in result.rollouts.items()]
            if lines:
                self._append(self._folder / MONTE_CARLO, step, *lines)

    def _finish_run(
        self, run: Path, step: int, estimate: Estimate, settings: dict[str, Any], final: dict[str, float]
    ) -> None:
        final = {key: value for key, value in final.items() if math.isfinite(value)}
        # The first summary would list this run's columns, and TensorBoard would show those alone for
        # every run. Without it, TensorBoard gathers the columns from all of them.
        _, *summaries = hparams(settings, {})
        summaries.append(_scalars("final", final))
        if estimate.weight_histogram.get("shares"):
            summaries.append(_histogram(f"{estimate.policy}/weights", **estimate.weight_histogram))
        self._append(run, step, *summaries)

    def _run(self, estimator: str, policy: str) -> Path:
        return self._folder / folder_name(estimator) / folder_name(policy)

    def _append(self, run: Path, step: int, *summaries: Any) -> None:
        file = run / self._file_name
        events = [Event(step=step, summary=summary) for summary in summaries]
        if not file.exists():
            if self._claim:
                self._claim(file.relative_to(self._folder).as_posix())
            run.mkdir(parents=True, exist_ok=True)
            # START hides the points that an interrupted run logged after its last checkpoint.
            start = Event(step=step, session_log=SessionLog(status=SessionLog.START))
            events = [Event(file_version="brain.Event:2"), start, *events]
        with file.open("ab") as stream:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(stream).write(event.SerializeToString())


def _scalars(group: str, values: Mapping[str, float]) -> Any:
    tagged = [Summary.Value(tag=printable(f"{group}/{key}"), simple_value=v) for key, v in values.items()]
    return Summary(value=tagged)


def _histogram(tag: str, edges: list[float], shares: list[float]) -> Any:
    centres = np.add(edges[:-1], edges[1:]) / 2
    histogram = HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=sum(shares),
        sum=centres @ shares,
        sum_squares=centres**2 @ shares,
        bucket_limit=edges[1:],
        bucket=shares,
    )
    return Summary(value=[Summary.Value(tag=printable(tag), histo=histogram)])


def _settings(result: Result, estimate: Estimate) -> dict[str, Any]:
    own = result.config.get("estimators", {}).get(estimate.estimator, {})
    names = {"policy": estimate.policy, "estimator": estimate.estimator, "verdict": status(estimate)}
    settings = {**own, **names, "gamma": result.gamma, "horizon": result.horizon, "seed": estimate.seed}
    return {k: v if isinstance(v, int | float) else printable(str(v)) for k, v in settings.items()}
