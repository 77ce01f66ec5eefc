"""Timing on a busy machine. The programs really run, but a simulated machine says how long they take."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import actbench
from actbench import api
from actbench.report.commands.plan import plan_json
from actbench.store import StudyFolder
from actbench.training import cost, timing
from actbench.training.program import Program
from tests.clocks import Simulated
from tests.study.test_settling import Listener

MATCHED = ("budget.match=time", "tune.learning_rates=")
PROFILED = ("profile.enabled=true", "tune.learning_rates=")


def steady(now, seconds):
    return 3 * seconds


def bursts(now, seconds):
    """Other processes take the cores for 0.4 s of each second, and some timings suffer far more than others."""
    return seconds * (1 + 9 * (now * 977 % 1)) * (now % 1 < 0.4)


def erratic(now, seconds):
    return seconds * 9 * (now * 977 % 1) ** 2


def rounds_on(monkeypatch, clock, steps=(1e-4, 2e-4), call=1e-3):
    """Time two arms with these step times, whose every call costs `call` besides."""
    monkeypatch.setattr(timing, "CLOCK", clock)

    def arm(step):
        watch = timing.Stopwatch(0.05, True)
        return timing.Arm(lambda: [watch.time(lambda: clock.work(call + watch.amount * step), watch.amount)], [watch])

    return timing.rounds([arm(step) for step in steps], True, lambda rounds: False, 4)[..., 0]


def assert_true_times(rounds):
    assert len(rounds) >= timing.FEWEST_ROUNDS
    assert np.median(rounds, 0) == pytest.approx([1e-4, 2e-4], rel=0.05)


@pytest.mark.parametrize("stalled", [{0}, {1}, {2}, {5}, {3, 4, 5}, set(range(12))])
def test_stalls_in_the_warm_up_do_not_leave_the_rounds_too_short(monkeypatch, stalled):
    count = iter(range(10**6))
    clock = Simulated(lambda now, seconds: 5.0 * (next(count) in stalled), reports_load=False)
    assert_true_times(rounds_on(monkeypatch, clock))


@pytest.mark.parametrize("wait", [steady, bursts, erratic])
def test_work_on_the_calling_thread_is_timed_rightly_under_any_load(monkeypatch, wait):
    assert_true_times(rounds_on(monkeypatch, Simulated(wait, on_thread=True)))


def test_other_work_is_timed_between_bursts_and_not_under_steady_load(monkeypatch):
    assert_true_times(rounds_on(monkeypatch, Simulated(bursts)))
    assert not len(rounds_on(monkeypatch, Simulated(steady)))


@pytest.mark.parametrize(("is_cpu", "blocked", "seconds"), [(True, 1, 0.1), (True, 10, 0.4), (False, 0, 0.4)])
def test_cpu_time_stands_neither_for_work_that_blocks_nor_for_an_accelerators(monkeypatch, is_cpu, blocked, seconds):
    monkeypatch.setattr(timing, "CLOCK", clock := Simulated(steady, on_thread=True))

    def work():
        clock.work(1.0)
        clock.blocked += blocked

    assert timing.Stopwatch(1, is_cpu).time(work, 10).seconds == pytest.approx(seconds)


@pytest.mark.parametrize(("idle", "on_cpu", "on_accelerator"), [(60, False, False), (8, True, False), (0, True, True)])
def test_an_accelerator_needs_one_free_core_of_many(monkeypatch, idle, on_cpu, on_accelerator):
    monkeypatch.setattr(timing, "CLOCK", clock := Simulated())
    clock.cores = lambda: np.array([(clock.now * (core < idle), clock.now) for core in range(64)])
    loads = timing.Load(True), timing.Load(False)
    clock.work(1.0)
    assert [load.is_crowded() for load in loads] == [on_cpu, on_accelerator]


def test_this_machines_clocks_can_be_read():
    clock = timing.Clock()
    assert min(np.subtract(*reversed([clock.read(), clock.read()]))) >= 0
    idle, counted = clock.cores().T
    assert len(idle) >= 1
    assert (idle <= counted).all()


@pytest.fixture
def machine(monkeypatch):
    """A simulated machine on which a step of any arm takes 4 ms, and so does a forward pass."""
    clock, chunk, repeated = Simulated(), Program.chunk, cost._repeated

    def timed_chunk(program, state, batches, start, steps):
        clock.work(4e-3 * (steps - 1))
        return chunk(program, state, batches, start, steps)

    monkeypatch.setattr(timing, "CLOCK", clock)
    monkeypatch.setattr(Program, "chunk", timed_chunk)
    monkeypatch.setattr(cost, "_repeated", lambda work, calls: repeated(lambda: (clock.work(4e-3), work()), calls))
    return clock


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wait", "reports_load", "cause"), [(steady, True, "other processes kept"), (erratic, False, "disagreed")]
)
def test_matched_time_refuses_a_busy_machine_and_its_ways_on_work(small, machine, wait, reports_load, cause):
    machine.wait, machine.reports_load = wait, reports_load
    with pytest.raises(actbench.ActbenchError, match=f"could not measure.*{cause}.*idle.*budget.match='params'"):
        small.run(*MATCHED)
    assert not (small.out / "paces.json").exists()
    assert not actbench.load(small.out).study.runs
    assert len(small.run(*MATCHED, "budget.match=params").study.runs) == 4
    machine.wait = lambda now, seconds: 0
    assert list(small.run(*MATCHED).arms.steps) == [40, 40]


def test_bursts_leave_equal_arms_equal_steps(small, machine):
    machine.wait = bursts
    assert list(small.run(*MATCHED).arms.steps) == [40, 40]


@pytest.mark.slow
def test_a_busy_machine_leaves_a_study_its_findings_and_its_memory_but_no_times(small, machine):
    machine.wait, listener = steady, Listener()
    limited = (*PROFILED, "decision.max_time_ratio=0.5")
    results = actbench.run(small.config, small.out, True, overrides=limited, progress=listener)
    assert any("step time could not be measured" in text for text in listener.said)
    report = small.report()
    assert [(arm["step_seconds"], arm["time_ratio"], arm["untimed"]) for arm in report["arms"]] == [
        (None, None, "load")
    ] * 2
    assert all(arm["peak_bytes"] for arm in report["arms"])
    assert list(results.decisions.finding) == ["unsettled"]
    for format in ("text", "md", "html"):
        assert "other processes kept the cores busy" in " ".join(results.report(format).split())

    machine.wait = lambda now, seconds: 0
    measured = api.profile(small.out)
    assert list(measured.arms.step_seconds) == pytest.approx([4e-3] * 2)
    assert list(measured.decisions.finding) == ["too costly"]
    machine.wait = steady
    with pytest.raises(actbench.ActbenchError, match="The earlier profile is kept"):
        api.profile(small.out)
    assert actbench.load(small.out).study.profile == measured.study.profile


@pytest.fixture
def released(tmp_path):
    """A study of release 0.2.0 that gave GELU 35 steps to ReLU's 40, and a function that gives it a profile."""
    release = Path(__file__).parents[1] / "store/released/de810d1"
    shutil.copytree(release / "matched_time", out := tmp_path / "matched")
    for name in ("study.py", "data.npz", "plugin.py"):
        shutil.copy(release / name, tmp_path)
    study = StudyFolder(out).read()

    def with_profile(ratios, **environment):
        costs = {}
        for arm, rounds in zip(study.manifest.arms, (np.ones(25), np.resize(ratios, 25)), strict=True):
            low, median, high = np.quantile(rounds, [0.25, 0.5, 0.75])
            times = {"step_seconds": median, "step_seconds_low": low, "step_seconds_high": high}
            costs[arm.cost_key] = times | {"rounds": rounds.tolist(), "peak_bytes": 1}
        where = next(iter(study.runs.values())).environment.model_dump() | environment
        (out / "profile.json").write_text(json.dumps({"environment": where, "memory_method": "", "costs": costs}))
        return out

    return with_profile


@pytest.mark.parametrize(
    ("ratios", "environment", "is_bent"),
    [
        (1.14, {}, False),
        (1.3, {}, False),
        (0.8, {}, True),
        (2, {}, True),
        (2, {"device": "H100"}, False),
        ([0.3, 1.1, 4], {}, True),
    ],
)
def test_a_stored_study_is_withheld_if_its_profile_contradicts_its_steps(released, ratios, environment, is_bent):
    results = actbench.load(released(ratios, **environment))
    assert [bool(arm.fault) for arm in results.study.manifest.arms] == [False, is_bent]
    assert results.decisions.empty == is_bent


def test_stored_times_that_disagree_are_not_used(released):
    relu, gelu = StudyFolder(released([0.3, 1.1, 4])).profile().costs.values()
    assert (relu.step_seconds, gelu.step_seconds, gelu.untimed, gelu.peak_bytes) == (1, None, "disagreement", 1)


@pytest.mark.slow
def test_run_times_and_trains_a_bent_arm_again_even_after_a_refusal(released, machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = released(2)
    before = actbench.load(out).study
    machine.wait = steady
    with pytest.raises(actbench.ActbenchError, match="could not measure"):
        actbench.run(out, out)
    machine.wait = lambda now, seconds: 0
    after = actbench.run(out, out)
    assert [(arm.steps, arm.fault) for arm in after.study.manifest.arms] == [(40, None)] * 2
    assert len(after.study.runs.keys() & before.runs.keys()) == len(before.runs) / 2
    assert len(after.decisions) == 1


def test_the_shipped_study_of_matched_time_stands():
    arms = StudyFolder(Path(__file__).parents[2] / "results/siren").read().manifest.arms
    assert [(arm.timing, arm.fault) for arm in arms] == [("measured", None)] * 4


@pytest.mark.slow
def test_the_memory_of_a_rung_that_is_too_large_to_time_counts_remat_and_the_micro_batch(small):
    width, depth, micro_batch = 512, 6, 20_000
    rungs = {"S": {"train.steps": 4}, "L": {"train.batch_size": 4 * micro_batch, "train.accumulate": 4}}
    overrides = ["activations=gelu", "baselines=gelu", f"models=mlp(width={width}, depth={depth})", "train.remat=true"]
    rungs["S"]["models.width"] = 8
    outlook = api.outlook(small.config, small.out, [*overrides, f"ladder={json.dumps(rungs)}"])
    large = json.loads(plan_json(outlook))["rungs"][-1]
    layer = 4 * width * micro_batch  # Remat keeps one such array for each layer, and a few for the layer at hand.
    assert not large["measured"]
    assert (depth - 1) * layer < large["peak_bytes"] < (depth + 8) * layer
