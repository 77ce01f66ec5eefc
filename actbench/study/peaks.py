"""Measures each arm's peak memory on an accelerator.

The allocator's peak cannot be reset, so each arm is measured in a new process, which runs this module as a script. The
parent process needs no JAX, so it can leave the whole device to them.
"""

import json
import os
import subprocess
import sys

from actbench.records import Arm
from actbench.store import StudyFolder
from actbench.study.progress import Progress

METHOD = "the allocator's peak in a fresh process, without the data set"


def unmeasured(folder: StudyFolder) -> list[Arm]:
    """Return the arms that were timed on an accelerator but have no peak memory yet, one for each `cost_key`."""
    profile, manifest = folder.profile(), folder.manifest()
    if profile is None or profile.memory_method != METHOD or not manifest.settings.profile.enabled:
        return []
    arms = {arm.cost_key: arm for arm in manifest.arms}
    return [arms[key] for key, cost in profile.costs.items() if key in arms and cost.peak_bytes is None]


def measure_peaks(folder: StudyFolder, progress: Progress) -> None:
    """Measure the missing peaks and add them to the folder's profile. The caller must hold the folder's lock."""
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Autotuning tries kernels out in scratch buffers that are far larger than a small model.
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0",
    }
    for arm in unmeasured(folder):
        progress.stage(f"peak memory of {arm.label}")
        command = [sys.executable, "-m", __name__, str(folder.path.absolute()), arm.cost_key]
        child = subprocess.run(command, capture_output=True, text=True, env=environment)
        if child.returncode:
            progress.warn(f"The peak memory of {arm.label} is n/a: {child.stderr.strip().rpartition(os.linesep)[2]}")
        elif profile := folder.profile():
            cost = profile.costs[arm.cost_key].model_copy(update=json.loads(child.stdout.splitlines()[-1]))
            folder.write_profile(profile.model_copy(update={"costs": profile.costs | {arm.cost_key: cost}}))


def _print_peak(path: str, cost_key: str) -> None:
    from actbench.study.plan import reopen
    from actbench.training.cost import allocator_peak
    from actbench.training.device import device_name

    folder = StudyFolder(path)
    plan, profile = reopen(folder), folder.profile()
    if profile is None or profile.environment.device != device_name():
        sys.exit(f"this machine's device, {device_name()}, is not the one that was timed")
    arm = next(arm for arm in plan.arms if arm.record.cost_key == cost_key)
    print(json.dumps({"peak_bytes": allocator_peak(*arm.job(arm.record.swap, plan.manifest.settings.seeds[0]))}))


if __name__ == "__main__":
    _print_peak(*sys.argv[1:])
