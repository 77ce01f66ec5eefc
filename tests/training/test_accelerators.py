"""How runs share GPUs and TPUs, as far as a CPU can show it."""

import dataclasses
import os

import jax
import numpy as np
import pytest

import actbench
from actbench.config import ExecutionSettings
from actbench.executors import local as executor
from actbench.store import StudyFolder
from actbench.study.progress import Progress
from actbench.target import Target, local_cores
from actbench.training import packing
from actbench.training.loop import Pack
from actbench.training.program import Program
from tests.small import ONE_ARM, arrays, results_of, start
from tests.training.stopping import trained
from tests.training.targets import H100, on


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
def test_packing_follows_the_accelerators_unless_it_is_forced(small, devices, asked, runs, expected):
    workload, _ = first_job(small)
    workload = on(workload, H100, device_count=devices) if devices else on(workload, platform="cpu", device_count=1)
    assert packing.layout(workload, runs, ExecutionSettings(**asked)) == expected


@pytest.mark.parametrize(
    ("runs", "asked", "expected"),
    [(8, {}, True), (7, {}, False), (20, {"workers": 7}, False), (20, {"packing": "stacked"}, False)],
)
def test_runs_crowd_a_cpu_when_every_core_has_one(small, runs, asked, expected):
    workload, _ = first_job(small)
    workload = on(workload, platform="cpu", device_count=1, cores=8)
    assert packing.is_single_threaded(workload, runs, ExecutionSettings(**asked)) == expected


@pytest.mark.skipif(not Target.local().is_cpu or local_cores() < 2, reason="only several CPU cores share an operation")
def test_a_single_threaded_run_keeps_to_one_thread_and_to_the_same_bits(small):
    overrides = ("models=mlp(width=400, depth=2, norm=layer)", "activations=gelu", "train.clip=1")
    (arm,) = small.plan(*overrides).arms
    (workload, job), trained = arm.job(arm.record.swap, 0), []
    for single_threaded in (False, True):
        program = Program(workload, single_threaded=single_threaded)
        indices = program.padded(np.arange(48).reshape(1, 3, 16))
        trained.append(program.chunk(program.init([job]), indices, 0, 3)[0].params)
        assert ('"outer_dimension_partitions":["' in program.compiled_chunk(job).as_text()) != single_threaded
    jax.tree.map(np.testing.assert_array_equal, *trained)


def test_a_stack_is_sized_from_the_devices_memory(small):
    workload, _ = first_job(small)
    sizes = []
    for memory in (2**22, 2**23):
        workload = on(workload, memory_bytes=memory)
        sizes.append(packing.layout(workload, 5000, ExecutionSettings(packing="stacked"))[0])
        assert 0 < sizes[-1] * packing.least_bytes(workload) < memory / 2
    assert sizes[1] == pytest.approx(2 * sizes[0], abs=1)


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("flops", "runs", "layout", "at_once"),
    [(8.2e6, 256, (256, 1), 4), (8.2e6, 24, (24, 1), 4), (4e9, 24, (4, 1), 1), (3.1e10, 8, (None, 1), 1)],
    ids=["many MLPs", "few MLPs", "small transformers", "ResNet-20"],
)
def test_runs_are_stacked_until_they_fill_an_accelerator(small, flops, runs, layout, at_once):
    workload, _ = first_job(small)
    workload = dataclasses.replace(workload, counts=dataclasses.replace(workload.counts, flops=int(flops)))
    workload = on(workload, H100)
    assert packing.layout(workload, runs, ExecutionSettings()) == layout
    assert packing.workers([(workload, layout)], ExecutionSettings(), H100) == at_once
    assert packing.workers([(workload, (None, 2))], ExecutionSettings(workers=3), H100) == 1


@pytest.mark.slow
def test_a_stack_keeps_its_checkpoint_where_it_would_now_be_packed_otherwise(small):
    overrides = [*ONE_ARM, "seeds=1,2,3", "train.checkpoint_seconds=0"]
    stacked = [*overrides, "execution.packing=stacked"]
    whole = small.run(*stacked, out="whole").study
    plan = small.plan(*stacked)
    (arm,) = plan.arms
    (workload, *_), jobs = zip(*(arm.job(arm.record.swap, seed) for seed in (1, 2, 3)), strict=True)
    folder = StudyFolder(small.out)
    folder.write_manifest(plan.manifest, plan.root)
    trained(Pack(Program(workload, 3), jobs), folder.checkpoints_of([job.id for job in jobs], 3), stop_at=30)
    advances = Warnings()
    advances.advance = lambda runs, steps: advances.seen.append(steps)
    continued = actbench.run(small.config, small.out, overrides=overrides, progress=advances).study
    assert [steps for steps in advances.seen if steps] == [3 * 40]
    assert results_of(continued) == results_of(whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packing", "stack_size", "family"), [("stacked", 4, "cnn"), ("sharded", 1, "mlp"), ("fsdp", 1, "cnn")]
)
def test_several_devices_give_the_scores_of_one(small, packing, stack_size, family):
    """The four devices divide the 96 examples that are probed, and neither the 45 for validation nor the 50 to test."""
    small.write_data(
        **{name: x[:, :, None, None] * x[:, None, :, None] for name, x in arrays().items() if "x_" in name}
    )
    model = f"models={family}(width=8, depth=2, dropout=0.1, norm=batch)"
    overrides = (*ONE_ARM, model, "activations=tanh", "seeds=1,2,3", "train.optimizer=sgd", "train.precision=highest")
    overrides += ("probes.enabled=true",)
    solo = small.run(*overrides, "execution.packing=solo", test=True, out="alone")
    alone = solo.study.runs
    forced = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    how = (f"execution.packing={packing}", "train.checkpoint_seconds=0", "execution.cpu_optimizations=false")
    process = start(*small.command("run", *overrides, *how), "--test", env=forced)
    _, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    spread = actbench.load(small.out).study.runs
    assert spread.keys() == alone.keys()
    for run_id, record in spread.items():
        where = record.environment
        assert (where.packing, where.stack_size, where.devices) == (packing.replace("fsdp", "sharded"), stack_size, 4)
        assert record.curves.val["loss"] == pytest.approx(alone[run_id].curves.val["loss"], rel=1e-4)
        ours, theirs = record.probes, alone[run_id].probes
        assert ours.deployment.loss == pytest.approx(theirs.deployment.loss, rel=1e-4)
        assert ours.peaks.largest == {site: pytest.approx(own, rel=1e-3) for site, own in theirs.peaks.largest.items()}
        zeros = [point.sparsity for point in theirs.deployment.thresholded]
        assert [point.sparsity for point in ours.deployment.thresholded] == pytest.approx(zeros, abs=0.01)
        for figure in ("variance", "grad_norm"):
            expected = [getattr(site, figure) for site in theirs.final]
            assert [getattr(site, figure) for site in ours.final] == pytest.approx(expected, rel=1e-3)
    assert list(actbench.load(small.out).runs.test_loss) == pytest.approx(list(solo.runs.test_loss), rel=1e-4)
