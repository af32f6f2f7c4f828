import base64
import re
import shutil
from xml.etree import ElementTree

import pytest

from deep_minmax.reporting.html import render_report, write_report
from deep_minmax.results.result import Estimate, Result
from tests.made_up import result, trained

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


def chart_texts(html):
    charts = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall(r'base64,([^"]+)', html)]
    return [{text.text for text in chart.iterfind(".//{*}text")} for chart in charts]


def test_the_report_is_rebuilt_from_the_stored_result_alone(tmp_path):
    original = trained("a")
    assert render_report(Result.load(original.save(tmp_path))) == render_report(original)


def test_every_chart_keeps_names_as_text_and_marks_the_unsupported():
    charts = chart_texts(render_report(trained(["<b>", "$x$", "_z"])))
    assert len(charts) == 4
    assert all({"<b>", "$x$ (unsupported)", "_z"} <= texts for texts in charts)


def test_a_run_in_which_everything_failed_still_has_a_report():
    html = render_report(result(Estimate("a", "minimax", failure="Training diverged at step 7.")))
    assert "No policy can be recommended" in html
    assert "Training diverged at step 7." in html


@pytest.mark.parametrize("count", [1, 50])
def test_in_a_browser(page, tmp_path, count):
    names = [*NAMES, *(f"run/{'long_' * 12}{i}" for i in range(46))][:count]
    file = write_report(trained(names), tmp_path)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(file.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert complaints == []
    assert page.locator("script").count() == 0
    assert page.inner_text("h1").startswith(NAMES[0])
    assert page.locator("h1").bounding_box()["y"] < 200
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert page.locator("#estimates td.name").all_inner_texts()[:3] == names[:3]
    assert page.locator("#estimates tbody tr").count() == count
    assert page.locator("#estimates tr.unsupported .badge").all_inner_texts() == ["unsupported"] * (
        count // 5
    )
    for width in (400, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
