"""report.html: one file that needs no network and no script, made from a result alone."""

from pathlib import Path

import jinja2
import yaml

from deep_minmax.core.files import write_atomically
from deep_minmax.reporting import figures, tables
from deep_minmax.results.result import Result, to_json

REPORT_FILE = "report.html"


def render_report(result: Result) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("deep_minmax.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: tables.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        result=result,
        tables=tables,
        colours=figures.COLOURS,
        charts={estimator: figures.draw(result, estimator) for estimator in result.estimators},
        config=yaml.safe_dump(to_json(result.config), sort_keys=False, allow_unicode=True),
    )


def write_report(result: Result, path: str | Path) -> Path:
    """Write an .html file, or report.html in a folder."""
    file = Path(path) if Path(path).suffix == ".html" else Path(path) / REPORT_FILE
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, render_report(result).encode())
    return file
