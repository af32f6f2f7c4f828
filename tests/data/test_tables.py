import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data import csv_files
from deep_minmax.data.load import load_dataset

SMALL = "episode,step,obs,action,reward,terminated\n0,0,0.5,1,1.5,0\n0,1,0.25,0,{},1\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return load_dataset(tmp_path / "log.csv", **options)

    return read


SAVED_AS = {
    "German Excel": lambda t: (
        "\ufeff"
        + t.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
        .replace("True", "WAHR")
        .replace("False", "FALSCH")
    ),
    "separator line": lambda t: "sep=;\n" + t.to_csv(sep=";"),
    "title and empty rows": lambda t: (
        "State, action and reward log\n,,,\n\n" + t.to_csv().replace("\n3,", "\n,,,\n\n3,")
    ),
    "quoted decimal commas": lambda t: t.to_csv(decimal=","),
    "tabs": lambda t: t.to_csv(sep="\t"),
    "savetxt": lambda t: "# " + t.astype(float).to_csv(sep=" ", index=False),
    "trailing separators": lambda t: t.to_csv(lineterminator="\n").replace("\n", ",\n"),
    "spaces after commas": lambda t: t.to_csv().replace(",", ", "),
    "upper case": lambda t: t.to_csv().upper(),
    "other usual names": lambda t: (
        t.to_csv()
        .replace("next_observations_", "nextState")
        .replace("observations_", "State ")
        .replace("episode", "Episode ID")
    ),
    "columns reversed": lambda t: t[t.columns[::-1]].to_csv(),
    "rows shuffled": lambda t: t.sample(frac=1, random_state=0).to_csv(),
    "episodes interleaved": lambda t: t.sort_values("step", kind="stable").drop(columns="step").to_csv(),
    "text ids shuffled": lambda t: t.assign(episode="run " + (8 + t.episode).astype(str))[::-1].to_csv(),
    "flags only": lambda t: t.drop(columns=["episode", "step"]).to_csv(),
    "steps but no ids": lambda t: t.drop(columns=["episode", "timeouts"]).to_csv(),
    "blank for false": lambda t: t.to_csv().replace("False", ""),
    "two files joined": lambda t: t[:9].to_csv() + t[9:].to_csv(),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(log, read, how):
    log.check(read(SAVED_AS[how](log.table())))


@pytest.mark.parametrize("how", SAVED_AS)
def test_blocks_dont_show(make_log, read, how, monkeypatch):
    monkeypatch.setattr(csv_files, "_BLOCK_CELLS", 1)
    log = make_log([20, 30, 7], [True, False, True], discrete=True)
    log.check(read(SAVED_AS[how](log.table())))


def test_encodings_and_compression(log, read, tmp_path):
    text = log.table().assign(comment="é").to_csv()
    log.check(read(text, "cp1252"))
    with pytest.raises(InputError, match=r"log\.encoding=utf-16"):
        read(text, "utf-16")
    log.check(load_dataset(tmp_path / "log.csv", encoding="utf-16"))
    log.table().to_csv(tmp_path / "log.csv.gz")
    log.check(load_dataset(tmp_path / "log.csv.gz"))


def test_vectors_in_one_cell(log, read, tmp_path):
    table = pd.DataFrame({name: list(values) for name, values in log.arrays().items()})
    log.check(load_dataset(table))
    log.check(load_dataset(table.set_index(["episode", "step"]).convert_dtypes()))
    table.to_parquet(tmp_path / "log.parquet")
    log.check(load_dataset(tmp_path / "log.parquet"))
    for printed in (np.ndarray.tolist, list, tuple, lambda x: np.array2string(x, precision=12)):
        cells = {name: table[name].map(printed) for name in ("observations", "next_observations", "actions")}
        log.check(read(table.assign(**cells).to_csv()))


def test_parquet_structs_and_folders(log, tmp_path):
    table = log.table("observations", "next_observations")
    table["obs"] = [{"x": x, "y": y} for x, y in log.arrays()["observations"]]
    table["next_obs"] = [{"y": y, "x": x} for x, y in log.arrays()["next_observations"]]
    table[:9].to_parquet(tmp_path / "part-2.parquet")
    table[9:].to_parquet(tmp_path / "part-10.parquet")
    log.check(load_dataset(tmp_path))


def test_other_names_are_mapped(log, read):
    text = (
        log.table("next_observations").to_csv().replace("rewards", "Profit").replace("observations", "sensor")
    )
    with pytest.raises(InputError, match=r"'sensor_0'.*log\.columns\.observation"):
        read(text)
    with pytest.raises(InputError, match=r"log\.columns\.reward names 'gain'"):
        read(text, columns={"reward": "gain"})
    log.check(read(text, columns={"observation": "sensor_*", "reward": "profit"}), knows_next=False)


@pytest.mark.parametrize("mark", [",", ".", " "])
def test_ids_with_thousands_marks_stay_apart(read, mark):
    ids = ["1", "999", f"1{mark}000", f"1{mark}001"]
    rows = "".join(f'"{name}";{i};{i % 2};{i};1\n' for i, name in enumerate(ids))
    data = read("episode;obs;action;reward;terminated\n" + rows, decimal="," if mark == "." else ".")
    assert (data.episode.tolist(), data.reward.tolist()) == ([0, 1, 2, 3], [0, 1, 2, 3])


def test_ids_that_repeat_between_runs(log, read):
    table = log.table()
    text = table.assign(run=table.episode // 2, episode=table.episode % 2).to_csv()
    with pytest.raises(InputError, match="step 0 twice"):
        read(text)
    log.check(read(text, columns={"episode": ["run", "episode"]}))


def test_final_observations_in_rows_of_their_own(read):
    header = "episode,obs,action,probability,reward,terminal\n"
    data = read(header + '0,0.5,1,"[0.2,0.8]",1,0\n0,1.5,,,,0\n1,2.5,0,"[0.3,0.7]",2,0\n1,3.5,,,,1\n')
    assert data.next_obs.tolist() == [[1.5], [3.5]]
    assert data.terminated.tolist() == [False, True]
    assert data.action_probability.tolist() == [0.8, 0.3]
    assert data.action_space == spaces.Discrete(2)


@pytest.mark.parametrize(
    ("first", "second", "discrete"),
    [("-2.0", "2.0", False), ("-2", "2", False), ("0.0", "1.0", True), ("0", "3", True), ("0", "0.5", False)],
)
def test_the_kind_of_action_follows_its_values(read, first, second, discrete):
    data = read(f"obs,action,reward,terminal\n0.5,{first},1,0\n0.5,{second},1,1\n")
    assert isinstance(data.action_space, spaces.Discrete) == discrete


@pytest.mark.parametrize("cell", ['"1,234.5"', "1\xa0234.5", "1'234.5"])
def test_grouped_digits_that_read_one_way(read, cell):
    assert read(SMALL.format(cell)).reward[1] == 1234.5


def test_grouped_digits_that_read_two_ways(read):
    text = "obs;action;reward;terminal\n1;0;1,234;1\n"
    with pytest.raises(InputError, match=r"'1,234'.*log\.decimal.*log\.thousands"):
        read(text)
    assert read(text, decimal=",").reward[0] == pytest.approx(1.234)
    assert read(text, thousands=",").reward[0] == 1234


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (SMALL.split("\n")[0], "is empty"),
        ("Title\n\n" + SMALL.format("#DIV/0!"), "Row 5, column 'reward': '#DIV/0!'"),
        (SMALL.replace("1.5", "(1.5)").format("(2.5)"), "Row 2, column 'reward'"),
        (SMALL.format(""), "rewards hold NaN at episode 0, step 1"),
        (SMALL.format("2,5"), "Row 3 has more cells"),
        (SMALL.format("2,5,5,5"), "Row 3 has more cells"),
        (SMALL.format(1) + "Total,1,0.75,1,2.5,1\n", "Row 4 is a 'Total' row"),
        (SMALL.format(1) + ",2,0.5,1,1,0\n", "Row 4 has no episode id"),
        (SMALL.format(1) + "0,5,0.5,1,1,0\n", "from step 1 to 5"),
        (SMALL.format(1) + "1,0,0.5,1,1,0\nl,1,0.5,1,1,0\n", "give them one id"),
        (SMALL.format(1).replace("step", "reward"), "two columns named 'reward'"),
        (SMALL.format(1).replace("step", "obs_noise"), r"log\.columns\.observation"),
        ('obs,action,reward,done\n"[1, 2]",0,1,0\n"[1]",0,1,1\n', "Row 3.*list of 2 numbers"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
