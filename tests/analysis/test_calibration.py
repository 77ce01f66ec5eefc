"""A quick, seeded run of scripts/calibrate.py. Each bound allows two standard errors."""

import numpy as np
import pytest

from scripts.calibrate import CASES, EXAMPLES, TABLES, World, simulate
from scripts.support.simulated import DefaultDesign, Setting

ROWS = [
    ("equal", "uneven grid and test sample"),
    ("equal", "all runs may diverge"),
    ("margin", "accuracy, few errors"),
    ("worse", "luck in tuning"),
]
SLOW_ROWS = [
    ("equal", "tuned warm-up"),
    ("equal", "small test split"),
    ("equal", "3 candidates, 2 baselines"),
    ("margin", "skewed baseline"),
    ("cost", "cost at its limit"),
    ("better", "best rate beyond the grid"),
]


@pytest.mark.parametrize(
    ("truth", "case", "studies"),
    [*((*row, 60) for row in ROWS), *(pytest.param(*row, 250, marks=pytest.mark.slow) for row in SLOW_ROWS)],
)
def test_findings_are_rarely_wrong_and_clear_differences_are_found(truth, case, studies):
    table = TABLES[truth]
    found = simulate(CASES[case], table.margin, table.lead, studies)
    assert found["seeds"] >= 5
    assert [name for name in table.counted if table.misses(found[name], studies)] == []


def test_the_simulation_has_the_default_design_and_the_stated_noise():
    settings, rng = DefaultDesign("loss", {}).manifest().settings, np.random.default_rng(0)
    assert (settings.seed_counts, settings.tune.seed_counts) == ((5, 10, 20, 40), [2, 4, 8])
    worlds = [World(CASES["uneven grid and test sample"], settings, 0.25, 0, rng) for _ in range(2000)]
    best = Setting(10 ** worlds[0].middle, None)
    assert np.std([world.shortfall(0, best) for world in worlds]) == pytest.approx(0.5, rel=0.05)
    assert np.std([world.test_shifts[0].sum() / EXAMPLES for world in worlds]) == pytest.approx(0.5, rel=0.05)
    runs = [worlds[0].train(0, best, seed) for seed in range(2000)]
    assert np.std([[run.val, run.test["loss"].mean()] for run in runs], axis=0) == pytest.approx([1, 1], rel=0.05)
    assert settings.decision.margin_at(worlds[0].level) == pytest.approx(0.25)
