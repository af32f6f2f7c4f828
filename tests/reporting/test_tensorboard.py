from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from deep_minmax.reporting.tensorboard import TensorBoard
from tests.made_up import estimate, result, trained


def points(run, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(run)).Reload().Scalars(tag)]


def test_the_estimate_and_the_monte_carlo_line_share_a_chart(tmp_path):
    TensorBoard(tmp_path).finish(trained("ab"))
    assert len(points(tmp_path / "minimax/a", "a/value")) == 41
    assert points(tmp_path / "monte_carlo", "a/value") == [(0, 100.5), (8000, 100.5)]
    assert points(tmp_path / "minimax/b", "final/error") == [(8000, -0.5)]
    events = EventAccumulator(str(tmp_path / "minimax/b")).Reload()
    assert events.Histograms("b/weights")[0].histogram_value.bucket == [0.1, 0.4, 0.4, 0.1]
    stored = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    settings = HParamsPluginData.FromString(stored).session_start_info.hparams
    assert (settings["steps"].number_value, settings["verdict"].string_value) == (8000, "unsupported")


def test_the_hparams_tab_has_the_columns_of_every_run(tmp_path):
    for name, settings in {"minimax": {"width": 8}, "kernel": {"bandwidth": 0.5}}.items():
        only = estimate("a", 1.0, estimator=name, diagnostics={f"of_{name}": 1.0})
        TensorBoard(tmp_path / name).finish(result(only, config={"estimators": {name: settings}}))
    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path))
    events.Reload()
    backend = Context(TBContext(data_provider=MultiplexerDataProvider(events, str(tmp_path))))
    request = RequestContext()
    tab = backend.experiment_from_metadata(request, "", True, backend.hparams_metadata(request, ""), None)
    assert {"width", "bandwidth", "policy"} <= {column.name for column in tab.hparam_infos}
    assert {"final/of_minimax", "final/of_kernel"} <= {column.name.tag for column in tab.metric_infos}


def test_a_resumed_run_replaces_the_points_after_its_checkpoint(tmp_path):
    for value, steps in [(1.0, [10, 20, 30]), (2.0, [20, 30, 40])]:
        board = TensorBoard(tmp_path)
        for step in steps:
            board.metrics("minimax", "a", step, {"value": value})
    assert points(tmp_path / "minimax/a", "a/value") == [(10, 1), (20, 2), (30, 2), (40, 2)]


def test_any_name_gets_its_own_run_inside_the_folder(tmp_path):
    names = ["..", "../a", "x/y", "x_y", "é" * 300]
    TensorBoard(tmp_path / "board").finish(trained(names))
    assert len(list(tmp_path.glob("board/minimax/*/events*"))) == len(names)
