import math

import numpy as np
import pytest

import deep_minmax as dm
from deep_minmax.assessment.subgroups import subgroups
from tests.wards import QUICK, everyone, logged, patients

FRAME = patients()


@pytest.mark.parametrize("by", ["Kidneys", "Site"])  # The second isn't an observation.
def test_each_group_has_its_own_lift(by):
    effect = np.where(FRAME[by].isin(["weak", "south"]), -1.0, 1.0)
    result = dm.evaluate(logged(FRAME, 0.5, effect), everyone, by=by, **QUICK)
    groups = result.estimate().subgroups
    assert {each.label: each.episodes for each in groups} == FRAME[by].value_counts().to_dict()
    for group in groups:
        assert group.low < effect[FRAME[by] == group.label].mean() / 2 < group.high < group.low + 0.2
    assert result.config["by"] == by


def test_a_group_that_never_gets_the_drug_isnt_vouched_for_by_the_others():
    south = FRAME.Site == "south"
    data = logged(FRAME, 0.6 * ~south, np.where(south, -1.0, 1.0))
    covered, lacking = dm.evaluate(data, everyone, by="Site", **QUICK).estimate().subgroups
    assert 0 < covered.low < 0.4 < covered.high
    assert lacking.low < -1 < lacking.high


def test_a_cautious_version_has_its_own_groups_and_a_tiny_group_has_no_lift():
    frame = FRAME.assign(Ward=FRAME.Kidneys.where(FRAME.index >= 5, "tiny"))
    data = logged(frame, 0.5 * (frame.Kidneys != "weak"), observed=["Kidneys"])
    found = dm.evaluate(data, everyone, gamma=1, horizon=1, by="Ward").estimate(within_support=True)
    lifts = {group.label: group.lift for group in found.subgroups}
    expected = {"donated": 0.5, "normal": 0.5, "tiny": math.nan, "weak": 0}
    assert lifts == pytest.approx(expected, abs=0.06, nan_ok=True)


def test_numbers_are_binned_and_rare_labels_pooled():
    data = logged(FRAME.assign(Level=(FRAME.Age % 2 / 10).astype("float32")), 0.5)
    groups = subgroups(data, "Lactate")
    assert list(groups) == ["up to 2", "over 2, up to 3", "over 3, up to 4", "over 4", "(missing)"]
    assert (groups["over 2, up to 3"] == FRAME.Lactate.between(2, 3, "right")).all()
    assert list(subgroups(data, "Level")) == ["0", "0.1"]
    assert subgroups(data, "Patient")["(all others)"].sum() == len(FRAME) - 7


@pytest.mark.parametrize(
    ("options", "message"),
    [({"by": "site"}, "Choose from .*Site"), ({"by": "Site", "starts": np.zeros((1, 5))}, 'starts="log"')],
)
def test_a_bad_by_is_refused(options, message):
    with pytest.raises(dm.InputError, match=message):
        dm.evaluate(logged(FRAME, 0.5), everyone, **QUICK, **options)
