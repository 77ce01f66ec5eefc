"""A quick, seeded run of scripts/calibrate.py. Each bound allows two standard errors."""

import numpy as np
import pytest

from scripts.calibrate import CASES, EXAMPLES, World, simulate

STUDIES = 500
BY_NAME = {case.name: case for case in CASES}


def error(share):
    return 2 * (share * (1 - share) / STUDIES) ** 0.5


@pytest.mark.parametrize("name", ["selection, 1", "tuning and sample", "large sample noise"])
@pytest.mark.slow
def test_equal_arms_rarely_earn_a_place_where_the_verdict_alone_is_often_wrong(name):
    found = simulate(BY_NAME[name], seeds=10, margin=0.1, gain=0, studies=STUDIES)
    assert found.wins <= 0.05 + error(0.05) < found.better
    assert found.covered_jointly >= 0.95 - error(0.95)


def test_three_seed_spreads_earn_a_place_on_ten_seeds():
    found = simulate(BY_NAME["tuning and sample"], seeds=10, margin=1, gain=3, studies=STUDIES)
    assert found.wins >= 0.8 - error(0.8)


def test_the_simulated_noise_has_the_stated_sizes():
    rng = np.random.default_rng(0)
    worlds = [World(BY_NAME["tuning and sample"], 0, rng) for _ in range(2000)]
    assert np.std([world.true[0, 2] for world in worlds]) == pytest.approx(0.5, rel=0.05)
    assert np.std([world.luck[0].sum() / EXAMPLES for world in worlds]) == pytest.approx(0.5, rel=0.05)
    runs = [worlds[0].train(0, 2, seed) for seed in range(2000)]
    assert np.std([[run.val, run.test["loss"].mean()] for run in runs], axis=0) == pytest.approx([1, 1], rel=0.05)
