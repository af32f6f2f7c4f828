import pytest


@pytest.fixture
def touching(tmp_path):
    """An object that creates the file `ran` if it is ever unpickled for real."""

    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    return Touch()
