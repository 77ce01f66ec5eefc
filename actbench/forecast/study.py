"""A whole study's forecast: what `plan --on` shows, and what `profile --on` stores for the report."""

import functools

from actbench.cards import spelling_of
from actbench.config import Config
from actbench.data.tokens.stand_in import StandInData
from actbench.forecast.arms import CostedArm, Costing
from actbench.forecast.fitting import fixes
from actbench.records.study import CardOutlook, Forecast, Outlook, Resolved
from actbench.runtime import fixed_settings, on_cpu
from actbench.store import StudyFolder
from actbench.study.backlog import backlog
from actbench.study.estimate import whole_work, work_left
from actbench.study.plan import Plan, make_plan, reopen
from actbench.target import Target, compiler_versions


def outlook_on(config: Config, folder: StudyFolder, on: str) -> Outlook:
    """Return what `run` would do on other cards, with estimates of its memory and time. Nothing is written or run.

    Args:
        config: The user's config. A language model whose data is missing needs only `data.vocab_size`.
        folder: The study folder, whose runs would be reused.
        on: The cards, such as "h100x8".
    """
    target = _target(on)

    def planner(config: Config, target: Target) -> Plan:
        return make_plan(config, folder, target=target, needs_data=False)

    with on_cpu(), fixed_settings():
        plan = planner(config, target)
        costing, left = Costing(plan), backlog(folder, plan.manifest)
        arms, estimator = costing.arms(range(len(plan.arms))), costing.estimator
        estimate = estimator.estimate(work_left(plan, folder, left)).model_copy(update={"rungs": estimator.rungs()})
        whole = estimator.estimate(whole_work(plan.manifest))
        lacks_data = isinstance(plan.arms[0].workload.data, StandInData)
        cards = CardOutlook(_forecast(plan, arms), whole, lacks_data, tuple(fixes(config, plan, arms, planner)))
    manifest = plan.manifest.model_copy(update={"warnings": (*plan.manifest.warnings, *costing.warnings)})
    resolved = Resolved(manifest, plan.arms[0].workload.train)
    return Outlook(resolved, left.runs, left.reused, left.unknown_runs, estimate, cards)


def store_forecast(folder: StudyFolder, on: str) -> Forecast:
    """Estimate the cost of a study's arms on these cards, and keep it in the folder for the report to show."""
    planner = functools.partial(make_plan, target=_target(on))
    with folder.lock(), on_cpu(), fixed_settings():
        plan = reopen(folder, planner)
        found = _forecast(plan, Costing(plan).arms(range(len(plan.arms))))
        folder.write_forecast(found)
    return found


def _target(on: str) -> Target:
    """Return the cards, after the checks that take no time: their name, and that the compiler is installed."""
    target = Target.of(on)
    compiler_versions()
    return target


def _forecast(plan: Plan, arms: list[CostedArm]) -> Forecast:
    target = plan.target
    return Forecast(
        on=spelling_of(target.card, target.device_count),
        device=target.name,
        devices=target.device_count,
        memory_limit_bytes=target.memory_bytes,
        arms={arm.subject.arm.cost_key: arm.forecast for arm in arms},
    )
