"""report.html: one file that needs no network and no script, made from a result alone."""

from functools import cache
from pathlib import Path

import jinja2
import yaml

from deep_minmax.core.files import write_atomically
from deep_minmax.reporting import sentences, tables
from deep_minmax.results.result import Result
from deep_minmax.results.storage import to_json

REPORT_FILE = "report.html"


def render_report(result: Result) -> str:
    config = yaml.safe_dump(to_json(result.config), sort_keys=False, allow_unicode=True)
    return _template().render(result=result, sentences=sentences, tables=tables, config=config)


def write_report(result: Result, path: str | Path) -> Path:
    """Write a result's report as an .html file, or as report.html in a folder. Returns the file's path."""
    path = Path(path).expanduser()
    file = path if path.suffix.lower() in (".html", ".htm") else path / REPORT_FILE
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, render_report(result).encode())
    return file


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("deep_minmax.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: tables.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html")
