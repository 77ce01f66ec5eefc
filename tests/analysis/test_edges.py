"""How far grids and ranges extend, and which edges matter, on scores that are given and not trained."""

import itertools
import math

import numpy as np
import pytest

from actbench.analysis.extents import extents
from actbench.analysis.tuning import tune
from actbench.config import Settings
from actbench.config.recipe import beyond
from actbench.records import Arm, DataSummary, Manifest, RunRecord, Scores, Study, Trial
from actbench.study.sweep import trial_points
from scripts.support.synthetic import MACHINE

RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
WARMUP, DECAY = "train.warmup_fraction", "train.weight_decay"


def planned(metric="loss", arms=2, margin="1%", constant=None, train=(), **changes):
    changes = {"learning_rates": RATES, "extend": 4, "revision": 2} | changes
    settings = Settings.model_validate({"tune": changes, "decision": {"margin": margin}, "train": dict(train)})
    data = DataSummary(
        **dict.fromkeys(("source", "task", "fingerprint", "test_fingerprint"), ""),
        **dict.fromkeys(("n_train", "n_val", "n_test"), 100),
        metrics=(metric,),
        constant_val=constant and Scores(metrics={metric: constant}, n=100),
    )
    points, found = trial_points({}, settings.tune, settings.train), []
    for arm in range(arms):
        trials = [Trial(key=f"{arm}.{index}", **point._asdict()) for index, point in enumerate(points)]
        texts = dict.fromkeys(("model", "model_key", "activation", "activation_key", "cost_key", "init"), str(arm))
        counts = dict.fromkeys(("width", "params", "flops", "steps", "mismatch"), 1)
        found.append(Arm(baseline=not arm, swap=trials[0], trials=trials, **texts, **counts))
    return Manifest(settings=settings, data=data, arms=found)


def tuned(manifest, score, below=None):
    """`score(arm, trial)` gives the deciding metric, or that and the loss."""
    study = Study(manifest, {}, None)
    while not (tuning := tune(study, manifest.arms, below)).finished:
        for run in (run for run in tuning.runs if run.id not in study.runs):
            value, loss = np.broadcast_to(score(int(run.arm.activation), run.trial), 2)
            val = Scores(metrics={"loss": loss, manifest.metric: value}, n=100)
            common = {"id": run.id, "seed": run.seed, "learning_rate": run.trial.learning_rate}
            study.runs[run.id] = RunRecord(status="done", environment=MACHINE, val=val, **common)
    return tuning


def bowl(value, best):
    return math.log10(value / best) ** 2


def tried(selection, key=None):
    return sorted({s.trial.recipe[key] if key else s.trial.learning_rate for s in selection.ranking})


def test_a_perfect_score_at_every_rate_takes_an_inner_rate_and_extends_nothing():
    found, _ = tuned(planned("accuracy"), lambda arm, trial: (1, 1e-4 / trial.learning_rate)).selections
    assert (tried(found), found.winner.learning_rate, found.edge) == (list(RATES), 3e-2, None)


def test_released_rules_give_a_tie_to_the_smallest_rate_and_a_perfect_score_is_still_no_edge():
    found, _ = tuned(planned("accuracy", revision=1), lambda arm, trial: (1, 1e-4 / trial.learning_rate)).selections
    assert (found.winner.learning_rate, found.rate_end, found.edge) == (1e-5, "lowest", None)


def test_equal_accuracies_go_to_the_lowest_loss():
    found, _ = tuned(planned("accuracy"), lambda arm, trial: (0.9, 1 + bowl(trial.learning_rate, 1e-2))).selections
    assert (tried(found), found.winner.learning_rate, found.edge) == (list(RATES), 1e-2, None)


@pytest.mark.parametrize("unit", [1e-14, 1, 1e14])
def test_tuning_does_not_depend_on_the_metrics_unit(unit):
    found, _ = tuned(planned("rmse"), lambda arm, trial: unit * (1 + bowl(trial.learning_rate, 0.3))).selections
    assert (tried(found), found.winner.learning_rate, found.edge) == ([*RATES, 0.3, 1], 0.3, None)


@pytest.mark.parametrize(
    ("loss", "extend", "edge"),
    [
        (lambda rate: 1 + 1e-5 / rate, 4, None),  # It levels off.
        (lambda rate: 1 + 1e-5 / rate, 0, "highest"),  # Nothing beyond the written grid has shown that.
        (lambda rate: 9 - math.log10(rate), 4, "highest"),  # It still falls by more than the margin.
        (lambda rate: 1 - 1e-6 * rate, 4, "highest"),  # It has hardly begun to fall.
    ],
)
def test_the_last_rate_is_an_edge_only_while_the_score_is_still_improving(loss, extend, edge):
    found, _ = tuned(planned(extend=extend), lambda arm, trial: loss(trial.learning_rate)).selections
    assert (found.winner.learning_rate, found.edge) == (10 if extend else 0.1, edge)


def test_rates_that_are_all_too_low_extend_though_chance_gives_an_inner_one_the_best_accuracy():
    def score(arm, trial):
        rate = trial.learning_rate
        return (0.9, 0.3 + bowl(rate, 1)) if rate > 0.2 else (0.35 + 0.01 * (rate == 1e-2), 1.1 - rate / 10)

    found, _ = tuned(planned("accuracy", constant=0.33), score).selections
    assert (found.winner.learning_rate, found.edge) == (1, None)


def test_labels_that_cannot_be_learned_rarely_end_on_an_edge():
    rng, manifest = np.random.default_rng(0), planned("accuracy", margin=0.005, constant=0.5)

    def chance(arm, trial):
        return rng.binomial(40, 0.5) / 40, 0.7 + rng.exponential(0.05)

    assert sum(found.is_on_edge for _ in range(50) for found in tuned(manifest, chance).selections) <= 3


def test_one_arm_on_a_ranges_end_widens_it_for_all_at_the_best_rates_only():
    def score(arm, trial):
        return 1 + bowl(trial.learning_rate, 1e-2) + bowl(trial.recipe[DECAY], (0.03, 1)[arm])

    manifest = planned(recipe={DECAY: [0.01, 0.1]})
    first, second = selections = tuned(manifest, score).selections
    assert [found.winner.recipe[DECAY] for found in selections] == pytest.approx([0.1**1.5, 1], rel=1e-4)
    assert tried(second, DECAY) == pytest.approx(np.logspace(-2, 0.5, 6), rel=1e-4)
    points = [sorted((s.trial.learning_rate, s.trial.recipe[DECAY]) for s in found.ranking) for found in selections]
    assert points[0] == points[1]
    assert len(points[0]) == 5 * 3 + 3 * 3
    assert (first.is_on_edge, second.is_on_edge) == (False, False)
    least, most = extents(manifest, manifest.arms[:1], test=False)
    assert least.runs <= 2 * len(points[0]) + 2 * len(manifest.settings.seeds) <= most.runs


@pytest.mark.parametrize(("revision", "extend", "last"), [(1, 4, 0.1), (2, 0, 0.1), (2, 2, 1)])
def test_a_best_value_that_stays_on_an_open_end_is_an_edge(revision, extend, last):
    manifest = planned(recipe={DECAY: [0.01, 0.1]}, extend=extend, revision=revision)
    found, _ = tuned(manifest, lambda _, t: 1 + bowl(t.learning_rate, 1e-2) + bowl(t.recipe[DECAY], 1e3)).selections
    assert (found.winner.recipe[DECAY], found.edge, found.range_ends) == (last, None, ((DECAY, "highest"),))


@pytest.mark.parametrize(
    ("slope", "train", "best"), [(1, {}, 0), (-1, {}, 0.8), (-1, {"schedule": "wsd", "decay_fraction": 0.25}, 0.6)]
)
def test_a_range_ends_at_its_last_valid_value_and_that_is_no_edge(slope, train, best):
    manifest = planned(recipe={WARMUP: [0.05, 0.4]}, train=train)
    found, _ = tuned(manifest, lambda _, t: 1 + bowl(t.learning_rate, 1e-2) + slope * t.recipe[WARMUP]).selections
    assert (found.winner.recipe[WARMUP], found.is_on_edge) == (best, False)


def test_a_range_stops_widening_where_it_gains_less_than_the_margin():
    manifest = planned(recipe={DECAY: [0.01, 0.1]})
    found, _ = tuned(manifest, lambda _, t: 1 + bowl(t.learning_rate, 1e-2) + 1e-5 / t.recipe[DECAY]).selections
    assert (len(tried(found, DECAY)), found.is_on_edge) == (4, False)


def test_a_rung_keeps_a_value_that_won_beyond_the_range_below_and_may_widen_further():
    def score(best):
        return lambda _, trial: 1 + bowl(trial.learning_rate, 1e-2) + bowl(trial.recipe[DECAY], best)

    manifest = planned(recipe={DECAY: [0.01, 0.1]}, from_rung_below=True)
    found, _ = tuned(manifest, score(1), below=tuned(manifest, score(0.3))).selections
    assert (found.winner.recipe[DECAY], found.is_on_edge) == (1, False)
    assert tried(found, DECAY) == pytest.approx([0.1**0.5, 1, 10**0.5], rel=1e-4)


@pytest.mark.parametrize(
    ("key", "ends", "side", "room", "expected"),
    [
        ("train.beta2", [0.9, 0.999], "highest", 1, [0.9999]),
        ("train.momentum", [0.8, 0.95], "lowest", 1, [0.6, 0.2, 0]),
        ("train.clip", [0.25, 1], "lowest", 1, [0.125, 0.0625, 0.03125, 0.015625, 0.0078125]),
        ("train.warmup_steps", [2, 8], "lowest", 100, [1, 0]),
        ("train.warmup_steps", [5, 20], "highest", 100, [40, 80]),
        ("train.weight_decay", [0, 0.1], "highest", 1, [0.2, 0.4, 0.8, 1.6, 3.2]),
        ("train.decay_fraction", [0.1, 0.4], "highest", 0.95, [0.8, 0.95]),
    ],
)
def test_each_key_widens_within_its_valid_values(key, ends, side, room, expected):
    assert list(itertools.islice(beyond(key, ends, side, room), 5)) == pytest.approx(expected)
