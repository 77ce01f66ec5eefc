"""The profile stage: each arm's time and memory, with nothing else running."""

from actbench.errors import ActbenchError
from actbench.records import Cost, Profile
from actbench.store import StudyFolder
from actbench.study.arms import PlannedArm
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.training import cost, device
from actbench.training.fixed_settings import fixed_settings
from actbench.training.program import Program
from actbench.training.programs import Programs
from actbench.training.workload import Job

_MEMORY_METHOD = "the compiler's buffer sizes for the training program, without the data set"
_ALLOCATOR_SLACK = 1.25, 2**24
"""The factor, and then the bytes, by which the allocator may exceed the compiler's figure without a warning."""


def is_profiled(plan: Plan, folder: StudyFolder) -> bool:
    """Whether the stored profile covers every arm.

    Timings are comparable only within one measurement, so adding an arm means measuring all arms again. A folder of
    format 1 may hold times without the peak memory that other processes were to add.
    """
    stored = folder.profile()
    return stored is not None and all(
        arm.cost_key in stored.costs
        and (stored.costs[arm.cost_key].peak_bytes or stored.memory_method == _MEMORY_METHOD)
        for arm in plan.manifest.arms
    )


@fixed_settings()
def profile(plan: Plan, folder: StudyFolder, progress: Progress, programs: Programs) -> None:
    """Measure every arm. Arms that are compared with each other are all stacked alike."""
    progress.stage("profile")
    settings = plan.manifest.settings
    groups: dict[tuple[str | None, int], list[PlannedArm]] = {}
    for arm in plan.arms:
        groups.setdefault((arm.record.ablation, arm.record.model_index), []).append(arm)
    runs: dict[str, tuple[Program, Job]] = {}
    for arms in groups.values():
        workloads, jobs = zip(*(arm.job(arm.record.swap, settings.seeds[0]) for arm in arms), strict=True)
        for arm, program, job in zip(arms, programs.alike(workloads), jobs, strict=True):
            runs.setdefault(arm.record.cost_key, (program, job))
    try:
        costs = dict(zip(runs, cost.measure(list(runs.values())), strict=True))
    except Exception as error:
        if not device.is_out_of_memory(error):
            raise
        raise ActbenchError(
            "the device ran out of memory while the arms were timed. All runs are saved. Free the device, or lower "
            "execution.stack_size, and run the same command again."
        ) from None
    environment = next(iter(runs.values()))[0].environment
    folder.write_profile(Profile(environment=environment, memory_method=_MEMORY_METHOD, costs=costs))
    for record in plan.manifest.arms:
        if excess := _allocator_excess(costs[record.cost_key]):
            progress.warn(
                f"The allocator gave {record.label} {excess:.2f} times the peak memory that the report shows."
            )


def _allocator_excess(found: Cost) -> float | None:
    """The allocator's figure over the compiler's, if it is much larger. A TPU's leaves out part of a program's."""
    factor, slack = _ALLOCATOR_SLACK
    if not (found.allocator_bytes and found.peak_bytes):
        return None
    is_larger = found.allocator_bytes > factor * found.peak_bytes + slack / found.timed_stack_size
    return found.allocator_bytes / found.peak_bytes if is_larger else None
