"""The estimate of a study's time. No test reads a clock: each program gets a known pace, and sums are done by hand."""

import json

import pytest

import actbench
from actbench import api
from actbench.config import load_config
from actbench.executors import cluster
from actbench.report.commands.plan import estimate_text, plan_json
from actbench.store import StudyFolder
from actbench.study.backlog import backlog
from actbench.study.estimate import ArmWork, Estimator, Work, work_left
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from actbench.target import Target
from actbench.training import pace
from actbench.training.pace import Pace
from actbench.training.program import Program
from actbench.training.programs import Programs
from tests.small import ONE_ARM, results_of

SEQUENTIAL = ("seeds=5,6,7,8", "decision.settle_at=2")


class Listening(Progress):
    def __init__(self):
        self.paragraphs = []

    def announce(self, paragraphs):
        self.paragraphs += paragraphs


@pytest.fixture
def known_pace(monkeypatch):
    """A step takes the machine 100 s, and nothing else that is timed takes any time. Returns what was timed."""
    timed = []

    def measure(program, job, side_by_side):
        timed.append((program, side_by_side))
        return Pace(step=100.0, example=0.0)

    monkeypatch.setattr(pace, "measure", measure)
    return timed


def estimator(small, *overrides, cores=2):
    target = Target("cpu", "some CPU", memory_bytes=2**34, cores=cores, devices=Target.local().devices)
    plan, folder = make_plan(load_config(small.config, overrides), target=target), StudyFolder(small.out)
    found, bounds = Estimator(plan, Programs(plan.manifest)), work_left(plan, folder, backlog(folder, plan.manifest))
    found.time_programs(bounds)
    return found, bounds


def runs_left(small, *overrides):
    folder = StudyFolder(small.out)
    plan = make_plan(load_config(small.config, overrides), folder)
    return [sum(arm.runs for arm in work.arms) for work in work_left(plan, folder, backlog(folder, plan.manifest))]


def test_the_bounds_are_the_runs_times_their_steps(small, known_pace):
    outlook = api.outlook(small.config, small.out, ["tune.learning_rates=", "execution.workers=1", *SEQUENTIAL])
    # Two arms train 2 seeds, and up to 4 with the look. A run has 40 steps.
    expected = {"least_seconds": 2 * 2 * 40 * 100, "most_seconds": 2 * 4 * 40 * 100}
    assert json.loads(plan_json(outlook))["estimate"] == pytest.approx(expected, rel=0.01)
    assert estimate_text(outlook.estimate).endswith("): about 4.4 h, and up to 8.9 h with --test.")
    assert estimate_text(outlook.estimate, test=True).endswith("): 4.4 h to 8.9 h.")
    assert not small.out.exists()


def test_evaluation_counts_every_example_that_a_run_scores(small, monkeypatch):
    monkeypatch.setattr(pace, "measure", lambda *_: Pace(step=0.0, example=1.0))
    found, _ = estimator(small, *ONE_ARM, "train.eval_share=None")
    parts = found.parts(Work([ArmWork(runs=2, tested=2, rounds=1)]))
    # Five validations of 45 examples are each padded to a batch of 96. The 96 training examples are scored twice.
    assert parts["evaluation"] == 2 * (5 * 96 + 2 * 96)
    assert parts["test"] == pytest.approx(2 * 50, rel=0.01)


def test_a_round_with_too_few_runs_leaves_cores_idle(small, known_pace):
    found, _ = estimator(small, *ONE_ARM, "seeds=range(5, 25)", cores=8)
    assert [side_by_side for _, side_by_side in known_pace] == [8]
    together, in_turn = (found.seconds(Work([ArmWork(16, rounds=rounds)])) for rounds in (1, 16))
    assert (together, in_turn) == pytest.approx((16 * 40 * 100, 8 * 16 * 40 * 100), rel=0.01)


def test_a_short_stack_takes_as_long_as_a_full_one(small, known_pace):
    found, _ = estimator(small, *ONE_ARM, "execution.packing=stacked", "execution.stack_size=8")
    training = [found.parts(Work([ArmWork(runs, rounds=1)]))["training"] for runs in (1, 8, 9)]
    assert training == [40 * 100, 40 * 100, 2 * 40 * 100]


def test_matched_time_gives_every_arm_the_baselines_time(small, monkeypatch):
    paces = {"relu": 1.0, "tanh": 3.0}
    monkeypatch.setattr(
        pace, "measure", lambda program, *_: Pace(paces[program.workload.model_config.activation.definition.name], 0.0)
    )
    found, bounds = estimator(small, "tune.learning_rates=", "budget.match=time")
    assert found.parts(bounds.least)["training"] == pytest.approx(2 * 2 * 40)


def test_what_the_folder_holds_is_left_out(small):
    design = (*SEQUENTIAL, "tune.extend=1")
    least, untested, most = runs_left(small, *design)
    trained = len(small.run(*design).study.runs)
    assert least <= trained <= untested < most
    assert runs_left(small, *design) == [0, 0, 2 * 2]
    assert runs_left(small, *design, "seeds=5,6,7,8", "decision.settle_at=3") == [4, 4, 6]
    untuned = (*SEQUENTIAL, "tune.learning_rates=")
    small.run(*untuned, test=True)
    assert runs_left(small, *untuned) == [0, 0, 0]


def test_a_checkpoint_is_left_out(small, known_pace):
    (run, _), folder = api.plan(small.config, small.out, ONE_ARM)[1].due, StudyFolder(small.out)
    small.run(*ONE_ARM, "seeds=9")
    for step in (10, 30):
        (folder.checkpoints_of([run.id], None) / str(step)).mkdir(parents=True)
    estimate = api.outlook(small.config, small.out, [*ONE_ARM, "execution.workers=1"]).estimate
    assert estimate.least_seconds == pytest.approx((40 + 10) * 100, rel=0.01)


def test_a_model_that_is_too_large_is_never_allocated(small, known_pace):
    outlook = api.outlook(small.config, small.out, [*ONE_ARM, "models=mlp(width=4000)", "train.batch_size=40000"])
    assert (known_pace, outlook.estimate.untimed) == ([], ("mlp(width=4000)",))
    assert "mlp(width=4000) could not be timed here" in estimate_text(outlook.estimate)


@pytest.mark.parametrize("packing", ["solo", "stacked"])
def test_run_times_the_programs_that_it_trains_with_and_changes_no_result(small, monkeypatch, packing):
    overrides, progress, made = (*ONE_ARM, f"execution.packing={packing}"), Listening(), []
    silent, make = small.run(*overrides, out="silent").study, Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args: made.append(make(*args)))
    study = actbench.run(small.config, small.out, overrides=overrides, progress=progress).study
    assert (len(made), results_of(study)) == (1, results_of(silent))
    assert progress.paragraphs[-1].startswith("Estimated time")
    assert "could not be timed" not in progress.paragraphs[-1]


def test_a_failure_while_timing_does_not_stop_the_study(small, monkeypatch):
    monkeypatch.setattr(pace, "measure", lambda *_: 1 / 0)
    study = actbench.run(small.config, small.out, overrides=ONE_ARM, progress=(progress := Listening())).study
    assert [run.status for run in study.runs.values()] == ["done"] * 2
    assert "could not be timed" in progress.paragraphs[-1]


def test_nothing_is_timed_for_nobody_or_with_nothing_to_train(small, known_pace):
    small.run("tune.learning_rates=", *SEQUENTIAL)
    overrides, progress = ("tune.learning_rates=", *SEQUENTIAL), Listening()
    actbench.run(small.config, small.out, overrides=overrides, progress=progress)
    assert (known_pace, progress.paragraphs) == ([], [])
    api.look(small.out, progress)
    assert [text.partition(" on ")[0] for text in progress.paragraphs] == ["Estimated time"]


def test_the_driver_of_a_cluster_times_nothing(small, known_pace, monkeypatch):
    class Unused(cluster.Engine):
        name = "Slurm"

        def run(self, tasks, tick):
            raise InterruptedError

    monkeypatch.setattr(cluster, "find_engine", lambda *_: Unused())
    with pytest.raises(InterruptedError):
        actbench.run(small.config, small.out, executor="slurm", progress=(progress := Listening()))
    assert (known_pace, progress.paragraphs[0].partition(":")[0]) == ([], "Split")
    assert (
        progress.paragraphs[-1] == "The time is not estimated, since it depends on the workers and the queue of Slurm."
    )
