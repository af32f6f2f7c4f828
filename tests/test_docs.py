import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(page):
    """Its Python blocks, each on its own line numbers, so that a traceback points into the page."""
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```$", text, re.M | re.S)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def pages():
    for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if examples(page := file.relative_to(ROOT).as_posix()):
            yield page


def check_the_tutorial(names):
    # The true values are those that examples/make_stays.py prints.
    result, decision = names["result"], names["decision"]
    assert (decision.action, decision.policy, decision.within_support) == ("switch", "treat everyone", True)
    assert decision.lift.low < 0.75 - 0.59 < decision.lift.high
    assert result.estimate("treat everyone").verdict != "supported"
    assert result.estimate("treat everyone").gaps[0].where == "Kidneys = weak"
    page = Path("report.html").read_text(encoding="utf-8")
    assert "Kidneys = weak" in page
    assert "The logging policy is the better choice" not in page


@pytest.mark.parametrize("page", list(pages()))
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, ROOT / page, "exec"), names)
    if page == "docs/tutorial.md":
        check_the_tutorial(names)


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["reference"](), "Run python scripts/write_reference.py."
