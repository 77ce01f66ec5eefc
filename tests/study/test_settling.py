"""Studies that are really trained until they are settled: recipes, a wider grid, further seeds, and matched time."""

import io
import json
import sys

import numpy as np
import pytest

import actbench
from actbench import api
from actbench.analysis.cells import StageRun
from actbench.cli import progress as display
from actbench.config import TrainSettings
from actbench.errors import InputError
from actbench.executors import cluster as driver
from actbench.executors.local import ThisMachine
from actbench.records import Cost
from actbench.study import stages
from actbench.study.progress import Progress
from actbench.training import cost
from actbench.training.optimizers import schedule, tuned_schedule
from actbench.training.program import Program
from tests.executors.conftest import Inline
from tests.small import results_of

SEQUENTIAL = ("seeds=range(5, 13)", "decision.settle_at=2,4", "decision.margin=0", "tune.learning_rates=")


@pytest.fixture
def timed(monkeypatch):
    """Stand in for the clock: a step takes `seconds[activation]`."""
    seconds = {"relu": 1.0, "tanh": 1.0, "measurements": 0}

    def measure(runs, *_):
        seconds["measurements"] += 1
        steps = [seconds.get(program.workload.model_config.activation.definition.name, 1) for program, _ in runs]
        return [
            Cost(step_seconds=s, step_seconds_low=s, step_seconds_high=s, peak_bytes=1, rounds=[s] * 25) for s in steps
        ]

    monkeypatch.setattr(cost, "measure", measure)
    return seconds


class Listener(Progress):
    def __init__(self, answer=None):
        self.answer, self.said = answer, []

    def warn(self, message):
        self.said.append(message)

    def confirm(self, message, question):
        return super().confirm(message, question) and self.answer is not False


@pytest.mark.parametrize("kind", ["cosine", "constant", "wsd"])
@pytest.mark.parametrize("warmup", [0, 7])
def test_a_tuned_schedule_is_optaxs(kind, warmup):
    numbers = {"warmup_steps": warmup, "final_rate_fraction": 0.1, "decay_fraction": 0.3}
    tuned = tuned_schedule(TrainSettings(steps=50, schedule=kind), {key: np.float32(v) for key, v in numbers.items()})
    plain = schedule(TrainSettings(steps=50, schedule=kind, **numbers))
    np.testing.assert_allclose(tuned(np.arange(50)), [plain(step) for step in range(50)], atol=1e-6)


@pytest.mark.slow
def test_a_recipes_numbers_compile_nothing_and_give_the_runs_of_those_settings(small, monkeypatch):
    made, init = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args: (made.append(args[1]), init(*args))[1])
    ranges = {"warmup_steps": [2, 20], "weight_decay": [0, 0.5], "clip": [0.1, 2], "label_smoothing": [0.05, 0.3]}
    recipe = json.dumps({f"train.{key}": ends for key, ends in ranges.items()})
    written = ("activations=relu", "train.clip=1", "train.label_smoothing=0.1")
    study = small.run(*written, f"tune.recipe={recipe}", "tune.trials=4").study
    assert len(made) == 1
    trials = study.manifest.arms[0].trials
    assert sorted(trial.recipe["train.warmup_steps"] for trial in trials) == [2, 4, 9, 20]
    trial = trials[2]
    fixed = [f"{key}={value}" for key, value in {**trial.recipe, "train.learning_rate": trial.learning_rate}.items()]
    plain = small.run("activations=relu", *fixed, "tune.learning_rates=", "seeds=0", out="plain").study
    ours, (theirs,) = study.runs[trial.run_id(0)], plain.runs.values()
    assert ours.id == theirs.id
    for found, expected in zip(
        *((r.val.metrics["loss"], r.initial_loss, r.final_loss) for r in (ours, theirs)), strict=True
    ):
        assert found == pytest.approx(expected, rel=1e-4)


def test_all_arms_get_the_same_recipes_and_every_choice(small):
    recipe = 'tune.recipe={"train.warmup_steps": [2, 20], "init": ["matched", "uniform"]}'
    relu, tanh = small.plan(recipe, "tune.extend=1").manifest.arms
    points = [[(trial.learning_rate, trial.recipe) for trial in arm.trials] for arm in (relu, tanh)]
    assert points[0] == points[1]
    assert {(rate, point["init"]) for rate, point in points[0]} == {
        (rate, init) for rate in (3e-4, 3e-3, 3e-2, 0.3) for init in ("matched", "uniform")
    }
    assert len({trial.key for trial in relu.trials}) == len(relu.trials) == 4 * (4 + 2)  # Each end of the range widens.


@pytest.mark.parametrize(("seed", "expected"), [(0, ["rate 0.3"]), (1, ["more tuning seeds"])])
def test_progress_tells_an_added_rate_from_added_tuning_seeds(small, seed, expected):
    manifest = small.plan("tune.extend=1", "tune.seeds=0", "tune.max_seeds=2").manifest
    arm = manifest.arms[0]
    due = [StageRun("tune", arm, trial, seed) for trial in arm.trials if trial.learning_rate > 0.01]
    assert stages._additions(due, manifest) == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("decision.settle_at=4,2", "must rise"),
        ("decision.settle_at=2,2", "duplicate"),
        ("decision.settle_at=2,3", "past the 2 of `seeds`"),
        ("tune.revision=3", "tune.revision"),
        ("decision.settle_at=1", "one seed gives no interval"),
        ("decision.margin=-1%", "decision.margin"),
        ("decision.margin=much", "decision.margin"),
        ("tune.extend=1000", "tune.extend"),
        ('tune.recipe={"train.warmup": [1, 5]}', "Did you mean 'train.warmup_steps'"),
        ('tune.recipe={"train.warmup_steps": [5, 1]}', "low < high"),
        ('tune.recipe={"train.warmup_steps": [5, 400]}', "must be fewer than steps"),
        ('tune.recipe={"init": ["matched", "hee"]}', "unknown init"),
        ('tune.recipe={"init": ["he"]}', "several different choices"),
        ('tune.recipe={"train.momentum": [0.5, 0.9]}', "no effect with adamw"),
    ],
)
def test_plan_refuses_a_design_that_cannot_run(small, override, words):
    with pytest.raises(InputError, match=words):
        small.plan(override)


def test_a_relative_margin_follows_the_baseline(small):
    results = small.run("decision.metric=loss", "decision.margin=10 %", "tune.learning_rates=")
    assert results.comparisons.margin[0] == pytest.approx(0.1 * results.arms.val_loss[0])


def test_a_grid_a_hundred_times_too_low_ends_settled_with_one_command_and_one_look(small, timed):
    design = ("tune.learning_rates=1e-4,3e-4", "tune.extend=8", "seeds=range(5, 25)", "decision.settle_at=5,10")
    small.run(
        *design, "tune.max_seeds=8", "decision.metric=loss", "decision.margin=0.2", "profile.enabled=true", test=True
    )
    report = small.report()
    tuned = [arm for arm in report["arms"] if arm["stage"] == "tuned"]
    assert all(arm["edge"] is None and arm["learning_rate"] > 2e-3 for arm in tuned)
    assert len({arm["trials"] for arm in tuned}) == 1
    (decision,) = report["decisions"]
    assert decision["finding"] != "unsettled"
    assert (report["test_looks"], decision["standing"], decision["next"]) == (1, "confirmatory", None)


@pytest.mark.slow
def test_sigmoid_under_sgd_gets_the_higher_rate_that_it_needs_and_does_not_lose_without_it(tmp_path):
    c = actbench.default_config()
    c.data.source, c.activations, c.train.optimizer = "digits", ["relu", "sigmoid"], "sgd"
    c.tune.learning_rates, c.seeds = [0.01, 0.03, 0.1], range(100, 105)
    c.profile.enabled = c.probes.enabled = False
    narrow = actbench.run(c, tmp_path, overrides=["tune.extend=0", "tune.max_seeds=None"])
    assert list(narrow.decisions.finding) == ["unsettled"]
    assert narrow.arms.query("stage == 'tuned'").edge.iloc[1] == "highest"
    results = actbench.run(c, tmp_path, test=True)
    tuned = results.arms.query("stage == 'tuned'")
    assert tuned.learning_rate.iloc[1] > 0.1
    assert tuned.edge.isna().all()
    assert results.decisions.finding[0] != "loses"


@pytest.mark.slow
def test_a_look_that_is_cut_short_goes_on_as_the_same_look_under_any_executor(small, monkeypatch):
    whole = small.run(*SEQUENTIAL, test=True, out="whole")
    assert len(whole.study.runs) > 4
    assert len(small.run(*SEQUENTIAL).study.runs) == 4
    with monkeypatch.context() as patch:
        patch.setattr(ThisMachine, "train", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            api.look(small.out)
    cut = actbench.load(small.out)
    assert (cut.study.look_count, len(cut.study.tests), set(cut.comparisons.split)) == (1, 4, {"val"})
    with pytest.raises(InputError, match="held back"):
        cut.predictions(next(iter(cut.study.runs)), "test")
    monkeypatch.setattr(driver, "find_engine", lambda *_: Inline())
    ended = api.look(small.out, executor="ray")
    assert (results_of(ended.study), ended.study.tests) == (results_of(whole.study), whole.study.tests)
    assert (ended.study.look_count, list(ended.decisions.standing)) == (1, ["confirmatory"])
    reordered = small.run(*SEQUENTIAL, "seeds=12,11,10,9,8,7,6,5", test=True)
    assert (reordered.study.look_count, list(reordered.decisions.standing)) == (2, ["exploratory"])


@pytest.mark.slow
def test_matched_time_gives_a_slower_arm_fewer_steps_once_and_lifts_the_limit(small, timed, monkeypatch):
    timed["tanh"] = 2.0
    overrides = ("budget.match=time", "tune.learning_rates=", "profile.enabled=true", "decision.max_time_ratio=1.25")
    assert api.plan(small.config, small.out, overrides)[1].runs == 4
    monkeypatch.setattr(driver, "find_engine", lambda *_: Inline())
    first = actbench.run(small.config, small.out, executor="slurm", overrides=overrides)
    assert (list(first.arms.steps), list(first.arms.time_ratio)) == ([40, 20], [1, 2])
    assert "over the limit" not in first.report()
    timed["tanh"], measured = 1.0, timed["measurements"]
    again = small.run(*overrides)
    assert (results_of(again.study), timed["measurements"]) == (results_of(first.study), measured)
    assert "no longer match the time" in " ".join(api.profile(small.out).warnings)


def test_a_script_whose_own_design_blocks_a_finding_is_warned_and_goes_on(small):
    listener = Listener()
    assert actbench.run(small.config, small.out, True, progress=listener).study.look_count == 1
    assert "cannot be decided" in listener.said[0]


@pytest.mark.parametrize(("typed", "expected"), [("y\n", True), ("n\n", False), ("\n", False), ("", False)])
def test_a_terminal_is_asked(monkeypatch, typed, expected):
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with display.showing_progress() as progress:
        assert progress.confirm("It cannot be decided.", "Look?") is expected
