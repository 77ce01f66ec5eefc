"""The profile stage: each arm's time and memory, with nothing else running."""

from actbench.records import Profile
from actbench.store import StudyFolder
from actbench.study import peaks
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.training import cost, device

_CPU_METHOD = "the compiler's buffer sizes for the training program, without the data set"


def is_profiled(plan: Plan, folder: StudyFolder) -> bool:
    """Whether the stored profile covers every arm.

    Timings are comparable only within one measurement, so adding an arm means measuring all arms again.
    """
    stored = folder.profile()
    return stored is not None and all(arm.cost_key in stored.costs for arm in plan.manifest.arms)


def profile(plan: Plan, folder: StudyFolder, progress: Progress) -> None:
    """Time every arm. On an accelerator, peak memory is left for `peaks`, which needs the device to itself."""
    progress.stage("profile")
    settings = plan.manifest.settings
    arms = {arm.record.cost_key: arm for arm in plan.arms}
    runs = [arm.job(arm.record.swap, settings.seeds[0]) for arm in arms.values()]
    deterministic = settings.execution.deterministic
    folder.write_profile(
        Profile(
            environment=device.environment(settings.train, None, 1, deterministic),
            memory_method=_CPU_METHOD if device.on_cpu() else peaks.METHOD,
            costs=dict(zip(arms, cost.measure(runs, settings.execution), strict=True)),
        )
    )
