import dataclasses
import json
from types import SimpleNamespace

import jax
import pytest

import actbench
from actbench import api
from actbench.study.progress import Progress
from actbench.target import Target
from actbench.training import cost as memory
from actbench.training.program import Program
from tests.small import ONE_ARM


def test_a_larger_model_costs_more_and_a_finished_profile_is_kept(small):
    overrides = (*ONE_ARM, "seeds=5", "models=mlp(width=24),mlp(width=200)", "profile.enabled=true")
    study = small.run(*overrides).study
    narrow, wide = (study.profile.costs[arm.cost_key] for arm in study.manifest.arms)
    for cost, arm in zip((narrow, wide), study.manifest.arms, strict=True):
        assert 0 < cost.step_seconds_low <= cost.step_seconds <= cost.step_seconds_high
        assert cost.peak_bytes > 3 * 4 * arm.params  # the weights and Adam's two moments
    assert wide.peak_bytes > narrow.peak_bytes
    assert small.run(*overrides).study.profile == study.profile


def test_profile_measures_a_study_that_ran_without_it(small):
    assert small.run(*ONE_ARM).study.profile is None
    api.profile(small.out)
    assert small.report()["arms"][0]["step_seconds"] > 0


@pytest.mark.slow
def test_a_stacked_arm_is_timed_in_its_stack_and_the_report_says_so(small):
    overrides = (*ONE_ARM, "profile.enabled=true", "execution.cpu_optimizations=false")
    stacked = small.run(*overrides, "execution.packing=stacked", "execution.stack_size=4")
    small.run(*overrides, "execution.packing=solo", out="alone")
    (arm,), (alone,) = small.report()["arms"], small.report("alone")["arms"]
    assert (arm["timed_stack_size"], alone["timed_stack_size"]) == (4, 1)
    assert arm["peak_bytes"] == pytest.approx(alone["peak_bytes"], rel=0.3)
    assert arm["examples_per_second"] == pytest.approx(16 / arm["step_seconds"])
    assert (arm["tokens_per_second"], 0 < arm["matrix_rate_share"] < 1.5) == (None, True)
    assert all("share of a stack of 4" in " ".join(stacked.report(name).split()) for name in ("text", "md"))


def test_a_program_from_the_cache_reports_the_time_that_it_took_to_compile(small):
    (arm,) = small.plan(*ONE_ARM, "models=mlp(width=23)").arms
    workload, job = arm.job(arm.record.swap, 0)
    first, second = Program(workload), Program(workload)
    first.compiled_chunk(job), second.compiled_chunk(job)
    assert first.full_chunk.compile_seconds == second.full_chunk.compile_seconds > 0


def test_a_profile_without_peaks_is_measured_again(small):
    overrides = [*ONE_ARM, "profile.enabled=true"]
    small.run(*overrides)
    file = small.out / "profile.json"
    profile = json.loads(file.read_text()) | {"memory_method": "the allocator's peak in a fresh process"}
    for found in profile["costs"].values():
        found["peak_bytes"] = None
    file.write_text(json.dumps(profile))
    assert all(found.peak_bytes for found in small.run(*overrides).study.profile.costs.values())


def test_the_allocators_peak_is_read_below_an_earlier_one():
    peak = [50_000_000 + sum(array.nbytes for array in jax.live_arrays())]

    def stats():
        in_use = sum(array.nbytes for array in jax.live_arrays())
        peak[0] = max(peak[0], in_use)
        return {"bytes_in_use": in_use, "peak_bytes_in_use": peak[0], "bytes_limit": 2**40}

    target = SimpleNamespace(memory_stats=stats, memory_bytes=2**40)
    assert memory.allocator_peak(target, lambda: (jax.numpy.ones(250_000), stats())[1:], 10**6) == pytest.approx(
        10**6, rel=0.01
    )
    assert memory.allocator_peak(target, lambda: pytest.fail("there is no room"), 2**40) is None


def test_an_allocator_that_disagrees_with_the_compiler_is_pointed_out(small, monkeypatch):
    progress, warnings = Progress(), []
    progress.warn = warnings.append
    monkeypatch.setattr(memory, "allocator_peak", lambda target, work, expected: work() and 1000 * expected)
    actbench.run(small.config, small.out, overrides=[*ONE_ARM, "profile.enabled=true"], progress=progress)
    assert [warning for warning in warnings if "allocator gave relu" in warning and "1000.00 times" in warning]


@pytest.mark.skipif(not Target.local().memory_stats(), reason="only an accelerator's allocator keeps a count")
def test_on_an_accelerator_the_allocator_agrees_with_the_compiler(small):
    small.run(*ONE_ARM, "models=mlp(width=4000)", "profile.enabled=true", "execution.packing=solo")
    (arm,) = small.report()["arms"]
    assert arm["allocator_bytes"] < 1.25 * arm["peak_bytes"]


def test_a_run_that_cannot_fit_is_refused_before_any_other_trains(small, monkeypatch):
    cramped = dataclasses.replace(Target.local(), memory_bytes=2**30)
    monkeypatch.setattr(Target, "local", lambda: cramped)
    overrides = (*ONE_ARM, "models=mlp(width=2),mlp(width=1000)", "train.batch_size=200000")
    with pytest.raises(
        actbench.InputError, match=r"relu in mlp\(width=1000\): training it takes \d\.\d GiB.*train.batch_size"
    ):
        small.run(*overrides)
    assert not actbench.load(small.out).study.runs


def test_running_out_of_memory_in_the_profile_keeps_every_run(small, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr("actbench.training.cost.measure", exhausted)
    with pytest.raises(actbench.ActbenchError, match="All runs are saved"):
        small.run(*ONE_ARM, "profile.enabled=true")
    assert [run.status for run in actbench.load(small.out).study.runs.values()] == ["done"] * 2
