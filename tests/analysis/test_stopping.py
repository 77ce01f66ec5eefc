"""When a sequential design stops, today and in the looks of release 0.2.0, on scores that are given and not trained."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from actbench.analysis.luck import needs_tuning_seeds, projected, seeds_needed, tuning_seeds_needed
from actbench.analysis.results import Analysis
from actbench.analysis.state import StudyState
from actbench.records import Cost
from actbench.store import StudyFolder
from scripts.support.simulated import Outcome, conduct, design

ROOT = Path(__file__).parents[2]
RATES = (1e-3, 3e-3, 1e-2)


def studied(
    lead, margin=1.0, sample=0.0, best=3e-3, diverges=lambda seed: False, costs=(), unit=1.0, limit=None, **tune
):
    """Each arm's noise repeats every five seeds, with a mean of 0 and a standard deviation of about 1."""
    manifest = design(RATES, 40, margin, "loss", 1, (5, 10, 20), **tune)
    decision = manifest.settings.decision.model_copy(update={"max_time_ratio": limit, "max_memory_ratio": None})
    manifest = manifest.model_copy(update={"settings": manifest.settings.model_copy(update={"decision": decision})})
    noise = np.array([[-1.4, -0.7, 0, 0.7, 1.4], [0.7, -1.4, 0, 1.4, -0.7]])

    def train(arm, trial, seed):
        if arm and seed > 1 and diverges(seed):
            return Outcome(130 * unit, {"loss": np.full(50, 130 * unit)}, diverged=True)
        off = math.log10(manifest.arms[0].trials[trial].learning_rate / (best if arm else RATES[1]))
        loss = 100 + 40 * off**2 - arm * lead + noise[arm, seed % 5]
        return Outcome(loss * unit, {"loss": (loss + arm * sample * (-1.0) ** np.arange(50)) * unit})

    return conduct(manifest, train, costs)


def ending(results):
    (found,) = results.decisions
    return found.finding, found.stop, len(found.cell.seeds)


def test_a_lead_that_cannot_win_goes_on_until_it_is_shown_to_be_no_better():
    finding, stop, seeds = ending(studied(-0.7, margin=1.5))
    assert (finding, stop) == ("no better", "found")
    assert 5 < seeds < 40


def test_no_better_does_not_cut_off_a_loss():
    results = studied(-2.5, margin=2)
    (found,) = results.decisions
    at_first = Analysis(replace(results.table, groups=(results.written[0].mapped(lambda cell: cell.first(5)),)))
    assert (at_first.decisions[0].finding, found.finding) == ("no better", "loses")


def test_an_unsettled_design_ends_at_the_cap_or_for_its_test_split():
    assert ending(studied(0.3, margin=0.5)) == ("unsettled", "cap", 40)
    assert ending(studied(0.3, margin=0.5, sample=50)) == ("unsettled", "test split", 5)
    assert ending(studied(-3, margin=0.5, sample=50)) == ("unsettled", "test split", 5)


def test_seeds_stop_once_only_an_edge_stands_in_the_way():
    assert ending(studied(-20, best=1e-2)) == ("unsettled", "out of reach", 5)
    assert ending(studied(-20, best=1e-2, extend=1)) == ("loses", "found", 5)


def test_a_candidate_over_its_limit_still_learns_whether_it_is_better():
    costs = [Cost(step_seconds=seconds, step_seconds_low=0, step_seconds_high=9) for seconds in (1, 2)]
    free, limited = studied(2.2, costs=costs), studied(2.2, costs=costs, limit=1.25)
    assert ending(free)[0] == limited.decisions[0].on_scores == "wins"
    assert ending(limited) == ("too costly", *ending(free)[1:])
    assert ending(free)[2] > 5


def test_one_divergence_stops_nothing_and_many_are_found():
    assert ending(studied(10, diverges=lambda seed: seed == 2))[0] == "wins"
    assert ending(studied(0, diverges=lambda seed: seed % 2))[:2] == ("less stable", "found")


@pytest.mark.parametrize("lead", [-2.5, -0.7, 0, 0.8, 2.2])
def test_no_finding_and_no_stop_depends_on_the_unit(lead):
    found = {ending(studied(lead, margin="1.6%", sample=1, unit=unit, max_seeds=8)) for unit in (1e-13, 1, 1e13)}
    assert len(found) == 1


@pytest.mark.parametrize("lead", [1.3, -1.3])
def test_tuning_seeds_are_added_for_a_loss_as_for_a_win(lead):
    blocked, helped = (studied(lead, margin=0.1, max_seeds=most) for most in (None, 32))
    comparisons = blocked.decisions[0].comparisons
    assert (ending(blocked)[0], projected(comparisons), needs_tuning_seeds(comparisons)) == ("unsettled", None, True)
    assert 2 < tuning_seeds_needed(comparisons, 32) <= 8
    assert seeds_needed(comparisons, 1000) is None
    assert ending(helped)[0] == ("wins" if lead > 0 else "loses")
    assert studied(20 * lead, max_seeds=32).decisions[0].cell.selection.seeds == 2


def test_lost_per_example_scores_ask_for_scoring_and_not_for_more_seeds():
    state = StudyState(replace(studied(20).study, test_examples=lambda *key: None))
    assert state.is_settling
    assert max(run.seed for run in state.runs) == 6


def test_a_released_look_that_gave_up_on_a_win_stays_ended():
    study = StudyFolder(ROOT / "results/gated").read()
    results = Analysis(study)
    assert (results.table.is_complete, results.split) == (True, "test")
    assert {(found.stop, len(found.cell.seeds)) for found in results.decisions} >= {("out of reach", 5)}
    today = replace(study, looks=tuple(look.model_copy(update={"until_found": True}) for look in study.looks))
    assert StudyState(today).is_settling


def test_a_released_look_that_was_interrupted_goes_on():
    study = StudyFolder(ROOT / "tests/store/released/de810d1/sequential").read()
    runs = {name: run for name, run in study.runs.items() if run.seed < 7}
    tests = {key: test for key, test in study.tests.items() if key[1] in runs}
    state = StudyState(replace(study, runs=runs, tests=tests))
    assert (state.is_settling, state.progress.complete) == (True, False)
    assert {run.seed for run in state.runs if run.id not in runs} == {7}
