"""The profile stage: each arm's time and memory, with nothing else running.

Run as a module, it prints one arm's peak memory on an accelerator, which only a fresh process can measure.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from actbench.config import Config, Settings
from actbench.records import Profile
from actbench.store import StudyFolder
from actbench.study.plan import Plan, make_plan
from actbench.study.progress import Progress
from actbench.training import cost, device

_CPU_METHOD = "the compiler's buffer sizes for the training program, without the data set"
_ACCELERATOR_METHOD = "the allocator's peak in a fresh process, without the data set"


def is_profiled(plan: Plan, folder: StudyFolder) -> bool:
    """Ratios mean something only within one measurement, so a new arm has all arms measured again."""
    stored = folder.profile()
    return stored is not None and all(arm.cost_key in stored.costs for arm in plan.manifest.arms)


def profile(plan: Plan, folder: StudyFolder, progress: Progress) -> None:
    progress.stage("profile")
    settings = plan.manifest.settings
    arms = {arm.record.cost_key: arm for arm in plan.arms}
    runs = [arm.job(arm.record.swap, settings.seeds[0]) for arm in arms.values()]
    costs = dict(zip(arms, cost.measure(runs), strict=True))
    if not device.on_cpu():
        for key, arm in arms.items():
            peak = _peak_in_fresh_process(plan, key, arm.record.activation if not arm.record.reference else None)
            if isinstance(peak, str):
                progress.warn(f"The peak memory of {arm.record.label} is n/a: {peak}")
            else:
                costs[key] = costs[key].model_copy(update={"peak_bytes": peak})
    method = _CPU_METHOD if device.on_cpu() else _ACCELERATOR_METHOD
    folder.write_profile(
        Profile(environment=device.environment(settings.train.dtype), memory_method=method, costs=costs)
    )


def _peak_in_fresh_process(plan: Plan, cost_key: str, activation: str | None) -> int | str | None:
    """The peak, or why there is none."""
    settings = plan.manifest.settings.model_dump()
    settings |= {"activations": [activation or settings["activations"][0]], "baselines": []}
    settings["tune"]["knobs"] = {}
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Autotuning tries kernels out in scratch buffers that are far larger than a small model.
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0",
    }
    request = json.dumps([settings, str(plan.root), cost_key])
    child = subprocess.run(
        [sys.executable, "-m", __name__], input=request, capture_output=True, text=True, env=environment
    )
    if child.returncode:
        return child.stderr.strip().rpartition("\n")[2]
    return json.loads(child.stdout.splitlines()[-1])


def _print_peak() -> None:
    values, root, cost_key = json.load(sys.stdin)
    plan = make_plan(Config(Settings.model_validate(values), Path(root)))
    arm = next(arm for arm in plan.arms if arm.record.cost_key == cost_key)
    print(json.dumps(cost.allocator_peak(*arm.job(arm.record.swap, plan.manifest.settings.seeds[0]))))


if __name__ == "__main__":
    _print_peak()
