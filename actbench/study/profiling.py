"""Measures each arm's step time and memory."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from actbench.analysis.decisions import side_of_limit, time_ratio
from actbench.errors import ActbenchError
from actbench.records import Cost, GroupKey, Profile
from actbench.records.study import UNTIMED
from actbench.runtime import fixed_settings
from actbench.store import StudyFolder
from actbench.study.arms import PlannedArm
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.target import is_out_of_memory
from actbench.training import cost
from actbench.training.program import Program
from actbench.training.programs import Programs
from actbench.training.workload import Job

_MEMORY_METHOD = "the compiler's buffer sizes for the training program, without the data set"
_ALLOCATOR_SLACK = 1.25, 2**24
"""The factor, and then the bytes, by which the allocator may exceed the compiler's figure without a warning."""
_AIMED_WIDTH, _MOST_WIDTH = 1.1, 1.22
"""The upper end of a ratio's interval over its lower end. Matched time aims for the first, and refuses the second."""


def is_profiled(plan: Plan, folder: StudyFolder) -> bool:
    """Whether the stored profile covers every arm.

    Timings are comparable only within one measurement, so adding an arm means measuring all arms again. So does a
    profile that a busy machine left without a time, or whose other method of measuring memory left no figure.
    """
    stored = folder.profile()
    return stored is not None and all(
        stored.has_timed(arm.cost_key)
        and (stored.costs[arm.cost_key].peak_bytes or stored.memory_method == _MEMORY_METHOD)
        for arm in plan.manifest.arms
    )


@fixed_settings()
def profile(plan: Plan, folder: StudyFolder, progress: Progress, programs: Programs) -> None:
    """Measure every arm's cost, in more rounds while the interval of some candidate's time ratio contains the limit.

    On a machine that is too busy, it stores the memory without the times. A stored profile that has them all is kept.
    """
    progress.stage("profile")
    manifest, runs = plan.manifest, _subjects(plan, plan.arms, programs)
    pairs = {
        (arm.cost_key, baseline.cost_key)
        for arms in manifest.groups().values()
        for arm, baseline in itertools.product(arms, manifest.baselines(arms))
        if not (arm.baseline or arm.timing)
    }

    def is_unsettled(so_far: Mapping[str, Cost]) -> bool:
        ratios = (time_ratio(so_far[ours], so_far[theirs]) for ours, theirs in pairs)
        return any(
            ratio and side_of_limit(ratio, manifest.settings.decision.max_time_ratio) == "unsettled" for ratio in ratios
        )

    costs = _measured(runs, is_unsettled, cost.MOST_SERIES)
    if cause := _cause(costs.values()):
        failure, advice = f"step time could not be measured, because {cause}", "when the machine is idle"
        if is_profiled(plan, folder):
            raise ActbenchError(f"{failure}. The earlier profile is kept. Run the same command again {advice}.")
        progress.warn(f"The {failure}. Run `actbench profile` on this folder {advice}.")
    environment = next(iter(runs.values()))[0].environment
    folder.write_profile(Profile(environment=environment, memory_method=_MEMORY_METHOD, costs=costs))
    for record in plan.manifest.arms:
        if excess := _allocator_excess(costs[record.cost_key]):
            progress.warn(
                f"The allocator gave {record.label} {excess:.2f} times the peak memory that the report shows."
            )


@fixed_settings()
def time_arms(plan: Plan, folder: StudyFolder, progress: Progress, programs: Programs) -> None:
    """Measure the step time of each arm whose steps are still to be set, as a ratio to that of its first baseline.

    Raises:
        ActbenchError: If the machine is too busy to measure every ratio closely. None is stored then.
    """
    progress.stage("timing the arms")
    manifest, series = plan.manifest, itertools.count(1)
    pending = [arm for arm in plan.arms if arm.record.timing == "pending"]
    baselines = {key: manifest.baselines(arms) for key, arms in manifest.groups().items()}

    def ratios(costs: Mapping[str, Cost]) -> dict[str, tuple[float, float, float]]:
        return {
            manifest.timing_key(arm): costs[arm.cost_key].ratio_by_round(costs[baselines[arm.group_key][0].cost_key])
            for arm in (planned.record for planned in pending)
        }

    def width(costs: Mapping[str, Cost]) -> float:
        return max(high / low for low, _, high in ratios(costs).values())

    def goes_on(so_far: Mapping[str, Cost]) -> bool:
        return next(series) < cost.MOST_SERIES or width(so_far) > _AIMED_WIDTH

    costs = _measured(_subjects(plan, pending, programs), goes_on, 2 * cost.MOST_SERIES)
    if cause := _cause(costs.values()) or (width(costs) > _MOST_WIDTH and UNTIMED["disagreement"]):
        raise ActbenchError(
            f"budget.match='time' could not measure the step times, because {cause}. No steps were set, and nothing "
            "was trained. Run the same command again when the machine is idle, or set budget.match='params'."
        )
    folder.add_step_time_ratios({key: ratio for key, (_, ratio, _) in ratios(costs).items()})


def _cause(costs: Iterable[Cost]) -> str | None:
    """Say why some of these costs have no times, or return None if all have them."""
    return next((UNTIMED[found.untimed] for found in costs if found.untimed), None)


def _subjects(plan: Plan, arms: Iterable[PlannedArm], programs: Programs) -> dict[str, tuple[Program, Job]]:
    """Return a program and a job to time for each arm, by cost key. Arms that are compared are all stacked alike."""
    groups: dict[GroupKey, list[PlannedArm]] = {}
    for arm in arms:
        groups.setdefault(arm.record.group_key, []).append(arm)
    runs: dict[str, tuple[Program, Job]] = {}
    for group in groups.values():
        workloads, jobs = zip(
            *(arm.job(arm.record.swap, plan.manifest.settings.seeds[0]) for arm in group), strict=True
        )
        for arm, program, job in zip(group, programs.alike(workloads), jobs, strict=True):
            runs.setdefault(arm.record.cost_key, (program, job))
    return runs


def _measured(
    runs: Mapping[str, tuple[Program, Job]], goes_on: Callable[[Mapping[str, Cost]], bool], most_series: int
) -> dict[str, Cost]:
    try:
        costs = cost.measure(
            list(runs.values()), lambda so_far: goes_on(dict(zip(runs, so_far, strict=True))), most_series
        )
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ActbenchError(
            "the device ran out of memory while the arms were timed. All runs are saved. Free the device, or lower "
            "execution.stack_size, and run the same command again."
        ) from None
    return dict(zip(runs, costs, strict=True))


def _allocator_excess(found: Cost) -> float | None:
    """Return the allocator's peak over the compiler's, if it is much larger. On a TPU it omits part of a program."""
    factor, slack = _ALLOCATOR_SLACK
    if not (found.allocator_bytes and found.peak_bytes):
        return None
    is_larger = found.allocator_bytes > factor * found.peak_bytes + slack / found.timed_stack_size
    return found.allocator_bytes / found.peak_bytes if is_larger else None
