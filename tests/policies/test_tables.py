"""Policies that speak in a table's own words: functions of a frame, fitted models, columns and arrays."""

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from deep_minmax import InputError, load_dataset, load_policies, load_policy, rollout
from deep_minmax.core.randomness import seeded
from deep_minmax.policies.bound import bind_to

OBSERVED = ["Blood pressure", "Kidneys", "Lactate"]


def rule(frame):
    return np.where((frame["Kidneys"] == "weak") | (frame["Blood pressure"] > 0.5), "wait", "drug")


@pytest.fixture
def table():
    """Sixty stays of four rows. Half end, and half are cut off."""
    rng, row = np.random.default_rng(0), np.arange(240)
    table = pd.DataFrame(
        {"episode": row // 4, "step": row % 4, "Blood pressure": rng.normal(size=240).round(4)}
    )
    table["Kidneys"] = rng.choice(["weak", "normal"], 240)
    table["Lactate"] = np.where(rng.random(240) < 0.3, np.nan, rng.random(240).round(2))
    table["action"], table["reward"] = rng.choice(["wait", "drug", "surgery"], 240), rng.random(240)
    table["terminated"], table["Proposed"] = row % 8 == 3, rule(table)
    return table


def read(table, observed=OBSERVED):
    return load_dataset(table, columns={"observation": observed})


def chances(policy, data, rows=None, **options):
    """By label, at the log's observations."""
    bound = bind_to(load_policy(policy, data=data, **options), data)
    found = bound.probabilities(data.obs if rows is None else rows).numpy()
    return pd.DataFrame(found, columns=[data.action_label(i) for i in range(found.shape[1])])


def follows_the_rule(policy, data, rows=None, **options):
    wanted = rule(data.frame(data.obs if rows is None else rows))
    return chances(policy, data, rows, **options).idxmax(axis=1).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    "function",
    [
        rule,
        lambda frame: list(rule(frame)),
        lambda frame: pd.Series(rule(frame), dtype="category"),
        lambda frame: frame.assign(order=rule(frame)).sort_values("Lactate")["order"],
        lambda frame: pd.DataFrame({"order": rule(frame)}),
        lambda frame: pd.get_dummies(rule(frame)),
    ],
)
def test_a_function_of_a_frame_may_answer_in_any_usual_form(function, table):
    assert follows_the_rule(function, read(table), inputs="frame")


def test_probabilities_go_by_label_and_one_left_out_has_none(table):
    data = read(table)
    found = chances(lambda frame: {"wait": 0.25, "drug": 0.75}, data, inputs="frame")
    assert found.iloc[0].to_dict() == {"wait": 0.25, "drug": 0.75, "surgery": 0}
    assert (chances(lambda frame: "surgery", data, inputs="frame")["surgery"] == 1).all()


def test_a_frame_is_asked_for_all_rows_at_once(table):
    data, sizes = read(table), []
    bound = bind_to(load_policy(lambda frame: sizes.append(len(frame)) or rule(frame), inputs="frame"), data)
    assert sum(sizes) < 2000
    bound.act(np.tile(data.obs, (100, 1)))
    assert sizes[-1] == 100 * len(data)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frame: "Drugs", "action 'Drugs', but the log's actions are .*'surgery'"),
        (lambda frame: frame["Age"], "looks for 'Age'.*'Kidneys'"),
        (lambda frame: frame["Kidneys"].map({"weak": "wait"}), "no action for some rows"),
        (lambda frame: {"wait": 25, "drug": 75}, "sum to 1"),
        (lambda frame: {"wait": -1, "drug": 2}, "0 or more"),
        (lambda frame: np.full((len(frame), 3), 1 / 3), "whose they are"),
        (
            lambda frame: np.where(frame["Lactate"] > frame["Lactate"].quantile(0.95), "drug", "wait"),
            "mixes rows",
        ),
    ],
)
def test_a_wrong_answer_is_refused_in_the_logs_words(function, message, table):
    with pytest.raises(InputError, match=f"^The policy 'mine' .*{message}"):
        bind_to(load_policy(function, inputs="frame"), read(table), "mine")


def test_a_rule_loaded_as_a_network_is_told_about_frames(table):
    with pytest.raises(InputError, match="inputs=frame"):
        bind_to(rule, read(table))


def test_labels_that_are_numbers_are_not_positions(table):
    data = read(table.assign(action=table["action"].map({"wait": 1, "drug": 2, "surgery": 3})))
    assert (chances(lambda frame: 2.0, data, inputs="frame")["2"] == 1).all()
    never_zero = DecisionTreeClassifier(min_samples_leaf=200).fit(table[["Lactate"]], [0, 2] + [1] * 238)
    with pytest.raises(InputError, match=r"classes '0', '1', '2'.*labels="):
        bind_to(never_zero, data)
    assert (chances(never_zero, data, labels=[1, 2, 3])["2"] == 1).all()
    labelled = never_zero.fit(table[["Lactate"]], [1, 3] + [2] * 238)
    assert (chances(labelled, data, labels=[1, 2, 3])["2"] == 1).all()


def test_a_frame_policy_runs_in_a_simulator():
    by_frame = load_policy(lambda frame: (frame["obs_3"] > 0).astype(int), inputs="frame")
    values = [
        rollout("CartPole-v1", each, horizon=20, episodes=2) for each in (by_frame, lambda obs: obs[:, 3] > 0)
    ]
    assert values[0] == values[1]


@pytest.fixture
def pipeline(table):
    encoder = make_column_transformer((OneHotEncoder(), ["Kidneys"]), remainder="passthrough")
    return make_pipeline(encoder, LogisticRegression()).fit(
        table[["Kidneys", "Blood pressure"]], table["Proposed"]
    )


def test_a_model_gets_its_own_columns_in_its_own_order(table, pipeline):
    data = read(table)
    seen = data.frame(data.obs)[["Kidneys", "Blood pressure"]]
    assert chances(pipeline, data).idxmax(axis=1).tolist() == pipeline.predict(seen).tolist()
    found = chances(pipeline, data, deterministic=False)
    np.testing.assert_allclose(found[list(pipeline.classes_)], pipeline.predict_proba(seen), atol=1e-6)
    with pytest.raises(InputError, match=r"needs the columns 'Kidneys'.*log\.columns\.observation"):
        bind_to(pipeline, read(table, ["Lactate", "Blood pressure"]))


@pytest.mark.parametrize("name", ["model.pkl", "model.joblib"])
def test_a_pickled_model_needs_trust(name, table, pipeline, tmp_path, touching):
    joblib.dump(touching, tmp_path / name)
    with pytest.raises(InputError, match="trust_code"):
        load_policy(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    joblib.dump(pipeline, tmp_path / name)
    [policy] = load_policies(tmp_path / name.replace("model", "*"), trust_code=True).values()
    assert chances(policy, read(table)).equals(chances(pipeline, read(table)))


@pytest.mark.parametrize("named", [False, True])
def test_a_regressor_gives_continuous_actions_on_a_log_without_names(named, drift):
    data, states = load_dataset(drift), drift["observations"]
    model = LinearRegression().fit(pd.DataFrame({"x": states[:, 0]}) if named else states, -states[:, 0] / 4)
    bound = bind_to(model, data)
    np.testing.assert_allclose(bound.act(data.obs), -data.obs / 4, atol=1e-6)
    assert any("matched in order" in note for note in bound.notes) == named
    with pytest.raises(InputError, match="no probabilities"):
        load_policy(model, deterministic=False)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("file", ["lightgbm.txt", "xgboost.json", "xgboost.ubj"])
def test_a_booster_acts_the_same_live_and_from_its_own_file(file, classes, table, tmp_path):
    library, data = pytest.importorskip(file.partition(".")[0]), read(table)
    seen = data.frame(data.obs)[["Lactate", "Kidneys", "Blood pressure"]]
    seen["Kidneys"] = pd.Categorical(seen["Kidneys"], ["weak", "normal"])
    target = (rule(seen) == "drug") + (classes - 2) * (seen["Lactate"] > 0.5)
    if "lightgbm" in file:
        model = library.LGBMClassifier(n_estimators=3, verbose=-1, min_data_per_group=5).fit(seen, target)
        model.booster_.save_model(tmp_path / file)
    else:
        model = library.XGBClassifier(n_estimators=3, enable_categorical=True).fit(seen, target)
        model.save_model(tmp_path / file)
    labels = ["wait", "drug", "surgery"][:classes]
    for source in (model, tmp_path / file):
        found = chances(source, data, deterministic=False, labels=labels)
        np.testing.assert_allclose(found[labels], model.predict_proba(seen), atol=1e-6)
        best = chances(source, data, labels=labels)[labels].to_numpy().argmax(1)
        assert best.tolist() == model.predict(seen).tolist()
        with pytest.raises(InputError, match=r"labels=\["):
            bind_to(source, data)
    assert list(load_policies(tmp_path)) == [library.__name__]


def test_a_column_is_known_on_the_log_and_nowhere_else(table):
    data = read(table.sample(frac=1, random_state=0))
    assert follows_the_rule("column:Proposed", data)
    assert follows_the_rule("column:Proposed", data, data.next_obs[~data.terminated])
    bound = bind_to("column:Proposed", data)
    assert not bound.is_random
    assert len(bound.act(data.next_obs)) == len(data)
    with pytest.raises(InputError, match="only on the log's own rows"):
        bound.act(data.obs + np.float32([1e-3, 0, 0, 0]))


def test_columns_of_probabilities_go_by_the_labels_in_their_names(table):
    share = np.where(table["Kidneys"] == "weak", 1, 0.333)
    data = read(table.assign(p_wait=share, p_drug=np.where(share < 1, 0.666, np.nan)))
    [(name, policy)] = load_policies("column:p_*", data=data).items()
    wanted = np.where(data.frame(data.obs)["Kidneys"] == "weak", 0, 2 / 3)
    assert name == "p_*"
    np.testing.assert_allclose(chances(policy, data)["drug"], wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("row", "message"), [(1, "blank on 1 of"), (3, "blank on 1 of"), (7, "final observation of 1 ")]
)
def test_a_blank_that_is_needed_is_refused(row, message, table):
    table.loc[row, "Proposed"] = None
    with pytest.raises(InputError, match=message):
        load_policy("column:Proposed", data=read(table))


def one_state(actions, **columns):
    return load_dataset(
        pd.DataFrame({"obs": 0.5, "action": actions, "reward": 1.0, "terminated": True, **columns})
    )


def test_equal_observations_with_different_entries_get_their_mixture():
    data = one_state(["a", "b"] * 4, mine=["a", "b", "b", "b"] * 2)
    assert chances("column:mine", data).iloc[0].to_dict() == {"a": 0.25, "b": 0.75}
    data = one_state(np.linspace(-1, 1, 8), mine=[-0.5, 0.5, 0.5, 0.5] * 2)
    bound = bind_to("column:mine", data)
    with seeded(0):
        doses, counts = bound.sample(data.obs, 500).unique(return_counts=True)
    assert doses.tolist() == [-0.5, 0.5]
    assert counts[0] / counts.sum() == pytest.approx(0.25, abs=0.03)
    assert "different entries for equal observations, on 8 rows" in bound.notes[0]


def test_continuous_columns_are_matched_to_the_actions_by_name():
    steps = np.linspace(0.1, 0.9, 8)
    columns = {"obs": steps, "action_rate": steps, "action_dose": -steps, "new_dose": -0.25, "new_rate": 0.5}
    data = load_dataset(pd.DataFrame(columns | {"reward": 1.0, "terminated": True}))
    first = bind_to("column:new_*", data).act(data.obs)[0].tolist()
    assert dict(zip(data.table.action_names, first, strict=True)) == {
        "action_rate": 0.5,
        "action_dose": -0.25,
    }


def test_a_next_column_gives_the_entry_where_an_episode_is_cut_off():
    columns = {"obs": [0.5, 1.5], "next_obs": [1.5, 2.5], "action": [0, 1], "reward": 1.0, "mine": 0}
    table = pd.DataFrame(columns | {"terminated": False, "truncated": [False, True]})
    with pytest.raises(InputError, match="next_X"):
        load_policy("column:mine", data=load_dataset(table))
    data = load_dataset(table.assign(next_mine=[0, 1]))
    assert bind_to("column:mine", data).act(data.next_obs).tolist() == [0, 1]


def test_an_array_holds_actions_or_probabilities(finite, tmp_path):
    log, table = finite.log, finite.policies["first"].table
    np.save(tmp_path / "chances.npy", table[log.obs[:, 0]])
    np.testing.assert_allclose(chances(tmp_path / "chances.npy", log), table[log.obs[:, 0]], atol=1e-6)
    actions = log.obs[:, 0] % 2
    for form in (actions, actions.tolist(), torch.tensor(actions), pd.Series(actions)):
        [policy] = load_policies(form, data=log).values()
        assert bind_to(policy, log).act(log.obs).tolist() == actions.tolist()
    with pytest.raises(InputError, match="but the log has"):
        load_policy(actions[1:], data=log)


def test_an_array_follows_the_tables_rows_or_is_refused(table):
    assert follows_the_rule(rule(table), read(table))  # Its last rows are final observations.
    assert follows_the_rule(pd.get_dummies(rule(table)), read(table))
    shuffled = table.sample(frac=1, random_state=0)
    with pytest.raises(InputError, match="either order"):
        load_policy(rule(shuffled), data=read(shuffled))


def test_a_column_that_the_log_lacks_names_those_that_it_has(table):
    with pytest.raises(InputError, match=r"'column:Propsed' matches no column.*'Proposed'"):
        load_policy("column:Propsed", data=read(table))
    assert follows_the_rule("column:Proposed", read(table, [*OBSERVED, "Proposed"]))
