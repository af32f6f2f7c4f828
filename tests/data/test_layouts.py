"""One log, written down as people and their tools write it, gives one set of transitions."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from deep_minmax import fitted_q_iteration
from deep_minmax.core.errors import InputError
from deep_minmax.data.load import load_dataset
from deep_minmax.data.summary import summarize


@pytest.fixture(params=[True, False], ids=["discrete", "continuous"])
def log(make_log, request):
    return make_log([4, 7, 3, 9, 5, 6] * 5, [True, False, True] * 10, discrete=request.param)


def joined(parts):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def with_final_rows(log, spare_action, spare_reward, filler=0):
    """T + 1 rows an episode. The spare action and reward are each on the "first" row or the "last"."""

    def padded(values, where):
        spare = np.full_like(values[:1], filler, np.result_type(values, filler))
        return np.concatenate([spare, values] if where == "first" else [values, spare])

    return joined(
        [
            {
                "observation": e.obs,
                "action": padded(e.action, spare_action),
                "reward": padded(e.reward, spare_reward),
                "is_first": (t := np.arange(len(e.obs))) == 0,
                "is_last": t == t[-1],
                "is_terminal": (t == t[-1]) & e.terminated[-1],
                "episode": np.full(len(t), i),
            }
            for i, e in enumerate(log.episodes)
        ]
    )


def without(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


@pytest.mark.parametrize("spare", [("first", "first"), ("last", "last"), ("last", "first")])
def test_dreamers_and_rlds_rows(log, spare):
    arrays = with_final_rows(log, *spare)
    log.check(load_dataset(arrays))
    log.check(load_dataset(without(arrays, "episode")))


def test_one_hot_actions_beside_is_first(make_log):
    log = make_log(discrete=True)
    arrays = with_final_rows(log, "first", "first")
    arrays["action"] = np.float32(np.eye(3)[arrays["action"]] * ~arrays["is_first"][:, None])
    log.check(load_dataset(arrays))


@pytest.mark.parametrize("marks", [("episode",), ()])
def test_tdmpc2s_rows_start_with_nan(log, marks):
    arrays = with_final_rows(log, "first", "first", np.nan)
    arrays["is_terminal"] = np.where(arrays["is_first"], np.nan, arrays["is_terminal"])
    arrays = {name: arrays[name] for name in ("observation", "action", "reward", "is_terminal", *marks)}
    log.check(load_dataset(arrays, action_kind="discrete" if arrays["action"].ndim == 1 else "auto"))


@pytest.mark.parametrize(("where", "rows"), [("first", "arrival"), ("last", "final")])
def test_zeros_with_no_is_first_are_asked_about(log, where, rows):
    arrays = without(with_final_rows(log, where, where), "is_first")
    with pytest.raises(InputError, match=rf"{where} row has an action and a reward of 0.*log\.rows={rows}"):
        load_dataset(arrays)
    log.check(load_dataset(arrays, rows=rows))


def test_is_first_with_no_filler_is_asked_about(log):
    arrays = log.flat("next_observations") | {"is_first": log.arrays()["step"] == 0}
    with pytest.raises(InputError, match=r"log\.rows=steps"):
        load_dataset(arrays)
    log.check(load_dataset(arrays, rows="steps"), knows_next=False)


def with_autoreset_rows(log):
    parts = []
    for e, after in zip(log.episodes, [*log.episodes[1:], None], strict=True):
        parts.append([e.obs[:-1], e.action, e.reward, e.obs[1:], e.terminated, e.truncated])
        if after is not None:
            parts.append([e.obs[-1:], e.action[:1], np.float32([0]), after.obs[:1], [False], [False]])
    return joined([dict(zip(log.flat(), part, strict=True)) for part in parts])


@pytest.mark.parametrize("lacks", ["nothing", "next_observations"])
def test_autoreset_rows_are_dropped_and_counted(log, lacks):
    data = load_dataset(without(with_autoreset_rows(log), lacks))
    assert data.notes[0] == "29 rows dropped that only reset the environment."
    assert np.array_equal(data.starts, [e.obs[0] for e in log.episodes])
    count = len(data) if lacks == "nothing" else len(data) - 1
    assert np.array_equal(data.next_obs[:count], log.flat()["next_observations"][:count])


def test_autoreset_rows_among_sparse_rewards(log):
    for e in log.episodes:
        e.reward = np.float32(e.terminated)
    with pytest.raises(InputError, match=r"log\.rows=autoreset"):
        load_dataset(with_autoreset_rows(log))
    log.check(load_dataset(with_autoreset_rows(log), rows="autoreset"))
    log.check(load_dataset(log.flat()))
    for e in log.episodes:  # Now the reset shows as a jump.
        e.obs = np.cumsum(1 + e.obs / 10, axis=0)
    log.check(load_dataset(with_autoreset_rows(log)))


def test_first_steps_that_often_earn_nothing_are_no_autoreset(make_log):
    log = make_log([5] * 400, [True] * 400)
    arrays = log.flat("next_observations")
    arrays["rewards"] = np.float32(arrays["rewards"] > 1)
    arrays["rewards"][0] = 1
    assert len(load_dataset(arrays)) == 2000


@pytest.mark.parametrize("mark", [-1, 99, "none"])
def test_a_mark_for_no_action(make_log, mark):
    log = make_log([4, 7, 3, 9], discrete=True)
    arrays = without(with_final_rows(log, "last", "last"), "is_first")
    action = pd.Series(arrays["action"], dtype=object)
    action = (action.map("drug {}".format) if mark == "none" else action).mask(arrays.pop("is_last"), mark)
    arrays["action"] = action.tolist()
    if mark != "none":
        log.check(load_dataset(arrays))
        arrays["reward"] = arrays["reward"] + (action == mark) * 5
    with pytest.raises(InputError, match=rf"log\.no_action={mark}\."):
        load_dataset(arrays)
    data = load_dataset(arrays, no_action=mark)
    assert np.array_equal(data.action, log.flat()["actions"])
    assert data.reward.sum() == pytest.approx(np.sum(arrays["reward"]), abs=1e-4)
    assert len(load_dataset(arrays, rows="steps")) == len(arrays["reward"]) - 2


class Batch:
    """What is used of a TensorDict."""

    def __init__(self, content, batch_size):
        self.content, self.batch_size = content, batch_size

    def items(self, include_nested, leaves_only):
        return self.content.items()


def test_torchrls_keys(log, monkeypatch):
    flat = {name: torch.tensor(values) for name, values in log.flat().items()}
    action = flat["actions"]
    following = {
        "observation": flat["next_observations"],
        "reward": flat["rewards"][:, None],
        "terminated": flat["terminals"][:, None],
        "done": (flat["terminals"] | flat["timeouts"])[:, None],
    }
    root = {
        "observation": flat["observations"],
        "action": torch.nn.functional.one_hot(action) if action.ndim == 1 else action,
        "done": torch.zeros(len(action), 1, dtype=torch.bool),
        "terminated": torch.zeros(len(action), 1, dtype=torch.bool),
    }
    log.check(load_dataset(root | {"next": following}))
    log.check(load_dataset(root | {f"next/{name}": values for name, values in following.items()}))
    log.check(load_dataset(root | {("next", name): values for name, values in following.items()}))
    module = type("Module", (), {"TensorDictBase": Batch})
    monkeypatch.setitem(sys.modules, "tensordict", module)
    log.check(
        load_dataset(
            Batch(root | {("next", name): values for name, values in following.items()}, [len(action)])
        )
    )


@pytest.mark.parametrize("name", ["Charted", "timestamp", "day"])
def test_rows_out_of_order_are_asked_about(log, name):
    table = log.table("next_observations")
    step = table.pop("step")
    times = pd.Timestamp("2026-03-14") + pd.to_timedelta(step, "h")
    table[name] = times.dt.strftime("%d/%m/%Y %H:%M") if name == "Charted" else step
    log.check(load_dataset(table), knows_next=False)
    table = table.sample(frac=1, random_state=0)
    with pytest.raises(InputError, match=rf"log\.columns\.step={name}"):
        load_dataset(table)
    log.check(load_dataset(table, columns={"step": name}), knows_next=False)
    with pytest.raises(InputError, match=r"end flag isn't on the last row.*'position'"):
        load_dataset(table.drop(columns=name).assign(position=step))


def days(extra=None):
    rng, hour = np.random.default_rng(0), np.arange(2400) % 24
    features = [hour, rng.normal(size=len(hour)), *([extra(hour, rng)] if extra else [])]
    return {
        "obs": np.column_stack(features),
        "action": rng.integers(2, size=len(hour)),
        "reward": rng.random(len(hour)),
        "terminal": np.zeros(len(hour), bool),
    }


@pytest.mark.parametrize("extra", [None, lambda hour, rng: np.cumsum(rng.normal(size=len(hour)))])
def test_a_clocks_wrap_is_no_reset(extra):
    data = load_dataset(days(extra))
    assert data.n_episodes == 1
    assert "jump" not in " ".join(summarize(data)["warnings"])


def test_a_daily_total_beside_the_clock_is_asked_about():
    arrays = days(lambda hour, rng: np.cumsum(1 + rng.random((100, 24)), axis=1).ravel())
    with pytest.raises(InputError, match=r"log\.time_limit=24.*log\.jumps=keep"):
        load_dataset(arrays)
    assert load_dataset(arrays, jumps="keep").n_episodes == 1


def test_ends_at_a_fixed_length_are_asked_about_whatever_the_rewards(make_log):
    # A contract of 20 months with a penalty for leaving early would look the same.
    log = make_log([*range(2, 14), *[20] * 8], [True] * 12 + [False] * 8)
    for e in log.episodes:
        e.reward = np.float32(e.terminated) - 1
    log.check(load_dataset(log.arrays("terminals", "timeouts") | {"done": log.flat()["terminals"]}))
    done = log.flat()["terminals"] | log.flat()["timeouts"]
    for ends in ({"done": done}, {"done": done, "rewards": 1.0 * done}, {"episode": log.arrays()["episode"]}):
        with pytest.raises(InputError, match=r"log\.done=terminal.*log\.time_limit=20"):
            load_dataset(log.flat("terminals", "timeouts") | ends)
    log.check(load_dataset(log.flat("terminals", "timeouts") | {"done": done}, time_limit=20))


def test_one_decision_a_row():
    arrays = {"obs": np.eye(4), "action": [0, 1, 1, 0], "reward": [0, 1, 0, 1], "pscore": [0.2, 0.8] * 2}
    data = load_dataset(arrays)
    assert data.one_step
    assert data.terminated.all()
    assert data.episode.tolist() == [0, 1, 2, 3]
    assert data.action_probability.tolist() == arrays["pscore"]
    treated = {"propensity_score" if name == "pscore" else name: values for name, values in arrays.items()}
    assert load_dataset(treated).action_probability is None  # It may be the chance of action 1 on every row.
    with pytest.raises(InputError, match=r"no episodes.*gamma=0"):
        fitted_q_iteration(arrays, "unused.safetensors")
    trajectory = load_dataset(arrays, done="time_limit")
    assert (trajectory.one_step, trajectory.n_episodes, len(trajectory)) == (False, 1, 3)
    with pytest.raises(InputError, match="actions hold NaN"):
        load_dataset(arrays | {"action": [np.nan, 1, 1, 0]})


def test_sparse_ids_of_states_and_actions():
    ids = np.resize([7, 50_001, 99_999], 30)
    table = pd.DataFrame({"state": ids, "action": ids[::-1], "reward": 1.0, "terminal": ids == 99_999})
    with pytest.raises(InputError, match=r"log\.observation_kind=discrete"):
        load_dataset(table)
    with pytest.raises(InputError, match=r"100,000 discrete actions.*log\.action_kind=discrete"):
        load_dataset(table, observation_kind="discrete")
    data = load_dataset(table, observation_kind="discrete", action_kind="discrete")
    assert data.action_space == spaces.Discrete(3)
    assert data.action_label(2) == "99999"
    assert data.features(data.obs[:3]).tolist() == np.eye(3).tolist()
    assert data.frame(data.obs)["state"].tolist() == ids.tolist()
