"""Running the user's own Python: a policy, an environment, an encoder or an estimator."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from deep_minmax.core.errors import InputError


@contextmanager
def loading(label: str) -> Iterator[None]:
    """Report whatever the user's code raises as bad input."""
    _make_importable(Path.cwd())  # `python` does this for a script, but an installed command doesn't.
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = error.__cause__ or error
        raise InputError(
            f"Loading {label} raised {type(cause).__name__}: {cause}. Fix that code, or its name."
        ) from error


def run_file(path: Path, name: str) -> ModuleType:
    """The file as the module `name`. It is compiled afresh: cached bytecode can miss a quick edit."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
        _make_importable(path.parent)  # For imports inside its functions.
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
