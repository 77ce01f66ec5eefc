"""What is done for GPUs and TPUs, as far as a CPU can show it."""

import json
import os

import jax
import numpy as np
import pytest

import actbench
from actbench.config import ExecutionSettings
from actbench.executors import local as executor
from actbench.study import peaks
from actbench.study.progress import Progress
from actbench.training import device, packing
from actbench.training.batches import BatchOrder
from actbench.training.program import Program
from tests.small import ONE_ARM, results_of, start


def first_job(small, *overrides):
    arm = small.plan(*ONE_ARM, *overrides).arms[0]
    return arm.job(arm.record.swap, 0)


class Warnings(Progress):
    def __init__(self):
        self.seen = []
        self.warn = self.seen.append


@pytest.mark.parametrize(
    ("devices", "asked", "runs", "expected"),
    [
        (0, {}, 20, (None, 1)),
        (0, {"packing": "stacked"}, 20, (20, 1)),
        (0, {"packing": "stacked", "stack_size": 3}, 20, (3, 1)),
        (1, {}, 20, (20, 1)),
        (1, {}, 300, (150, 1)),
        (1, {}, 1, (None, 1)),
        (1, {"packing": "solo"}, 20, (None, 1)),
        (8, {}, 20, (24, 8)),
        (8, {}, 3, (None, 8)),
    ],
)
def test_packing_follows_the_accelerators_unless_it_is_forced(small, monkeypatch, devices, asked, runs, expected):
    workload, _ = first_job(small)
    monkeypatch.setattr(device, "on_cpu", lambda: not devices)
    monkeypatch.setattr(jax, "local_device_count", lambda: devices or 1)
    assert packing.layout(workload, runs, ExecutionSettings(**asked)) == expected


@pytest.mark.parametrize(
    ("runs", "asked", "expected"),
    [(8, {}, True), (7, {}, False), (20, {"workers": 7}, False), (20, {"packing": "stacked"}, False)],
)
def test_runs_crowd_a_cpu_when_every_core_has_one(small, monkeypatch, runs, asked, expected):
    workload, _ = first_job(small)
    monkeypatch.setattr(device, "on_cpu", lambda: True)
    monkeypatch.setattr(device, "cores", lambda: 8)
    assert packing.is_single_threaded(workload, runs, ExecutionSettings(**asked)) == expected


@pytest.mark.skipif(not device.on_cpu() or device.cores() < 2, reason="only several CPU cores share an operation")
def test_a_single_threaded_run_keeps_to_one_thread_and_to_the_same_bits(small):
    overrides = ("models=mlp(width=400, depth=2, norm=layer)", "activations=gelu", "train.clip=1")
    (arm,) = small.plan(*overrides).arms
    (workload, job), trained = arm.job(arm.record.swap, 0), []
    for single_threaded in (False, True):
        program = Program(workload, single_threaded=single_threaded)
        arguments = program.chunk_arguments(np.arange(48, dtype=np.int32).reshape(1, 3, 16), 0)
        trained.append(program.chunk(program.init([job]), *arguments).weights.params)
        assert ('"outer_dimension_partitions":["' in program.chunk.compile().as_text()) != single_threaded
    jax.tree.map(np.testing.assert_array_equal, *trained)


def test_a_stack_is_sized_from_the_devices_memory(small, monkeypatch):
    workload, _ = first_job(small)
    sizes = []
    for memory in (2**22, 2**23):
        monkeypatch.setattr(device, "memory_bytes", lambda memory=memory: memory)
        sizes.append(packing.layout(workload, 5000, ExecutionSettings(packing="stacked"))[0])
        assert 0 < sizes[-1] * packing.least_bytes(workload) < memory / 2
    assert sizes[1] == pytest.approx(2 * sizes[0], abs=1)


def test_a_stack_that_runs_out_of_memory_is_halved(small, monkeypatch):
    def cramped(pack, *arguments):
        if pack.program.lanes > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return original(pack, *arguments)

    original, warnings = executor.train, Warnings()
    overrides = [*ONE_ARM, "seeds=1,2,3,4,5", "execution.packing=stacked"]
    monkeypatch.setattr(executor, "train", cramped)
    halved = actbench.run(small.config, small.out, overrides=overrides, progress=warnings).study
    assert [warning.split()[-1] for warning in warnings.seen if "memory" in warning] == ["3.", "2."]
    assert results_of(halved) == results_of(small.run(*overrides, "execution.stack_size=2", out="pairs").study)


def test_a_loop_of_fixed_length_discards_the_steps_past_a_short_chunk(small):
    workload, job = first_job(small, "models=mlp(width=24, dropout=0.2)", "activations=tanh")
    states = []
    for fixed in (False, True):
        program = Program(workload)
        program.static_length = fixed
        arguments = program.chunk_arguments(BatchOrder(96, 16, 0, True).indices(0, 7)[None], 0)
        states.append(program.chunk(program.init([job]), *arguments))
    assert states[1].statistics.good_steps == 7
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), *states)


def test_an_unused_gpu_is_pointed_out(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(device, "on_cpu", lambda: True)
    assert device.unused_accelerator() is None
    (tmp_path / "nvidia0").touch()
    assert "`cuda` extra" in device.unused_accelerator()


@pytest.mark.slow
@pytest.mark.parametrize(("packing", "stack_size"), [("stacked", 4), ("sharded", 1)])
def test_several_devices_give_the_scores_of_one(small, packing, stack_size):
    model = "models=mlp(width=24, dropout=0.1, norm=batch)"
    overrides = (*ONE_ARM, model, "activations=tanh", "seeds=1,2,3", "train.optimizer=sgd", "train.precision=highest")
    alone = small.run(*overrides, "execution.packing=solo", out="alone").study.runs
    forced = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    how = (f"execution.packing={packing}", "train.checkpoint_seconds=0", "probes.enabled=true")
    process = start(*small.command("run", *overrides, *how), "--test", env=forced)
    _, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    spread = actbench.load(small.out).study.runs
    assert spread.keys() == alone.keys()
    for run_id, record in spread.items():
        where = record.environment
        assert (where.packing, where.stack_size, where.devices) == (packing, stack_size, 4)
        assert record.curves.val["loss"] == pytest.approx(alone[run_id].curves.val["loss"], rel=1e-4)


@pytest.mark.slow
def test_peaks_are_measured_by_fresh_processes_on_the_timed_device_only(small):
    small.run(*ONE_ARM, "profile.enabled=true")
    file = small.out / "profile.json"
    profile = json.loads(file.read_text())
    profile["memory_method"], profile["environment"]["device"] = peaks.METHOD, "another card"
    for cost in profile["costs"].values():
        cost["peak_bytes"] = None
    file.write_text(json.dumps(profile))
    process = start(*small.command("run", *ONE_ARM, "profile.enabled=true"))
    out, err = process.communicate(timeout=600)
    assert (process.returncode, "is not the one that was timed" in err, "n/a" in out) == (0, True, True)
