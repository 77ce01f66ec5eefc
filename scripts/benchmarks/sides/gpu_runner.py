"""actbench's side of the GPU benchmark. It also writes the start that PyTorch's side takes."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

from actbench.analysis.cells import StageRun
from actbench.cards import CARDS
from actbench.config import load_config
from actbench.executors.local import ThisMachine
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from actbench.target import Target, local_cores
from actbench.training import cost
from actbench.training.batches import SharedOrders
from actbench.training.program import Program
from actbench.training.workload import Job
from sides import Sweep


def device(_: Path) -> Sweep:
    """Describe the device that JAX opens. `on` is its name for `actbench plan --on`, if that knows it."""
    target = Target.local()
    facts = {
        "name": target.name,
        "platform": target.platform,
        "runtime": target.devices[0].client.platform_version,
        "usable_bytes": target.memory_bytes,
        "host_cores": target.cores,
        "on": next((key for key, card in CARDS.items() if card.name == target.name), None),
    }
    return lambda: facts


def runner(folder: Path, overrides: Iterable[str]) -> Sweep:
    """Train through the local executor.

    A sweep's `peak_bytes` are the allocator's and its `reserved_bytes` the compiler's, both without the `data_bytes`.
    Its `compiled_seconds` are those of the compiled steps alone.
    """
    plan = make_plan(load_config(folder / "config.py", overrides))
    (arm,), study = plan.arms, StudyFolder(tempfile.mkdtemp(dir=folder))
    due = [StageRun("swap", arm.record, arm.record.swap, seed) for seed in plan.manifest.settings.seeds]
    workloads, jobs = zip(*(arm.job(run.trial, run.seed) for run in due), strict=True)
    machine = ThisMachine(plan, study, Progress())
    program = machine.programs.of(workloads[0])
    assert program.lanes == len(jobs), f"{len(jobs)} runs were packed into stacks of {program.lanes}"
    indices = export(program, jobs, folder)

    seconds: list[float] = []
    peak = None

    def timed() -> None:
        began = time.perf_counter()
        machine.train(due)
        seconds.append(time.perf_counter() - began)

    def sweep() -> dict[str, float | None]:
        nonlocal peak
        done = len(seconds)
        if done == 1:  # The first sweep's peak is that of autotuning.
            peak = cost.allocator_peak(plan.target, timed, 0)
        if len(seconds) == done:
            timed()
        records = [study.run(job.id) for job in jobs]
        assert all(record.status == "done" for record in records), records[0].error or "a run diverged"
        return {
            "seconds": seconds[-1],
            "loss": statistics.mean(record.curves.train_loss[-1] for record in records),
            "peak_bytes": peak,
            "reserved_bytes": cost.step_bytes(program, jobs[0]),
            "data_bytes": program.workload.data.resident_bytes,
            "compiled_seconds": compiled_seconds(program, jobs, indices),
        }

    return sweep


def compiled_seconds(program: Program, jobs: Sequence[Job], indices: jax.Array) -> float:
    """What a sweep's steps take with nothing between them. A third of them are timed."""
    steps, length = program.workload.train.steps, program.chunk_steps
    chunks, state = max(1, steps // length // 3), jax.block_until_ready(program.init(jobs))
    began = time.perf_counter()
    for chunk in range(chunks):
        state, _ = program.chunk(state, indices, chunk * length, length)
    jax.block_until_ready(state)
    return (time.perf_counter() - began) * steps / (chunks * length)


def export(program: Program, jobs: Sequence[Job], folder: Path) -> jax.Array:
    """Write the initial weights, the data, the batches and the recipe. Returns the first chunk's batches."""
    data, train, model = program.workload.data, program.workload.train, program.workload.model_config.model
    weights = jax.device_get(program.init(jobs).weights)
    np.savez(folder / "weights.npz", **program.network.named(weights._replace(state={})))
    orders = SharedOrders(threads=local_cores())
    rows = orders.of(data.n_train, train.batch_size, [job.seed for job in jobs], True, data.computed_order)(
        0, train.steps
    )
    if data.streamed:  # The peer gets the windows end to end, and where each begins.
        x, y = data.read(rows)
        np.savez(folder / "batches.npz", x=x.ravel(), y=y.ravel(), rows=np.arange(x.size).reshape(x.shape)[..., 0])
    else:
        np.savez(folder / "batches.npz", x=data.train.x, y=data.train.y, rows=rows)
    recipe = {"family": model.family.name, **model.arguments, **train.model_dump(), "interval": train.eval_interval}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return jax.device_put(program.padded(rows[:, : program.chunk_steps]))
