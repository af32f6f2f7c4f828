import pytest

from deep_minmax.core import migrations
from deep_minmax.core.errors import InputError


@pytest.fixture(autouse=True)
def two_steps(monkeypatch):
    steps = [lambda stored: stored | {"x": stored["x"] + 1}, lambda stored: stored | {"x": stored["x"] * 10}]
    monkeypatch.setitem(migrations.STEPS, "toy", steps)


@pytest.mark.parametrize(("version", "x"), [(None, 20), (1, 20), (2, 10), (3, 1)])
def test_only_the_later_steps_run_in_order(version, x):
    stored = {"x": 1} | ({"format_version": version} if version else {})
    assert migrations.migrated("toy", stored) == {"x": x, "format_version": 3}


@pytest.mark.parametrize(("version", "message"), [(4, "newer deep-minmax"), (0, "damaged"), ("2", "damaged")])
def test_other_versions_are_refused(version, message):
    with pytest.raises(InputError, match=message):
        migrations.migrated("toy", {"x": 1, "format_version": version})
