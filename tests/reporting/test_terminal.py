from deep_minmax.reporting import terminal
from deep_minmax.results.result import Estimate
from tests.made_up import clinic, estimate, result, trained


def row_of(name, text):
    return next(line for line in text.splitlines() if name in line).split()


def test_estimate_truth_and_error_are_side_by_side(capsys):
    terminal.print_result(trained(["first", "second"]))
    text = capsys.readouterr().out
    assert " ".join(row_of("first", text)) == (
        "1 first 100.0 99.0 to 101.0 supported +10.0 (+7.8 to +12.2) 100.5 ± 0.1 -0.5 yes –"
    )
    assert "unsupported" in row_of("second", text)
    assert "relative error 0.5%, Spearman 1.00, regret@1 0.00, 2 of 2 intervals held" in text


def test_the_answer_comes_last_with_its_gap_and_its_groups(capsys):
    terminal.print_result(clinic())
    table, answer = capsys.readouterr().out.split("beats current practice by about 0.070.")
    assert "It chooses “drug” when Kidneys = weak, on 25% of its steps. The log never does." in table
    assert row_of("↳ cautious", table)[4:9] == ["0.860", "0.839", "to", "0.881", "supported"]
    assert row_of("80 and over", table)[3] == "-0.040"
    assert "37% of the logged decisions" in answer


def test_names_are_neither_markup_nor_escape_codes(capsys):
    terminal.print_result(trained(["[/bold]:smile:", "\x1b[2Jwipe"]))
    text = capsys.readouterr().out
    assert "[/bold]:smile:" in text
    assert r"\x1b[2Jwipe" in text
    assert "\x1b" not in text


def test_a_failed_estimate_shows_its_cause_and_no_number(capsys):
    terminal.print_result(
        result(estimate("good", 1.0), Estimate("bad", "minimax", 777.0, failure="Diverged."))
    )
    text = capsys.readouterr().out
    assert "bad (failed): Diverged." in text
    assert "777" not in text


def test_a_narrow_terminal_keeps_the_numbers_whole(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    terminal.print_result(trained(["a_checkpoint_with_a_long_name_000100", "b"]))
    assert {"99.0", "101.0", "100.5", "-0.5"} <= set(row_of("a_check", capsys.readouterr().out))


def test_long_work_leaves_lines_in_a_log_file(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", -1)
    with terminal.ProgressBar() as bar:
        bar.progress("[/x] training", 1500, 3000)
    assert capsys.readouterr().err == "[/x] training: 1,500 of 3,000\n"
