"""A table keeps its names, text, times and gaps: through loading, splitting and saving."""

import json

import numpy as np
import pandas as pd
import pytest

from deep_minmax.core.errors import InputError
from deep_minmax.data import csv_files
from deep_minmax.data.load import load_dataset
from deep_minmax.data.summary import fingerprint
from deep_minmax.data.table import Table

OBSERVED = ["Severity", "Kidneys", "Lactate", "Age", "Ventilated", "Admitted"]
READING = {
    "columns": {
        "episode": "Stay",
        "step": "Charted",
        "observation": OBSERVED,
        "action": "Order",
        "reward": "Survived",
    },
    "done": "terminal",
}


@pytest.fixture
def stays():
    hours = [0, 4, 9, 0, 4, 0, 30, 34]
    return pd.DataFrame(
        {
            "Stay": ["S1"] * 3 + ["S2"] * 2 + ["S10"] * 3,
            "Charted": pd.Timestamp("2026-03-13") + pd.to_timedelta(hours, "h"),
            "Severity": [0.7, 0.1, 0.3, 1.1, 0.9, 0.2, 0.4, 0.6],
            "Kidneys": ["weak", "weak", "normal", None, "normal", "None", "normal", "=1+1"],
            "Lactate": [2.5, np.nan, 1.5, np.nan, 4.0, 1.0, np.nan, 2.0],
            "Age": [61] * 3 + [45] * 2 + [80] * 3,
            "Ventilated": ["yes", "no"] * 4,
            "Admitted": pd.to_datetime(["2026-03-12 23:10"] * 3 + ["2026-02-27 08:05"] * 5),
            "Order": ["wait", "drug", "wait", "drug", "drug", "wait", "wait", "drug"],
            "Survived": [np.nan, np.nan, 1, np.nan, 0, np.nan, np.nan, 1],
            "Proposed": list("abcdefgh"),
        }
    )


def saved(table, path, **how):
    table.to_parquet(path) if path.suffix == ".parquet" else table.to_csv(path, index=False, **how)
    return path


SOURCES = {
    "frame": lambda t, _: t,
    "shuffled": lambda t, _: t.sample(frac=1, random_state=0),
    "nullable": lambda t, _: t.convert_dtypes(),
    "lists": lambda t, _: t.to_dict("list"),
    "parquet": lambda t, folder: saved(t, folder / "log.parquet"),
    "csv": lambda t, folder: saved(t, folder / "log.csv"),
    "German": lambda t, f: saved(t, f / "log.csv", sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "American": lambda t, folder: saved(t, folder / "log.csv", date_format="%m/%d/%y %I:%M %p"),
    "R": lambda t, folder: saved(t, folder / "log.csv", na_rep="NA"),
}


@pytest.mark.parametrize("how", SOURCES)
def test_a_table_comes_back_as_it_was_written(stays, how, tmp_path):
    data = load_dataset(SOURCES[how](stays, tmp_path), **READING)
    frame = data.frame(data.obs)
    assert frame.to_csv() == stays[OBSERVED].to_csv()
    assert np.array_equal(np.float32(data.table.rows(frame)), data.obs)
    assert [data.action_label(a) for a in data.action] == stays.Order.tolist()
    assert data.reward.tolist() == [0, 0, 1, 0, 0, 0, 0, 1]
    assert data.terminated.nonzero()[0].tolist() == [2, 4, 7]
    assert data.extra["Proposed"].tolist() == list("abcdefgh")
    assert data.extra["Stay"].tolist() == stays.Stay.tolist()
    assert fingerprint(data) == fingerprint(load_dataset(stays, **READING))
    for note in ("5 blank rewards", "3 in 'Lactate'", "uneven times"):
        assert note in " ".join(data.notes)


def test_the_networks_see_what_is_missing(stays):
    data = load_dataset(stays, **READING)
    frame = data.frame(data.obs[[7, 7]]).assign(Lactate=[2.0, np.nan])  # 2 is also the filler.
    present, missing = data.features(data.table.rows(frame))
    assert missing.isfinite().all()
    assert not present.equal(missing)


def test_rows_that_the_log_cant_express_are_refused(stays):
    table = load_dataset(stays, **READING).table
    assert Table.from_described(json.loads(json.dumps(table.described()))) == table
    for change, message in [
        ({"Kidneys": "gone"}, "'Kidneys' holds 'gone', which the log never does"),
        ({"Age": np.nan}, "'Age' has a missing"),
        ({"Age": "old"}, "'Age' must hold a number"),
    ]:
        with pytest.raises(InputError, match=message):
            table.rows(stays.assign(**change))
    with pytest.raises(InputError, match="lacks 'Age'"):
        table.rows(stays.drop(columns="Age"))


@pytest.mark.parametrize(
    ("column", "row", "cell", "message", "options"),
    [
        ("Lactate", 2, "<0.5", "Row 3, column 'Lactate': '<0.5' isn't a number", {"categories": ["Lactate"]}),
        ("Kidneys", 0, "Weak", "both 'Weak' and 'weak'", {"categories": ["Kidneys"]}),
        ("Order", 0, "Wait", "both 'Wait' and 'wait'", {"action_kind": "discrete"}),
        ("Survived", 2, np.nan, "rewards hold NaN at episode 'S1', step 0", {"blank_rewards": "zero"}),
        ("Survived", 0, 0.5, "rewards hold NaN at episode 'S1', step 1", {"blank_rewards": "zero"}),
    ],
)
def test_a_doubtful_cell_is_asked_about(stays, column, row, cell, message, options):
    stays[column] = stays[column].astype(object)
    stays.loc[row, column] = cell
    with pytest.raises(InputError, match=message):
        load_dataset(stays, **READING)
    assert len(load_dataset(stays, **READING, **options)) == 8


@pytest.mark.parametrize("form", ["{} mg", "{}-", "${}"])
def test_measurements_with_units_are_no_categories(form):
    table = pd.DataFrame({"obs": [form.format(i / 10) for i in range(30)], "action": 0, "reward": 1})
    with pytest.raises(InputError, match="Row 1, column 'obs'"):
        load_dataset(table)


def test_dates_that_read_two_ways(stays):
    stays["Admitted"] = "01/02/2026"
    with pytest.raises(InputError, match=r"'01/02/2026'.*log\.date_order"):
        load_dataset(stays, **READING)
    data = load_dataset(stays, **READING, date_order="day_first")
    assert data.frame(data.obs).Admitted[0] == pd.Timestamp("2026-02-01")


def test_labels_in_another_encoding_are_refused(stays, tmp_path):
    path = saved(stays.replace("weak", "détérioré"), tmp_path / "log.csv", encoding="cp1252")
    with pytest.raises(InputError, match=r"log\.encoding=cp1252"):
        load_dataset(path, **READING)
    data = load_dataset(path, **READING, encoding="cp1252")
    assert data.frame(data.obs).Kidneys[0] == "détérioré"


@pytest.mark.parametrize(
    "cells",
    [
        ["F", "M"] * 4,
        ["F", "N"] * 4,
        ["yes", "none"] * 4,
        ["02139", "10001"] * 4,
        [True, False] * 4,
        ["(20, 30]", "(30, 40]"] * 4,
        pd.to_timedelta(range(8), "h"),
        pd.date_range("2026-03-29", periods=8, freq="h", tz="Europe/Paris"),
    ],
)
def test_other_kinds_of_column(stays, cells):
    stays["Age"] = cells
    data = load_dataset(stays, **READING)
    assert data.frame(data.obs).Age.tolist() == stays.Age.tolist()


def test_a_label_far_down_a_column_of_digits(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "_BLOCK_CELLS", 1)  # pandas picks a type for each block of rows.
    (tmp_path / "log.csv").write_text("obs,action,reward\n" + "01,0,1\n" * 40 + "many,1,0\n")
    data = load_dataset(tmp_path / "log.csv", categories=["obs"])
    assert data.table.columns[0].labels == ("01", "many")


def test_a_last_row_with_an_outcome_and_no_action(stays):
    stays.loc[[2, 4, 7], "Order"] = None
    data = load_dataset(stays, **READING)
    assert data.reward.tolist() == [0, 1, 0, 0, 1]
    assert data.terminated.tolist() == [False, True, True, False, True]
    assert data.extra["Proposed"].tolist() == list("abdfg")
    assert data.extra.at_next("Proposed").tolist() == list("bcegh")
    assert data.extra.has_next.all()


def test_a_cut_episodes_last_row_keeps_its_other_columns(log):
    arrays = log.flat("next_observations") | {"target": np.arange(42).reshape(21, 2)}
    extra = load_dataset(arrays).extra
    assert extra["target"][:4, 0].tolist() == [0, 2, 4, 8]
    assert extra.has_next[:3].tolist() == [False, True, True]
    assert extra.at_next("target")[2].tolist() == [6, 7]


def test_parts_are_saved_and_known_by_their_episodes(stays, tmp_path):
    data = load_dataset(stays, **READING)
    parts = data.split(0.6, seed=1)
    assert [part.n_episodes for part in parts] == [2, 1]
    digests = np.concatenate([part.episode_digests() for part in parts])
    assert sorted(digests) == sorted(set(data.episode_digests()))
    for part, other in (parts, parts[::-1]):
        part.save(tmp_path / "part.npz")
        back = load_dataset(tmp_path / "part.npz")
        assert fingerprint(back) == fingerprint(part)
        assert np.array_equal(back.episode_digests(), part.episode_digests())
        for name in ("table", "observation_space", "action_space", "origin", "notes", "one_step"):
            assert getattr(back, name) == getattr(part, name)
        assert list(back.observation_space) == list(part.observation_space)
        assert all(np.array_equal(back.extra[name], part.extra[name]) for name in part.extra)
        assert f'"{other.extra["Stay"][0]}"'.encode() not in (tmp_path / "part.npz").read_bytes()
    with pytest.raises(InputError, match="leaves one part empty"):
        data.split(0.01)
    with pytest.raises(InputError, match=r"part\.npz"):
        data.save(tmp_path / "part.csv")


def test_a_minari_logs_origin_is_saved(log, tmp_path):
    data = load_dataset(log.minari(tmp_path / "log")).select(np.array([False, True, False, True]))
    data.save(tmp_path / "part.npz")
    back = load_dataset(tmp_path / "part.npz")
    assert back.origin == data.origin
    assert back.origin.episode_seeds == (101, 103)
    assert back.action_space == data.action_space
    assert list(back.frame(back.obs)) == ["obs_0", "obs_1"]


def test_digests_see_one_changed_value_and_never_change(log):
    before = load_dataset(log.flat()).episode_digests()
    for name in ("observations", "actions", "rewards"):
        arrays = log.flat()
        arrays[name][6] += 1
        assert (load_dataset(arrays).episode_digests() != before).tolist() == [False, False, True, False]
    # Stored policies name their training episodes by these.
    assert load_dataset({"obs": [[0.5]], "action": [1], "reward": [2]}).episode_digests().tolist() == [
        4654914651051201385
    ]
