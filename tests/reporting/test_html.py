import math
import shutil
from dataclasses import replace

import pytest

from deep_minmax.reporting.html import render_report, write_report
from deep_minmax.results.result import Estimate, Measured, Result
from tests.made_up import clinic, estimate, result, trained

NAMES = ["<script>document.title='ran'</script>", "$\\frac$ & {{ 7*7 }}", "策略", "_hidden\x07"]


@pytest.fixture(scope="module")
def page():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield browser.new_page(offline=True, viewport={"width": 1200, "height": 800})
        browser.close()


def test_the_report_is_rebuilt_from_the_stored_result_alone(tmp_path):
    original = trained("a")
    assert render_report(Result.load(original.save(tmp_path))) == render_report(original)


@pytest.mark.parametrize(
    "odd",
    [
        Estimate("a", "minimax", 1.0),
        estimate("a", 0.0, margins={"sampling": 0.0}),
        estimate("a", 1e30, "weak", margins={"sampling": math.inf}),
        estimate(
            "a", 1.0, curves={"step": [0], "value": [1.0]}, weight_histogram={"edges": [], "shares": []}
        ),
        estimate("a", 1.0, curves={"step": [0, 1, 2], "value": [1.0, math.inf, 1.0], "loss": []}),
        estimate("a", 1.0, "unsupported", within_support=Estimate("a", "minimax", failure="Diverged.")),
    ],
)
@pytest.mark.parametrize("logged", [None, Measured(0.0, 0.0, 5), Measured(0.5, math.nan, 1)])
def test_odd_numbers_are_shown_or_left_out(odd, logged):
    body = render_report(result(odd, gamma=1.0, logging_policy=logged)).partition("<body>")[2]
    assert '<td class="text name">a</td>' in body
    assert "nan" not in body
    assert "None" not in body


def test_a_failed_self_check_is_on_the_first_screen():
    for value, warned in [(0.785, False), (0.5, True)]:
        check = estimate("current", value, margins={"sampling": 0.02})
        top = render_report(replace(clinic(), self_check=check)).partition('id="estimates"')[0]
        assert ("misses what the logged episodes earned" in top) == warned


def test_a_run_in_which_everything_failed_still_has_a_report():
    html = render_report(result(Estimate("a", "minimax", failure="Training diverged at step 7.")))
    assert "No policy can be recommended" in html
    assert "Training diverged at step 7." in html


def overflows(page):
    """Whether anything is cut off or scrolls sideways: on a phone, a tablet, a desktop and A4."""
    found = []
    for media, width in [("screen", 360), ("screen", 770), ("print", 700), ("screen", 1200)]:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        found.append(page.evaluate("document.documentElement.scrollWidth") > width)
    return any(found)


def test_the_first_screen_decides_and_keeps_users_words_as_text(page, tmp_path):
    name, label, column, group = NAMES[0], "<b>drug</b>", "<i>Reins\xa0faibles", NAMES[1]
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(write_report(clinic(name, label, column, group), tmp_path).as_uri())

    assert page.inner_text("h1") == f"A cautious version of “{name}” beats current practice by about 0.070"
    answer = page.inner_text("#answer")
    assert f"It chooses “{label}” when {column} = weak, on 25% of its steps. The log never does." in answer
    assert f"worse than current practice in some groups (Age: {group})" in answer
    assert "1.86-fold to erase the lift, and 1.72-fold" in answer
    assert page.locator("#estimates tbody tr").nth(1).bounding_box()["y"] < 800
    bars = page.locator("#estimates .bar").evaluate_all("bars => bars.map(bar => bar.className.slice(4))")
    assert bars == ["", "better", "better", "worse"]
    assert page.locator("script, #answer b, #answer i").count() == 0
    assert complaints == []
    assert not overflows(page)


def test_many_checkpoints_fit_any_width_and_print_whole(page, tmp_path):
    names = [*NAMES, *(f"run/{'long_' * 12}{i}" for i in range(20))]
    ranked, many = trained(names), {f"a_long_diagnostic_{i}": -1234.5e-9 for i in range(14)}
    ranked = replace(ranked, estimates=[replace(each, diagnostics=many) for each in ranked.estimates])
    file, requests = write_report(ranked, tmp_path), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert page.locator("#estimates td.name").all_inner_texts()[:4] == [*NAMES[:3], r"_hidden\x07"]
    assert page.locator("#estimates tr.unsupported .badge").all_inner_texts() == ["unsupported"] * 5
    assert page.locator("th", has_text="A long diagnostic").count() == 14
    assert page.locator("polyline").count() == 4 * 24
    assert not overflows(page)
    folded = page.locator("#policies li").last
    assert not folded.evaluate("item => item.checkVisibility()")
    page.emulate_media(media="print")
    assert folded.evaluate("item => item.checkVisibility()")
    page.emulate_media(media="screen")
