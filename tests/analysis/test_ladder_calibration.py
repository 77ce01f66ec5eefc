"""A quick, seeded run of scripts/calibrate_ladder.py. Each bound allows two standard errors."""

from dataclasses import replace

import numpy as np
import pytest

from scripts.calibrate_ladder import BY_NAME, known_curve_width, ladders, share, simulate, simulate_left_out

LADDERS = 150
ERROR = 2 * (0.05 * 0.95 / LADDERS) ** 0.5


@pytest.mark.parametrize(
    "name",
    ["speed-up 1", "3 rungs", "seeds 5, 3, 2, 1", "offsets 10%", "exponent halves", "S-shaped accuracy", "unpaired"],
)
def test_intervals_cover_and_a_constant_speedup_has_no_trend(name):
    found = simulate(BY_NAME[name], LADDERS)
    assert found.coverage >= 0.93
    assert share(found.changes) <= 0.05 + ERROR
    assert share(found.declined) <= 0.05


def test_intervals_are_narrow_enough_to_find_a_real_trend():
    case = replace(BY_NAME["reference"], per_tenfold=1.2)
    found = simulate(case, LADDERS)
    assert np.median(found.widths) < 2 * known_curve_width(case)
    assert found.share_of("grows") >= 0.8


def test_a_rung_left_out_holds_1():
    assert simulate_left_out(BY_NAME["offsets 10%"], LADDERS // 2).coverage >= 0.93


def test_the_simulated_noise_has_the_stated_size():
    rungs = [ladder[0].arms for ladder in ladders(BY_NAME["reference"], 2000)]
    ours, theirs = (np.array([arms[name].scores[0] for arms in rungs]) for name in ("candidate 0", "baseline 0"))
    assert [ours.std(), (ours - theirs).std()] == pytest.approx([0.01, 0.01], rel=0.05)
