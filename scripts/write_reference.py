"""Write docs/reference.md from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import deep_minmax as dm

PAGE = Path(__file__).parents[1] / "docs/reference.md"
# What the public names return or take, by the modules that they are in.
OTHERS = {
    "results.records": ["Gap", "Subgroup", "Measured"],
    "results.comparisons": ["Difference"],
    "results.ranking": ["Recommendation", "Standing"],
    "results.decision": ["Decision"],
    "reporting.terminal": ["print_result", "ProgressBar"],
    "reporting.tensorboard": ["TensorBoard"],
}


def reference() -> str:
    named = {
        f"dm.{name}": getattr(dm, name) for name in sorted(dm.__all__, key=lambda n: (n[0].isupper(), n))
    }
    dotted = [f"deep_minmax.{module}.{name}" for module, names in OTHERS.items() for name in names]
    named |= {name: each for name in dotted if (each := resolve_name(name)) not in named.values()}
    # Settings inherit most of their fields.
    for base in [base for each in named.values() for base in getattr(each, "__mro__", [])]:
        if base.__module__.startswith("deep_minmax.") and base not in named.values():
            named[f"{base.__module__}.{base.__name__}"] = base
    parts = [
        "# Reference",
        "The public names, after `import deep_minmax as dm`. "
        "`python scripts/write_reference.py` writes this page from their docstrings.",
        *(part for name, each in named.items() for part in _entry(f"## `{name}`", each)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(heading: str, documented: Any) -> Iterator[str]:
    source = textwrap.dedent(inspect.getsource(documented))
    node, lines = ast.parse(source).body[0], source.splitlines()
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    declaration = [line for line in lines[: node.body[0].lineno - 1] if line != "@torch_defaults()"]
    members = node.body if isinstance(node, ast.ClassDef) else []
    if fields := [each for each in members if isinstance(each, ast.AnnAssign)]:
        start = fields[0].lineno - 1
        while lines[start - 1].lstrip().startswith("#"):
            start -= 1
        declaration += filter(None, lines[start : fields[-1].end_lineno])
    yield heading
    yield "```py\n" + "\n".join(declaration).strip() + "\n```"
    yield _markdown(ast.get_docstring(node) or "")
    for method in members:
        if isinstance(method, ast.FunctionDef) and (method.name == "__init__" or method.name[0] != "_"):
            member = vars(documented)[method.name]
            function = getattr(member, "fget", None) or getattr(member, "func", member)  # Of a property.
            yield from _entry(f"### `{node.name}.{method.name}`", function)


def _markdown(docstring: str) -> str:
    """A list in place of an `Args:` section."""
    text, _, arguments = docstring.partition("\nArgs:\n")
    listed = re.sub(r"^    ([*\w][*\w, ]*):", r"- `\1`:", re.sub(r"\n {5,}", " ", arguments), flags=re.M)
    return f"{text}\n{listed}".strip()


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
