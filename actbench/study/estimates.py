"""The time and memory that a ladder's rungs will take on this machine, from a few steps of each."""

from actbench import activity
from actbench.records import Cost, Place
from actbench.records.study import RungCost
from actbench.study.data_use import validation_batches
from actbench.study.plan import Plan
from actbench.training import cost, device, packing
from actbench.training.fixed_settings import fixed_settings
from actbench.training.programs import Programs
from actbench.training.workload import Workload

_LONGEST_STEP_SECONDS = 1.0


@fixed_settings()
def rung_costs(plan: Plan) -> list[RungCost]:
    """One for each model, rung and ablation. A rung that is too large to time gets the FLOP rate of the one below."""
    if not plan.manifest.settings.ladder:
        return []
    programs, found = Programs(plan.manifest), []
    rates: dict[Place, float] = {}
    for place in plan.manifest.places():
        arm = next(arm for arm in plan.arms if arm.record.place == place)
        workload, job = arm.job(arm.record.swap, plan.manifest.settings.seeds[0])
        flops, ladder = max(1, workload.counts.flops), place._replace(rung=None)
        seconds, peak = flops / (rates.get(ladder) or cost.matrix_rate(workload) / 2), None
        is_timed = seconds <= _LONGEST_STEP_SECONDS and packing.most_bytes(workload) <= device.memory_bytes()
        if is_timed:
            with activity.doing(f"timing rung {place.rung}"):
                timed = cost.glance(programs.of(workload), job)
            side_by_side = device.cores() if programs.is_single_threaded(workload) else 1
            seconds, peak = _with_evaluations(workload, timed) / side_by_side, timed.peak_bytes
            rates[ladder] = flops / seconds
        peak = peak or packing.most_bytes(workload)
        found.append(
            RungCost(
                place=place, seconds_per_step=seconds, peak_bytes=peak, measured=is_timed, device=device.device_name()
            )
        )
    return found


def _with_evaluations(workload: Workload, timed: Cost) -> float:
    return timed.step_seconds + (timed.inference_seconds or 0) * validation_batches(workload) / workload.train.steps
